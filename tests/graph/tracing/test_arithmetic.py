"""Arithmetic on captured numbers gives Python's result, or is refused."""

import itertools
import math
import operator
import random
import struct

import numpy as np
import pytest

import hcq

INTEGERS = [0, 1, -1, 2, -3, 7, 64, 255, 2**31, -(2**31) - 1, 2**53 + 1, 2**63 - 1, -(2**63), 2**64 - 1]
FLOATS = [0.0, -0.0, 0.1, -2.5, 3.0, 1e-320, 1e308, -1e17, math.inf, -math.inf, math.nan]
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod"]
BITWISE = ["and_", "or_", "xor", "lshift", "rshift"]


def exactly(number):
    return "nan" if number != number else (type(number), struct.pack("d", number) if type(number) is float else number)


def outcome(function, *args):
    try:
        result = function(*args)
    except (ArithmeticError, ValueError):  # among them hcq.UsageError
        return "refused"
    fits = type(result) is float or (type(result) is int and -(2**127) < result < 2**127)
    return exactly(result) if fits else "refused"


@pytest.mark.parametrize("name", [*ARITHMETIC, *BITWISE, "pow"])
def test_an_operator_agrees_with_python(name):
    function = getattr(operator, name)
    values = INTEGERS if name in BITWISE else INTEGERS + FLOATS
    both = hcq.jit(lambda a, b: function(a, b))
    for b in values:
        right, left = hcq.jit(lambda a, b=b: function(a, b)), hcq.jit(lambda a, b=b: function(b, a))
        for a in values:
            for jitted, args, operands in [(both, (a, b), (a, b)), (right, (a,), (a, b)), (left, (a,), (b, a))]:
                if name in ("pow", "lshift") and type(operands[1]) is int and operands[1] > 300:
                    continue  # Python would compute for hours
                expected = outcome(function, *operands)
                if name == "pow" and type(operands[0]) is type(operands[1]) is int and operands[1] < 0:
                    expected = "refused"  # the result's type would depend on a value
                assert outcome(jitted, *args) == expected, operands


@pytest.mark.parametrize("function", [operator.neg, operator.pos, abs, lambda a: divmod(a, 7)[0], lambda a: a * True])
def test_a_function_of_one_number_agrees_with_python(function):
    jitted = hcq.jit(lambda a: function(a))
    assert [outcome(jitted, a) for a in INTEGERS + FLOATS] == [outcome(function, a) for a in INTEGERS + FLOATS]


def test_inverting_agrees_with_python():
    invert = hcq.jit(lambda a: ~a)
    assert [invert(a) for a in INTEGERS] == [~a for a in INTEGERS]
    with pytest.raises(hcq.UsageError, match="bit operations need integers"):
        invert(1.0)


def test_random_formulas_agree_with_python():
    for seed in range(150):
        pick = random.Random(seed)
        steps = [(pick.choice(ARITHMETIC), pick.randrange(3 + k), pick.randrange(3 + k)) for k in range(5)]

        def formula(a, b, steps=steps, constant=pick.choice([3, -8, 0.75])):  # noqa: B008
            values = [a, b, constant]
            for name, left, right in steps:
                values.append(getattr(operator, name)(values[left], values[right]))
            return values

        jitted = hcq.jit(formula)
        for a, b in itertools.product([-7, 5, 0], [3, -1.5]):
            try:
                expected = list(map(exactly, formula(a, b)))
            except ZeroDivisionError:
                with pytest.raises((hcq.UsageError, ZeroDivisionError), match=r"by zero|modulo"):
                    jitted(a, b)
            else:
                assert list(map(exactly, jitted(a, b))) == expected, (seed, a, b)


def test_numpy_scalars_compute_as_python_numbers():
    graph = hcq.capture(lambda n, a: (np.int8(100) + n, np.float32(0.5) * a), np.uint8(1), np.float32(1))
    assert list(map(exactly, graph(np.uint8(200), np.float32(0.1)))) == [exactly(300), exactly(0.05000000074505806)]


def test_a_long_loop_of_arithmetic_needs_no_recursion():
    def mixed(n):
        for _ in range(3000):
            n = (n * 31 + 7) % 1009
        return n

    graph = hcq.capture(mixed, 0)
    assert graph(5) == hcq.capture(graph, 0)(5) == mixed(5)
