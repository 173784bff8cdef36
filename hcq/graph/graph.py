"""Graphs: a trace with its executables, one for each pattern of overlap among the arguments."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from hcq.api import work
from hcq.api.nodes import walk
from hcq.errors import UsageError
from hcq.graph.bindings import is_native
from hcq.graph.dot import draw
from hcq.graph.encode import Builder
from hcq.graph.passes.plan import Plan
from hcq.graph.recipe import Recipe
from hcq.graph.result import describe_outputs, describe_result
from hcq.graph.stats import GraphStats, measure
from hcq.graph.storage.files import PathLike, replacing
from hcq.graph.storage.save import GraphWriter
from hcq.graph.storage.store import Store
from hcq.graph.tracing.arguments import Flat, to_number
from hcq.graph.tracing.compare import find_difference
from hcq.graph.tracing.identity import Answer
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
        recipe = self._recipe  # a loaded graph cannot be traced again
        if recipe and (same := [each.place for each in recipe.answers if each.is_same]):
            raise UsageError(
                f"{self._trace.name} tests with `is` which object {self._trace.parameters[same[0]].name} is, and a "
                "file cannot hold the object that it found; capture it with another"
            )
        if recipe and recipe.doubt and recipe.example:
            self._trace_again(recipe, recipe.example.with_other_numbers())
            self._adopt(recipe)
        return GraphWriter(store, self._trace).describe(self._signature)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        """All that the native call leaves: captures, conversions, other forms, and errors."""
        self._runtime.monitor.check()
        flat = self._signature.flatten(args, kwargs)
        check_fit(self._trace, flat)
        recipe, is_own_form = self._recipe, self._takes(flat)
        if work.capturing():
            if recipe and (recipe.doubt or recipe.answers or (recipe.tells_forms_apart and not is_own_form)):
                return recipe.function(*args, **kwargs or {})
            return inline(self._trace, flat.values)
        graph = self if is_own_form else next((each for each in self._variants if each._takes(flat)), None)
        if graph is None:
            graph = self._add_variant(flat)
        elif (last := graph._recipe) and (last.is_due(flat) or (last.has_state and self._has_run)):
            graph = self._review(graph, last, flat._replace(tokens=graph._trace.tokens))
        result = graph._run_flat(flat)
        self._has_run = True
        return result

    def _takes(self, flat: Flat) -> bool:
        return fits_exactly(self._trace, flat) and (not self._recipe or self._recipe.agrees(flat))

    def _review(self, graph: "Graph", last: Recipe, flat: Flat) -> "Graph":
        """Where only the identity of an argument is in doubt, other work is another form and no error."""
        if last.has_state or last.asks_values:
            graph._trace_again(last, flat)
            return graph
        recipe = copy.copy(last)
        trace, difference = recipe.trace(flat, graph._trace)
        if difference:
            alike = (each for each in (self, *self._variants) if each._trace.tokens == trace.tokens)
            known = next((each for each in alike if not find_difference(each._trace, trace)), None)
            graph = known or self._keep(Graph(trace, self._signature))
        graph._adopt(recipe)
        return graph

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
        asked = recipe.asked.items() if recipe else ()
        ids = [Answer(place, -1, each, True) for place, each in asked if isinstance(each, int)]
        self._pinned = tuple((place, each) for place, each in asked if not isinstance(each, int))
        self._answers = np.array([*ids, *(recipe.answers if recipe else ())], np.int64).tobytes()
        self._has_asked = bool(self._pinned or self._answers)
        self._is_native = True

    def _add_variant(self, flat: Flat) -> "Graph":
        """For a call of this signature in another form, such as one buffer for two parameters or a tuple for a list.

        The function may tell those apart, so it is traced anew. But one with state has run once for the capture, and
        one that no longer does what was captured may reach for what is gone: these get the captured work.
        """
        recipe = copy.copy(self._recipe)
        if recipe and not recipe.has_state and (recipe.doubt or recipe.answers or self._is_current(recipe)):
            variant = Graph(recipe.trace(flat)[0], self._signature, recipe)
        else:
            variant = Graph(specialize(self._trace, flat), self._signature, None)
            if recipe and (recipe.has_state or recipe.checks):
                variant._adopt(recipe)
                is_unnoticed = not recipe.tells_forms_apart and fits_exactly(self._trace, flat.untied())
                if self._has_run or recipe.is_due(flat) or not is_unnoticed:
                    variant._trace_again(recipe, flat)
        return self._keep(variant)

    def _keep(self, variant: "Graph") -> "Graph":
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
    compared = [view for pair in plan.trace.disjoint for view in (pair.first, pair.second)]
    for view in compared:
        if type(view.root) is Allocation:
            view.root.captured = True  # the executable marks only those that nodes use
    return core.sort_addresses(plan.accesses.views + compared)
