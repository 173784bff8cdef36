"""The passes in order: from a trace to nodes with rings, places in memory, and synchronisation."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from hcq.api.buffer import Placeholder
from hcq.api.device import Device
from hcq.api.work import LaunchWork
from hcq.graph.passes.aliasing import Aliasing
from hcq.graph.passes.dependencies import Extent, find_dependencies
from hcq.graph.passes.memory_plan import Lifetime, plan_memory
from hcq.graph.passes.routing import route
from hcq.graph.passes.schedule import schedule
from hcq.graph.tracing.trace import Trace
from hcq.runtime.ring import Ring


class Heap(NamedTuple):
    """Where temporaries live: a device's VRAM, or host memory on its behalf."""

    device: Device
    host: bool


class Plan:
    """Touches no GPU and allocates nothing."""

    def __init__(self, trace: Trace, overlaps: bytes = b"") -> None:
        self.trace = trace
        self.aliasing = Aliasing(trace, overlaps)
        self.outputs = trace.outputs
        self.nodes = route(trace.nodes, self.aliasing)
        self.uses = [trace.uses(node.origin, node.work) for node in self.nodes]

        index_of: dict[Ring, int] = {}
        self.ring_of = [index_of.setdefault(node.ring, len(index_of)) for node in self.nodes]
        self.rings = list(index_of)
        self.ring_masks = self._find_ring_masks()  # by allocation or placeholder: a bit for each ring that uses it

        self.heaps: dict[Heap, int] = {}  # their sizes
        self.places: dict[object, tuple[Heap, int]] = {}  # of the temporaries
        self._place_temporaries()

        self.extents = self._locate_buffers()
        self.dependencies = self._find_dependencies()
        self.steps = schedule(self.dependencies, self.ring_of)

    def _find_ring_masks(self) -> dict[object, int]:
        ring_masks: dict[object, int] = {}
        for uses, ring in zip(self.uses, self.ring_of, strict=True):
            bit = 1 << ring
            for buffer, _ in uses:
                ring_masks[buffer._root] = ring_masks.get(buffer._root, 0) | bit
        return ring_masks

    def _place_temporaries(self) -> None:
        outputs = set(self.outputs)
        temporaries = [
            root
            for root in self.ring_masks
            if type(root) is Placeholder and not root.is_argument and root not in outputs
        ]
        if not temporaries:
            return
        users = [(buffer._root, index) for index, uses in enumerate(self.uses) for buffer, _ in uses]
        first, last = dict(reversed(users)), dict(users)  # a dict keeps the last value for a key
        lifetimes: defaultdict[tuple[Device, bool], dict[Placeholder, Lifetime]] = defaultdict(dict)
        for root in temporaries:
            lifetimes[root.device, root.host][root] = Lifetime(first[root], last[root], root.nbytes)
        for key, own in lifetimes.items():
            heap = Heap(*key)
            offsets, self.heaps[heap] = plan_memory(list(own.values()))
            self.places |= {root: (heap, offset) for root, offset in zip(own, offsets, strict=True)}

    def _locate_buffers(self) -> dict[Hashable, Extent]:
        """Temporaries by their place in the heap, so that one which reuses memory follows its last user."""
        extents: dict[Hashable, Extent] = {}
        for buffer in {buffer: None for uses in self.uses for buffer, _ in uses}:
            root, extent = buffer._root, buffer._extent
            if root in self.places:
                heap, offset = self.places[root]
                extents[buffer] = heap, offset + extent.start, offset + extent.stop
            else:
                extents[buffer] = root, extent.start, extent.stop
        return extents

    def _find_dependencies(self) -> list[tuple[int, ...]]:
        """Nodes also meet in the classes of their buffers, and in the globals of their kernels' modules."""
        uses: list[Sequence[tuple[Hashable, bool]]] = list(self.uses)
        extents = dict(self.extents)

        def add_use(index: int, space: Hashable, writes: bool) -> None:
            uses[index] = [*uses[index], (space, writes)]
            extents[space] = space, 0, 1

        if self.aliasing.has_classes:
            for index, own in enumerate(self.uses):
                for buffer, writes in own:
                    if shared := self.aliasing.class_of(buffer._root):
                        add_use(index, shared, writes)
        for index, node in enumerate(self.nodes):
            if type(work := node.work) is LaunchWork and work.program.has_state:
                add_use(index, work.program.memory, True)
        return find_dependencies(uses, self.ring_of, extents)
