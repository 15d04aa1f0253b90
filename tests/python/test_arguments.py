"""Whatever is passed for whichever argument, a call either works or raises maskl.Error."""

import warnings

import maskl
import numpy as np
import pytest
import torch
from support import assert_attention, qkv, raises

ODD_VALUES = [
    "text",
    b"bytes",
    "\ud800",
    object(),
    [1, 2],
    {1: 2},
    -1,
    2**70,
    1.5,
    float("nan"),
    1j,
    torch.ones(()),
    torch.ones(0),
    torch.ones(3, dtype=torch.int32),
    torch.ones([2] * 7),
    torch.ones(2, 4, 8, 64, device="meta"),
    torch.ones(2, 4, 8, 64, dtype=torch.float64),
    np.ones(2, ">i4"),
    np.array(["a"]),
    np.frombuffer(bytearray(9), np.int32, 2, offset=1),
]
COMMON = ["q", "k", "params", *maskl.Options.__annotations__]
ATTENTION = maskl.compile("causal")


def strays(function, valid, names):
    """The calls that raised anything else."""
    found = []
    for name in names:
        for value in ODD_VALUES:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    function(**(valid | {name: value}))
            except maskl.Error:
                pass
            except Exception as error:
                found.append(f"{name}={repr(value)[:40]}: {repr(error)[:80]}")
    return found


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (maskl.attention, ["v", "mask", "score", "out"]),
        (ATTENTION, ["v", "plan", "out", "workspace"]),
        (ATTENTION.plan, ["v", "workspace"]),
        (ATTENTION.prepare, ["v"]),
        (ATTENTION.workspace_bytes, ["v"]),
        (ATTENTION.block_mask, ["block_size"]),
    ],
    ids=["attention", "call", "plan", "prepare", "workspace_bytes", "block_mask"],
)
@pytest.mark.parametrize("trains", [False, True])
def test_no_argument_of_a_call_raises_anything_else(function, names, trains):
    tensors = [each.requires_grad_(trains) for each in qkv("cpu", 8)]
    valid = dict(zip("qkv" if "v" in names else "qk", tensors, strict=False))
    assert not (found := strays(function, valid, COMMON + names)), "\n".join(found)


def test_no_argument_of_compile_update_or_merge_raises_anything_else():
    q, k, v = qkv("cpu", 8)
    part = maskl.attention(q, k, v, return_lse=True)
    assert strays(maskl.compile, {}, ["mask", "score", "constants"]) == []
    assert strays(lambda **given: ATTENTION.plan(q, k, v).update(**given), {}, COMMON[2:]) == []
    assert (
        strays(
            lambda first, second, into=None: maskl.merge(first, second, into=into),
            {"first": part, "second": part},
            ["first", "second", "into"],
        )
        == []
    )


def test_a_view_that_torch_negates_lazily_is_not_misread():
    q, k, v = qkv("cpu", 8)
    negated = torch.complex(v, v).conj().imag
    assert negated.is_neg()
    with raises("argument", "resolve_neg"):
        maskl.attention(q, k, negated)
    assert_attention(maskl.attention(q, k, negated.resolve_neg()), q, k, -v)


def test_a_tensor_whose_storage_was_freed_is_refused():
    q, k, v = qkv("cpu", 8)
    k.untyped_storage().resize_(0)
    with raises("argument", "k"):
        maskl.attention(q, k, v)
