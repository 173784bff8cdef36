"""Reads a QMD of version 3, 4 or 5, and applies the checks of the hardware's scheduler."""

from __future__ import annotations

import functools
from math import prod
from typing import NamedTuple

from hcq.encoding.structs import BitField
from hcq.hal.system import align_up
from hcq.mock.errors import RuleError
from hcq.mock.nv.chips import Chip
from hcq.mock.nv.methods import ChannelError, Release, reduction_name
from hcq.nv.abi import qmd, rm

LAYOUTS = {3: qmd.QMDV03_00, 4: qmd.QMDV04_00, 5: qmd.QMDV05_00}
SIZES = {3: 256, 4: 384, 5: 384}
BANKS, RELEASES, DEPENDANTS = 8, 3, 2
MOST_THREADS, MOST_BLOCK_DEPTH, MOST_REGISTERS, MOST_BARRIERS = 1024, 64, 255, 16
REGISTERS_PER_QUARTER = 16384  # a warp lives in one of an SM's four register files
LEAST_SHARED_KIB = 32
MOST_CLUSTER_BLOCKS = 16
DATA_BANK = 3  # of `__constant__` variables
MOST_BANK_BYTES = 1 << 16
MOST_LOCAL_BYTES = 1 << 20
BANK_ALIGNMENT, PROGRAM_ALIGNMENT = 64, 128
RELEASE_BYTES = {"SEMAPHORE_ONE_WORD": 4, "SEMAPHORE_TWO_WORDS": 8}

# The versions name one field differently; some also store it shifted, which the name then says.
OTHER_NAMES = {
    "GRID_WIDTH": "CTA_RASTER_WIDTH",
    "GRID_HEIGHT": "CTA_RASTER_HEIGHT",
    "GRID_DEPTH": "CTA_RASTER_DEPTH",
    "REGISTER_COUNT": "REGISTER_COUNT_V",
    **{
        f"RELEASE_SEMAPHORE{slot}_{new}_{half}": f"RELEASE{slot}_{old}_{half}"
        for slot in range(RELEASES)
        for new, old in (("ADDR", "ADDRESS"), ("PAYLOAD", "PAYLOAD"))
        for half in ("LOWER", "UPPER")
    },
}


class Shape(NamedTuple):
    """What the launches of one kernel mostly have in common."""

    runs: bool  # a null grid only releases and schedules
    entry: int
    block: tuple[int, int, int]
    cluster: tuple[int, int, int]  # in blocks; the grid counts these
    registers: int
    barriers: int
    shared_bytes: int
    local_bytes: int  # those that count down from the top of the window
    total_local_bytes: int
    banks: tuple[int, ...]  # the valid ones
    wastes_cache: bool  # it asks an SM for more shared memory than its blocks can use there
    invalidates_data: bool
    invalidates_constants: bool
    invalidates_data_bank: bool
    invalidates_code: bool
    flushes: bool
    releases: tuple[tuple[int, Release, bool], ...]  # slot, form, and whether a memory barrier comes first
    dependants: tuple[tuple[int, bool, int], ...]  # slot, whether that QMD is read anew, and what its counter loses
    counter: int  # of dependences
    requires_pcas: bool


def sked_error(check: str, reason: str) -> ChannelError:
    return ChannelError(rm.ROBUST_CHANNEL_GR_EXCEPTION, f"SKEDCHECK{check}: {reason}")


class Format:
    """One version of the QMD. A descriptor is one integer, with its first byte lowest."""

    def __init__(self, chip: Chip) -> None:
        if chip.qmd_version not in LAYOUTS:
            raise RuleError(f"the mock cannot run the QMDs of {chip.name}, which have version {chip.qmd_version}")
        self.nbytes = SIZES[chip.qmd_version]
        self._chip = chip
        self._layout = LAYOUTS[chip.qmd_version]
        self._grid = [self._locate(f"GRID_{axis}")[0] for axis in ("WIDTH", "HEIGHT", "DEPTH")]
        self._banks = [
            (*self._halves("CONSTANT_BUFFER_ADDR", bank), self._layout["CONSTANT_BUFFER_SIZE_SHIFTED4"][bank])
            for bank in range(BANKS)
        ]
        varying = [*self._grid, *(bits for bank in self._banks for bits in bank if isinstance(bits, BitField))]
        varying += [
            bits
            for name, bits in self._layout.fields.items()
            if name.startswith("RELEASE") and name.endswith(("LOWER", "UPPER"))
        ]
        varying += [bits for name, bits in self._layout.fields.items() if name.endswith(("_POINTER", "_LATCH_ID"))]
        self._shape_mask = (1 << 8 * self.nbytes) - 1
        for bits in varying:
            self._shape_mask &= ~(bits.mask << bits.low)
        self._shapes = functools.lru_cache(1024)(self._read_shape)

    def shape(self, descriptor: int) -> Shape:
        return self._shapes(descriptor & self._shape_mask)

    def grid(self, descriptor: int) -> list[int]:
        return [descriptor >> bits.low & bits.mask for bits in self._grid]

    def bank(self, descriptor: int, index: int) -> tuple[int, int]:
        lower, upper, shift, size = self._banks[index]
        address, nbytes = (
            (upper.decode(descriptor) << 32 | lower.decode(descriptor)) << shift,
            size.decode(descriptor) << 4,
        )
        if nbytes > MOST_BANK_BYTES:
            raise sked_error("23_CONSTANT_BUFFER_SIZE", f"constant bank {index} has {nbytes:,} bytes")
        if address % BANK_ALIGNMENT:
            raise RuleError(f"constant bank {index} is at {address:#x}, which is not aligned to {BANK_ALIGNMENT}")
        return address, nbytes

    def semaphore(self, descriptor: int, slot: int) -> tuple[int, int]:
        """Its address and payload."""
        name = f"RELEASE_SEMAPHORE{slot}"
        return self._wide(descriptor, f"{name}_ADDR"), self._wide(descriptor, f"{name}_PAYLOAD")

    def dependant(self, descriptor: int, slot: int) -> int:
        name = f"DEPENDENT_QMD{slot}_POINTER"
        if name not in self._layout:
            raise RuleError(f"the mock cannot follow dependent QMD {slot} of version {self._chip.qmd_version}")
        return self._layout[name].decode(descriptor) << 8

    def latch(self, descriptor: int, role: str) -> int | None:
        """The one that it is to ARRIVE_AT or to WAIT_ON, if any."""
        if f"{role}_LATCH_VALID" not in self._layout or not self._layout[f"{role}_LATCH_VALID"].decode(descriptor):
            return None
        return self._layout[f"{role}_LATCH_ID"].decode(descriptor)

    def _locate(self, name: str, index: int | None = None) -> tuple[BitField, int]:
        """A field, and by how much it is shifted."""
        for spelling, shift in [
            (name, 0),
            (OTHER_NAMES.get(name, ""), 0),
            *((f"{name}_SHIFTED{n}", n) for n in (4, 6, 7)),
        ]:
            if spelling in self._layout:
                return self._layout[spelling] if index is None else self._layout[spelling][index], shift
        # Version 3 numbers the slots in their names.
        prefix = "RELEASE" if name.startswith("RELEASE") else "DEPENDENT_QMD"
        return self._layout[f"{prefix}{index}{name.removeprefix(prefix)}"], 0

    def _halves(self, name: str, index: int | None = None) -> tuple[BitField, BitField, int]:
        (lower, shift), (upper, _) = self._locate(f"{name}_LOWER", index), self._locate(f"{name}_UPPER", index)
        return lower, upper, shift

    def _wide(self, descriptor: int, name: str) -> int:
        lower, upper, shift = self._halves(name)
        return (upper.decode(descriptor) << 32 | lower.decode(descriptor)) << shift

    def _number(self, descriptor: int, name: str, index: int | None = None) -> int:
        bits, shift = self._locate(name, index)
        return bits.decode(descriptor) << shift

    def _name(self, descriptor: int, name: str, index: int | None = None) -> str:
        bits, _ = self._locate(name, index)
        return bits.describe(bits.decode(descriptor))

    def _read_shape(self, descriptor: int) -> Shape:
        number = functools.partial(self._number, descriptor)
        kind, local_bytes = self._kind(descriptor), number("SHADER_LOCAL_MEMORY_HIGH_SIZE")
        shape = Shape(
            runs=kind != "GRID_NULL",
            entry=self._wide(descriptor, "PROGRAM_ADDRESS"),
            block=(number("CTA_THREAD_DIMENSION0"), number("CTA_THREAD_DIMENSION1"), number("CTA_THREAD_DIMENSION2")),
            cluster=self._cluster(descriptor) if kind == "GRID_GPC_CGA" else (1, 1, 1),
            registers=number("REGISTER_COUNT"),
            barriers=number("BARRIER_COUNT"),
            shared_bytes=number("SHARED_MEMORY_SIZE"),
            local_bytes=local_bytes,
            total_local_bytes=local_bytes + number("SHADER_LOCAL_MEMORY_LOW_SIZE"),
            banks=tuple(bank for bank in range(BANKS) if number("CONSTANT_BUFFER_VALID", bank)),
            wastes_cache=False,
            invalidates_data=bool(number("INVALIDATE_SHADER_DATA_CACHE")),
            invalidates_data_bank=bool(
                number("INVALIDATE_SHADER_CONSTANT_CACHE") or number("CONSTANT_BUFFER_INVALIDATE", DATA_BANK)
            ),
            invalidates_constants=bool(
                number("INVALIDATE_SHADER_CONSTANT_CACHE") or number("CONSTANT_BUFFER_INVALIDATE", 0)
            ),
            invalidates_code=bool(number("INVALIDATE_INSTRUCTION_CACHE")),
            flushes=self._name(descriptor, "CWD_MEMBAR_TYPE") == "L1_SYSMEMBAR",
            releases=tuple(
                self._release(descriptor, slot) for slot in range(RELEASES) if number("RELEASE_ENABLE", slot)
            ),
            dependants=tuple(
                self._link(descriptor, slot) for slot in range(DEPENDANTS) if number("DEPENDENT_QMD_ENABLE", slot)
            ),
            counter=number("DEPENDENCE_COUNTER"),
            requires_pcas=bool(number("REQUIRE_SCHEDULING_PCAS")),
        )
        if shape.runs:
            self._check_threads(shape)
            self._check_memory(shape, descriptor)
            return shape._replace(wastes_cache=self._shared_kib(descriptor, "TARGET") > self._useful_kib(shape))
        return shape

    def _kind(self, descriptor: int) -> str:
        version = self._number(descriptor, "QMD_MAJOR_VERSION")
        if version != self._chip.qmd_version:
            reason = f"the QMD has version {version}, but this GPU reads version {self._chip.qmd_version}"
            raise ChannelError(rm.ROBUST_CHANNEL_GR_EXCEPTION, reason)
        if "QMD_TYPE" in self._layout:
            kind = self._name(descriptor, "QMD_TYPE")
        else:
            kind = "QUEUE" if self._number(descriptor, "IS_QUEUE") else "GRID_CTA"
        if kind not in ("GRID_CTA", "GRID_GPC_CGA", "GRID_NULL"):
            raise RuleError(f"the mock cannot run a QMD of type {kind}")
        if self._number(descriptor, "DEPENDENCE_COUNTER") > 1:
            raise RuleError("the mock cannot run a QMD with a dependence counter above 1")
        return kind

    def _cluster(self, descriptor: int) -> tuple[int, int, int]:
        x, y, z = (self._number(descriptor, f"GPC_CGA_{axis}") for axis in ("WIDTH", "HEIGHT", "DEPTH"))
        if not 0 < x * y * z <= MOST_CLUSTER_BLOCKS:
            raise RuleError(f"a cluster has 1 to {MOST_CLUSTER_BLOCKS} blocks, not {x} x {y} x {z}")
        return x, y, z

    def _link(self, descriptor: int, slot: int) -> tuple[int, bool, int]:
        action = self._name(descriptor, "DEPENDENT_QMD_ACTION", slot)
        if action not in ("QMD_SCHEDULE", "QMD_INVALIDATE_COPY_SCHEDULE", "QMD_DECREMENT_DEPENDENCE"):
            raise RuleError(f"the mock cannot run the dependent QMD action {action}")
        return slot, "INVALIDATE" in action, 1 if "DECREMENT" in action else 0

    def _release(self, descriptor: int, slot: int) -> tuple[int, Release, bool]:
        def field(name: str) -> str:
            return self._name(descriptor, f"RELEASE_{name}", slot)

        size = field("STRUCTURE_SIZE")
        release = Release(
            nbytes=RELEASE_BYTES.get(size, 8 if field("PAYLOAD64B") == "TRUE" else 4),
            timestamp=size == "SEMAPHORE_FOUR_WORDS",
            reduction=reduction_name(field("REDUCTION_OP")) if field("REDUCTION_ENABLE") == "TRUE" else None,
            signed=field("REDUCTION_FORMAT").startswith("SIGNED"),
        )
        return slot, release, field("MEMBAR_TYPE") == "FE_SYSMEMBAR"

    def _check_threads(self, shape: Shape) -> None:
        threads = prod(shape.block)
        if not threads:
            raise sked_error("16_CTA_THREAD_DIMENSION_ZERO", f"the block is {shape.block}")
        if threads > MOST_THREADS or shape.block[2] > MOST_BLOCK_DEPTH:
            raise sked_error("11_TOTAL_THREADS", f"the block is {shape.block}")
        if not 0 < shape.registers <= MOST_REGISTERS:
            raise sked_error("06_REGISTER_COUNT", f"a thread has {shape.registers} registers")
        if align_up(threads, 128) // 128 * align_up(32 * shape.registers, 256) > REGISTERS_PER_QUARTER:
            raise sked_error("19_CTA_REGISTER_CONSUMPTION", f"{threads} threads have {shape.registers} registers each")
        if shape.barriers > MOST_BARRIERS:
            raise RuleError(f"the QMD asks for {shape.barriers} barriers, but a block has {MOST_BARRIERS}")
        if shape.entry % PROGRAM_ALIGNMENT:
            raise sked_error("13_PROGRAM_OFFSET", f"the program at {shape.entry:#x} is not aligned to 128")

    def _shared_kib(self, descriptor: int, which: str) -> int:
        return 4 * (self._number(descriptor, f"{which}_SM_CONFIG_SHARED_MEM_SIZE") - 1)

    def _useful_kib(self, shape: Shape) -> int:
        """The least configuration, of those that libcuda uses, with which an SM holds as many blocks as with any."""
        chip, warps = self._chip, align_up(prod(shape.block), 32) // 32
        by_registers = REGISTERS_PER_QUARTER // align_up(32 * shape.registers, 256) * 4
        most = min(chip.blocks_per_sm, chip.warps_per_sm // warps, by_registers // warps)
        configs = [kib for kib in chip.shared_configs if kib >= LEAST_SHARED_KIB]
        return max(configs, key=lambda kib: (min(most, (kib << 10) // max(shape.shared_bytes, 1)), -kib))

    def _check_memory(self, shape: Shape, descriptor: int) -> None:
        if shape.local_bytes % 16 or shape.local_bytes > MOST_LOCAL_BYTES:
            raise sked_error("03_LOCAL_MEMORY_HIGH_SIZE", f"a thread has {shape.local_bytes:,} bytes")
        configs = self._chip.shared_configs
        if shape.shared_bytes % 128 or shape.shared_bytes > configs[-1] << 10:
            raise sked_error("14_SHARED_MEMORY_SIZE", f"a block has {shape.shared_bytes:,} bytes")
        least, target, most = (self._shared_kib(descriptor, name) for name in ("MIN", "TARGET", "MAX"))
        if not any(least <= kib <= most and shape.shared_bytes <= kib << 10 for kib in configs):
            reason = f"no shared-memory size from {least} to {most} KiB holds a block's {shape.shared_bytes:,} bytes"
            raise sked_error("18_L1_CONFIG_TOO_SMALL", reason)
        if min(least, target) << 10 < shape.shared_bytes:
            reason = f"an SM may be set to {min(least, target)} KiB, but a block needs {shape.shared_bytes:,} bytes"
            raise sked_error("18_L1_CONFIG_TOO_SMALL", reason)


format_of = functools.cache(Format)
