"""Encoding a plan as one executable, whose single binder takes the graph's arguments and then its outputs."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from hcq.api.nodes import Disjoint, Launch
from hcq.api.transfer import encode_transfer
from hcq.api.view import View
from hcq.encoding import tensor_map
from hcq.encoding.expression import Operand, less, require
from hcq.graph.bindings import declare_arguments, index_result
from hcq.graph.passes.accesses import Column
from hcq.graph.passes.plan import Plan
from hcq.graph.positions import LaunchNames
from hcq.graph.profiling.stamps import declare_stamps, end_timing, start_timing
from hcq.native import core
from hcq.runtime.allocator import Allocation
from hcq.runtime.executable import CommandBuffer, Executable, Linker
from hcq.runtime.ring import Ring
from hcq.runtime.runtime import Runtime


class Builder:
    def __init__(self, runtime: Runtime, plan: Plan) -> None:
        self._runtime = runtime
        self._plan = plan
        self._linker = Linker(runtime, f"the graph of {plan.trace.name}")
        self._addresses: dict[object, Operand] = {}  # by root
        self._gpus_of = {mask: _gpus(plan.rings, mask) for mask in set(plan.ring_masks.values())}
        self._held: dict[Allocation, int] = {}  # with their ring masks
        self.needs: dict[object, int] = {}  # by placeholder: the GPUs that must reach it
        for root, mask in plan.ring_masks.items():
            if isinstance(root, Allocation):
                self._held[root] = mask
            else:
                self.needs[root] = self._gpus_of[mask]

    def build(self, *, stamped: bool = False) -> Executable:
        """If `stamped`, it takes one more argument: host memory for two timestamps of each node."""
        linker, plan = self._linker, self._plan
        command_buffers = [linker.add_commands(ring) for ring in plan.rings]
        with linker.binder():
            self._addresses |= declare_arguments(linker, plan.trace, plan.ring_masks, self.needs)
            stamps = declare_stamps(linker) if stamped else None
            for check in plan.trace.checks:
                linker.slots.index(check)
            self.result_slots = index_result(linker, plan.trace)
            self._place_memory()  # its slots differ between schedules, so they follow the result's
            for pair in plan.trace.disjoint:
                self._require_disjoint(pair)
            self._encode(command_buffers, stamps)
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
        for root, mask in held.items():
            addresses[root] = root.address
            if self._gpus_of[mask] & ~root.reach:
                self._runtime.map_for_graph(root, self._gpus_of[mask])
        self._linker.held = held

    def _address(self, view: View) -> Operand:
        return self._addresses[view.root] + view.offset

    def _require_disjoint(self, pair: Disjoint) -> None:
        first, second, message, or_equal = pair
        if not self._plan.aliasing.may_overlap(first, second):
            return
        if first.root is second.root:
            distance = second.offset - first.offset
        else:
            distance = self._outer_address(second) - self._outer_address(first)
        overlap = less(distance, first.nbytes) & less(-distance, second.nbytes) & less(0, first.nbytes * second.nbytes)
        equal = less(abs(distance) + abs(first.nbytes - second.nbytes), 1) if or_equal else 0
        self._linker.slots.index(require(overlap ^ 1 | equal, message))

    def _outer_address(self, view: View) -> Operand:
        """Also of a closure's buffer that no node uses."""
        root = view.root
        return root.address + view.offset if isinstance(root, Allocation) else self._address(view)

    def _encode(self, command_buffers: Sequence[CommandBuffer], stamps: Operand | None) -> None:
        """A ring's signal counts its nodes that others wait for. The values are constant, so edges cost no patches."""
        plan = self._plan
        members = [np.flatnonzero(plan.ring_of == ring) for ring in range(len(command_buffers))]
        signalling = plan.schedule.signalling
        edges: dict[int, tuple[Operand, int]] = {}  # by the node that signals
        for own in members if len(members) > 1 else ():
            signal = self._linker.add_signal()
            awaited = [index for index in own.tolist() if index in signalling]
            edges |= {index: (signal, value) for value, index in enumerate(awaited, 1)}
        addresses, views = self._addresses, plan.accesses.views
        self._linker.slots.name(views, [addresses[view.root] + view.offset for view in views])
        # Ring by ring, so that each one's data lies together.
        for commands, own in zip(command_buffers, members, strict=True):
            if commands.ring.engine == "compute":
                self._prepare_launches(commands, own, is_timed=stamps is not None)
            self._encode_ring(commands, own, edges, stamps)

    def _prepare_launches(self, commands: CommandBuffer, own: Column, *, is_timed: bool) -> None:
        """All nodes of a compute ring are launches."""
        plan, indices = self._plan, own.tolist()
        launches = cast(list[Launch], [plan.nodes[index] for index in indices])
        programs = [launch.program for launch in launches]
        self._linker.kept.update(programs)
        if any(program.has_multiples for program in set(programs)):
            for launch in launches:
                arguments = [self._address(each) if type(each) is View else each for each in launch.arguments]
                launch.program.require_multiples(self._linker.slots, arguments)
        if any(program.map_positions for program in set(programs)):
            for launch in launches:
                for view in launch.mapped().values():
                    self._require_aligned_map(view, launch.name)
        names = [program.name for program in programs]
        commands.launches = LaunchNames([plan.origins[index] for index in indices], names, plan.schedule.barriers[own])
        if not is_timed:  # what the hint adds would fall between stamps
            commands.compute.expect(len(own))

    def _require_aligned_map(self, view: View, kernel: str) -> None:
        message = f"the buffer of a tensor map for {kernel} must start at a multiple of {tensor_map.GRANULE} bytes"
        self._linker.slots.index(require(less(self._address(view) % tensor_map.GRANULE, 1), message))

    def _encode_ring(
        self, commands: CommandBuffer, own: Column, edges: Mapping[int, tuple[Operand, int]], stamps: Operand | None
    ) -> None:
        plan, encoder = self._plan, commands.encoder
        nodes, waits, barriers = plan.nodes, plan.schedule.waits, plan.schedule.barriers[own].tolist()
        # As the ring counts its nodes. -1 stays as it is.
        leaders, outsiders = (
            (own.searchsorted(each[own], side="right") - 1).tolist()
            for each in (plan.conflicts.leaders, plan.conflicts.outsiders)
        )
        for index, barrier, needs in zip(own.tolist(), barriers, zip(leaders, outsiders, strict=True), strict=True):
            if barrier:
                encoder.barrier()
            if index in waits:
                for earlier in waits[index]:
                    encoder.wait(*edges[earlier])
                encoder.acquire()
            if stamps is not None:
                start_timing(commands, stamps, index)
            if isinstance(node := nodes[index], Launch):
                node.program.encode(commands, node.config, node.arguments, needs)
            else:
                encode_transfer(commands, node, self._address)
            if stamps is not None:
                end_timing(commands, stamps, index)
            if index in edges:
                encoder.signal(*edges[index])


def _gpus(rings: Sequence[Ring], mask: int) -> int:
    return sum({1 << ring.gpu_index for index, ring in enumerate(rings) if mask >> index & 1})
