"""Graphs: a trace with its executables, one for each pattern of overlap among the arguments."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from hcq.api import work
from hcq.api.nodes import walk
from hcq.api.view import Root
from hcq.errors import UsageError
from hcq.graph.bindings import is_native
from hcq.graph.dot import draw
from hcq.graph.encode import Builder
from hcq.graph.passes.accesses import column
from hcq.graph.passes.plan import Plan
from hcq.graph.recipe import Recipe
from hcq.graph.result import describe_outputs, describe_result
from hcq.graph.stats import GraphStats, measure
from hcq.graph.storage.files import PathLike, replacing
from hcq.graph.storage.save import GraphWriter
from hcq.graph.storage.store import Store
from hcq.graph.tracing.arguments import Flat, to_number
from hcq.graph.tracing.matching import check_fit, fits_exactly
from hcq.graph.tracing.signature import Signature
from hcq.graph.tracing.substitute import inline, specialize
from hcq.graph.tracing.trace import GraphParameter, Trace
from hcq.native import core
from hcq.runtime.allocator import Allocation
from hcq.runtime.executable import Executable
from hcq.runtime.runtime import without_gpus

# Beyond these the oldest is dropped.
MAX_SCHEDULES = 16
MAX_VARIANTS = 16


def capture(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Graph":
    """Record the ordered work that `function(*args)` issues, and run none of it.

    The keyword `dynamic` is as for `hcq.jit`, unless the function has one of that name.
    """
    signature = function._signature if isinstance(function, Graph) else Signature.inherited(function)
    signature, kwargs = signature.take_dynamic(args, kwargs)
    flat = signature.flatten(args, kwargs).untied()  # the graph must take two buffers where the examples were one
    recipe = Recipe(function, name_of(function), example=flat.without_buffers())
    return Graph(recipe.trace(flat)[0], signature, recipe)


def name_of(function: object) -> str:
    if isinstance(function, Graph):
        return function._trace.name
    return str(getattr(function, "__name__", type(function).__name__))


class Graph(core.Replay):
    """Call it like the function that it was captured from. Get one from `hcq.capture` or `hcq.load`."""

    _variants: tuple["Graph", ...]

    def __init__(self, trace: Trace, signature: Signature, recipe: Recipe | None = None) -> None:
        self._trace = trace
        self._signature = signature
        self._runtime = trace.runtime or without_gpus()
        self._schedules: dict[bytes, Executable] = {}
        self._has_run = False
        plan = Plan(trace)
        builder = Builder(self._runtime, plan)
        self._executable = builder.build()
        roots = [*(parameter.value.root for parameter in trace.buffers), *trace.outputs]
        self._needs = {root: builder.needs.get(root, 0) for root in roots}
        self._outputs = describe_outputs(trace, plan.ring_masks)
        result = describe_result(trace, builder.result_slots), self._outputs
        super().__init__(self._executable, self._schedules, _closure_ranges(plan), result, signature.naming)
        self._variants = ()
        self._adopt(recipe)

    def __len__(self) -> int:
        """The number of kernels, copies, fills, conditions and loops. A body counts once."""
        return len(walk(self._trace.nodes))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Graph of {self._trace.name}: {len(self):,} nodes>"

    @cached_property
    def stats(self) -> GraphStats:
        """What a replay asks of the GPUs when no arguments overlap."""
        return measure(Plan(self._trace), self._executable)

    def dot(self) -> str:
        """Graphviz text: the nodes on their queues, and what each waits for when no arguments overlap."""
        return draw(Plan(self._trace))

    def save(self, path: PathLike) -> None:
        """Store the graph for `hcq.load`, with its kernels and the contents of its closure after all earlier work."""
        work.refuse_in_capture("saving a graph")
        store = Store()
        with replacing(path) as file:
            store.write(file, self._describe(store))

    def _describe(self, store: Store) -> dict[str, Any]:
        if (recipe := self._recipe) and recipe.doubt and recipe.example:  # a loaded graph cannot be traced again
            self._trace_again(recipe, recipe.example.with_other_numbers())
            self._adopt(recipe)
        return GraphWriter(store, self._trace).describe(self._signature)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        """All that the native call leaves: captures, conversions, other forms, and errors."""
        self._runtime.monitor.check()
        flat = self._signature.flatten(args, kwargs)
        check_fit(self._trace, flat)
        recipe = self._recipe
        if work.capturing():
            return (
                recipe.function(*args, **kwargs or {}) if recipe and recipe.doubt else inline(self._trace, flat.values)
            )
        self._review(flat)
        if fits_exactly(self._trace, flat):
            return self._run_flat(flat)
        variant = self._variant(flat)
        variant._review(flat)
        return variant._run_flat(flat)

    def _review(self, flat: Flat) -> None:
        if (recipe := self._recipe) and (recipe.is_due(flat) or (recipe.has_state and self._has_run)):
            self._trace_again(recipe, flat._replace(tokens=self._trace.tokens))

    def _trace_again(self, recipe: Recipe, flat: Flat) -> None:
        doubt, attempt = recipe.doubt, copy.copy(recipe)  # so that a refusal is repeated
        if difference := attempt.trace(flat, self._trace)[1]:
            raise UsageError(
                f"{self._trace.name} {doubt}, and no longer does what its graph does: {difference}; "
                "hcq.jit would capture it again"
            )
        self._adopt(attempt)

    def _adopt(self, recipe: Recipe | None) -> None:
        self._recipe = recipe
        self._is_native = False
        if not is_native(self._trace) or (recipe and (recipe.has_state or recipe.asks_values or recipe.checks)):
            return
        parameters = self._trace.parameters
        resources = {parameter.value: index for index, parameter in enumerate(self._trace.buffers)}
        asked = [(resources[parameters[place].value], each) for place, each in recipe.asked.items()] if recipe else []
        rivals = self._signature.rivals(self._receiver())
        self._pinned = (*asked, *((-1, weakref.ref(each)) for each in rivals))
        self._is_native = True

    def _receiver(self) -> object:
        """A jitted method's graph holds its object weakly."""
        parameters = self._trace.parameters
        value = parameters[1].value if len(parameters) > 1 and parameters[1].token.kind == "receiver" else None
        return value() if type(value) is weakref.ref else value

    def _variant(self, flat: Flat) -> "Graph":
        """For a call of this signature in another form, such as one buffer for two parameters or a tuple for a list.

        The function may tell those apart, so it is traced anew if it still does what this graph does.
        """
        for known in self._variants:
            if fits_exactly(known._trace, flat):
                return known
        if self._recipe and not self._recipe.doubt and self._is_current(self._recipe):
            recipe = copy.copy(self._recipe)
            variant = Graph(recipe.trace(flat)[0], self._signature, recipe)
        else:
            variant = Graph(specialize(self._trace, flat), self._signature, None)
        self._variants = (*self._variants[1 - MAX_VARIANTS :], variant)
        return variant

    def _is_current(self, recipe: Recipe) -> bool:
        with contextlib.suppress(Exception):  # what the function reaches by itself may be gone since the capture
            return bool(recipe.example and not copy.copy(recipe).trace(recipe.example, self._trace)[1])
        return False

    def _run_flat(self, flat: Flat) -> Any:
        return self._run(self._to_native(zip(self._trace.parameters, flat.values, strict=True)))

    def _run(self, args: tuple[Any, ...]) -> Any:
        """For arguments as the native core takes them, where that met a lack: of memory, a schedule, or room."""
        runtime = self._runtime
        runtime.monitor.check()
        outputs = []
        for root, output in zip(self._trace.outputs, self._outputs, strict=True):
            memory = runtime.allocate(root.device._agent, root.nbytes, host=root.host, bin_=output.bin)
            runtime.map_for_graph(memory, self._needs[root])
            outputs.append(core.Span(memory, memory.address, memory.nbytes, None))
        refusal, result = self._result(args, outputs)
        if refusal:
            raise self._executable.error(refusal)
        self._has_run = True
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
                return result

    def _add_schedule(self, overlaps: bytes) -> None:
        for oldest in list(self._schedules)[: 1 - MAX_SCHEDULES]:
            self._schedules.pop(oldest, None)
        self._schedules[overlaps] = Builder(self._runtime, Plan(self._trace, overlaps)).build()

    def _to_native(self, pairs: Iterator[tuple[GraphParameter, Any]]) -> Any:
        (token, name, own), value = next(pairs)
        if token.is_container:
            items = [self._to_native(pairs) for _ in range(token.children)]
            if token.kind == "sequence":
                return items if token.form is list else tuple(items)
            return own, *items
        if token.kind == "buffer":
            self._runtime.map_for_graph(value._view.allocation, self._needs[own.root])
        elif token.is_number:
            number = to_number(value, token, name)
            return value if token.native_type else number
        return own if token.kind == "static" else value


def _closure_ranges(plan: Plan) -> bytes:
    """The bytes that the function reaches by itself, for the native core to hold arguments against.

    Starts and ends are sorted apart. That pairs them anew, but covers the same bytes, and suits a binary search.
    """
    accesses = plan.accesses
    addresses = column([_capture(root) for root in accesses.roots])[accesses.root_of_view]
    views = [view for pair in plan.trace.disjoint for view in (pair.first, pair.second)]
    compared = np.array([(_capture(view.root), view.extent.start, view.extent.stop) for view in views], np.int64)
    rows = np.hstack([[addresses, accesses.starts, accesses.stops], compared.reshape(-1, 3).T])
    ranges = (rows[0] + rows[1:]).compress((rows[0] > 0) & (rows[1] < rows[2]), axis=1)
    return np.sort(ranges).T.tobytes()


def _capture(root: Root) -> int:
    """Mark a buffer of the closure as one that arguments may overlap, and return its address; 0 for any other."""
    if not isinstance(root, Allocation):
        return 0
    root.captured = True
    return root.address
