"""Running a function on symbolic arguments, to learn the work that it issues."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hcq.api import work
from hcq.api.buffer import Buffer, Placeholder
from hcq.api.device import Device
from hcq.api.transfer import as_bytes, host_bytes
from hcq.encoding.expression import Expr, Operand, Slot
from hcq.errors import UsageError
from hcq.graph.tracing.arguments import Flat, SymbolicCall, Token
from hcq.graph.tracing.containers import leaves, map_leaves
from hcq.graph.tracing.escapes import is_any_held, symbols_in
from hcq.graph.tracing.pointers import Pointers
from hcq.native import core
from hcq.runtime.runtime import Runtime

RECEIVER = object()  # stands for a method's object in its result, which must not keep that object alive


class GraphParameter(NamedTuple):
    """One node of a graph's arguments. `value` is the symbolic buffer or number for it, or its static value."""

    token: Token
    name: str
    value: Any


class Disjoint(NamedTuple):
    """Two buffers that must not overlap in any call; with `or_equal`, except by being the same bytes."""

    first: Buffer
    second: Buffer
    message: str
    or_equal: bool


@dataclass
class Trace:
    """All that a graph is: plain data, which the later passes only read."""

    name: str
    parameters: list[GraphParameter] = field(default_factory=list)
    nodes: list[work.Work] = field(default_factory=list)
    checks: list[Expr] = field(default_factory=list)
    disjoint: list[Disjoint] = field(default_factory=list)
    pointees: dict[int, list[Buffer]] = field(default_factory=dict)  # by node: what it is given by address
    result: Any = None  # with symbolic buffers and numbers in it
    runtime: Runtime | None = None

    @property
    def outputs(self) -> list[Placeholder]:
        """What the function allocates and returns."""
        roots = (leaf._root for _, leaf in leaves(self.result) if isinstance(leaf, Buffer))
        return [root for root in dict.fromkeys(roots) if isinstance(root, Placeholder) and not root.is_argument]

    @property
    def first_device(self) -> Device:
        first = self.nodes[0]
        return first.device if isinstance(first, work.LaunchWork) else first.dest.device

    def uses(self, index: int, node: work.Work) -> list[tuple[Buffer, bool]]:
        """The buffers of the node at `index`, or of a part of it, each with whether it may be written."""
        if isinstance(node, work.LaunchWork):
            arguments, given = node.arguments, []
            for position, writes in node.program.buffer_positions:
                if isinstance(value := arguments[position], Buffer):
                    given.append((value, writes))
            return given + [(buffer, True) for buffer in self.pointees[index]] if index in self.pointees else given
        return [(node.dest, True), (node.src, False)] if isinstance(node, work.CopyWork) else [(node.dest, True)]


class Tracer:
    """The recorder of a capture."""

    def __init__(self, name: str) -> None:
        self.trace = Trace(name)
        self.views: list[Buffer] = []
        self._placeholders: list[Placeholder] = []
        self._snapshots: core.Domain | None = None  # they never change, so one domain serves them all
        self._pointers: Pointers | None = None
        self._receiver: object = RECEIVER

    def run(self, function: Callable[..., Any], flat: Flat) -> Trace:
        work.refuse_in_capture("hcq.capture")
        core.divert(True)
        try:
            work.current.recorder = self
            self.trace.parameters = list(map(self._parameter, *flat))
            call = SymbolicCall(flat, [parameter.value for parameter in self.trace.parameters])
            self.trace.result = map_leaves(self._returned, function(*call.args, **call.kwargs), self._receiver)
            call.refuse_changes()
        finally:
            work.current.recorder = None
            core.divert(False)
            for placeholder in self._placeholders:
                placeholder.recorder = None
        return self.trace

    def has_leaked_a_temporary(self) -> bool:
        """Whether the function has kept a buffer that it allocated. Ask before anything else is made of the trace."""
        return bool(self.views) and is_any_held(self.views, self._references())

    def add(self, node: work.Work) -> None:
        if isinstance(node, work.LaunchWork):
            runtime = self._join(node.device)
            if node.program.may_hide_addresses:
                self._pointers = self._pointers or Pointers(runtime)
                if pointees := self._pointers.of_launch(node):
                    self.trace.pointees[len(self.trace.nodes)] = pointees
        else:
            self._join(node.dest._device)
        self.trace.nodes.append(node)

    def allocate(self, device: Device, nbytes: int, host: bool) -> Placeholder:
        self._join(device)
        self._placeholders.append(Placeholder(device, nbytes, host, self))
        return self._placeholders[-1]

    def snapshot(self, device: Device, array: np.ndarray) -> Buffer:
        runtime = self._join(device)
        self._snapshots = self._snapshots or core.Domain(runtime.context)
        allocation = runtime.allocate(device._agent, array.nbytes, host=True, own=True, domain=self._snapshots)
        buffer = Buffer(device, allocation, array.shape, array.dtype)
        host_bytes(buffer)[:] = as_bytes(array)
        return buffer

    def check(self, condition: Operand) -> None:
        if isinstance(condition, Expr):
            self.trace.checks.append(condition)

    def require_disjoint(self, first: Buffer, second: Buffer, message: str, *, or_equal: bool = False) -> None:
        self.trace.disjoint.append(Disjoint(first, second, message, or_equal))

    def _references(self) -> Iterator[object]:
        """Every buffer once for each place in the trace that holds it."""
        for holder in (*self.trace.nodes, *self.trace.disjoint):
            yield from holder.arguments if isinstance(holder, work.LaunchWork) else holder
        yield from (leaf for _, leaf in leaves(self.trace.result))

    def _parameter(self, token: Token, example: Any, name: str) -> GraphParameter:
        match token.kind:
            case "buffer":
                root = self.allocate(example.device, example.nbytes, example.host)
                root.is_argument = True
                return GraphParameter(token, name, Buffer(example.device, root, example.shape, example.dtype))
            case "int" | "float":
                numpy_type = type(example) if isinstance(example, np.generic) else None
                return GraphParameter(token, name, Slot(name, is_float=token.kind == "float", numpy_type=numpy_type))
            case "receiver":
                self._receiver = example
        return GraphParameter(token, name, None if token.is_container else example)

    def _returned(self, leaf: Any) -> Any:
        if leaf is self._receiver:
            return RECEIVER
        if isinstance(leaf, Buffer):
            leaf._check("a returned buffer")
            self._join(leaf.device)
        elif isinstance(leaf, Iterator | AsyncIterator | Awaitable):
            raise UsageError(
                f"{self.trace.name} returns a {type(leaf).__name__}, which would do its work after the capture; "
                "return a list"
            )
        elif not isinstance(leaf, Expr) and any(True for _ in symbols_in([leaf])):
            raise UsageError(
                f"{self.trace.name} returns buffers or numbers inside a {type(leaf).__name__}, which a graph cannot "
                "make anew for each call; use lists, tuples, dicts or dataclasses"
            )
        return leaf

    def _join(self, device: Device) -> Runtime:
        runtime = self.trace.runtime = self.trace.runtime or device._runtime
        if runtime is not device._runtime:
            raise UsageError("one graph cannot use the devices of two hcq.open() calls")
        return runtime
