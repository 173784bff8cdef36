"""What a replay asks of the GPUs, in numbers."""

from dataclasses import dataclass

from hcq.api.nodes import walk
from hcq.graph.passes.plan import Plan
from hcq.runtime.executable import Executable


@dataclass(frozen=True)
class GraphStats:
    nodes: int  # kernels, copies, fills, conditions and loops, as captured; a body counts once
    depth: int  # the nodes on the longest chain of dependencies
    barriers: int  # within queues
    waits: int  # between queues
    command_bytes: int  # packets, with the descriptors and kernel arguments that they point to
    temporary_bytes: int


def measure(plan: Plan, executable: Executable) -> GraphStats:
    schedules = [each.schedule for each in plan.with_bodies()]
    return GraphStats(
        nodes=len(walk(plan.trace.nodes)),
        depth=plan.depth,
        barriers=sum(int(each.barriers.sum()) for each in schedules),
        waits=sum(len(awaited) for each in schedules for awaited in each.waits.values()),
        command_bytes=sum(map(len, executable.sections)) + executable.shared_bytes,
        temporary_bytes=sum(plan.heaps.values()),
    )
