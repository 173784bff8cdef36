"""Encoding a plan as one executable, whose single binder takes the graph's arguments and then its outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from hcq.api.buffer import BYTE, Buffer, Placeholder, signature_of
from hcq.api.transfer import check_fill_alignment
from hcq.api.work import CopyWork, LaunchWork
from hcq.encoding.expression import Operand, Slot, less, require
from hcq.graph.passes.plan import Heap, Plan
from hcq.graph.passes.routing import Routed
from hcq.graph.profiling.stamps import declare_stamps, timed
from hcq.graph.tracing.trace import Disjoint, GraphParameter, Trace
from hcq.native import core
from hcq.runtime.allocator import Allocation
from hcq.runtime.executable import CommandBuffer, Executable, Linker, Resource
from hcq.runtime.ring import Ring
from hcq.runtime.runtime import Runtime

_PLAIN_VALUES = (int, float, str, bytes, bool, type(None))  # the native core compares these by value


class Builder:
    def __init__(self, runtime: Runtime, plan: Plan, heaps: dict[Heap, Allocation]) -> None:
        """`heaps` holds the temporaries of the graph's other schedules, which never run at the same time."""
        self._heaps = heaps
        self._runtime = runtime
        self._plan = plan
        self._linker = Linker(runtime, f"the graph of {plan.trace.name}")
        self._addresses: dict[object, Operand] = {}  # by root
        self._ring_masks = dict(plan.ring_masks)
        gpus_of = {mask: _gpus(plan.rings, mask) for mask in set(self._ring_masks.values())}
        self.needs = {root: gpus_of[mask] for root, mask in self._ring_masks.items()}  # the GPUs that must reach it

    def build(self, *, stamped: bool = False) -> Executable:
        """If `stamped`, it takes one more parameter: host memory for two timestamps of each node."""
        linker, plan = self._linker, self._plan
        command_buffers = [linker.add_commands(ring) for ring in plan.rings]
        with linker.binder():
            self._addresses |= declare_arguments(linker, plan.trace, self._ring_masks, self.needs)
            stamps = declare_stamps(linker) if stamped else None
            self._place_memory()
            for check in plan.trace.checks:
                linker.slots.index(check)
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
        """Allocate the temporaries, and take hold of them and of the closure's buffers."""
        plan, heaps = self._plan, self._heaps
        for heap, nbytes in plan.heaps.items():
            if heap not in heaps or heaps[heap].nbytes < nbytes:
                heaps[heap] = self._runtime.allocate(heap.device._agent, nbytes, host=heap.host)
            self._ring_masks[heaps[heap]] = 0
        for root, (heap, offset) in plan.places.items():
            self._addresses[root] = heaps[heap].address + offset
            self._ring_masks[heaps[heap]] |= self._ring_masks[root]
        for heap in plan.heaps:
            self.needs[heaps[heap]] = _gpus(plan.rings, self._ring_masks[heaps[heap]])
        self._linker.held = {root: mask for root, mask in self._ring_masks.items() if isinstance(root, Allocation)}
        for root in self._linker.held:
            self._addresses[root] = root.address
            if self.needs[root] & ~root.reach:
                map_for(self._runtime, root, self.needs[root])

    def _address(self, buffer: Buffer) -> Operand:
        return self._addresses[buffer._root] + buffer._offset

    def _require_disjoint(self, pair: Disjoint) -> None:
        first, second, message, or_equal = pair
        if not self._plan.aliasing.may_overlap(first, second):
            return
        if first._root is second._root:
            distance = second._offset - first._offset
        else:
            distance = self._outer_address(second) - self._outer_address(first)
        overlap = less(distance, first.nbytes) & less(-distance, second.nbytes) & less(0, first.nbytes * second.nbytes)
        equal = less(abs(distance) + abs(first.nbytes - second.nbytes), 1) if or_equal else 0
        self._linker.slots.index(require(overlap ^ 1 | equal, message))

    def _outer_address(self, buffer: Buffer) -> Operand:
        """Also of a closure's buffer that no node uses."""
        root = buffer._root
        return root.address + buffer._offset if isinstance(root, Allocation) else self._address(buffer)

    def _encode(self, command_buffers: Sequence[CommandBuffer], stamps: Operand | None) -> None:
        """A ring's signal counts its nodes that others wait for. The values are constant, so edges cost no patches."""
        plan = self._plan
        signals = [self._linker.add_signal() for _ in command_buffers] if len(command_buffers) > 1 else []
        members: list[list[int]] = [[] for _ in command_buffers]
        for index, ring in enumerate(plan.ring_of):
            members[ring].append(index)
        awaited = ([index for index in own if plan.steps[index].signals] for own in members)
        values = {index: value for own in awaited for value, index in enumerate(own, 1)}
        # Ring by ring, so that each one's data lies together.
        for ring, (commands, own) in enumerate(zip(command_buffers, members, strict=True)):
            encoder = commands.encoder
            if commands.ring.engine == "compute" and stamps is None:  # what the hint adds would fall between stamps
                commands.compute.expect(len(own))
            for index in own:
                step = plan.steps[index]
                for earlier in step.waits:
                    encoder.wait(signals[plan.ring_of[earlier]], values[earlier])
                if step.barrier:
                    encoder.barrier()
                if step.waits:
                    encoder.acquire()
                if stamps is None:
                    self._encode_node(plan.nodes[index], commands)
                else:
                    with timed(commands, stamps, index):
                        self._encode_node(plan.nodes[index], commands)
                if step.signals:
                    encoder.signal(signals[ring], values[index])

    def _encode_node(self, node: Routed, commands: CommandBuffer) -> None:
        work = node.work
        if isinstance(work, LaunchWork):
            _device, program, grid, block, shared, arguments = work
            bits: list[Any] = list(arguments)
            for position, _ in program.buffer_positions:
                if isinstance(value := bits[position], Buffer):
                    bits[position] = self._addresses[value._root] + value._offset
            program.encode(commands, f"node {node.origin} (kernel {program.name})", grid, block, shared, bits)
            self._linker.kept.add(program)
        elif isinstance(work, CopyWork):
            dest, src = work
            nbytes = dest.nbytes if isinstance(dest.nbytes, int) else src.nbytes
            most = min(dest._most, src._most)
            # A constant length beyond the other end's extent is refused at every call; it need only encode.
            nbytes = min(nbytes, most) if isinstance(nbytes, int) else nbytes
            commands.copy.copy(self._address(dest), self._address(src), nbytes, most)
        else:
            dest, pattern, itemsize = work
            self._linker.slots.index(check_fill_alignment(self._address(dest), itemsize))
            commands.copy.fill(self._address(dest), pattern, itemsize, dest.nbytes, dest._most // itemsize * itemsize)


def _gpus(rings: Sequence[Ring], mask: int) -> int:
    return sum({1 << each.gpu_index for ring, each in enumerate(rings) if mask >> ring & 1})


def map_for(runtime: Runtime, allocation: Allocation, needs: int) -> None:
    if needs & ~allocation.reach:
        for agent in runtime.agents:
            if needs & agent.bit:
                runtime.map_for(allocation, agent, "a buffer of this graph")


def declare_arguments(
    linker: Linker, trace: Trace, ring_masks: Mapping[object, int], needs: Mapping[object, int]
) -> dict[object, Operand]:
    """Returns the slots for the addresses of arguments and outputs."""
    addresses: dict[object, Operand] = {}

    def declare_buffer(buffer: Buffer, name: str) -> None:
        root = buffer._root
        addresses[root] = slot = Slot(name)
        linker.declare(
            core.ADDRESS,
            slot,
            resource=Resource(name, ring_masks.get(root, 0)),
            needs=needs.get(root, 0),
            exact_type=Buffer,
            expected=signature_of(buffer.device._agent.device_id, buffer.host, buffer.dtype, buffer.shape),
        )

    for parameter in trace.parameters:
        if parameter.token.kind == "buffer":
            declare_buffer(parameter.value, parameter.name)
        else:
            _declare_other(linker, parameter)
    outputs = trace.outputs
    linker.declare(core.SEQUENCE, size=len(outputs))
    for root in outputs:
        declare_buffer(whole(root, root), "an output")
    return addresses


def whole(like: Placeholder, root: Allocation | Placeholder) -> Buffer:
    return Buffer(like.device, root, (like.nbytes,), BYTE)


def _declare_other(linker: Linker, parameter: GraphParameter) -> None:
    token, _, value = parameter
    if token.kind == "sequence":
        linker.declare(core.SEQUENCE, size=token.children)
    elif token.is_plain_record:
        linker.declare(core.RECORD, size=token.children, exact_type=token.detail[0], expected=token.detail[1])
    elif token.kind == "record":  # behind its token, so that no plain tuple can pass for it
        linker.declare(core.SEQUENCE, size=token.children + 1)
        linker.declare(core.IDENTITY, size=id(token))
    elif token.kind == "receiver":
        linker.declare(core.IDENTITY, size=token.detail)
    elif token.kind != "static":
        exact_type = value.numpy_type if value.needs_numpy_type else None
        linker.declare(core.REAL if value.is_float else core.INTEGER, value, exact_type=exact_type)
    elif type(value) in _PLAIN_VALUES:
        linker.declare(core.CONSTANT, expected=value)
    else:
        linker.declare(core.IDENTITY, size=id(value))
