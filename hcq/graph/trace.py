"""Running a function on symbolic arguments, to learn the work that it issues."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hcq import work
from hcq.buffer import Buffer, Placeholder
from hcq.device import Device
from hcq.errors import UsageError
from hcq.expression import Expr, Operand, Slot
from hcq.graph.arguments import MAX_DEPTH, Flat, Token, rebuild, unflatten
from hcq.native import core
from hcq.runtime import Runtime
from hcq.transfer import as_bytes, host_bytes


class Formal(NamedTuple):
    """One node of a graph's arguments. `value` is the symbolic buffer or number that stood for it, or its static value."""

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
    formals: list[Formal] = field(default_factory=list)
    nodes: list[work.Work] = field(default_factory=list)
    checks: list[Expr] = field(default_factory=list)
    disjoint: list[Disjoint] = field(default_factory=list)
    result: Any = None  # with symbolic buffers and numbers in it
    runtime: Runtime | None = None

    @property
    def outputs(self) -> list[Placeholder]:
        """What the function allocates and returns."""
        roots: dict[Placeholder, None] = {}

        def note(leaf: Any) -> None:
            if isinstance(leaf, Buffer) and isinstance(leaf._root, Placeholder) and not leaf._root.is_argument:
                roots[leaf._root] = None

        map_leaves(note, self.result)
        return list(roots)


def map_leaves(function: Callable[[Any], Any], tree: Any, depth: int = 0) -> Any:
    if not isinstance(tree, list | tuple | dict):
        return function(tree)
    if depth > MAX_DEPTH:
        raise UsageError(f"a captured function's result is nested deeper than {MAX_DEPTH} levels")
    items = tree.values() if isinstance(tree, dict) else tree
    return rebuild(tree, [map_leaves(function, item, depth + 1) for item in items])


class Tracer:
    """The recorder of a capture."""

    def __init__(self, name: str) -> None:
        self.trace = Trace(name)
        self._placeholders: list[Placeholder] = []
        self._snapshots: core.Domain | None = None  # they never change, so one domain serves them all

    def run(self, function: Callable[..., Any], flat: Flat) -> Trace:
        work.refuse_in_capture("hcq.capture")
        core.divert(True)
        try:
            work.current.recorder = self
            self.trace.formals = list(map(self._formal, *flat))
            args, kwargs = unflatten(flat, [formal.value for formal in self.trace.formals])
            self.trace.result = map_leaves(self._returned, function(*args, **kwargs))
        finally:
            work.current.recorder = None
            core.divert(False)
            for placeholder in self._placeholders:
                placeholder.recorder = None
        return self.trace

    def add(self, node: work.Work) -> None:
        self._join(node.device if isinstance(node, work.LaunchWork) else node.dest.device)
        self.trace.nodes.append(node)

    def allocate(self, device: Device, nbytes: int, host: bool) -> Placeholder:
        self._join(device)
        self._placeholders.append(Placeholder(device, nbytes, host, self))
        return self._placeholders[-1]

    def snapshot(self, device: Device, array: np.ndarray) -> Buffer:
        runtime = self._join(device)
        self._snapshots = self._snapshots or core.Domain(runtime.context)
        allocation = runtime.allocate(device._unit, array.nbytes, host=True, domain=self._snapshots)
        buffer = Buffer(device, allocation, array.shape, array.dtype)
        host_bytes(buffer)[:] = as_bytes(array)
        return buffer

    def check(self, condition: Operand) -> None:
        if isinstance(condition, Expr):
            self.trace.checks.append(condition)

    def require_disjoint(self, first: Buffer, second: Buffer, message: str, *, or_equal: bool = False) -> None:
        self.trace.disjoint.append(Disjoint(first, second, message, or_equal))

    def _formal(self, token: Token, example: Any, name: str) -> Formal:
        match token.kind:
            case "buffer":
                root = self.allocate(example.device, example.nbytes, example.host)
                root.is_argument = True
                return Formal(token, name, Buffer(example.device, root, example.shape, example.dtype))
            case "int" | "float":
                numpy_type = type(example) if isinstance(example, np.generic) else None
                return Formal(token, name, Slot(name, is_float=token.kind == "float", numpy_type=numpy_type))
        return Formal(token, name, example if token.kind == "static" else None)

    def _returned(self, leaf: Any) -> Any:
        if isinstance(leaf, Buffer):
            leaf._check("a returned buffer")
            self._join(leaf.device)
        return leaf

    def _join(self, device: Device) -> Runtime:
        runtime = self.trace.runtime = self.trace.runtime or device._runtime
        if runtime is not device._runtime:
            raise UsageError("one graph cannot use the devices of two hcq.open() calls")
        return runtime
