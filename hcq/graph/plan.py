"""The passes in order: from a trace to nodes with rings, places in memory, and synchronisation."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from hcq.buffer import Buffer, Placeholder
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

        self.dependencies = find_dependencies(list(map(self._accesses, self.nodes, self.uses)), self.lanes)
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

    def _accesses(self, node: Routed, uses: Sequence[tuple[Buffer, bool]]) -> list[Access]:
        """Temporaries by their place in the arena, so that one which reuses memory follows its last user."""
        accesses: list[Access] = []
        for buffer, writes in uses:
            root, extent = buffer._root, buffer._extent
            space, offset = self.places.get(root) or (root, 0)
            accesses.append((space, offset + extent.start, offset + extent.stop, writes))
            if self.aliasing.has_classes and (shared := self.aliasing.class_of(root)):
                accesses.append((shared, 0, 1, writes))
        if isinstance(work := node.work, LaunchWork) and work.program.variant.module.has_state:
            accesses.append((work.program.memory, 0, 1, True))
        return accesses


def _channel(node: Routed) -> Channel:
    unit = node.device._unit
    return unit.compute if isinstance(node.work, LaunchWork) else unit.copy
