"""Graphs: a trace with its executables, one for each pattern of overlap among the arguments."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hcq.api import work
from hcq.errors import UsageError
from hcq.graph.collector import uncollected
from hcq.graph.dot import draw
from hcq.graph.encode import Builder, map_for, whole
from hcq.graph.passes.plan import Heap, Plan
from hcq.graph.result import Result
from hcq.graph.storage.files import PathLike
from hcq.graph.storage.save import save
from hcq.graph.tracing.arguments import Flat, Keywords, Signature, Token, describe, to_number
from hcq.graph.tracing.substitute import inline
from hcq.graph.tracing.trace import GraphParameter, Trace, Tracer
from hcq.hal.system import linux
from hcq.native import core
from hcq.runtime.allocator import Allocation
from hcq.runtime.executable import Executable
from hcq.runtime.runtime import Runtime

MAX_SCHEDULES = 16  # for overlapping arguments; beyond that the oldest is dropped


def capture(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Graph":
    """Record the ordered work that `function(*args)` issues, and run none of it."""
    if isinstance(function, Graph):
        signature = function._signature
    else:  # a jitted function has a signature too, which its bound methods show
        signature = Signature.of(function, getattr(getattr(function, "_signature", None), "static", ()))
    return Graph(Tracer(name_of(function)).run(function, signature.flatten(args, kwargs)), signature)


def name_of(function: object) -> str:
    if isinstance(function, Graph):
        return function._trace.name
    return str(getattr(function, "__name__", type(function).__name__))


class Graph(core.Replay):
    """Call it like the function that it was captured from. Get one from `hcq.capture` or `hcq.load`."""

    @uncollected
    def __init__(self, trace: Trace, signature: Signature) -> None:
        self._trace = trace
        self._signature = signature
        self._runtime = trace.runtime or Runtime(linux(), [], [], None)
        self._outputs = trace.outputs
        self._schedules: dict[bytes, Executable] = {}
        self._heaps: dict[Heap, Allocation] = {}
        plan = Plan(trace)
        builder = Builder(self._runtime, plan, self._heaps)
        plain = builder.build()
        roots = [parameter.value._root for parameter in trace.parameters if parameter.token.kind == "buffer"]
        self._needs = {root: builder.needs.get(root, 0) for root in (*roots, *self._outputs)}
        self._result = Result(self._runtime, trace, plan.ring_masks)
        super().__init__(plain, self._schedules, _closure_ranges(plan), self._result.native, signature.names)

    def __len__(self) -> int:
        """The number of kernels, copies and fills."""
        return len(self._trace.nodes)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Graph of {self._trace.name}: {len(self):,} nodes>"

    def dot(self) -> str:
        """Graphviz text: the nodes on their queues, and what each waits for when no arguments overlap."""
        return draw(Plan(self._trace))

    def save(self, path: PathLike) -> None:
        """Store the graph for `hcq.load`, with its kernels and the contents of its closure after all earlier work."""
        save(self._trace, self._signature, path)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        """All that the native call leaves: captures, conversions, allocation, new overlaps, full rings, and errors."""
        runtime = self._runtime
        runtime.monitor.check()
        if recorder := work.current.recorder:
            return inline(self._trace, self._match(args, kwargs).values, recorder)
        outputs = [
            whole(root, runtime.allocate(root.device._agent, root.nbytes, host=root.host)) for root in self._outputs
        ]
        for root, output in zip(self._outputs, outputs, strict=True):
            map_for(runtime, output._allocation, self._needs[root])
        if kwargs or self._overlaps(args, outputs) is None:
            args = self._to_native(zip(self._trace.parameters, self._match(args, kwargs).values, strict=True))
        result = self._result.build(args, outputs)
        profiler = work.profiler
        if profiler and self._trace.nodes and (overlaps := self._overlaps(args, outputs)) is not None:
            profiler.replay(self, overlaps, args, outputs)
            return result
        while True:
            before = runtime.context.pump()[0]
            outcome, executable, overlaps = self._replay(args, outputs)
            if overlaps is not None:
                self._add_schedule(overlaps)
            elif executable.settle(before, outcome):
                self._result.keep(outputs)
                return result

    @uncollected
    def _add_schedule(self, overlaps: bytes) -> None:
        for oldest in list(self._schedules)[: 1 - MAX_SCHEDULES]:
            self._schedules.pop(oldest, None)
        self._schedules[overlaps] = Builder(self._runtime, Plan(self._trace, overlaps), self._heaps).build()

    def _match(self, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Flat:
        flat = self._signature.flatten(args, kwargs)
        for parameter, token, value in zip(self._trace.parameters, flat.tokens, flat.values, strict=False):
            if token != parameter.token and (parameter.token.kind, token.kind) != ("float", "int"):
                difference = self._describe_difference(flat, parameter, token, value)
                raise UsageError(f"{difference}; hcq.jit captures again for each new signature")
            if _needs_other_type(parameter, value):
                raise UsageError(
                    f"{parameter.name} goes to a kernel without a signature, so it must stay a numpy."
                    f"{parameter.value.numpy_type.__name__}"
                )
        return flat

    def _takes_numpy_types(self, flat: Flat) -> bool:
        return not any(map(_needs_other_type, self._trace.parameters, flat.values))

    def _describe_difference(self, flat: Flat, parameter: GraphParameter, token: Token, value: Any) -> str:
        captured = _outermost([(each.token, each.name) for each in self._trace.parameters])
        given = _outermost(list(zip(flat.tokens, flat.names, strict=True)))
        if captured != given:
            return f"the graph of {self._trace.name} was captured with the arguments ({captured}), not ({given})"
        return (
            f"{parameter.name} is {describe(token, value)}, but the graph of {self._trace.name} was captured for "
            f"{describe(parameter.token, parameter.value)}"
        )

    def _to_native(self, pairs: Iterator[tuple[GraphParameter, Any]]) -> Any:
        (token, name, parameter), value = next(pairs)
        if token.is_container:
            items = tuple([self._to_native(pairs) for _ in range(token.children)])
            if token.is_plain_record:
                kind, keys = token.detail
                return dict(zip(keys, items, strict=True)) if kind is dict else tuple.__new__(kind, items)
            return items if token.kind == "sequence" else (token, *items)
        if token.kind == "static":
            return parameter
        if token.kind == "buffer":
            map_for(self._runtime, value._allocation, self._needs[parameter._root])
            return value
        return value if token.kind == "receiver" or parameter.needs_numpy_type else to_number(value, token, name)


def _outermost(nodes: Sequence[tuple[Token, str]]) -> str:
    """The names of a call's arguments, without those of their items."""
    names, inner = [], 0
    for token, name in nodes[1:]:
        if token.kind == "record" and token.detail[0] is Keywords:
            continue
        names += [] if inner else [name]
        inner += token.children - bool(inner)
    return ", ".join(names)


def _needs_other_type(parameter: GraphParameter, value: Any) -> bool:
    if parameter.token.kind not in ("int", "float") or not parameter.value.needs_numpy_type:
        return False
    return getattr(value, "numpy_type", type(value)) is not parameter.value.numpy_type


def _closure_ranges(plan: Plan) -> bytes:
    """The bytes that the function reaches by itself, for the native core to hold arguments against.

    Starts and ends are sorted apart. That pairs them anew, but covers the same bytes, and suits a binary search.
    """
    compared = [buffer for pair in plan.trace.disjoint for buffer in (pair.first, pair.second)]
    extents = [*plan.extents.values(), *((each._root, each._extent.start, each._extent.stop) for each in compared)]
    starts, stops = [], []
    for root, start, stop in extents:
        if isinstance(root, Allocation) and start < stop:
            root.captured = True
            starts.append(root.address + start)
            stops.append(root.address + stop)
    return np.sort(np.array([starts, stops], np.uint64)).T.tobytes()
