"""A trace with other things in place of its arguments: for inlining it, and for building its result."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from hcq.api import work
from hcq.api.buffer import Buffer, Placeholder
from hcq.encoding.expression import Expr, Slot, to_float, unvisited
from hcq.graph.tracing.arguments import to_number
from hcq.graph.tracing.containers import map_leaves
from hcq.graph.tracing.trace import RECEIVER, GraphParameter, Trace


class Substitution:
    def __init__(self, number: Callable[[Expr], Any], allocate: Callable[[Placeholder], Buffer]) -> None:
        """`allocate` gives the memory for a placeholder that is no argument."""
        self._number = number
        self._allocate = allocate
        self._roots: dict[object, Buffer] = {}
        self._buffers: dict[Buffer, Buffer] = {}

    def bind(self, parameter: Buffer, actual: Buffer) -> None:
        self._roots[parameter._root] = self._buffers[parameter] = actual

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Expr):
            return self._number(value)
        if not isinstance(value, Buffer):
            return value
        if value not in self._buffers:
            self._buffers[value] = self._view(value)
        return self._buffers[value]

    def _view(self, view: Buffer) -> Buffer:
        root, offset, extent = view._root, self(view._offset), view._extent
        shape = tuple(map(self, view.shape))
        if not isinstance(root, Placeholder):
            is_constant = isinstance(view._offset, int) and isinstance(view.nbytes, int)
            return view if is_constant else Buffer(view.device, root, shape, view.dtype, offset, extent)
        if root not in self._roots:
            self._roots[root] = self._allocate(root)
        base = self._roots[root]
        start = base._offset
        extent = range(start + extent.start, start + extent.stop) if isinstance(start, int) else base._extent
        return Buffer(base.device, base._root, shape, view.dtype, start + offset, extent)


def inline(trace: Trace, values: Sequence[Any], recorder: work.Recorder) -> Any:
    """Issue the trace's work into another capture. `values` has an entry for each of its parameters."""
    numbers: dict[int, Expr] = {}
    substitute = Substitution(
        lambda expr: _rewrite(expr, numbers), lambda root: root.device.empty(root.nbytes, host=root.host)
    )
    for parameter, value in zip(trace.parameters, values, strict=True):
        if parameter.token.kind == "buffer":
            substitute.bind(parameter.value, value)
        elif parameter.token.kind in ("int", "float"):
            numbers[id(parameter.value)] = _as_expr(value, parameter)

    for check in trace.checks:
        recorder.check(substitute(check))
    for first, second, message, or_equal in trace.disjoint:
        recorder.require_disjoint(substitute(first), substitute(second), message, or_equal=or_equal)
    for index, node in enumerate(trace.nodes):
        fields: list[Any] = [
            tuple(map(substitute, field)) if isinstance(field, tuple) else substitute(field) for field in node
        ]
        inlined = type(node)(*fields)
        for buffer, _ in trace.uses(index, inlined):
            if not isinstance(buffer._root, Placeholder):
                buffer._check(f"a buffer in the closure of {trace.name}")
        recorder.add(inlined)
    return map_leaves(lambda leaf: values[1] if leaf is RECEIVER else substitute(leaf), trace.result)


def _as_expr(value: Any, parameter: GraphParameter) -> Expr:
    """A constant stays an expression, so that the trace's own checks come before anything is encoded from it."""
    is_float = parameter.value.is_float
    if not isinstance(value, Expr):
        return Expr("identity", to_number(value, parameter.token, parameter.name), is_float=is_float)
    if isinstance(value, Slot) and parameter.value.needs_numpy_type:
        value.needs_numpy_type = True
    return cast(Expr, to_float(value)) if is_float else value


def _rewrite(expr: Expr, done: dict[int, Expr]) -> Expr:
    for node in unvisited(expr, done):
        operands = [done[id(each)] if isinstance(each, Expr) else each for each in node.operands]
        done[id(node)] = Expr(node.op, *operands, is_float=node.is_float, what=node.what)
    return done[id(expr)]
