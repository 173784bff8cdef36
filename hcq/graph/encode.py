"""Encoding a plan as one executable, whose single binder takes the graph's arguments and then its outputs."""

import functools
import operator
from collections.abc import Sequence
from typing import cast

from hcq.api.nodes import Disjoint
from hcq.encoding.expression import less, require
from hcq.graph.bindings import declare_arguments, index_result
from hcq.graph.commands import Addresses, PlanEncoder
from hcq.graph.passes.plan import Plan
from hcq.graph.profiling.stamps import declare_stamps
from hcq.native import core
from hcq.runtime.allocator import Allocation
from hcq.runtime.executable import Executable, Linker
from hcq.runtime.ring import Ring
from hcq.runtime.runtime import Runtime


class Builder:
    def __init__(self, runtime: Runtime, plan: Plan) -> None:
        self._runtime = runtime
        self._plan = plan
        self._linker = Linker(runtime, f"the graph of {plan.trace.name}")
        self._addresses = Addresses()
        self._gpus_of = {mask: _gpus(plan.rings, mask) for mask in set(plan.ring_masks.values())}
        held = plan.ring_masks.copy()
        # By placeholder: the GPUs that must reach it.
        self.needs: dict[object, int] = {
            root: self._gpus_of[held.pop(root)] for root in plan.accesses.placeholders.values()
        }
        self._held = cast(dict[Allocation, int], held)  # with their ring masks

    def build(self, *, stamped: bool = False) -> Executable:
        """If `stamped`, it takes one more argument: host memory for two timestamps of each node."""
        linker, plan = self._linker, self._plan
        for ring in plan.rings:
            linker.add_commands(ring)
        with linker.binder():
            self._addresses |= declare_arguments(linker, plan.trace, plan.ring_masks, self.needs)
            stamps = declare_stamps(linker) if stamped else None
            for check in plan.trace.checks:
                linker.slots.index(check)
            self.result_slots = index_result(linker, plan.trace)
            self._place_memory()  # its slots differ between schedules, so they follow the result's
            for pair in plan.trace.disjoint:
                self._require_disjoint(pair)
            PlanEncoder(linker, plan, self._addresses, stamps).encode()
        for agent in self._runtime.agents:
            if agent.compute in plan.rings:  # for its scratch and its modules
                linker.touch(agent.domain, 1 << plan.rings.index(agent.compute))
        executable = linker.link(core.ORDERED, bound=True)
        executable.prepare()
        return executable

    def _place_memory(self) -> None:
        """Claim room for the temporaries, and take hold of the closure's buffers."""
        plan, held, addresses = self._plan, self._held, self._addresses
        for heap, nbytes in plan.heaps.items():
            mask = functools.reduce(operator.or_, map(plan.ring_masks.__getitem__, plan.places[heap]))
            workspace = self._runtime.workspace(heap.device._agent, host=heap.host)
            start = self._linker.claim(workspace, nbytes, mask, _gpus(plan.rings, mask))
            addresses |= {temporary: start + offset for temporary, offset in plan.places[heap].items()}
        if any(gpus & ~plan.accesses.reach for gpus in self._gpus_of.values()):
            for root, mask in held.items():
                self._runtime.map_for_graph(root, self._gpus_of[mask])
        self._linker.held = held

    def _require_disjoint(self, pair: Disjoint) -> None:
        first, second, message, or_equal = pair
        if not self._plan.aliasing.may_overlap(first, second):
            return
        if first.root is second.root:
            distance = second.offset - first.offset
        else:
            distance = self._addresses.of(second) - self._addresses.of(first)
        overlap = less(distance, first.nbytes) & less(-distance, second.nbytes) & less(0, first.nbytes * second.nbytes)
        equal = less(abs(distance) + abs(first.nbytes - second.nbytes), 1) if or_equal else 0
        self._linker.slots.index(require(overlap ^ 1 | equal, message))


def _gpus(rings: Sequence[Ring], mask: int) -> int:
    return sum({1 << ring.gpu_index for index, ring in enumerate(rings) if mask >> index & 1})
