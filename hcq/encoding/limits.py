"""The least and the most that an integer expression can be, by interval arithmetic."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from hcq.encoding.expression import Expr, Length, Number, same, unvisited

_BITS = 128  # of the evaluator's integers
_MAX_FACTORS = 64


class Limits(NamedTuple):
    """Both are included. Each is an integer, or an infinity where nothing is known."""

    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


_ANY = Limits(-math.inf, math.inf)


def limits(value: Number) -> Limits:
    """They hold in every call that is not refused, and need not be reached."""
    known: dict[int, Limits] = {}

    def of(operand: Number) -> Limits:
        return known[id(operand)] if isinstance(operand, Expr) else Limits(operand, operand)

    for node in unvisited(value, known) if isinstance(value, Expr) else ():
        low, high = _derive(node, of)
        known[id(node)] = Limits(
            low if abs(low) < 1 << _BITS else -math.inf, high if abs(high) < 1 << _BITS else math.inf
        )
    return of(value)


def follows_lengths(value: Expr) -> bool:
    """Whether it is computed from the length of a dynamic axis."""
    seen: dict[int, Expr] = {}
    for node in unvisited(value, seen):
        seen[id(node)] = node
    return any(type(node) is Length for node in seen.values())


def _derive(node: Expr, of: Callable[[Number], Limits]) -> Limits:
    if type(node) is Length:
        return Limits(0, node.most)
    if node.is_float or node.op not in _RULES:
        return _ANY
    if node.op == "floordiv":
        sides = _cancel(*node.operands)
        return _divide(*(functools.reduce(_multiply, map(of, factors), Limits(1, 1)) for factors in sides))
    return _RULES[node.op](*map(of, node.operands))


def _cancel(dividend: Number, divisor: Number) -> tuple[list[Number], list[Number]]:
    """The factors of each that the other lacks. For the -1 of a reshape they have most in common."""
    above, below = _factors(dividend), []
    for factor in _factors(divisor):
        place = next((place for place, each in enumerate(above) if same(each, factor)), None)
        if place is None:
            below.append(factor)
        else:
            del above[place]
    return above, below


def _factors(value: Number) -> list[Number]:
    factors: list[Number] = []
    pending = [value]
    while pending:
        each = pending.pop()
        if isinstance(each, Expr) and each.op == "mul" and len(factors) + len(pending) < _MAX_FACTORS:
            pending += each.operands
        else:
            factors.append(each)
    return factors


def _at_corners(function: Callable[[float, float], float], left: Limits, right: Limits) -> Limits:
    """For a function that is monotonic in each operand."""
    values = [function(one, other) for one in left for other in right]
    return Limits(min(values), max(values))


def _multiply(left: Limits, right: Limits) -> Limits:
    product = _at_corners(lambda one, other: one * other if one and other else 0, left, right)
    return product if all(abs(each) < 1 << 2 * _BITS or abs(each) == math.inf for each in product) else _ANY


def _divide(left: Limits, right: Limits) -> Limits:
    """A divisor of zero is refused."""
    if right.low >= 0:
        right = Limits(max(right.low, 1), max(right.high, 1))
    elif right.high >= 0:
        return Limits(-left.magnitude, left.magnitude)
    return _at_corners(_quotient, left, right)


def _quotient(left: float, right: float) -> float:
    if math.isinf(left):
        return left if right > 0 else -left
    return int(left // right)


def _remainder(left: Limits, right: Limits) -> Limits:
    if left.low == left.high and right.low == right.high != 0:
        return Limits(left.low % right.low, left.low % right.low)
    high = max(right.high - 1, 0)
    return Limits(min(right.low + 1, 0), min(high, left.high) if left.low >= 0 else high)


def _power(base: Limits, exponent: Limits) -> Limits:
    """A negative exponent is refused."""
    if base.low < 0 or exponent.high < 0:
        return _ANY
    return _at_corners(_raised, base, Limits(max(exponent.low, 0), exponent.high))


def _raised(base: float, exponent: float) -> float:
    if not exponent or base < 2:
        return base if exponent else 1
    return base**exponent if exponent * math.log2(base) < _BITS else math.inf


def _shifted_one(count: Limits) -> Limits:
    """A negative count is refused."""
    low, high = (max(each, 0) for each in count)
    return Limits(1 << int(min(low, _BITS)), 1 << int(high) if high < _BITS else math.inf)


def _and(left: Limits, right: Limits) -> Limits:
    """A mask alone is no bound: that is how numpy's integers wrap, and nobody means to allocate their whole range."""
    if math.inf in (left.magnitude, right.magnitude):
        return _ANY
    masks = [each.high for each in (left, right) if each.low >= 0]
    return Limits(0, min(masks)) if masks else _bitwise(left, right)


def _bitwise(left: Limits, right: Limits) -> Limits:
    magnitude = max(left.magnitude, right.magnitude)
    if math.isinf(magnitude):
        return _ANY
    power = 1 << int(magnitude).bit_length()
    return Limits(0 if min(left.low, right.low) >= 0 else -power, power - 1)


def _where(condition: Limits, chosen: Limits, otherwise: Limits) -> Limits:
    if condition.low > 0 or not condition.magnitude:
        return chosen if condition.low else otherwise
    return Limits(min(chosen.low, otherwise.low), max(chosen.high, otherwise.high))


def _bounded(value: Limits, low: Limits, high: Limits) -> Limits:
    both = Limits(max(value.low, low.low), min(value.high, high.high))
    return both if both.low <= both.high else value  # or else every call is refused


_RULES: dict[str, Callable[..., Limits]] = {
    "identity": lambda value: value,
    "add": lambda left, right: Limits(left.low + right.low, left.high + right.high),
    "sub": lambda left, right: Limits(left.low - right.high, left.high - right.low),
    "mul": _multiply,
    "floordiv": _divide,
    "mod": _remainder,
    "pow": _power,
    "lshift": lambda left, right: _multiply(left, _shifted_one(right)),
    "rshift": lambda left, right: _divide(left, _shifted_one(right)),
    "and": _and,
    "or": _bitwise,
    "xor": _bitwise,
    "min": lambda left, right: _at_corners(min, left, right),
    "max": lambda left, right: _at_corners(max, left, right),
    "less": lambda left, right: Limits(int(left.high < right.low), int(left.low < right.high)),
    "where": _where,
    "bounded": _bounded,
}
