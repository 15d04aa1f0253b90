"""Random functions, through the tracer and through eager torch. MASKL_TRACE_SEEDS=500 makes a longer sweep."""

import os
import random
import re

import pytest
import torch
import torch.nn.functional as F
from traced import LENGTH, assert_mask_is_torchs, assert_score_is_torchs, on_whole_tensors

SEEDS = range(int(os.environ.get("MASKL_TRACE_SEEDS", 6)))
NUMBERS = ["0", "1", "2", "-3", "True", "0.5", "-1.25", "width", "frame"]
TYPES = ["bool", "int", "float", "torch.uint8", "torch.int8", "torch.int32", "torch.float32", "torch.bfloat16"]

# x, y and z are tensors, n is a number and t a dtype. torch rounds these exactly, so their results can be compared.
EXACT = """
{x} + {y}; {x} - {y}; {x} * {y}; {x} + {n}; {n} - {x}; {x} * {n}; -{x}; {x}.abs(); {x}.sign(); {x} ** 2; {x} / 4
torch.add({x}, {y}, alpha=2); {x} // frame; {x} % frame; {x} // -3; {x} % width; {x}.fmod(2.5); {x}.fmod(-3)
{x} % ({y}.abs() + 1).clamp(1, 9); torch.div({x}, 3, rounding_mode="trunc"); {x}.floor(); {x}.round(); {x}.trunc()
{x} < {y}; {x} >= {n}; {x} == {y}; {x} != {n}; {x} & {y}; {x} | 5; {x} ^ {y}; ~{x}; {x} << 2; {x} >> 1
torch.logical_and({x}, {y}); torch.logical_xor({x}, {y}); {x}.logical_not(); {x}.clamp(-100, 100).abs().to({t})
torch.where({x} > 0, {y}, {z}); torch.where({x} > {y}, {n}, {z}); {x}.masked_fill({y} > 0, 2); {x}.relu()
torch.maximum({x}, {y}); torch.minimum({x}, {y}); {x}.clamp(min={n}); {x}.clamp(-1, 1); {x}.clamp({y}, {z})
{x}.clamp(max={y}); F.hardtanh({x}); F.leaky_relu({x}, 0.25); F.threshold({x}, 0.5, -1); F.hardshrink({x})
F.softshrink({x}); torch.fmax({x}, {y}); torch.lerp({x}, {y}, 0.25); torch.addcmul({x}, {y}, {z}); {x}.frac()
torch.full_like({x}, 3); {x}.new_ones({x}.shape) * {n}; {x}.detach(); frozen({x}) * {y}; in_place({x}, {y})
torch.stack([{x}, {y}, {z}], -1).amax(-1); torch.stack([{x}, {y}], -1).min(-1).values; {x}.isfinite()
(rows[q] * {x}.unsqueeze(-1)).sum(-1); (lists[kv] == {x}[..., None]).any(-1); reals[{x}.long() % 5 - 2]
"""
SMOOTH = """
{x}.tanh(); {x}.sigmoid(); {x}.erf(); {x}.sin() * {y}.cos(); {x}.atan(); {x}.tanh().tan(); {x}.tanh().expm1()
({x}.abs() + 1).log(); ({x}.abs() + 1).rsqrt(); {x}.abs().log1p(); ({x} * {x} + 1) ** {y}.tanh(); {x} / ({y}.abs() + 1)
F.gelu({x}); F.gelu({x}, approximate="tanh"); F.silu({x}); F.softplus({x}); F.softplus({x}, 2, 3); F.logsigmoid({x})
F.elu({x}); F.selu({x}); F.mish({x}); F.hardswish({x}); F.hardsigmoid({x}); F.softsign({x}); torch.logaddexp({x}, {y})
{x}.tanh().sinh(); {x}.asinh(); ({x}.tanh() / 2).acos(); ({x}.tanh() / 2).asin(); torch.atan2({x}, {y} + 0.125)
"""


def frozen(x):
    with torch.no_grad():
        return x * 2


def in_place(x, y):
    result = x.clone()
    alias = result.view(result.shape)
    alias.mul_(y)
    return result


class Program:
    """Statements that each add a value, of which only those are kept that torch accepts and whose results are small."""

    def __init__(self, seed, names):
        self.choose = random.Random(seed).choice
        torch.manual_seed(seed)
        whole = torch.randint(-6, 7, (8, LENGTH))
        self.learned = [(whole[0] / 4).requires_grad_(), (whole[1:4].T / 2).requires_grad_()]
        tables = {"reals": self.learned[0], "doubles": whole[4].double() / 2, "halves": (whole[5] * 1.3).bfloat16()}
        tables |= {"bytes": (whole[6] * 20).to(torch.uint8), "ints": whole[7].int(), "flags": whole[0] > 0}
        self.scope = {"torch": torch, "F": F, "frozen": frozen, "in_place": in_place, "width": 3, "frame": 1.6}
        self.scope |= {**tables, "rows": self.learned[1], "lists": whole[5:].T}
        self.names, self.lines = names, []
        b, h, q, kv = torch.meshgrid(*map(torch.arange, (2, 3, LENGTH, LENGTH)), indexing="ij")
        self.values = {"s": ((q + kv * 5) % 13 / 4 - 1.5).requires_grad_(), "b": b, "h": h, "q": q, "kv": kv}
        self.operands = [each for each in names if each != "b"]
        for table in tables:
            self.add(f"{table}[{self.choose(['q', 'kv'])}]")

    def add(self, expression):
        try:
            value = eval(expression, self.scope, self.values)
        except (RuntimeError, TypeError):
            return False
        if not value.double().abs().max() < 1000:
            return False
        name = f"v{len(self.lines)}"
        self.values[name] = value
        self.lines.append(f"{name} = {expression}")
        self.operands.append(name)
        return True

    def grow(self, templates, count, suffix=""):
        """Gives the new values' names."""
        choices, first = [each.strip() for each in templates.strip().replace("\n", ";").split(";")], len(self.operands)
        while len(self.operands) < first + count:
            tensors = {hole: self.choose(self.operands[: first if suffix else None]) + suffix for hole in "xyz"}
            self.add(self.choose(choices).format(n=self.choose(NUMBERS), t=self.choose(TYPES), **tensors))
        return self.operands[first:]

    def function(self, result):
        source = "\n    ".join([f"def mod({', '.join(self.names)}):", *self.lines, f"return {result}"])
        exec(source, self.scope)
        return self.scope["mod"], source


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_mask_keeps_the_pairs_that_torch_keeps(seed):
    program = Program(seed, ["b", "h", "q", "kv"])
    # One bit that depends on many bits of every value.
    digest = " + ".join(f"({name}.double() * 4096).long() % 8191" for name in program.grow(EXACT, 16))
    assert_mask_is_torchs(*program.function(f"({digest}) % 13 < 6"), evaluate=on_whole_tensors)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_score_has_torchs_values_and_gradients(seed):
    program = Program(seed, ["s", "b", "h", "q", "kv"])
    program.operands = [*[each for each in program.operands if program.values[each].dtype != torch.bfloat16], *"sss"]
    # torch rounds a 16-bit value's gradient too, and a kernel may fuse the arithmetic that a step function reads.
    exact = re.sub(r"\{x\} // (\w+|-3)", r'{x}.div(\1, rounding_mode="floor")', EXACT)  # torch's // has no derivative
    exact = exact.replace("frame", "1.5").replace("{t}", "torch.float64").replace("{n}", "0.5")
    names = program.grow(exact, 12) + program.grow(SMOOTH, 4, ".float()")
    function, source = program.function(" + ".join(f"{name}.float()" for name in names))
    assert_score_is_torchs(function, program.learned, source, 1e-3, on_whole_tensors)
