"""Passes over vectors, written as text such as "x += a*p; r -= a*q; r.r".

Each becomes one kernel. Its statements run in order on every element, each in the widest
precision of its fields. `u.v` is the sum of conj(u) v, in double precision.
"""

import functools
import re
from typing import NamedTuple

_STATEMENT = re.compile(r"(\w+) ([-+]?)= (.+)")
_TERM = re.compile(r"([-+]?) ?(?:(\w+)\*)?([a-z]\w*)")


class Term(NamedTuple):
    sign: int
    coefficient: str | None
    field: str


class Statement(NamedTuple):
    target: str
    terms: tuple[Term, ...]

    @property
    def fields(self) -> list[str]:
        return [self.target, *(term.field for term in self.terms)]


class Formula(NamedTuple):
    statements: tuple[Statement, ...]
    products: tuple[tuple[str, str], ...]
    fields: tuple[str, ...]
    read: tuple[str, ...]
    """Those whose earlier values matter."""
    coefficients: tuple[str, ...]

    @property
    def written(self) -> list[str]:
        return list(dict.fromkeys(each.target for each in self.statements))


@functools.cache
def parse(text: str) -> Formula:
    statements, products = list[Statement](), list[tuple[str, str]]()
    for part in text.split("; "):
        if match := _STATEMENT.fullmatch(part):
            target, change, rest = match.groups()
            terms = [
                Term(-1 if (sign == "-") != (change == "-") else 1, coefficient or None, field)
                for sign, coefficient, field in _TERM.findall(rest)
            ]
            statements.append(Statement(target, (*[Term(1, None, target)] * bool(change), *terms)))
        else:
            left, right = part.split(".")
            products.append((left, right))
    is_read: dict[str, bool] = {}
    for statement in statements:
        for term in statement.terms:
            is_read.setdefault(term.field, True)
        is_read.setdefault(statement.target, False)
    for pair in products:
        is_read |= {name: True for name in pair if name not in is_read}
    named = (term.coefficient for each in statements for term in each.terms if term.coefficient)
    read = tuple(name for name in is_read if is_read[name])
    return Formula(
        tuple(statements), tuple(products), tuple(is_read), read, tuple(dict.fromkeys(named))
    )
