"""Graphs: a trace with its executables, one for each pattern of overlap among the arguments."""

import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hcq import work
from hcq.buffer import Buffer
from hcq.errors import UsageError
from hcq.executable import Executable, Linker, slot_values
from hcq.expression import Expr
from hcq.graph.arguments import Flat, Signature, describe
from hcq.graph.build import Builder, declare_arguments, expose, whole
from hcq.graph.plan import Plan, buffers_of
from hcq.graph.substitute import Substitution, inline
from hcq.graph.trace import Formal, Trace, Tracer, map_leaves
from hcq.memory import Allocation
from hcq.native import core
from hcq.runtime import Runtime
from hcq.system import linux

MAX_SCHEDULES = 16  # for overlapping arguments; beyond that the oldest is dropped


def capture(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Graph":
    """Record the ordered work that `function(*args)` issues, and run none of it."""
    signature = Signature.of(function)
    return Graph(Tracer(name_of(function)).run(function, signature.flatten(args, kwargs)), signature)


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


class Graph(core.Replay):
    """Call it like the function that it was captured from. Get one from `hcq.capture` or `hcq.load`."""

    def __init__(self, trace: Trace, signature: Signature) -> None:
        self._trace = trace
        self._signature = signature
        self._runtime = trace.runtime or Runtime(linux(), [], [], None)
        self._outputs = trace.outputs
        self._schedules: dict[bytes, Executable] = {}
        builder = Builder(self._runtime, Plan(trace))
        plain = builder.build()
        self._needs = builder.needs
        self._result = _Result(self._runtime, trace)
        super().__init__(plain, self._schedules, _closure_ranges(trace), *self._result.native)

    def __len__(self) -> int:
        """The number of kernels, copies and fills."""
        return len(self._trace.nodes)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Graph of {self._trace.name}: {len(self):,} nodes>"

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        """All that the native call leaves: captures, keywords, fresh outputs, new overlaps, full rings, and errors."""
        runtime = self._runtime
        runtime.monitor.check()
        if recorder := work.current.recorder:
            return inline(self._trace, self._match(args, kwargs).values, recorder)
        outputs = [
            whole(root, runtime.allocate(root.device._unit, root.nbytes, host=root.host)) for root in self._outputs
        ]
        for root, output in zip(self._outputs, outputs, strict=True):
            expose(runtime, output._allocation, self._needs[root])
        if kwargs or self._overlaps(args, outputs) is None:
            args = self._to_native(self._match(args, kwargs))
        result = self._result.build(args, outputs)
        while True:
            before = runtime.context.pump()[0]
            outcome, executable, overlaps = self._replay(args, outputs)
            if overlaps is not None:
                self._add_schedule(overlaps)
            elif executable.settle(before, outcome):
                return result

    def _add_schedule(self, overlaps: bytes) -> None:
        for oldest in list(self._schedules)[: 1 - MAX_SCHEDULES]:
            self._schedules.pop(oldest, None)
        self._schedules[overlaps] = Builder(self._runtime, Plan(self._trace, overlaps)).build()

    def _match(self, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Flat:
        flat = self._signature.flatten(args, kwargs)
        for formal, token, value in zip(self._trace.formals, flat.tokens, flat.values, strict=False):
            if token != formal.token and (formal.token.kind, token.kind) != ("float", "int"):
                raise UsageError(
                    f"{formal.name} is {describe(token, value)}, but the graph of {self._trace.name} was captured for "
                    f"{describe(formal.token, formal.value)}; hcq.jit captures again for each new signature"
                )
            if _needs_other_type(formal, value):
                raise UsageError(
                    f"{formal.name} goes to a kernel without a signature, so it must stay a numpy."
                    f"{formal.value.numpy_type.__name__}"
                )
        return flat

    def _to_native(self, flat: Flat) -> tuple[Any, ...]:
        def convert(pairs: Iterator[tuple[Formal, Any]]) -> Any:
            (token, name, formal), value = next(pairs)
            if token.kind in ("sequence", "record"):
                items = tuple([convert(pairs) for _ in range(token.children)])
                return items if token.kind == "sequence" else (token, *items)
            if token.kind == "static":
                return value if token.detail[0] == "self" else formal
            if token.kind == "buffer":
                expose(self._runtime, value._allocation, self._needs[formal._root])
                return value
            if formal.needs_numpy_type:
                return value
            if token.kind == "int" and not -(1 << 63) <= int(value) < 1 << 64:
                raise UsageError(f"{name} is {value}, which does not fit 64 bits")
            try:
                return float(value) if token.kind == "float" else int(value)
            except OverflowError:
                raise UsageError(f"{name} is too large for a float") from None

        return tuple(convert(zip(self._trace.formals, flat.values, strict=True)))


def _needs_other_type(formal: Formal, value: Any) -> bool:
    if formal.token.kind not in ("int", "float") or not formal.value.needs_numpy_type:
        return False
    return getattr(value, "numpy_type", type(value)) is not formal.value.numpy_type


class _Result:
    """Builds what the function returned, for a call's arguments and fresh outputs."""

    def __init__(self, runtime: Runtime, trace: Trace) -> None:
        self._tree = trace.result
        self._outputs = trace.outputs
        leaves: list[Any] = []
        map_leaves(leaves.append, trace.result)
        buffers = [leaf for leaf in leaves if isinstance(leaf, Buffer)]
        roots = {buffer._root for buffer in buffers}
        self._arguments = [
            (formal.value, path)
            for formal, path in zip(trace.formals, _paths(trace.formals), strict=True)
            if formal.token.kind == "buffer" and formal.value._root in roots
        ]
        parts = [*leaves, *(part for buffer in buffers for part in (buffer._offset, *buffer.shape))]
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
        if not symbolic and not self._outputs and leaves and leaves[0] is self._tree:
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
            packed = values[16 * self._slots[id(expr)] :][:16]
            return float(struct.unpack_from("<d", packed)[0]) if expr.is_float else slot_values(packed)[0]

        substitute = Substitution(number, dict(zip(self._outputs, outputs, strict=True)).__getitem__)
        for formal, path in self._arguments:
            actual: Any = args
            for index in path:
                actual = actual[index]
            substitute.bind(formal, actual)
        return map_leaves(substitute, self._tree)


def _paths(formals: Sequence[Formal]) -> Iterator[tuple[int, ...]]:
    """Where each formal is among the native arguments."""
    pending: list[tuple[int, ...]] = [()]
    for formal in formals:
        yield (path := pending.pop())
        skipped = formal.token.kind == "record"
        pending += [(*path, index + skipped) for index in reversed(range(formal.token.children))]


def _closure_ranges(trace: Trace) -> bytes:
    """The bytes that the function reaches by itself, merged, for the native core to hold arguments against."""
    buffers = [buffer for node in trace.nodes for buffer, _ in buffers_of(node)]
    buffers += [buffer for pair in trace.disjoint for buffer in pair[:2]]
    ranges = set()
    for buffer in buffers:
        if isinstance(root := buffer._root, Allocation) and buffer._extent:
            root.captured = True
            ranges.add((root.address + buffer._extent.start, root.address + buffer._extent.stop))
    merged = array("Q")
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1]:
            merged[-1] = max(merged[-1], stop)
        else:
            merged.extend((start, stop))
    return merged.tobytes()
