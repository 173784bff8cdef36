"""What a replay asks of the GPUs, in numbers."""

from dataclasses import dataclass

from hcq.graph.passes.plan import Plan
from hcq.runtime.executable import Executable


@dataclass(frozen=True)
class GraphStats:
    nodes: int  # kernels, copies and fills, as captured
    depth: int  # the nodes on the longest chain of dependencies
    barriers: int  # within queues
    waits: int  # between queues
    command_bytes: int  # packets, with the descriptors and kernel arguments that they point to
    temporary_bytes: int


def measure(plan: Plan, executable: Executable) -> GraphStats:
    return GraphStats(
        nodes=len(plan.trace.nodes),
        depth=plan.depth,
        barriers=int(plan.schedule.barriers.sum()),
        waits=sum(map(len, plan.schedule.waits.values())),
        command_bytes=sum(map(len, executable.sections)),
        temporary_bytes=sum(plan.heaps.values()),
    )
