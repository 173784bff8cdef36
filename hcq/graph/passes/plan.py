"""The passes in order: from a trace to nodes with rings, an order, places in memory, and synchronisation."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from hcq.api.device import Device
from hcq.api.lattice_kernel import as_launch
from hcq.api.nodes import Body, Control, Copy, Fill, Launch, Work, has_control, uses
from hcq.encoding.image import column
from hcq.graph.passes.accesses import Accesses, Column, Kinds, find_kinds
from hcq.graph.passes.aliasing import Aliasing
from hcq.graph.passes.dependencies import Conflicts, find_conflicts, find_levels
from hcq.graph.passes.memory_plan import Lifetime, plan_memory
from hcq.graph.passes.ordering import choose_levels, pinned, stages_by_level
from hcq.graph.passes.regions import Region, number_nodes
from hcq.graph.passes.routing import route
from hcq.graph.passes.schedule import Schedule, schedule
from hcq.graph.tracing.trace import Trace
from hcq.native import core
from hcq.runtime.ring import Ring

REORDERING_BUDGET = 64 << 20  # what a heap may need beyond its size in program order

Step: TypeAlias = Work | Region  # a node that has a ring


class Heap(NamedTuple):
    """Where temporaries live: a device's VRAM, or host memory on its behalf."""

    device: Device
    host: bool


class _Routed(NamedTuple):
    """In program order."""

    nodes: list[Step]
    kinds: Kinds[Step]
    origins: Column
    regions: dict[int, Region]  # by node


class _Layout(NamedTuple):
    """An order of the nodes, and places for the temporaries that suit it."""

    order: Column
    heaps: dict[Heap, int]  # their sizes
    offsets: dict[Heap, list[int]]  # of each one's temporaries


class _Candidate(NamedTuple):
    layout: _Layout
    conflicts: Conflicts
    schedule: Schedule

    @property
    def cost(self) -> tuple[int, int]:
        """Its barriers, and then how often one chain waits for another."""
        return int(self.schedule.barriers.sum()), int(np.count_nonzero(self.conflicts.outsiders >= 0))


class Plan:
    """Touches no GPU and allocates nothing. Its nodes are in the order in which their rings start them."""

    nodes: list[Step]
    origins: Column  # by node: the number of the captured one that it comes from
    heaps: dict[Heap, int]  # their sizes

    def __init__(self, trace: Trace, overlaps: bytes = b"", body: Body | None = None, first: int = 0) -> None:
        """Of the whole trace, or of one `body` in it whose first node has the number `first`."""
        self.trace = trace
        self.aliasing = Aliasing(trace, overlaps)
        self.transfers: dict[Step, Copy | Fill] = {}  # by the launches that a body makes of them
        nodes, kinds, origins, regions = self._route(overlaps, body, first)
        numbers: dict[Ring, int] = {}
        ring_of_kind = column([numbers.setdefault(node.ring, len(numbers)) for node in kinds.first])
        self.rings, self._program_ring_of = list(numbers), ring_of_kind.take(kinds.of_node)
        self._program_order = np.arange(len(nodes))
        self.accesses = accesses = Accesses(nodes, kinds, self.aliasing)
        self._cells = accesses.cells(self._program_order, accesses.bases)
        self._temporaries = self._find_temporaries(body)
        self.ring_masks = self._find_ring_masks(regions)
        self._program_regions = regions

        (order, self.heaps, offsets), self.conflicts, self.schedule = self._choose()
        self.nodes, self.kinds, self.origins, self.ring_of = nodes, kinds, origins, self._program_ring_of
        if order is not self._program_order:
            self.nodes, self.kinds = core.pick(nodes, order), Kinds(kinds.first, kinds.of_node.take(order))
            self.origins, self.ring_of = origins.take(order), self.ring_of.take(order)
        positions = order.argsort().tolist() if regions else []
        self.regions = dict(sorted((positions[index], region) for index, region in regions.items()))  # by node
        self.places = {  # by heap: the offset of each temporary
            heap: {accesses.roots[root]: offset for root, offset in zip(roots, offsets[heap], strict=True)}
            for heap, roots in self._temporaries.items()
        }

    @property
    def depth(self) -> int:
        """The nodes on the longest chain of dependencies. The reuse of memory makes none."""
        cells, lengths = self._cells, np.ones_like(self.ring_of)
        for index, region in self._program_regions.items():
            lengths[index] += max(plan.depth for plan in region.plans)
        if self.regions:  # each becomes a chain of so many copies of itself
            ends, repeats = np.cumsum(lengths), lengths[cells[:, 0]]
            cells = cells.repeat(repeats, axis=0)
            cells[:, 0] = ends[cells[:, 0]] + np.arange(len(cells)) - np.cumsum(repeats).repeat(repeats)
            cells = cells[cells[:, 0].argsort(kind="stable")]
        return int(find_levels(cells, np.zeros(lengths.sum(), np.int64)).max(initial=-1)) + 1

    def with_bodies(self) -> Iterator["Plan"]:
        """This plan and all that are inside it, each before those inside itself."""
        yield self
        for region in self.regions.values():
            for plan in region.plans:
                yield from plan.with_bodies()

    @cached_property
    def dependencies(self) -> list[list[int]]:
        """By node: its last conflict on each ring, and on its own also the last in another chain."""
        rows = np.column_stack([self.conflicts.latest, self.conflicts.outsiders]).tolist()
        return [sorted(set(row) - {-1}) for row in rows]

    def _route(self, overlaps: bytes, body: Body | None, first: int) -> _Routed:
        captured: list[Any] = self.trace.nodes if body is None else list(body.nodes)
        kinds = find_kinds(captured)
        if all(type(node) is Launch and not node.is_empty for node in kinds.first):
            return _Routed(captured, kinds, np.arange(first, first + len(captured)), {})
        nodes: list[Step] = []
        routed, places = route(captured, self.aliasing)
        if body is None and not has_control(captured):
            nodes += cast(list[Step], routed)
            return _Routed(nodes, find_kinds(nodes), column(places), {})
        numbers = list(number_nodes(captured, first))
        origins = [numbers[place] for place in places]
        for node, origin in zip(routed, origins, strict=True):
            if isinstance(node, Control):
                nodes.append(Region(node, origin, partial(Plan, self.trace, overlaps)))
            elif body is not None and isinstance(node, Copy | Fill):  # copy engines can neither jump nor call
                nodes.append(launch := as_launch(node))
                self.transfers[launch] = node
            else:
                nodes.append(node)
        regions = {index: node for index, node in enumerate(nodes) if isinstance(node, Region)}
        return _Routed(nodes, find_kinds(nodes), column(origins), regions)

    def _find_ring_masks(self, regions: dict[int, Region]) -> dict[object, int]:
        """By allocation or placeholder: a bit for each ring that uses it. The regions' followers join the rings."""
        ring_of = self._program_ring_of.copy()
        for index in regions:
            ring_of[index] = -1
        masks = self.accesses.ring_masks(ring_of)
        for region in regions.values():
            self.rings += [ring for ring in region.rings if ring not in self.rings]
            for root, ring in region.users():
                masks[root] |= 1 << self.rings.index(ring)
        return masks

    def _find_temporaries(self, body: Body | None) -> dict[Heap, list[int]]:
        """By their index among the roots. What a body did not allocate itself may carry values between its runs."""
        lasting: set[object] = set(self.trace.outputs)
        if body is not None:
            used = {view.root for node in body.nodes for view, _ in uses(node)}
            lasting |= used - {view.root for view in body.temporaries}
        found: defaultdict[tuple[Device, bool], list[int]] = defaultdict(list)
        for index, root in self.accesses.placeholders.items():
            if not root.is_argument and root not in lasting:
                found[root.device, root.host].append(index)
        return {Heap(*key): roots for key, roots in found.items()}

    def _choose(self) -> _Candidate:
        """Program order stands unless another is better, since its author may have overlapped copies and kernels."""
        in_order = self._complete(self._lay_out(self._program_order))
        is_one_chain = not self._temporaries and not np.count_nonzero(in_order.conflicts.chain_of)
        may_gain = not is_one_chain and np.count_nonzero(in_order.schedule.barriers)
        levels = choose_levels(self._cells, self._program_ring_of) if may_gain else None
        for stages in () if levels is None else stages_by_level(levels):
            layout = self._lay_out(self._pin_meetings(stages), by_chain=True)
            if all(nbytes <= in_order.layout.heaps[heap] + REORDERING_BUDGET for heap, nbytes in layout.heaps.items()):
                return min(in_order, self._complete(layout), key=lambda candidate: candidate.cost)
        return in_order

    def _pin_meetings(self, stages: Column) -> Column:
        """Kernels that wait for each other stay together. A node that came between them could wait for the first."""
        seats = self.trace.nodes[0].device._devices._mailboxes.seats
        return pinned(stages, self.accesses.users(seats)) if seats else stages

    def _lay_out(self, stages: Column, *, by_chain: bool = False) -> _Layout:
        """Nodes go in the order of their stages, and memory is reused only in a later stage."""
        order = stages if stages is self._program_order else stages.argsort(kind="stable")
        layout, accesses = _Layout(order, {}, {}), self.accesses
        if not self._temporaries:
            return layout
        positions, stage_at = layout.order.argsort(), stages[layout.order]
        first, last = accesses.first_and_last_users(positions)
        chain_of, chain_ends = np.zeros_like(stages), np.zeros_like(stages)
        if by_chain:
            cells = accesses.cells(positions, accesses.bases)
            chain_of = find_conflicts(cells, self._program_ring_of[order], len(self.rings)).chain_of
            np.maximum.at(chain_ends, chain_of, stage_at)
        chains = chain_of[last]
        rows = np.column_stack([stage_at[first], stage_at[last], np.diff(accesses.bases), chains, chain_ends[chains]])
        for heap, roots in self._temporaries.items():
            layout.offsets[heap], layout.heaps[heap] = plan_memory(list(map(Lifetime._make, rows[roots].tolist())))
        return layout

    def _complete(self, layout: _Layout) -> _Candidate:
        """Temporaries count by their place in the heap, so that one which reuses memory follows its last user."""
        cells, ring_of = self._cells, self._program_ring_of
        if self._temporaries or layout.order is not self._program_order:
            bases, end = self.accesses.bases.copy(), self.accesses.bases[-1]
            for heap, roots in self._temporaries.items():
                bases[roots] = end + np.array(layout.offsets[heap])
                end += layout.heaps[heap]
            cells, ring_of = self.accesses.cells(layout.order.argsort(), bases), ring_of[layout.order]
        conflicts = find_conflicts(cells, ring_of, len(self.rings))
        return _Candidate(layout, conflicts, schedule(conflicts.latest, ring_of))
