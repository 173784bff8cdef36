"""Building what a captured function returned, for one call's arguments and fresh outputs."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

from hcq.buffer import Buffer
from hcq.executable import Executable, Linker, slot_values
from hcq.expression import Expr
from hcq.graph.build import declare_arguments
from hcq.graph.containers import leaves, map_leaves
from hcq.graph.substitute import Substitution
from hcq.graph.trace import RECEIVER, Formal, Trace
from hcq.native import core
from hcq.runtime import Runtime

_SLOT_BYTES = 16


class Result:
    def __init__(self, runtime: Runtime, trace: Trace) -> None:
        self._tree = trace.result
        self._outputs = trace.outputs
        returned = [leaf for _, leaf in leaves(trace.result)]
        buffers = [leaf for leaf in returned if isinstance(leaf, Buffer)]
        roots = {buffer._root for buffer in buffers}
        self._arguments = [
            (formal.value, path)
            for formal, path in zip(trace.formals, _paths(trace.formals), strict=True)
            if formal.token.kind == "buffer" and formal.value._root in roots
        ]
        parts = [*returned, *(part for buffer in buffers for part in (buffer._offset, *buffer.shape))]
        self._evaluator: Executable | None = None
        self._slots: dict[int, int] = {}
        if symbolic := [part for part in parts if isinstance(part, Expr)]:
            linker = Linker(runtime, f"the result of {trace.name}")
            with linker.binder():
                declare_arguments(linker, trace, {}, {})
                self._slots = {id(expr): linker.slots.index(expr) for expr in (*trace.checks, *symbolic)}
            self._evaluator = linker.link(core.ORDERED)

        # What the native core can return by itself: a constant, or one of the arguments.
        self.native: tuple[Any, ...] = ()
        if self._tree is RECEIVER:
            self.native = (None, 0)
        elif not symbolic and not self._outputs and returned and returned[0] is self._tree:
            if not self._arguments:
                self.native = (self._tree,)
            elif self._arguments[0][0] is self._tree and len(self._arguments[0][1]) == 1:
                self.native = (None, *self._arguments[0][1])

    def build(self, args: tuple[Any, ...], outputs: Sequence[Buffer]) -> Any:
        values = b""
        if self._evaluator:
            evaluated = self._evaluator.evaluate(args, outputs)
            if not isinstance(evaluated, bytes):
                raise self._evaluator.error(evaluated)
            values = evaluated

        def number(expr: Expr) -> int | float:
            start = _SLOT_BYTES * self._slots[id(expr)]
            packed = values[start : start + _SLOT_BYTES]
            return float(struct.unpack_from("<d", packed)[0]) if expr.is_float else slot_values(packed)[0]

        substitute = Substitution(number, dict(zip(self._outputs, outputs, strict=True)).__getitem__)
        for formal, path in self._arguments:
            actual: Any = args
            for index in path:
                actual = actual[index]
            substitute.bind(formal, actual)
        return map_leaves(lambda leaf: args[0] if leaf is RECEIVER else substitute(leaf), self._tree)


def _paths(formals: Sequence[Formal]) -> Iterator[tuple[int, ...]]:
    """Where each formal is among the native arguments."""
    pending: list[tuple[int, ...]] = [()]
    for formal in formals:
        yield (path := pending.pop())
        skipped = formal.token.kind == "record"
        pending += [(*path, index + skipped) for index in reversed(range(formal.token.children))]
