"""A plan's nodes as the commands of its rings."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from hcq.api.nodes import Launch, WhileLoop, Work
from hcq.api.transfer import encode_transfer
from hcq.api.view import View
from hcq.encoding import tensor_map
from hcq.encoding.expression import Operand, less, require
from hcq.graph.edges import Baton, Batons, Counters, Edges
from hcq.graph.gates import Gates, RegionEncoder, launch_helper
from hcq.graph.passes.accesses import Column
from hcq.graph.passes.plan import Plan
from hcq.graph.passes.regions import Region
from hcq.graph.positions import LaunchNames
from hcq.graph.profiling.logs import lay_out_logs
from hcq.graph.profiling.stamps import end_timing, start_timing
from hcq.hal.backend import Launches
from hcq.native import core
from hcq.runtime.allocator import Allocation
from hcq.runtime.executable import CommandBuffer, Linker


class Addresses(dict[object, Operand]):
    """Of placeholders. An allocation has its own."""

    def of(self, view: View) -> Operand:
        root = view.root
        return (root.address if type(root) is Allocation else self[root]) + view.offset


class _Kernels(NamedTuple):
    """Of a plan, by kind of node. Those that are no launches have None."""

    dispatches: list[Any]
    names: list[Any]
    stand_alone: list[bool]  # as a run


class PlanEncoder:
    def __init__(self, linker: Linker, plan: Plan, addresses: Addresses, stamps: Operand | None) -> None:
        """`addresses` has those of the plan's placeholders, and gains those of its bodies' temporaries."""
        self._linker = linker
        self._plan = plan
        self._addresses = addresses
        self._stamps = stamps
        self._names = {commands: LaunchNames() for commands in linker.command_buffers}
        self._edges: dict[Plan, Edges] = {plan: Counters(linker, plan)}
        self._gates: dict[Region, Gates] = {}
        self._logs = {} if stamps is None else lay_out_logs(plan)
        self._stamped = {key: Baton(linker) for key in self._logs}  # from a ring to itself: its timestamps have landed
        for each in plan.with_bodies():
            for region in each.regions.values():
                self._add_region(region)
            linker.slots.name(each.accesses.unplaced, addresses.of)  # so that stamps take views for their addresses
        self._kernels = {each: self._find_kernels(each) for each in plan.with_bodies()}

    def encode(self) -> None:
        """Ring by ring, so that each one's data lies together."""
        for commands, names in self._names.items():
            if commands.ring.engine == "compute":
                commands.launches = names
                if self._stamps is None:  # what the hint adds would fall between stamps
                    commands.compute.expect(_count_launches(self._plan, commands))
            self._encode_ring(commands, self._plan, None)

    def _find_kernels(self, plan: Plan) -> _Kernels:
        kernels, is_timed = _Kernels([], [], []), self._stamps is not None
        programs = [node.program for node in plan.kinds.first if type(node) is Launch]
        self._linker.kept.update(programs)
        if any(program.has_multiples or program.map_positions for program in programs):
            self._require_alignments([node for node in plan.nodes if type(node) is Launch])
        for node in plan.kinds.first:
            program = node.program if type(node) is Launch else None
            kernels.dispatches.append(program and program.dispatch(cast(Launch, node).config))
            kernels.names.append(program and program.name)
            is_special = program and (program.is_indirect or program.is_fenced or program.grid_barrier)
            kernels.stand_alone.append(is_timed or bool(is_special))
        return kernels

    def _add_region(self, region: Region) -> None:
        self._gates[region] = Gates(self._linker, region)
        for plan in region.plans:
            self._edges[plan] = Batons(self._linker, plan)
            for heap, places in plan.places.items():
                start = self._addresses[region.memory[heap]]
                self._addresses |= {temporary: start + offset for temporary, offset in places.items()}

    def _encode_ring(self, commands: CommandBuffer, plan: Plan, gate: Operand | None) -> None:
        """A follower takes its part in a region where that stands in the plan's order, so no cycle of waits forms."""
        own = _members(plan, commands)
        for index, region in plan.regions.items():
            if commands.ring in region.rings:
                self._encode_work(commands, plan, own[own < index])
                self._encode_region(commands, plan, index, gate)
                own = own[own > index]
        self._encode_work(commands, plan, own)

    def _encode_region(self, commands: CommandBuffer, plan: Plan, index: int, gate: Operand | None) -> None:
        region, edges = plan.regions[index], self._edges[plan]
        encode_body = partial(self._encode_body, commands, region)
        encoder = RegionEncoder(self._gates[region], commands, gate, encode_body)
        if commands.ring is not region.ring:
            encoder.encode()
            return
        stamps = self._stamps_of(commands, plan)
        if index in plan.schedule.waits:
            _wait(commands, edges, index, plan.schedule.waits[index])
        if stamps is not None:
            start_timing(commands, stamps, index)
        encoder.encode()
        if stamps is not None:
            end_timing(commands, stamps, index)
        if index in edges.signalling:
            edges.signal(commands, index)

    def _encode_body(self, commands: CommandBuffer, region: Region, plan: Plan, gate: Operand | None) -> None:
        self._encode_ring(commands, plan, gate)
        if self._stamps is not None and (log := self._logs.get((plan, commands.ring))):
            stamped, encoder = self._stamped[plan, commands.ring], commands.compute
            stamped.give(encoder)
            stamped.take(encoder)
            encoder.acquire()
            arguments = self._stamps + log.start, log.run_bytes, log.capacity
            launch_helper(self._linker, commands, region, "keep_timestamps", arguments)

    def _stamps_of(self, commands: CommandBuffer, plan: Plan) -> Operand | None:
        if self._stamps is None or plan is self._plan:
            return self._stamps
        return self._stamps + self._logs[plan, commands.ring].present

    def _encode_work(self, commands: CommandBuffer, plan: Plan, own: Column) -> None:
        """Launches, copies and fills. All that the ring has started before them has ended.

        Launches with nothing but barriers between them go to the encoder as one *run*. Any other node is its own.
        """
        if not len(own):
            return
        encoder, edges, stamps = commands.encoder, self._edges[plan], self._stamps_of(commands, plan)
        nodes, waits, signalling = cast(list[Work], plan.nodes), plan.schedule.waits, edges.signalling
        places, barriers = own.data, plan.schedule.barriers.take(own).tolist()
        starts: Sequence[int] = range(len(own))
        if commands.ring.engine == "compute":
            starts, launches = self._find_runs(plan, own), self._prepare_launches(commands, plan, own, barriers)
        for start, stop in pairwise([*starts, len(own)]):
            first, last = places[start], places[stop - 1]
            if barriers[start]:
                encoder.barrier()
            if first in waits:
                _wait(commands, edges, first, waits[first])
            if stamps is not None:
                start_timing(commands, stamps, first)
            if not isinstance(node := nodes[first], Launch):
                encode_transfer(commands, node, self._addresses.of)
            elif node.program.is_indirect:
                node.program.encode(commands, node.config, node.arguments)
            elif node.program.is_fenced:
                encoder.memory_barrier()
                commands.compute.launch_run(launches, range(start, stop))
                encoder.memory_barrier()
            else:
                commands.compute.launch_run(launches, range(start, stop))
            if stamps is not None:
                end_timing(commands, stamps, last)
            if last in signalling:
                edges.signal(commands, last)

    def _find_runs(self, plan: Plan, own: Column) -> list[int]:
        """Where each starts among these launches."""
        stand_alone, schedule = self._kernels[plan].stand_alone, plan.schedule
        if not schedule.waits and not any(stand_alone):
            return [0]
        is_alone = np.array(core.pick(stand_alone, plan.kinds.of_node.take(own)))
        is_start = is_alone | schedule.has_waits[own]
        is_start[0] = True
        is_start[1:] |= (is_alone | schedule.is_awaited[own])[:-1]
        starts: list[int] = np.flatnonzero(is_start).tolist()
        return starts

    def _prepare_launches(self, commands: CommandBuffer, plan: Plan, own: Column, barriers: list[int]) -> Launches:
        kernels, kind_of, names = self._kernels[plan], plan.kinds.of_node.take(own), self._names[commands]
        leaders, outsiders = plan.conflicts.leaders, plan.conflicts.outsiders
        if len(names) or len(own) < len(plan.nodes):  # number them as the ring does, with -1 for those before these
            numbers = np.append(-1, len(names) + np.arange(len(own)))
            leaders, outsiders = (numbers[own.searchsorted(each[own], side="right")] for each in (leaders, outsiders))
        names.extend(plan.origins.take(own), core.pick(kernels.names, kind_of), barriers)
        nodes = plan.nodes if len(own) == len(plan.nodes) else core.pick(plan.nodes, own)
        arguments: list[Any] = [launch.arguments for launch in cast(list[Launch], nodes)]
        return Launches(core.pick(kernels.dispatches, kind_of), arguments, barriers, (leaders.data, outsiders.data))

    def _require_alignments(self, launches: list[Launch]) -> None:
        for launch in launches:
            if launch.program.has_multiples:
                arguments = [self._addresses.of(each) if type(each) is View else each for each in launch.arguments]
                launch.program.require_multiples(self._linker.slots, arguments)
            for view in launch.mapped().values() if launch.program.map_positions else ():
                self._require_aligned_map(view, launch.name)

    def _require_aligned_map(self, view: View, kernel: str) -> None:
        message = f"the buffer of a tensor map for {kernel} must start at a multiple of {tensor_map.GRANULE} bytes"
        self._linker.slots.index(require(less(self._addresses.of(view) % tensor_map.GRANULE, 1), message))


def _wait(commands: CommandBuffer, edges: Edges, node: int, awaited: tuple[int, ...]) -> None:
    for earlier in awaited:
        edges.wait(commands, node, earlier)
    commands.encoder.acquire()


def _members(plan: Plan, commands: CommandBuffer) -> Column:
    if plan.rings == [commands.ring]:
        return np.arange(len(plan.nodes))
    return np.flatnonzero(plan.ring_of == (plan.rings.index(commands.ring) if commands.ring in plan.rings else -1))


def _count_launches(plan: Plan, commands: CommandBuffer) -> int:
    """The most that the ring runs. A region counts as its test."""
    count = len(_members(plan, commands))
    for region in plan.regions.values():
        rounds = region.node.at_most if isinstance(region.node, WhileLoop) else 1
        count += rounds * sum(_count_launches(body, commands) for body in region.plans)
    return count
