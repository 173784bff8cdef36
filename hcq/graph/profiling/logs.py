"""Timestamps of the nodes in bodies. All runs of a body store theirs in one place, so a kernel moves them to a log."""

from collections.abc import Iterator
from dataclasses import dataclass

from hcq.api.nodes import WhileLoop
from hcq.graph.passes.plan import Plan
from hcq.graph.profiling.stamps import PAIR_BYTES
from hcq.native import core
from hcq.runtime.ring import Ring

MOST_RUNS = 4096
MOST_LOG_BYTES = 16 << 20
COUNT_BYTES = 64  # gates.cu has this as well


@dataclass(frozen=True)
class Log:
    """Of one ring in one body: a count of runs, the pairs of the present run, and those of the first runs."""

    start: int  # in a submission's timestamps
    run_bytes: int
    capacity: int

    @property
    def present(self) -> int:
        return self.start + COUNT_BYTES

    @property
    def end(self) -> int:
        return self.present + (1 + self.capacity) * self.run_bytes

    def reset(self, stamps: int) -> None:
        core.view(stamps + self.start, COUNT_BYTES)[:] = bytes(COUNT_BYTES)

    def runs(self, stamps: int) -> range:
        """The address of each one's first pair."""
        count = core.view(stamps + self.start, 4).cast("I")[0]
        return range(stamps + self.present + self.run_bytes, stamps + self.end, self.run_bytes)[:count]


def lay_out_logs(plan: Plan) -> dict[tuple[Plan, Ring], Log]:
    """They follow the pairs of the plan's own nodes."""
    logs: dict[tuple[Plan, Ring], Log] = {}
    end = len(plan.nodes) * PAIR_BYTES
    for body, runs in _bodies(plan, 1):
        for ring in dict.fromkeys(node.ring for node in body.nodes):
            run_bytes = len(body.nodes) * PAIR_BYTES
            logs[body, ring] = log = Log(end, run_bytes, min(runs, MOST_RUNS, max(MOST_LOG_BYTES // run_bytes, 1)))
            end = log.end
    return logs


def _bodies(plan: Plan, runs: int) -> Iterator[tuple[Plan, int]]:
    """Each with how often it can run."""
    for region in plan.regions.values():
        inner_runs = runs * region.node.at_most if isinstance(region.node, WhileLoop) else runs
        for body in region.plans:
            yield body, inner_runs
            yield from _bodies(body, inner_runs)
