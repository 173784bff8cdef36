"""A trace with other things in place of its parameters: another capture's stand-ins."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from hcq.api import work
from hcq.api.buffer import Buffer
from hcq.api.nodes import Disjoint, uses
from hcq.api.symbol import unwrap, wrap
from hcq.api.view import Placeholder, View
from hcq.encoding.expression import Expr, Slot, to_float, unvisited
from hcq.encoding.limits import limits
from hcq.errors import UsageError
from hcq.graph.tracing.arguments import Flat, to_number
from hcq.graph.tracing.containers import map_leaves
from hcq.graph.tracing.trace import RECEIVER, GraphParameter, Trace
from hcq.graph.tracing.tracer import Tracer


class Substitution:
    def __init__(self, number: Callable[[Expr], Any], allocate: Callable[[Placeholder], View]) -> None:
        """`allocate` gives the memory for a placeholder that is no argument."""
        self._number = number
        self._allocate = allocate
        self._roots: dict[object, View] = {}
        self._views: dict[View, View] = {}
        self._buffers: dict[View, Buffer] = {}

    def bind(self, parameter: View, argument: Buffer) -> None:
        self._roots[parameter.root] = self._views[parameter] = argument._view
        self._buffers[parameter] = argument

    def __call__(self, operand: Any) -> Any:
        if isinstance(operand, Expr):
            return self._number(operand)
        if type(operand) is not View:
            return operand
        if operand not in self._views:
            self._views[operand] = self._view(operand)
        return self._views[operand]

    def result(self, tree: Any, receiver: object) -> Any:
        """As the user gets it. An argument that is returned stays the caller's object."""

        def for_user(leaf: Any) -> Any:
            if type(leaf) is not View:
                return receiver if leaf is RECEIVER else wrap(self(leaf))
            if leaf not in self._buffers:
                self._buffers[leaf] = Buffer(_with_known_lengths(self(leaf)))
            return self._buffers[leaf]

        return map_leaves(for_user, tree)

    def _view(self, view: View) -> View:
        if view.is_concrete:
            return view
        root, offset, extent = view.root, self(view.offset), view.extent
        shape, strides = tuple(map(self, view.shape)), view.strides and tuple(map(self, view.strides))
        if not isinstance(root, Placeholder):
            return View(view.device, root, shape, view.dtype, offset, extent, strides)
        if root not in self._roots:
            self._roots[root] = self._allocate(root)
        base = self._roots[root]
        start = base.offset
        extent = base.extent[extent.start : extent.stop] if isinstance(start, int) else base.extent
        return View(base.device, base.root, shape, view.dtype, start + offset, extent, strides)


def inline(trace: Trace, values: Sequence[Any]) -> Any:
    """Issue the trace's work into the capture in progress. `values` has an entry for each of its parameters."""
    capture = work.current.capture
    assert capture is not None
    numbers: dict[int, Expr] = {}
    substitute = Substitution(
        lambda expr: _rewrite(expr, numbers), lambda root: capture.allocate(root.device, root.nbytes, root.host)
    )
    for parameter, value in zip(trace.parameters, values, strict=True):
        if parameter.token.kind == "buffer":
            substitute.bind(parameter.value, value)
            for axis in parameter.token.dynamic_axes:
                length = value._view.shape[axis]
                numbers[id(parameter.value.shape[axis])] = (
                    length if isinstance(length, Expr) else Expr("identity", length)
                )
        elif parameter.token.kind == "static" and parameter.token.form and value != parameter.value:
            raise UsageError(
                f"{parameter.name} is {value}, but the graph of {trace.name} was captured for {parameter.value}"
            )
        elif parameter.token.is_number:
            numbers[id(parameter.value)] = _as_expr(unwrap(value), parameter)
            if parameter.token.form is not None:
                capture.ask_types()

    for check in trace.checks:
        capture.check(substitute(check))
    for first, second, message, or_equal in trace.disjoint:
        capture.require_disjoint(Disjoint(substitute(first), substitute(second), message, or_equal))
    for node in trace.nodes:
        if any(view.root.freed and not isinstance(view.root, Placeholder) for view, _ in uses(node)):
            raise UsageError(f"a buffer in the closure of {trace.name} has been freed")
        capture.add(node.map_operands(substitute))
    return substitute.result(trace.result, values[1] if len(values) > 1 else None)


def specialize(trace: Trace, flat: Flat) -> Trace:
    """The same work, for a call of another form."""
    tracer = Tracer(trace.name)
    return tracer.run(lambda *_, **__: inline(trace, tracer.stand_ins), flat)


def _with_known_lengths(view: View) -> View:
    """A dynamic graph that is given fixed shapes returns fixed shapes."""
    if type(view.nbytes) is int:
        return view
    pairs = zip(view.shape, map(limits, view.shape), strict=True)
    shape = tuple(int(low) if 0 <= low == high else length for length, (low, high) in pairs)
    return view.reinterpret(shape, view.dtype, 0, view.strides)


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
