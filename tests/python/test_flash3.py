import pytest
import torch
from maskl import flash3
from support import (
    assert_attention,
    assert_e4m3_output,
    assert_gradients,
    causal,
    ints,
    learned,
    qkv,
    raises,
    randn,
    reference,
    turned,
)


def swapped(*tensors):
    return [each.transpose(1, 2) for each in tensors]


def test_chunks_windows_and_caps_train(device):
    inputs = learned(*qkv(device, 70, 200))
    out, lse = flash3.flash_attn_func(
        *swapped(*inputs), window_size=(40, 9), attention_chunk=48, softcap=3.0, return_attn_probs=True
    )

    def keep(b, h, q, kv):
        return (kv >= q - 40) & (kv <= q + 9) & (q // 48 == kv // 48)

    def exact(q, k, v):
        return reference(q, k, v, keep, lambda s, *_: 3 * torch.tanh(s / 3), q_offset=130)

    assert_gradients((out.transpose(1, 2), lse), inputs, exact)


def test_packed_heads_are_split_by_their_number(device):
    x = randn(device, 2, 30, 8, 64)
    out = flash3.flash_attn_qkvpacked_func(x, causal=True, num_heads_q=4)
    assert_attention(*swapped(out, *x.split([4, 2, 2], 2)), causal)


@pytest.mark.parametrize("shared", [False, True], ids=["by sequence", "shared"])
@pytest.mark.parametrize("packed", [False, True])
def test_descales_multiply_float8_inputs(device, shared, packed):
    inputs = [each.to(torch.float8_e4m3fn) for each in swapped(*qkv(device, 30))]
    descales = (torch.rand(3, 1 if shared else 2, 2, device=device) + 0.5).expand(3, 2, 2)
    named = dict(zip(["q_descale", "k_descale", "v_descale"], descales, strict=True), softcap=5.0)
    if packed:
        starts = ints(device, [0, 30, 60])
        out = flash3.flash_attn_varlen_func(*[x.flatten(0, 1) for x in inputs], starts, starts, 30, 30, **named)
    else:
        out = flash3.flash_attn_func(*inputs, **named)
    scaled = [
        x.double() * descale.repeat_interleave(x.shape[1] // 2, 1)[..., None, None]
        for x, descale in zip(swapped(*inputs), descales, strict=True)
    ]
    assert out.dtype == torch.bfloat16
    expected, _ = reference(*scaled, None, lambda s, *_: 5 * torch.tanh(s / 5))
    assert_e4m3_output(out.view(2, 30, 4, 64).transpose(1, 2), expected)
    with raises("argument", r"k_descale must be float32 \[2, 2\]"):
        flash3.flash_attn_func(*inputs, k_descale=descales[0, 0])


@pytest.mark.parametrize("layout", ["one latent", "two caches"])
def test_a_second_query_meets_the_values(device, layout):
    (q, qv), latent = randn(device, 2, 3, 4, 192).split([64, 128], -1), randn(device, 9, 16, 1, 192)
    v, k = [each if layout == "one latent" else each.contiguous() for each in latent.split([128, 64], -1)]
    table = ints(device, [[7, 2, -1], [0, 5, 99]])
    out = flash3.flash_attn_with_kvcache(q, k, v, qv=qv, cache_seqlens=25, page_table=table, causal=True)
    rows = latent[table[:, :2]].flatten(1, 2)[:, :25]
    assert_attention(*swapped(out, torch.cat([qv, q], -1), rows, rows[..., :128]), causal, q_offset=22)


@pytest.mark.parametrize("paged", [False, True])
def test_packed_tokens_are_turned_appended_and_attended(device, paged):
    q, (k, v), caches = randn(device, 6, 4, 64), randn(device, 2, 6, 2, 64), randn(device, 2, 3, 32, 2, 64)
    starts, angles = ints(device, [0, 2, 5]), torch.rand(40, 32, device=device) * 6
    rows, lengths, firsts, pads = [2, 0], [9, 20], [30, 3], [0, 5]
    expected, table = caches.clone(), torch.arange(6, device=device).int().view(3, 2) if paged else None
    out, lse, *_ = flash3.flash_attn_with_kvcache(
        q,
        *(caches.view(2, 6, 16, 2, 64) if paged else caches),
        *(k, v, None, angles.cos(), angles.sin()),
        *(ints(device, each) for each in (lengths, rows, pads)),
        *(table, starts, starts, 3, ints(device, firsts)),
        causal=True,
        attention_chunk=8,
        scheduler_metadata=flash3.get_scheduler_metadata(2, 3, 32, 4, 2, 64, ints(device, lengths)),
        return_softmax_lse=True,
    )
    for tokens, row, length, first, pad in zip([slice(2), slice(2, 5)], rows, lengths, firsts, pads, strict=True):
        count = len(q[tokens])
        queries, keys = [turned(x[tokens], angles[first : first + count], True) for x in (q, k)]
        expected[:, row, length : length + count] = torch.stack([keys, v[tokens]])
        assert_attention(
            (out[None, tokens].transpose(1, 2), lse[None, :, tokens]),
            *swapped(queries[None], *expected[:, None, row, pad : length + count]),
            lambda b, h, q, kv: (q >= kv) & (q // 8 == kv // 8),
            q_offset=length - pad,
        )
    torch.testing.assert_close(caches, expected)


def test_partial_results_are_combined(device):
    outs, lses = torch.randn(3, 2, 5, 4, 64, device=device), torch.randn(3, 2, 5, 4, device=device)
    outs[1, 0], lses[1, 0] = torch.nan, -torch.inf
    out, lse = flash3.flash_attn_combine(outs, lses, out_dtype=torch.float16)
    torch.testing.assert_close(lse, lses.logsumexp(0))
    torch.testing.assert_close(out, (outs.nan_to_num() * lses.softmax(0)[..., None]).sum(0).half())
