"""The passes in order: from a trace to nodes with rings, places in memory, and synchronisation."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hcq.buffer import Placeholder
from hcq.channel import Channel
from hcq.device import Device
from hcq.graph.aliasing import Aliasing
from hcq.graph.dependencies import Extent, find_dependencies
from hcq.graph.memory_plan import Lifetime, plan_memory
from hcq.graph.routing import route
from hcq.graph.schedule import schedule
from hcq.graph.trace import Trace
from hcq.work import LaunchWork


class Arena(NamedTuple):
    """Where temporaries live: a device's VRAM, or host memory on its behalf."""

    device: Device
    host: bool


@dataclass(slots=True)
class Usage:
    """Of one allocation or placeholder."""

    lanes: int  # a bit for each
    first: int  # node
    last: int


class Plan:
    """Touches no GPU and allocates nothing."""

    def __init__(self, trace: Trace, overlaps: bytes = b"") -> None:
        self.trace = trace
        self.aliasing = Aliasing(trace, overlaps)
        self.outputs = trace.outputs
        self.nodes = route(trace.nodes, self.aliasing)
        self.uses = [trace.uses(node.origin, node.work) for node in self.nodes]

        lane_of: dict[Channel, int] = {}
        self.lanes = [lane_of.setdefault(node.channel, len(lane_of)) for node in self.nodes]
        self.channels = list(lane_of)
        self.usages = self._find_usages()

        self.arenas: dict[Arena, int] = {}  # their sizes
        self.places: dict[object, tuple[Arena, int]] = {}  # of the temporaries
        self._place_temporaries()

        self.extents = self._locate_buffers()
        self.dependencies = self._find_dependencies()
        self.steps = schedule(self.dependencies, self.lanes)

    def _find_usages(self) -> dict[object, Usage]:
        usages: dict[object, Usage] = {}
        for index, (uses, lane) in enumerate(zip(self.uses, self.lanes, strict=True)):
            bit = 1 << lane
            for buffer, _ in uses:
                if usage := usages.get(buffer._root):
                    usage.lanes |= bit
                    usage.last = index
                else:
                    usages[buffer._root] = Usage(bit, index, index)
        return usages

    def _place_temporaries(self) -> None:
        outputs = set(self.outputs)
        lifetimes: defaultdict[tuple[Device, bool], dict[Placeholder, Lifetime]] = defaultdict(dict)
        for root, usage in self.usages.items():
            if type(root) is Placeholder and not root.is_argument and root not in outputs:
                lifetimes[root.device, root.host][root] = Lifetime(usage.first, usage.last, root.nbytes)
        for key, own in lifetimes.items():
            arena = Arena(*key)
            offsets, self.arenas[arena] = plan_memory(list(own.values()))
            self.places |= {root: (arena, offset) for root, offset in zip(own, offsets, strict=True)}

    def _locate_buffers(self) -> dict[Hashable, Extent]:
        """Temporaries by their place in the arena, so that one which reuses memory follows its last user."""
        extents: dict[Hashable, Extent] = {}
        for uses in self.uses:
            for buffer, _ in uses:
                if buffer not in extents:
                    space, offset = self.places.get(buffer._root) or (buffer._root, 0)
                    extents[buffer] = space, offset + buffer._extent.start, offset + buffer._extent.stop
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
        return find_dependencies(uses, self.lanes, extents)
