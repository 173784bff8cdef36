"""The passes in order: from a trace to nodes with rings, places in memory, and synchronisation."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from hcq.api.device import Device
from hcq.api.modules import image_in
from hcq.api.nodes import Launch
from hcq.api.view import Placeholder
from hcq.graph.passes.aliasing import Aliasing
from hcq.graph.passes.dependencies import Extent, find_dependencies, find_levels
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
        self.nodes, self.origins = route(trace.nodes, self.aliasing)
        self.uses = [node.uses() for node in self.nodes]
        self._add_module_uses()

        index_of: dict[Ring, int] = {}
        self.ring_of = [index_of.setdefault(node.ring, len(index_of)) for node in self.nodes]
        self.rings = list(index_of)
        self.ring_masks = self._find_ring_masks()  # by allocation or placeholder: a bit for each ring that uses it

        self.heaps: dict[Heap, int] = {}  # their sizes
        self.places: dict[object, tuple[Heap, int]] = {}  # of the temporaries
        self._place_temporaries()

        self.extents = self._locate_views()
        self._accesses = self._find_accesses()
        self.dependencies = find_dependencies(self._accesses[0], self.ring_of, self._accesses[1])
        self.steps = schedule(self.dependencies, self.ring_of)

    @property
    def depth(self) -> int:
        return max(find_levels(*self._accesses), default=-1) + 1

    def _add_module_uses(self) -> None:
        """A kernel reads all variables of its module, and writes them unless they are only `__constant__` data."""
        image_of = functools.cache(image_in)
        for node, uses in zip(self.nodes, self.uses, strict=True):
            if type(node) is Launch and node.program.has_data:
                module = node.program.variant.module
                uses.append((image_of(node.device, node.program.memory, module), module.has_state))

    def _find_ring_masks(self) -> dict[object, int]:
        ring_masks: dict[object, int] = {}
        for uses, ring in zip(self.uses, self.ring_of, strict=True):
            bit = 1 << ring
            for view, _ in uses:
                ring_masks[view.root] = ring_masks.get(view.root, 0) | bit
        return ring_masks

    def _place_temporaries(self) -> None:
        outputs = set(self.trace.outputs)
        temporaries = [
            root
            for root in self.ring_masks
            if type(root) is Placeholder and not root.is_argument and root not in outputs
        ]
        if not temporaries:
            return
        users = [(view.root, index) for index, uses in enumerate(self.uses) for view, _ in uses]
        first, last = dict(reversed(users)), dict(users)  # a dict keeps the last value for a key
        lifetimes: defaultdict[tuple[Device, bool], dict[Placeholder, Lifetime]] = defaultdict(dict)
        for root in temporaries:
            lifetimes[root.device, root.host][root] = Lifetime(first[root], last[root], root.nbytes)
        for key, own in lifetimes.items():
            heap = Heap(*key)
            offsets, self.heaps[heap] = plan_memory(list(own.values()))
            self.places |= {root: (heap, offset) for root, offset in zip(own, offsets, strict=True)}

    def _locate_views(self) -> dict[Hashable, Extent]:
        """Temporaries by their place in the heap, so that one which reuses memory follows its last user."""
        extents: dict[Hashable, Extent] = {}
        for view in {view: None for uses in self.uses for view, _ in uses}:
            root, extent = view.root, view.extent
            if root in self.places:
                heap, offset = self.places[root]
                extents[view] = heap, offset + extent.start, offset + extent.stop
            else:
                extents[view] = root, extent.start, extent.stop
        return extents

    def _find_accesses(self) -> tuple[list[Sequence[tuple[Hashable, bool]]], dict[Hashable, Extent]]:
        """Nodes also meet in the classes of their buffers."""
        uses: list[Sequence[tuple[Hashable, bool]]] = list(self.uses)
        extents = dict(self.extents)

        def add_use(index: int, space: Hashable, writes: bool) -> None:
            uses[index] = [*uses[index], (space, writes)]
            extents[space] = space, 0, 1

        if self.aliasing.has_classes:
            for index, own in enumerate(self.uses):
                for view, writes in own:
                    if shared := self.aliasing.class_of(view.root):
                        add_use(index, shared, writes)
        return uses, extents
