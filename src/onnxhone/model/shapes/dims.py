"""Sizes as integers, or as polynomials over symbols that each stand for an unknown size of zero or more."""

import math
from collections.abc import Hashable, Iterable
from itertools import count

Monomial = tuple[str, ...]
Terms = dict[Monomial, int]

_MAX_TERMS = 32


class Expr:
    """A polynomial with at least one symbol. Two are equal only if they are equal at every size."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms, self._hash = terms, hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: "Dim") -> "Dim":
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _from_terms(terms)

    def __mul__(self, other: "Dim") -> "Dim":
        if other == 1:
            return self
        terms: Terms = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                monomial = tuple(sorted(left + right))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return _from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other

    def __repr__(self) -> str:
        parts = []
        for monomial, factor in sorted(self.terms.items(), key=lambda term: (not term[0], term)):
            parts.append("*".join(monomial if factor == 1 and monomial else (str(factor), *monomial)))
        return " + ".join(parts).replace("+ -", "- ")


Dim = int | Expr
Dims = tuple[Dim, ...]


def _terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Expr) else {(): dim}


def _from_terms(terms: Terms) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if len(terms) > _MAX_TERMS or any(len(monomial) > _MAX_TERMS for monomial in terms):
        raise OverflowError("the size is too involved to follow")
    return Expr(terms) if any(terms) else terms.get((), 0)


def symbol(name: str) -> Expr:
    return Expr({(name,): 1})


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def at_least(dim: Dim, bound: Dim) -> bool:
    """Whether dim >= bound at every size."""
    return all(factor >= 0 for factor in _terms(dim - bound).values())


def vanishes_with(dim: Dim, other: Dim) -> bool:
    """Whether `dim` is zero whenever `other` is."""
    if dim == other or at_least(other, 1):
        return True
    (monomial, *more) = _terms(other)
    return not more and bool(monomial) and all(set(monomial) <= set(term) for term in _terms(dim))


def quotient(dim: Dim, divisor: Dim) -> Dim | None:
    """dim / divisor, if that leaves no remainder at any size."""
    if divisor == 0:
        return None
    terms, (lead, scale) = _terms(dim), max(_terms(divisor).items(), key=_degree)
    result: Dim = 0
    for _ in range(_MAX_TERMS):
        if dim == 0:
            return result
        monomial, factor = max(terms.items(), key=_degree)
        rest = list(monomial)
        for name in lead:
            if name not in rest:
                return None
            rest.remove(name)
        if factor % scale:
            return None
        step = _from_terms({tuple(rest): factor // scale})
        result, dim = result + step, dim - step * divisor
        terms = _terms(dim)
    return None


def _degree(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return len(term[0]), term[0]


def static(dims: Iterable[Dim]) -> list[int] | None:
    """The sizes, if all are numbers."""
    sizes = list(dims)
    numbers = [size for size in sizes if isinstance(size, int)]
    return numbers if len(numbers) == len(sizes) else None


class Symbols:
    """Names the sizes that no polynomial describes. The same question gets the same symbol."""

    def __init__(self, taken: Iterable[str]) -> None:
        reserved = set(taken)
        self._names = (name for index in count() if (name := f"dim_{index}") not in reserved)
        self._known: dict[Hashable, Expr] = {}
        self._broadcast_of: dict[Dim, frozenset[Dim]] = {}
        self._capped: dict[Dim, Dim] = {}

    def fresh(self) -> Expr:
        return symbol(next(self._names))

    def named(self, *question: Hashable) -> Expr:
        if question not in self._known:
            self._known[question] = self.fresh()
        return self._known[question]

    def floor_divide(self, dim: Dim, divisor: int) -> Dim:
        """dim // divisor, for a positive divisor."""
        if isinstance(dim, int):
            return dim // divisor
        whole = _from_terms({monomial: factor // divisor for monomial, factor in dim.terms.items()})
        rest = dim - whole * divisor
        if isinstance(rest, int):
            return whole
        common = math.gcd(divisor, *rest.terms.values())
        return whole + self.named("floor", quotient(rest, common), divisor // common)

    def minimum(self, a: Dim, b: Dim) -> Dim:
        """The smaller of two sizes, neither of which is negative."""
        if at_least(a, b) or self._capped.get(b) == a:
            return b
        if at_least(b, a) or self._capped.get(a) == b:
            return a
        least = self.named("min", frozenset((a, b)))
        if isinstance(a, int) or isinstance(b, int):
            self._capped[least] = b if isinstance(a, int) else a
        return least

    def not_negative(self, dim: Dim) -> Dim:
        return dim if at_least(dim, 0) else 0 if at_least(0, dim) else self.named("clamp", dim)

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        if a == b or b == 1:
            return a
        if a == 1 or isinstance(b, int):
            return b
        if isinstance(a, int):
            return a
        parts = self._broadcast_of.get(a, frozenset([a])) | self._broadcast_of.get(b, frozenset([b]))
        # min(n, 512) is 1 only if n is, so it never decides the result.
        parts = frozenset(part for part in parts if self._capped.get(part) not in parts)
        if len(parts) == 1:
            return next(iter(parts))
        result = self.named("broadcast", parts)
        self._broadcast_of[result] = parts
        return result

    def is_broadcast_from(self, dim: Dim, part: Dim) -> bool:
        """Whether `dim` equals `part` unless that is 1."""
        return self._broadcast_of.get(part, frozenset([part])) <= self._broadcast_of.get(dim, frozenset([dim]))

    def broadcast_shapes(self, *shapes: Dims) -> Dims:
        result = shapes[0]
        for shape in shapes[1:]:
            if shape and shape != result:
                gap = len(result) - len(shape)
                result = tuple(map(self.broadcast, (1,) * -gap + result, (1,) * gap + shape))
        return result
