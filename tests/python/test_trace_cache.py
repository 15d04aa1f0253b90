"""A trace is reused only while all that its function captures stays as it was."""

import functools
import types

import maskl
import numpy as np
import pytest
import torch
from maskl._trace import cache
from torch.nn.attention.flex_attention import and_masks

WIDTH = 3
SETTINGS = types.SimpleNamespace(inner=types.SimpleNamespace(width=3))


@pytest.fixture
def traces(monkeypatch):
    """The functions that were really traced."""
    seen, trace = [], cache.Session.trace
    monkeypatch.setattr(cache, "_recipes", {})
    monkeypatch.setattr(cache.Session, "trace", lambda self, function: seen.append(function) or trace(self, function))
    return seen


def width_of(function):
    (width,) = maskl.trace(function, "cpu").params.values()
    return int(width.sum() if isinstance(width, torch.Tensor) else width)


def global_width():
    return WIDTH


class Layer(torch.nn.Module):
    width = 3

    @property
    def doubled(self):
        return self.width * 2

    def near(self, b, h, q, kv):
        return q - kv < self.doubled // 2

    def forward(self, b, h, q, kv):
        return self.near(b, h, q, kv)


class Callable:
    width = 3

    def __call__(self, b, h, q, kv):
        return q - kv < self.width


def cell(patch):
    width = 3

    def change():
        nonlocal width
        width = 5

    return lambda b, h, q, kv: q - kv < width, change


def nested_global(patch):
    function = and_masks(lambda b, h, q, kv: [q - kv < global_width() for _ in "x"][0])  # noqa: RUF015
    return function, lambda: patch.setitem(globals(), "WIDTH", 5)


def replaced_helper(patch):
    return nested_global(patch)[0], lambda: patch.setitem(globals(), "global_width", lambda: 2 * WIDTH - 1)


def attribute(patch):
    return lambda b, h, q, kv: q - kv < SETTINGS.inner.width, lambda: patch.setattr(SETTINGS.inner, "width", 5)


def default(patch):
    def function(b, h, q, kv, width=3):
        return q - kv < width

    return function, lambda: patch.setattr(function, "__defaults__", (5,))


def partial(patch):
    function = functools.partial(lambda b, h, q, kv, *, width: q - kv < width, width=3)
    return function, lambda: function.keywords.update(width=5)


def container(patch):
    widths = {"layers": [1, 3]}
    return lambda b, h, q, kv: q - kv < widths.get("layers")[-1], lambda: widths["layers"].append(5)


def class_attribute(patch):
    return Layer().near, lambda: patch.setattr(Layer, "width", 5)


def module(patch):
    layer = Layer()
    return layer, lambda: patch.setattr(layer, "width", 5)


def callable_object(patch):
    function = Callable()
    return function, lambda: patch.setattr(function, "width", 5)


def computed_tensor(patch):
    widths = torch.tensor([[1, 1]])
    return lambda b, h, q, kv: q - kv < widths[0].sum() + 1, lambda: widths.data.add_(1)


def shape(patch):
    table = torch.zeros(3)
    return lambda b, h, q, kv: q - kv < len(table), lambda: table.resize_(5)


def item(patch):
    width = torch.tensor(3)
    return lambda b, h, q, kv: q - kv < int(width), lambda: width.numpy().fill(5)


def array(patch):
    widths = np.array([3])
    return lambda b, h, q, kv: q - kv < widths[0], lambda: widths.fill(5)


def by_name(patch):
    name = "width"
    return lambda b, h, q, kv: q - kv < getattr(SETTINGS.inner, name), attribute(patch)[1]


def passed_on(patch):
    return lambda b, h, q, kv: q - kv < (lambda x: x.inner.width)(SETTINGS), attribute(patch)[1]


DESCRIBED = [cell, nested_global, replaced_helper, attribute, default, partial, container, class_attribute, module]
DESCRIBED += [callable_object, computed_tensor, shape]


@pytest.mark.parametrize("case", [*DESCRIBED, item, array, by_name, passed_on])
def test_a_change_to_what_is_captured_is_seen(case, monkeypatch, traces):
    function, change = case(monkeypatch)
    assert width_of(function) == width_of(function) == 3
    assert len(traces) == (1 if case in DESCRIBED else 2)
    change()
    assert width_of(function) == 5


def test_a_new_closure_over_other_tensors_is_not_traced_again(traces):
    def same(left, right):
        return lambda b, h, q, kv: left[q] == right[kv]

    first, second = torch.arange(4), torch.arange(9)
    assert maskl.trace(same(first, second), "cpu").params["m1"] is second
    assert maskl.trace(same(second, first), "cpu").params["m1"] is first
    assert len(traces) == 1
    assert len(maskl.trace(same(first, first), "cpu").params) == 1
    assert "float" in maskl.trace(same(first, second.float()), "cpu").text


def test_equal_numbers_of_other_types_are_told_apart():
    def scaled(factor):
        return lambda b, h, q, kv: q * factor > kv

    assert len({maskl.trace(scaled(each), "cpu").text for each in (1, 1.0, True)}) == 3


def test_the_backward_of_a_function_on_a_captured_tensor_is_kept():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    table = torch.zeros(4, requires_grad=True)
    for _ in range(2):
        (bound,) = maskl.trace(lambda s, b, h, q, kv: s + Doubled.apply(table)[kv], "cpu").params.values()
        assert torch.autograd.grad(bound.sum(), table)[0].tolist() == [2] * 4
