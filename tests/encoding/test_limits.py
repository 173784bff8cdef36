"""Memory is planned by these limits, so no call that is accepted may leave them."""

import itertools
import operator
import random

import pytest

from hcq.encoding.expression import Expr, Length, Slot
from hcq.encoding.limits import limits


def refuse_unless(condition):
    if not condition:
        raise ValueError


OPERATIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "rshift", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "min": min,
    "max": max,
    "less": lambda a, b: int(a < b),
    "lshift": lambda a, b: refuse_unless(b < 127) or a << b,
    "pow": lambda a, b: refuse_unless(0 <= b < 127) or a**b,
    "where": lambda a, b, c: b if a else c,
    "bounded": lambda a, b, c: refuse_unless(b <= a <= c) or a,
}
INPUTS = Length("n", 5), Length("m", 3), Slot("k")


def random_expression(choices, depth):
    if not depth or choices.random() < 0.2:
        return choices.choice([*INPUTS, *INPUTS, choices.randint(-4, 9), 1 << 100])
    op = choices.choice(list(OPERATIONS))
    return Expr(op, *(random_expression(choices, depth - 1) for _ in range(3 if op in ("where", "bounded") else 2)))


def value_of(number, inputs):
    if not isinstance(number, Expr):
        return number
    if number.op == "input":
        return inputs[number.what]
    value = OPERATIONS[number.op](*(value_of(each, inputs) for each in number.operands))
    refuse_unless(abs(value) < 1 << 127)
    return value


def test_values_stay_within_their_limits():
    choices, bounded = random.Random(0), 0
    for _ in range(500):
        number = random_expression(choices, 3)
        low, high = limits(number)
        bounded += high - low < 1000
        for values in itertools.product((0, 1, 2, 5), (0, 1, 3), (-(1 << 63), -7, 0, 2, 1 << 40)):
            try:
                value = value_of(number, dict(zip("nmk", values, strict=True)))
            except (ValueError, ZeroDivisionError):
                continue
            assert low <= value <= high
    assert bounded > 200


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda n, m: n * m + 1, (1, 16)),
        (lambda n, m: -(-n // 2), (0, 3)),
        (lambda n, m: n * 7 * m // n, (0, 21)),
        (lambda n, m: n * 8 // (n * 2), (4, 4)),
        (lambda n, m: (n + 3) & ~3, (0, 8)),
        (lambda n, m: n**2 << m, (0, 200)),
        (lambda n, m: abs(n - 4), (-1, 4)),
    ],
)
def test_common_expressions_have_close_limits(make, expected):
    assert limits(make(*INPUTS[:2])) == expected
