import math

import maskl
import pytest
import torch
from support import assert_attention, assert_gradients, causal, learned, no_new_kernels, qkv, raises, reference


def halves(q, k, v):
    return [
        maskl.attention(q, k[:, :, keys], v[:, :, keys], "causal", q_offset=0, kv_offset=keys.start, return_lse=True)
        for keys in (slice(0, 90), slice(90, None))
    ]


def test_two_ranges_of_keys_merge_into_the_whole(device):
    q, k, v = qkv(device)
    first, second = halves(q, k, v)
    merged = maskl.merge(first, second)
    assert_attention(merged, q, k, v, causal)
    assert maskl.merge(first, second, into=first)[0] is first[0]
    assert torch.equal(first[0], merged[0])
    assert torch.equal(first[1], merged[1])


def test_numpy_parts_merge():
    q, k, v = qkv("cpu")
    merged = maskl.merge(*halves(q.numpy(), k.numpy(), v.numpy()))
    assert_attention(tuple(map(torch.from_numpy, merged)), q, k, v, causal)


def test_merging_has_gradients_where_a_part_keeps_no_key(device):
    inputs = learned(*qkv(device))
    assert_gradients(maskl.merge(*halves(*inputs)), inputs, lambda *doubles: reference(*doubles, causal))


@pytest.mark.parametrize("traced", [False, True])
def test_rows_without_keys_add_nothing_when_traced_too(traced):
    first = torch.tensor([[[math.nan]], [[math.nan]], [[1.0]]]), torch.tensor([[-math.inf], [-math.inf], [1e4]])
    second = torch.tensor([[[math.inf]], [[5.0]], [[3.0]]]), torch.tensor([[-math.inf], [-7.0], [1e4]])
    merge = torch.compile(maskl.merge, fullgraph=True, backend="aot_eager") if traced else maskl.merge
    merge(first, second, into=second)
    assert second[0].flatten().tolist() == [0, 5, 2]
    assert second[1].flatten().tolist() == pytest.approx([-math.inf, -7, 1e4 + math.log(2)])


def test_merge_refuses_parts_that_do_not_fit():
    first, second = halves(*qkv("cpu"))
    with raises("argument", "second must be a pair"):
        maskl.merge(first, second[0])
    with raises("argument", r"second must have the shape \(2, 4, 200, 64\)"):
        maskl.merge(first, (second[0], second[1].mT))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "window.maskl"
    call = dict.fromkeys("qkv", torch.empty(1, 1, 1, 64, dtype=torch.bfloat16))
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_available() else "sm_80"
    path.write_bytes(maskl.export_bundle(maskl.compile("window(w)", constants={"w": 50}), [call], archs=arch))
    return path


def test_a_bundle_runs_and_on_a_gpu_compiles_nothing(device, bundle):
    q, k, v = qkv(device)
    attention = maskl.load_bundle(bundle, allow_compiling=device == "cpu")
    assert repr(attention) == "maskl.compile(mask='window(w)', constants={'w': 50})"
    assert not attention.is_prepared(q, k, v)
    if device == "cpu":
        attention.prepare(q, k, v)
    with no_new_kernels():
        assert_attention(attention(q, k, v), q, k, v, lambda b, h, q, kv: (q >= kv) & (q - kv < 50))
        attention.prepare(q, k, v)  # the kernels that this call did not need are there too
    assert attention.is_prepared(q, k, v)


def test_a_bundle_that_is_damaged_or_may_not_compile_says_so(bundle):
    with raises("argument", "damaged"):
        maskl.load_bundle(bundle.read_bytes()[:-1])
    with raises("unavailable", "no code for the CPU"):
        maskl.load_bundle(bundle, allow_compiling=False)(*qkv("cpu"))


def test_an_export_needs_calls_that_a_gpu_can_serve():
    attention = maskl.compile("causal")
    with raises("argument", "list of dicts"):
        maskl.export_bundle(attention, qkv("cpu"))
    with raises("argument", "at least one"):
        maskl.export_bundle(attention, [])
    with raises("unsupported", "sm_70"):
        maskl.export_bundle(attention, [dict(zip("qkv", qkv("cpu"), strict=True))], archs=["sm_80", "sm_70"])
