import copy
import pickle
import threading
import zlib
from itertools import product
from types import MappingProxyType

import maskl
import numpy as np
import pytest
import torch
from maskl._torch import TORCH
from support import assert_attention, causal, grid, ints, learned, no_new_kernels, on_gpu, qkv, raises, randn

DOCUMENTS = "q >= kv && doc[q] == doc[kv]"


def documents(device, size=70):
    doc = torch.arange(200, device=device) // size
    return {"doc": doc}, lambda b, h, q, kv: (q >= kv) & (doc[q] == doc[kv])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_meets_its_bound(device, dtype):
    q, k, v = qkv(device, dtype=dtype)
    assert_attention(maskl.attention(q, k, v, "causal"), q, k, v, causal)


def test_a_score_a_scale_and_the_lse_match_the_reference(device):
    q, k, v = qkv(device)
    slope = torch.rand(4, device=device) / 8
    result = maskl.attention(
        q, k, v, "causal", "score + alibi(slope[h])", params={"slope": slope}, scale=0.1, return_lse=True
    )
    assert_attention(result, q, k, v, causal, lambda s, b, h, q, kv: s - slope[h] * (q - kv), scale=0.1)


def test_the_output_is_laid_out_like_q(device):
    q, k, v = qkv(device)
    assert maskl.attention(q, k, v, "causal").stride() == q.stride()
    assert maskl.attention(q.contiguous(), k, v, "causal").is_contiguous()
    q, k, v = randn(device, 2, 50, 3, 4, 64).permute(2, 0, 3, 1, 4)
    out = maskl.attention(q, k, v, "causal")
    assert out.transpose(1, 2).is_contiguous()
    assert_attention(out, q, k, v, causal)


def test_values_may_have_another_dim_than_keys():
    q, k, v = qkv("cpu")
    out = maskl.attention(q, k, v[..., :24], "causal")
    assert out.transpose(1, 2).is_contiguous()
    assert_attention(out, q, k, v[..., :24], causal)


def test_out_is_written_in_place_and_torch_is_told(device):
    q, k, v = qkv(device)
    out = torch.empty_like(q)
    version = out._version
    assert maskl.attention(q, k, v, "causal", out=out) is out
    assert out._version > version
    assert_attention(out, q, k, v, causal)


def test_offsets_are_numbers_tensors_or_the_end(device):
    q, k, v = qkv(device, 7, 150)
    each = ints(device, [20, 143])
    for given, meant in [("end", 143), (np.int64(9), 9), (each[0], 20), (each, each[:, None, None, None])]:
        assert_attention(maskl.attention(q, k, v, "causal", q_offset=given), q, k, v, causal, q_offset=meant)
    assert_attention(maskl.attention(q, k, v, "causal", q_offset=130, kv_offset=100), q, k, v, causal, q_offset=30)


def test_new_values_and_lengths_compile_nothing(device):
    attention = maskl.compile("window(w)")
    q, k, v = qkv(device)
    attention.prepare(q, k, v, params={"w": 1})
    with no_new_kernels():
        for w, length in [(5, 200), (np.int32(60), 131)]:
            q, k, v = qkv(device, length)
            out = attention(q, k, v, params=MappingProxyType({"w": w}))
            assert_attention(out, q, k, v, lambda b, h, q, kv, w=w: (q >= kv) & (q - kv < w))


@on_gpu
def test_a_host_tensor_with_no_axes_counts_as_a_number(device):
    q, k, v = qkv(device)
    out = maskl.attention(q, k, v, "window(w)", params={"w": torch.tensor(9)})
    assert torch.equal(out, maskl.attention(q, k, v, "window(w)", params={"w": 9}))


def test_constants_are_baked_in_with_their_types():
    whole, real = (maskl.compile("q < n / 2.0 + n * 0", constants={"n": n}) for n in (4, 4.0))
    assert whole.parameters == ()
    assert whole._program.native is not real._program.native
    assert whole.picture(4).blocks[0, 0, :, 0].tolist() == [2, 2, 0, 0]


def test_numpy_arrays_work_with_any_strides():
    q, k, v = qkv("cpu")
    params, keep = documents("cpu")
    backwards = np.flip(k.flip(2).numpy(), 2)
    backwards.flags.writeable = False
    result = maskl.attention(
        q.numpy(), backwards, v.numpy(), DOCUMENTS, params={"doc": params["doc"].numpy()}, return_lse=True
    )
    assert result[0].strides == q.numpy().strides
    assert_attention(tuple(map(torch.from_numpy, result)), q, k, v, keep)


def test_a_plan_serves_other_data_and_scores(device):
    params, keep = documents(device)
    attention = maskl.compile(DOCUMENTS)
    plan = attention.plan(*qkv(device), params=params)
    q, k, v = qkv(device)
    assert_attention(attention(q, k, v, params=params, plan=plan), q, k, v, keep)
    with raises("argument", "200"):
        attention(*qkv(device, 100), params=params, plan=plan)


def test_a_stale_plan_is_refused_until_it_is_updated(device):
    q, k, v = qkv(device)
    params, keep = documents(device)
    attention = maskl.compile(DOCUMENTS)
    plan = attention.plan(q, k, v, params=params)
    params["doc"][30:] += 1
    with raises("argument", "doc was changed in place"):
        attention(q, k, v, params=params, plan=plan)
    plan.update()
    assert_attention(attention(q, k, v, params=params, plan=plan), q, k, v, keep)

    params, keep = documents(device, 33)
    with raises("argument", "doc"):
        attention(q, k, v, params=params, plan=plan)
    plan.update(params=params)
    assert_attention(attention(q, k, v, params=params, plan=plan), q, k, v, keep)


@pytest.mark.parametrize("trains", [False, True])
def test_a_call_that_repeats_takes_no_memory_for_a_plan(device, trains, monkeypatch):
    attention, inputs = maskl.compile("q - kv < w && kv - q < 7"), [x.requires_grad_(trains) for x in qkv(device, 50)]
    taken, results, allocate = [], [], TORCH.allocate
    monkeypatch.setattr(type(TORCH), "allocate", lambda _, q, size: taken[-1].append(size) or allocate(q, size))
    for w in (9, 9, np.int64(9)):
        taken.append([])
        out = attention(*inputs, params={"w": w}, deterministic=True)
        results.append((out, torch.autograd.grad(out, inputs, out) if trains else ()))
    assert len(taken[2]) == len(taken[0]) - (2 if trains else 1)
    torch.testing.assert_close(results[2], results[0], rtol=0, atol=0)


def test_a_kept_plan_serves_no_other_call(device):
    attention = maskl.compile("q - kv < w && kv - q < 7")
    in_memory = torch.tensor(0, device=device)
    for w, offset, length in product([9, 9.0, 20, in_memory], [0, 5], [50, 20]):
        q, k, v = qkv(device, length)
        for _ in range(3):
            in_memory.data += 1
            out = attention(q, k, v, params={"w": w}, q_offset=offset)
            assert_attention(out, q, k, v, lambda b, h, q, kv, w=w: (q - kv < w) & (kv - q < 7), q_offset=offset)

    attention = maskl.compile("q - kv < left && kv - q < right")
    for params in [{"left": 3, "right": 9}] * 3 + [{"right": 3, "left": 9}] * 3:
        out = attention(q, k, v, params=params)
        assert_attention(out, q, k, v, lambda b, h, q, kv, p=params: (q - kv < p["left"]) & (kv - q < p["right"]))


def test_no_kept_plan_misses_a_table_by_which_the_score_masks(device):
    q, k, v = qkv(device)
    n = torch.tensor(0, device=device)
    for _ in range(3):
        n.data += 65
        out = maskl.attention(q, k, v, score="kv < n ? score : -inf", params={"n": n})
        assert_attention(out, q, k, v, lambda b, h, q, kv: kv < n)


def test_plans_work_in_inference_mode(device):
    with torch.inference_mode():
        q, k, v = qkv(device)
        params, keep = documents(device)
        attention = maskl.compile(DOCUMENTS)
        out = attention(q, k, v, params=params, plan=attention.plan(q, k, v, params=params), out=torch.empty_like(q))
        assert_attention(out, q, k, v, keep)


def test_max_scores_are_each_rows_largest_kept_score(device):
    q, k, v = learned(*qkv(device))
    score = "def cap(x) = softcap(x, 9); cap(score) + (kv > 3 ? 2 : 0);  # the last ; is optional"
    sinks = torch.full((4,), 20.0, device=device)
    out, lse, top = maskl.attention(q, k, v, "q > kv", score, sinks=sinks, return_lse=True, return_max_scores=True)
    _, _, rows, columns = grid(device, 2, 4, 200, 200)
    scores = q.double() @ k.double().repeat_interleave(2, 1).mT / 8
    kept = (9 * torch.tanh(scores / 9) + 2 * (columns > 3)).masked_fill(rows <= columns, -torch.inf)
    torch.testing.assert_close(top, kept.amax(-1).float(), atol=5e-3 if top.is_cuda else 1e-5, rtol=0)
    assert out.requires_grad and (lse >= 20).all() and not top.requires_grad
    _, top = maskl.attention(q, k, v, dropout=0.5, return_max_scores=True)
    torch.testing.assert_close(top, scores.amax(-1).float(), atol=1e-5, rtol=0)


def test_an_error_in_the_text_has_a_code_and_a_span_and_survives_pickling():
    with pytest.raises(maskl.Error, match=r"\^") as caught:
        maskl.compile("causal", "score + $")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.code, error.span, str(error)) == ("syntax", maskl.Span(True, 8, 9), str(caught.value))


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ({"q": [1.0]}, "argument", "q must be a torch tensor"),
        ({"k": None}, "argument", "k must be a dense torch tensor"),
        ({"v": 3}, "argument", "v must be tensors"),
        ({"k": torch.ones(3).to_sparse()}, "argument", "k must be a dense"),
        ({"k": torch.ones(3, dtype=torch.complex64)}, "unsupported", "k has the unsupported dtype torch.complex64"),
        ({"out": np.broadcast_to(np.float32(0), (2, 4, 8, 64))}, "argument", "out is read-only"),
        ({"mask": causal}, "argument", "maskl.trace"),
        ({"mask": "kv < n"}, "binding", "'n'"),
        ({"mask": "kv < n", "params": {"n": "3"}}, "argument", "n must be a number"),
        ({"mask": "kv < n", "params": {"n": 2**70}}, "argument", "64 bits"),
        ({"mask": "kv < n", "params": {"n": np.longdouble(3)}}, "argument", "n must be a bool"),
        ({"params": [1]}, "argument", "params must be a dict"),
        ({"q_offset": "start"}, "argument", "q_offset must be an int"),
        ({"q_offset": 1.5}, "argument", "q_offset must be an int"),
        ({"scale": "big"}, "argument", "scale must be a number"),
        ({"dropout": 1}, "argument", "dropout must be at least 0 and below 1"),
        ({"dropout": 0.1, "seed": 0.5}, "argument", "seed must be an int"),
        ({"plan": 1}, "argument", "plan must come from"),
        ({"mask": "t[q + 1] > 0", "params": {"t": torch.ones(8)}, "check_reads": True}, "bad_read", "t"),
    ],
)
def test_a_bad_argument_is_named(arguments, code, message):
    with raises(code, message):
        maskl.attention(**(dict(zip("qkv", qkv("cpu", 8), strict=True)) | arguments))


def test_every_documented_option_is_known_and_no_other():
    q, k, v = qkv("cpu", 8)
    assert_attention(maskl.attention(q, k, v, **dict.fromkeys(maskl.Options.__annotations__)), q, k, v)
    with pytest.raises(TypeError, match="'offset'") as caught:
        maskl.attention(q, k, v, offset=1)
    assert set(str(caught.value).split("are ")[1].split()) == set(maskl.Options.__annotations__)


def test_an_attention_can_be_copied_and_pickled():
    attention = maskl.compile("window(w)", "score * c", constants={"c": 2.0})
    for other in (copy.deepcopy(attention), pickle.loads(pickle.dumps(attention)), eval(repr(attention))):
        assert (other.mask, other.score, other.parameters) == ("window(w)", "score * c", ("w",))


def test_other_threads_run_during_a_call():
    q, k, v = qkv("cpu", 1500, batch=1)
    attention, turns = maskl.compile(), 0
    attention.prepare(q, k, v)
    worker = threading.Thread(target=attention, args=(q, k, v), kwargs={"threads": 1})
    worker.start()
    while worker.is_alive():
        worker.join(1e-4)
        turns += 1
    assert turns > 10


def test_a_block_mask_can_be_read_at_any_size(device):
    q, k, v = qkv(device, 6)
    attention = maskl.compile("causal")
    expected = [[[[1, 0], [2, 1], [2, 1]]]]
    assert attention.block_mask(q, k, block_size=(2, 3)).blocks.tolist() == expected
    assert attention.plan(q, k, v).block_mask((2, 3)).blocks.tolist() == expected


def test_a_notebook_gets_a_picture_of_the_mask():
    png = maskl.compile("causal")._repr_png_()
    assert png.startswith(b"\x89PNG")
    pixels = np.frombuffer(zlib.decompress(png[png.index(b"IDAT") + 4 :]), np.uint8).reshape(512, 513)[:, 1:]
    assert np.array_equal(pixels, 2 * np.tri(512) - np.eye(512))

    attention, (params, _) = maskl.compile(DOCUMENTS), documents("cpu")
    assert attention._repr_png_() is None
    planned = attention.plan(*qkv("cpu"), params=params)._repr_png_()
    assert planned == attention.picture(200, params=params)._repr_png_()
