"""Gives a value the gradient that a backward formula states, in place of the one that its own terms have."""

from collections.abc import Sequence

from maskl._trace import terms
from maskl._trace.reductions import fold
from maskl._trace.terms import DOUBLE, FLOAT, Term, make
from maskl._trace.values import Index, Value, indices

_LINEAR_IN_ALL = (terms.ADD, terms.SUBTRACT, terms.NEGATE, terms.DETACH, "{0}", *terms.CONVERSIONS.values())


def with_slopes(value: Value, slopes: Sequence[tuple[Value, Value]]) -> Value:
    """`slopes` pairs each input with the derivative by it: of a single value, or else of an elementwise operation."""
    dtype = DOUBLE if value.dtype == DOUBLE else FLOAT

    def element(index: Index) -> Term:
        products = []
        for operand, slope in slopes:
            for place in indices(slope.shape) if value.is_single else [index]:
                factors = terms.detach(slope.broadcast_at(place)), operand.broadcast_at(place)
                products.append(make(terms.MULTIPLY, dtype, *[terms.cast(each, dtype) for each in factors]))
        return terms.with_gradient(value.at(index), fold(terms.ADD, dtype, products, 0))

    return Value(value.shape, value.dtype, element)


def is_linear(root: Term, variable: Term) -> bool:
    """Whether the term is the variable times something that does not depend on it, which may be 0."""
    depends: set[Term] = set()
    linear: set[Term] = set()
    for term in terms.post_order(root):
        operands = term.operands
        if term is variable or any(each in depends for each in operands):
            depends.add(term)
        if term is variable:
            holds = True
        elif term.template in _LINEAR_IN_ALL:
            holds = all(each in linear for each in operands)
        elif term.template == terms.MULTIPLY:
            holds = any(x in linear and y not in depends for x, y in (operands, operands[::-1]))
        elif term.template == terms.DIVIDE:
            holds = operands[0] in linear and operands[1] not in depends
        elif term.template == terms.CHOOSE:
            holds = operands[0] not in depends and operands[1] in linear and operands[2] in linear
        else:
            holds = term.template in ("0", "0.0") or (type(term.bound) is float and not term.bound)
        if holds:
            linear.add(term)
    return root in linear
