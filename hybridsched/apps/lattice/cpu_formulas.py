"""Writes the cores' kernel for a formula.

Its job has the address of the shares' sums, those of the fields, and the coefficients.
"""

from collections.abc import Sequence

from hybridsched.apps.lattice.formulas import Formula, Statement
from hybridsched.toolkit import CpuKernel, Function, Lanes

ELEMENTS = 8


def render(formula: Formula, itemsizes: Sequence[int]) -> Function:
    code, first = Function(), CpuKernel.FIRST_FIELD
    sizes = dict(zip(formula.fields, itemsizes))
    lanes = {size: Lanes(code, size, 2, ELEMENTS) for size in (8, 16)}
    bases = {name: code.field(first + 1 + i) for i, name in enumerate(formula.fields)}
    wide, reals = lanes[16], 8 * (first + 1 + len(bases))
    parts = {
        name: [code.load("double", "%job", reals + 16 * i + 8 * part) for part in range(2)]
        for i, name in enumerate(formula.coefficients)
    }
    factors = {
        (name, size, sign): [
            each.multiply(each.repeat(real), each.constant(lambda _: sign)),  # noqa: B023
            each.multiply(each.repeat(imaginary), _alternating(each, -sign)),
        ]
        for name, (real, imaginary) in parts.items()
        for size, each in lanes.items()
        for sign in (1, -1)
    }

    def value_of(statement: Statement, values: dict[str, str]) -> str:
        size = max(sizes[name] for name in statement.fields)
        own, total = lanes[size], "zeroinitializer"
        for sign, coefficient, name in statement.terms:
            value = own.convert(values[name], lanes[sizes[name]])
            if coefficient is None:
                total = own.multiply_add(value, own.constant(lambda _: sign), total)  # noqa: B023
            else:
                real, imaginary = factors[coefficient, size, sign]
                total = own.multiply_add(value, real, total)
                total = own.multiply_add(own.shuffle(value, lambda i: i ^ 1), imaginary, total)
        return lanes[sizes[statement.target]].convert(total, own)

    with code.shares() as (start, stop):
        sums = [wide.zeros() for _ in formula.products]
        with code.steps(start, stop) as index:
            places = {x: code.add(bases[x], index, ELEMENTS * sizes[x]) for x in bases}
            values = {x: lanes[sizes[x]].load(places[x]) for x in formula.read}
            for statement in formula.statements:
                values[statement.target] = value_of(statement, values)
            for name in formula.written:
                lanes[sizes[name]].store(values[name], places[name])
            for pair, totals in zip(formula.products, sums):
                u, v = (wide.convert(values[x], lanes[sizes[x]]) for x in pair)
                swapped = [wide.shuffle(v, lambda i: i ^ 1)] * (pair[0] != pair[1])
                wide.accumulate(totals, u, [v, *swapped])
        share = code.integer("udiv", start, code.field(1))
        place = code.add(code.field(first), share, 16 * len(sums))
        for i, (real, crossed) in enumerate(sums):
            imaginary = wide.multiply(code.get(crossed), _alternating(wide, 1))
            code.store("double", wide.total(code.get(real)), place, 16 * i)
            code.store("double", wide.total(imaginary), place, 16 * i + 8)
    return code


def _alternating(lanes: Lanes, first: int) -> str:
    return lanes.constant(lambda i: -first if i % 2 else first)
