"""Numbers that a capture holds as symbols. What code is compiled for must hold at every replay."""

import math
from typing import Any

import numpy as np

from hcq.api import work
from hcq.api.scalars import to_bits
from hcq.api.symbol import GUARD, unwrap
from hcq.compiler.signature import ParameterType
from hcq.encoding.expression import Expr, Operand, compared, require

_DOUBLE = ParameterType("float", 8)
_DEPTH = 8  # a captured loop makes deep trees


def plain(value: Any) -> Any:
    """A symbol as its expression, and a numpy scalar as a Python number."""
    value = unwrap(value)
    return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value


def present(value: Any) -> Any:
    """In the call that is being captured; a replay may have another."""
    if not isinstance(value := plain(value), Expr):
        return value
    assert work.current.capture is not None
    return work.current.capture.evaluate(value)


def guard(condition: Operand, what: str, advice: str) -> None:
    """A jitted function is traced again for a call that breaks it, and a bare graph refuses that call."""
    work.check(require(condition, f"{what} {GUARD}; {advice}"))


def pinned(value: Any, what: str) -> Any:
    """The value to compile for."""
    if not isinstance(value := plain(value), Expr):
        return value
    number = present(value)
    pair = (to_bits(each, _DOUBLE, what) if value.is_float else each for each in (value, number))
    guard(compared("eq", *pair), what, f"it was compiled for {number}, and hcq.jit would capture it again")
    return number


def allow_comparisons() -> None:
    """For heuristics and pruning, which are written for numbers. Each comparison becomes a guard."""
    if capture := work.capturing():
        capture.ask_types()
        capture.has_told_types = True


def common_factor(value: Any, most: int, depth: int = _DEPTH) -> int:
    """The largest divisor of `most` that an integer is known to be a multiple of."""
    if not isinstance(value, Expr):
        return math.gcd(value, most)
    if not depth or value.op not in ("mul", "add", "sub", "min", "max"):
        return 1
    left, right = (common_factor(each, most, depth - 1) for each in value.operands)
    return math.gcd(left * right, most) if value.op == "mul" else math.gcd(left, right)
