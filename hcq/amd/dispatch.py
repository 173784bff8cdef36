"""What a kernel expects when it starts: its registers, hidden arguments and dispatch packet.

On ROCm's queues firmware derives these from the kernel's descriptor. On a PM4 queue that falls to the driver.
"""

from collections.abc import Iterator
from typing import NamedTuple

from hcq.amd.abi import gfx11, gfx12
from hcq.amd.loader import USER_SGPRS, AmdKernel
from hcq.amd.target import Target
from hcq.compiler.binary import KernelCode
from hcq.encoding.expression import Operand, maximum, minimum
from hcq.encoding.image import Section, SlotTable
from hcq.errors import UsageError
from hcq.hal.backend import Dimensions, Dispatch
from hcq.hal.indirect import GridPlace
from hcq.hal.system import align_up

WAVE_LANES = 32
LDS_GRANULE, LDS_ALLOCATION, LDS_BYTES = 512, 1024, 64 << 10  # what RSRC2 counts, what a CU hands out, all that it has
SIMDS_PER_CU, WAVES_PER_SIMD, BARRIERS_PER_CU = 2, 16, 16
GRID_BLOCKS_OFFSET = 40  # in the grid's barrier, where ROCm's device library reads how many blocks will arrive
SCRATCH_UNIT = 256
DISPATCH_PACKET_BYTES = 64
GRID_SIZE_OFFSET, KERNARG_ADDRESS_OFFSET = 12, 40  # in the dispatch packet
KERNEL_DISPATCH_HEADER = 2 | 1 << 8 | 2 << 9 | 2 << 11  # the type, a barrier, and fences of system scope
DIMENSIONS = 3  # HIP puts 3 in every dispatch packet
TMPRING_SIZES = {11: gfx11.COMPUTE_TMPRING_SIZE, 12: gfx12.COMPUTE_TMPRING_SIZE}

# The registers and fields used here are at the same places on gfx12.
START_X = gfx11.COMPUTE_START_X.number
NUM_THREAD_X = gfx11.COMPUTE_NUM_THREAD_X.number
RESTART_X = gfx11.COMPUTE_RESTART_X.number
USER_DATA = gfx11.COMPUTE_USER_DATA_0.number
PRIV = gfx11.COMPUTE_PGM_RSRC1.encode(PRIV=1)
VGPRS = gfx11.COMPUTE_PGM_RSRC1["VGPRS"]
WGP_MODE = gfx11.COMPUTE_PGM_RSRC1.encode(WGP_MODE=1)
TRAP_PRESENT = gfx11.COMPUTE_PGM_RSRC2.encode(TRAP_PRESENT=1)
LDS_SIZE = gfx11.COMPUTE_PGM_RSRC2["LDS_SIZE"]
INITIATOR = gfx11.COMPUTE_DISPATCH_INITIATOR.encode(
    COMPUTE_SHADER_EN=1, FORCE_START_AT_000=1, ORDER_MODE=1, CS_W32_EN=1
)
_ZEROED = (*range(START_X, START_X + 3), gfx11.COMPUTE_RESOURCE_LIMITS.number, *range(RESTART_X, RESTART_X + 3))


class KernargSegment(NamedTuple):
    """The memory of one launch: its arguments, and after them the dispatch packet if the kernel reads that."""

    template: Section  # with a blank for each argument
    alignment: int
    packet: int | None  # offset


def registers(launch: Dispatch, code: AmdKernel, target: Target) -> dict[int, Operand]:
    """All but the pointers into the launch's segment, by number and in order."""
    entry = launch.module_address + code.entry
    lds_granules = (launch.config.shared + (code.static_shared + LDS_GRANULE - 1)) // LDS_GRANULE
    # On gfx12 the bit of TRAP_PRESENT means dynamic VGPRs instead.
    trap_present = TRAP_PRESENT if target.has_trap_handler and target.generation < 12 else 0
    rsrc2 = code.rsrc2 & ~LDS_SIZE.encode(LDS_SIZE.mask) | trap_present
    values: dict[int, Operand] = dict.fromkeys(_ZEROED, 0)
    values.update(enumerate(launch.config.block, NUM_THREAD_X))
    values |= {
        gfx11.COMPUTE_PGM_LO.number: entry >> 8 & 0xFFFFFFFF,
        gfx11.COMPUTE_PGM_HI.number: entry >> 40,
        gfx11.COMPUTE_PGM_RSRC1.number: code.rsrc1 | (PRIV if target.privileged_waves else 0),
        gfx11.COMPUTE_PGM_RSRC2.number: (lds_granules << LDS_SIZE.low) + rsrc2,
        gfx11.COMPUTE_PGM_RSRC3.number: code.rsrc3,
    }
    constants = {"queue_ptr": target.queue_descriptor, "dispatch_id": 0, "private_segment_size": code.scratch}
    for name, register in user_registers(code).items():
        if name in constants:
            for index in range(USER_SGPRS[name]):
                values[register + index] = constants[name] >> 32 * index & 0xFFFFFFFF
    return {register: values[register] for register in sorted(values)}


def user_registers(code: AmdKernel) -> dict[str, int]:
    """The first register of each value that the kernel asks to find in its SGPRs."""
    places, register = {}, USER_DATA
    for name in code.user_sgprs:
        places[name] = register
        register += USER_SGPRS[name]
    return places


def segment(launch: Dispatch, code: AmdKernel, target: Target, slots: SlotTable) -> KernargSegment:
    # Scalar loads are merged, and so can read past the last argument.
    nbytes, packet = align_up(code.kernarg_size, 16), None
    fields = list(_hidden_arguments(launch, code, target))
    if "dispatch_ptr" in code.user_sgprs:
        packet = align_up(nbytes, DISPATCH_PACKET_BYTES)
        nbytes = packet + DISPATCH_PACKET_BYTES
        fields += [(packet + offset, size, value) for offset, size, value in _dispatch_packet(launch, code)]
    template = Section(slots)
    template.allocate(nbytes)
    for offset, size, value in fields:
        template.store(offset, size, value)
    for number, parameter in enumerate(code.parameters):
        template.leave_blank(parameter.offset, parameter.size, number)
    if packet is None:
        return KernargSegment(template, code.kernarg_alignment, None)
    template.store(packet + KERNARG_ADDRESS_OFFSET, 8, template.address(0))
    return KernargSegment(template, max(code.kernarg_alignment, DISPATCH_PACKET_BYTES), packet)


def grid_places(launch: Dispatch, code: AmdKernel, segment: KernargSegment) -> list[GridPlace]:
    """The last three follow the segment, and are for the packet that dispatches."""
    hidden = [code.hidden.get(f"block_count_{axis}") for axis in "xyz"]
    places = [GridPlace(place.offset, place.size, axis) for axis, place in enumerate(hidden) if place]
    if segment.packet is not None:
        threads = enumerate(launch.config.block)
        places += [GridPlace(segment.packet + GRID_SIZE_OFFSET + 4 * axis, 4, axis, size) for axis, size in threads]
    return places + [GridPlace(len(segment.template.content) + 4 * axis, 4, axis) for axis in range(3)]


def _hidden_arguments(launch: Dispatch, code: AmdKernel, target: Target) -> Iterator[tuple[int, int, Operand]]:
    """Those left out are zero: the remainders and global offsets, since a grid is of whole blocks from the origin."""
    values: dict[str, Operand] = {
        "block_count_x": launch.config.grid[0],
        "block_count_y": launch.config.grid[1],
        "block_count_z": launch.config.grid[2],
        "group_size_x": launch.config.block[0],
        "group_size_y": launch.config.block[1],
        "group_size_z": launch.config.block[2],
        "grid_dims": DIMENSIONS,
        "dynamic_lds_size": launch.config.shared,
        "printf_buffer": target.printf_buffer,
        "queue_ptr": target.queue_descriptor,
        "shared_base": target.shared_base,
        "private_base": target.private_base,
        "multigrid_sync_arg": launch.grid_barrier,
    }
    return ((place.offset, place.size, values[kind]) for kind, place in code.hidden.items() if kind in values)


def _dispatch_packet(launch: Dispatch, code: AmdKernel) -> Iterator[tuple[int, int, Operand]]:
    """An hsa_kernel_dispatch_packet_t, whose grid counts threads."""
    yield 0, 2, KERNEL_DISPATCH_HEADER
    yield 2, 2, DIMENSIONS
    for axis, (blocks, threads) in enumerate(zip(launch.config.grid, launch.config.block, strict=True)):
        yield 4 + 2 * axis, 2, threads
        yield GRID_SIZE_OFFSET + 4 * axis, 4, blocks * threads
    yield 24, 4, code.scratch
    yield 28, 4, launch.config.shared + code.static_shared
    yield 32, 8, launch.module_address + code.descriptor


def blocks_in_workgroup_processor(code: AmdKernel, block: Dimensions, shared: Operand, vgpr_bytes: int) -> Operand:
    """How many a pair of compute units can hold at once. `vgpr_bytes` are those of one."""
    vgprs = vgpr_bytes // (SIMDS_PER_CU * WAVE_LANES * 4)  # of one SIMD, which hands them out in 64 granules
    waves_per_simd = min(vgprs // align_up(8 * (VGPRS.decode(code.rsrc1) + 1), vgprs // 64), WAVES_PER_SIMD)
    units = 2 if code.rsrc1 & WGP_MODE else 1  # that one block spreads over
    waves = (maximum(block[0] * block[1] * block[2], 1) + (WAVE_LANES - 1)) // WAVE_LANES
    lds_granules = maximum((shared + (code.static_shared + LDS_ALLOCATION - 1)) // LDS_ALLOCATION, 1)
    by_waves = units * SIMDS_PER_CU * waves_per_simd // waves
    by_lds = units * LDS_BYTES // LDS_ALLOCATION // lds_granules
    return minimum(minimum(by_waves, by_lds), units * BARRIERS_PER_CU) * (2 // units)


def scratch_units(code: KernelCode, generation: int) -> int:
    """The scratch of one wave, in `SCRATCH_UNIT`s."""
    most = TMPRING_SIZES[generation]["WAVESIZE"].mask * SCRATCH_UNIT // WAVE_LANES
    if code.scratch > most:
        raise UsageError(
            f"kernel {code.name!r} needs {code.scratch:,} bytes of scratch for each thread, and this GPU has at most "
            f"{most:,}; move its local arrays to a buffer"
        )
    return align_up(code.scratch * WAVE_LANES, SCRATCH_UNIT) // SCRATCH_UNIT


def tmpring_size(code: KernelCode, generation: int, waves_per_engine: int) -> int:
    return TMPRING_SIZES[generation].encode(WAVES=waves_per_engine, WAVESIZE=scratch_units(code, generation))
