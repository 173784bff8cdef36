"""The passes in order: from a trace to nodes with rings, places in memory, and synchronisation."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hcq.buffer import Buffer, Placeholder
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

        self.dependencies = find_dependencies(self._with_hidden_uses(), self.lanes, self._locate)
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

    def _with_hidden_uses(self) -> list[Sequence[tuple[Hashable, bool]]]:
        """Nodes also meet in the classes of their buffers, and in the globals of their kernels' modules."""
        all_uses: list[Sequence[tuple[Hashable, bool]]] = list(self.uses)
        for index, node in enumerate(self.nodes):
            if self.aliasing.has_classes:
                classes = [(self.aliasing.class_of(buffer._root), writes) for buffer, writes in self.uses[index]]
                all_uses[index] = [*all_uses[index], *(use for use in classes if use[0])]
            if type(work := node.work) is LaunchWork and work.program.has_state:
                all_uses[index] = [*all_uses[index], (work.program.memory, True)]
        return all_uses

    def _locate(self, used: Hashable) -> Extent:
        """Temporaries by their place in the arena, so that one which reuses memory follows its last user."""
        if not isinstance(used, Buffer):
            return used, 0, 1
        space, offset = self.places.get(used._root) or (used._root, 0)
        return space, offset + used._extent.start, offset + used._extent.stop
