"""Answers to questions about symbolic lengths, such as whether one is 1.

torch answers for the example, and notes a guard. Its operators ask this one all the time, so no trace would serve a
batch of one. `torch.export` drops such guards whoever has asked, and can then be wrong. Here the function's own stay.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import sympy

from hcq.interop.torch import _private


class Questions:
    def __init__(self) -> None:
        self._function_asks = False

    @contextlib.contextmanager
    def from_function(self, is_asking: bool = True) -> Iterator[None]:
        before, self._function_asks = self._function_asks, is_asking
        try:
            yield
        finally:
            self._function_asks = before

    def answer(self, question: Any, example: Mapping[Any, Any]) -> Any:
        """None leaves it to torch."""
        if self._function_asks or not getattr(question, "is_Relational", False):
            return None
        test = question.canonical
        factor, length = test.lhs.as_coeff_Mul()  # as in `16 * length != 16`, of two strides
        if test.rhs != factor or not length.free_symbols <= example.keys() or length.xreplace(example) <= 1:
            return None
        # An operator asks this to choose strides, or to broadcast, and its general way is right for 1 too.
        # Before Inductor, `length > 1` may check an index.
        if test.rel_op in ("==", "!=") or (test.rel_op in (">", "<=") and _private.is_in_inductor()):
            return sympy.S(test.rel_op in ("!=", ">"))
        return None
