"""Gives a value the gradient that a backward formula states, in place of the one that its own terms have."""

from collections.abc import Sequence

from maskl._trace import terms
from maskl._trace.reductions import fold
from maskl._trace.terms import DOUBLE, FLOAT, Term, cannot_trace, make
from maskl._trace.values import Index, Value, indices

_LINEAR_IN_ALL = (terms.ADD, terms.SUBTRACT, terms.NEGATE, terms.DETACH, "{0}", *terms.CONVERSIONS.values())


def with_backward(
    value: Value, arriving: Term, shares: Sequence[tuple[Value, Value]], name: str | None = None
) -> Value:
    """`shares` pairs each input with what the formula makes for it of the `arriving` gradient, which is 1.

    The value is a single one, or else the result of an elementwise operation. A user's formula comes with its
    name; torch's own are known to be linear.
    """
    dtype = DOUBLE if value.dtype == DOUBLE else FLOAT

    def element(index: Index) -> Term:
        carriers = []
        for operand, share in shares:
            for place in indices(share.shape) if value.is_single else [index]:
                formula, x = share.broadcast_at(place), operand.broadcast_at(place)
                carrier = _substituted(formula, arriving, x)
                if carrier is None and name is not None:
                    raise cannot_trace(f"{name}, which is not linear in the gradient that it gets")
                carrier = carrier or make(terms.MULTIPLY, dtype, terms.detach(formula), x)
                carriers.append(terms.cast(carrier, dtype))
        return terms.with_gradient(value.at(index), fold(terms.ADD, dtype, carriers, 0))

    return Value(value.shape, value.dtype, element)


def _substituted(formula: Term, variable: Term, operand: Term) -> Term | None:
    """The formula with the operand for its variable, so that its slope is the formula's. None unless it is linear.

    A product of the operand and the slope would not do: where the formula chooses 0, it lets no infinity through.
    """
    depends: set[Term] = set()
    linear: dict[Term, Term] = {}
    for term in terms.post_order(formula):
        parts = term.operands
        if term is variable:
            linear[term] = terms.cast(operand, term.dtype)
        elif term.template in ("0", "0.0") or (type(term.bound) is float and not term.bound):
            linear[term] = term
        elif _keeps_linear(term, linear, depends):
            template = "{0}" if term.template == terms.DETACH else term.template
            linear[term] = make(template, term.dtype, *[linear[x] if x in depends else terms.detach(x) for x in parts])
        if term is variable or any(each in depends for each in parts):
            depends.add(term)
    return linear.get(formula)


def _keeps_linear(term: Term, linear: dict[Term, Term], depends: set[Term]) -> bool:
    parts = term.operands
    if term.template == terms.MULTIPLY:
        return any(x in linear and y not in depends for x, y in (parts, parts[::-1]))
    if term.template == terms.DIVIDE:
        return parts[0] in linear and parts[1] not in depends
    if term.template == terms.CHOOSE:
        return parts[0] not in depends and parts[1] in linear and parts[2] in linear
    return term.template in _LINEAR_IN_ALL and all(each in linear for each in parts)
