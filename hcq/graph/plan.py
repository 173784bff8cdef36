"""The passes in order: from a trace to nodes with rings, places in memory, and synchronisation."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from hcq.buffer import Placeholder
from hcq.channel import Channel
from hcq.device import Device
from hcq.graph.aliasing import Aliasing
from hcq.graph.dependencies import Access, find_dependencies
from hcq.graph.memory_plan import Lifetime, plan_memory
from hcq.graph.routing import Routed, route
from hcq.graph.schedule import schedule
from hcq.graph.trace import Trace
from hcq.work import LaunchWork


class Arena(NamedTuple):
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

        lane_of: dict[Channel, int] = {}
        self.lanes = [lane_of.setdefault(_channel(node), len(lane_of)) for node in self.nodes]
        self.channels = list(lane_of)

        self.arenas: dict[Arena, int] = {}  # their sizes
        self.places: dict[object, tuple[Arena, int]] = {}  # of the temporaries
        self._place_temporaries()

        accesses = [list(self._accesses(index)) for index in range(len(self.nodes))]
        self.dependencies = find_dependencies(accesses, self.lanes)
        self.steps = schedule(self.dependencies, self.lanes)

    def _place_temporaries(self) -> None:
        outputs = set(self.outputs)
        first: dict[Placeholder, int] = {}
        last: dict[Placeholder, int] = {}
        for index, uses in enumerate(self.uses):
            for buffer, _ in uses:
                root = buffer._root
                if isinstance(root, Placeholder) and not root.is_argument and root not in outputs:
                    first.setdefault(root, index)
                    last[root] = index
        by_arena: defaultdict[Arena, list[Placeholder]] = defaultdict(list)
        for root in first:
            by_arena[Arena(root.device, root.host)].append(root)
        for arena, roots in by_arena.items():
            offsets, self.arenas[arena] = plan_memory(
                [Lifetime(first[root], last[root], root.nbytes) for root in roots]
            )
            self.places.update((root, (arena, offset)) for root, offset in zip(roots, offsets, strict=True))

    def _accesses(self, index: int) -> Iterator[Access]:
        """Temporaries by their place in the arena, so that one which reuses memory follows its last user."""
        for buffer, writes in self.uses[index]:
            root, extent = buffer._root, buffer._extent
            space: Hashable
            space, offset = self.places.get(root) or (root, 0)
            yield Access(space, offset + extent.start, offset + extent.stop, writes)
            if shared := self.aliasing.class_of(root):
                yield Access(shared, 0, 1, writes)
        node = self.nodes[index].work
        if isinstance(node, LaunchWork) and node.program.variant.module.has_state:
            yield Access(node.program.memory, 0, 1, True)


def _channel(node: Routed) -> Channel:
    unit = node.device._unit
    return unit.compute if isinstance(node.work, LaunchWork) else unit.copy
