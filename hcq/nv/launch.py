"""What a launch reads from memory: a QMD, then constant bank 0 with the driver's values and the arguments."""

import functools
import math
import struct
from typing import NamedTuple

from hcq.compiler.binary import KernelCode
from hcq.encoding.expression import Expr, Operand, less, maximum, minimum, where
from hcq.encoding.image import IMAGE_SLOT, Section, SlotTable
from hcq.hal.backend import Dimensions, Dispatch
from hcq.hal.indirect import GridPlace
from hcq.hal.system import align_up
from hcq.nv import qmd
from hcq.nv.chips import RESERVED_SHARED_BYTES, Chip, Geometry
from hcq.nv.loader import CONSTANTS_BANK, NvKernel, warps_that_fit
from hcq.nv.options import Options

ALIGNMENT = 256  # of a QMD, and of a constant bank
MOST_LAUNCH_BYTES = 3 * ALIGNMENT + (1 << 16)  # padding, a QMD and the largest bank
WARP_THREADS = 32

LOCAL_WINDOW_BYTES = 1 << 24
RESERVED_LOCAL_BYTES = 0x240  # of each thread, above its stack
STACK_TOP = LOCAL_WINDOW_BYTES - RESERVED_LOCAL_BYTES

_VALUES = qmd.TABLES[4].fields
GRID_OF_BLOCKS = _VALUES["QMD_TYPE"].values["GRID_CTA"]
GRID_OF_CLUSTERS = _VALUES["QMD_TYPE"].values["GRID_GPC_CGA"]
NO_CALL_LIMIT = _VALUES["API_VISIBLE_CALL_LIMIT"].values["NO_CHECK"]
# With these a kernel sees what any earlier one wrote, so that a chain needs no methods between its launches.
COHERENCE = {
    "CWD_MEMBAR_TYPE": _VALUES["CWD_MEMBAR_TYPE"].values["L1_SYSMEMBAR"],
    "INVALIDATE_TEXTURE_DATA_CACHE": 1,
    "INVALIDATE_SHADER_DATA_CACHE": 1,
    "INVALIDATE_SHADER_CONSTANT_CACHE": 1,
}


class _LoadedKernel(NamedTuple):
    """All of a `Dispatch` but its sizes."""

    code: NvKernel
    module_address: int
    cluster: tuple[int, ...]
    grid_barrier: int


class ComputeContext:
    """All that launches on one GPU have in common."""

    def __init__(
        self, chip: Chip, geometry: Geometry, options: Options, shared_window: int, local_window: int, enabled_tpcs: int
    ) -> None:
        self.chip = chip
        self.options = options
        self.shared_window = shared_window
        self.local_window = local_window
        self.local_memory: tuple[int, int] | None = None  # its address, and the bytes for each TPC
        self.local_count = enabled_tpcs if options.local_count == "tpcs" else 0xFF
        self._geometry = geometry
        self._enabled_tpcs = enabled_tpcs
        self._area = chip.driver_area
        self.qmd = qmd.LAYOUTS[chip.qmd_version]
        self.bank_offset = align_up(4 * self.qmd.nwords, ALIGNMENT)
        (self._bank_address,) = self.qmd.fields["CONSTANT_BUFFER_ADDR(0)"]
        self._grid_places = [self._places_of_grid(axis) for axis in range(3)]
        self._kernel_bytes = functools.lru_cache(maxsize=256)(self._build_kernel)
        self._launch_bytes = functools.lru_cache(maxsize=1024)(self._build_launch)

    def local_bytes_per_tpc(self, code: KernelCode) -> int:
        per_warp = align_up(WARP_THREADS * _local_bytes_per_thread(code), 0x200)
        return align_up(per_warp * self._geometry.warps_per_sm * self._geometry.sms_per_tpc, 0x8000)

    def local_bytes(self, code: KernelCode) -> int:
        """Every thread that the chip can hold has its own place."""
        return align_up(self.local_bytes_per_tpc(code) * self._geometry.tpcs, 0x20000)

    def resident_blocks(self, code: KernelCode, block: Dimensions, dynamic: Operand, cluster: int) -> Operand:
        """A cluster lies in one GPC. Those differ in size from board to board, so each may leave some SMs over."""
        assert isinstance(code, NvKernel)
        pair = self._geometry.sms_per_tpc
        sms = self._enabled_tpcs * pair - self._geometry.gpcs * (cluster - math.gcd(cluster, pair))
        return self._blocks_in_sm(code, block, _shared_bytes(code, dynamic)) * (sms - sms % cluster)

    def describe(self, launch: Dispatch, slots: SlotTable) -> Section:
        """A template of the QMD and the bank, with a blank for each argument."""
        code, (grid, block, shared) = launch.code, launch.config
        assert isinstance(code, NvKernel)
        kernel = _LoadedKernel(code, launch.module_address, launch.cluster, launch.grid_barrier)
        fixed_block = is_constant(block) and isinstance(shared, int)
        known_grid = tuple(size if isinstance(size, int) else 0 for size in grid)
        data = Section(slots)
        data.content += self._launch_bytes(kernel, known_grid, (block, shared) if fixed_block else None)
        if not fixed_block:
            self._put_block(data, kernel, block, shared)
        for axis, size in enumerate(grid):
            if isinstance(size, Expr):
                self._put_grid(data, kernel, axis, size)

        area, bank = self._area, self.bank_offset
        position, width, shift = self._bank_address
        data.relocate(bit=position, width=width, slot=IMAGE_SLOT, addend=bank, shift=shift)
        own_address = bank if area.own_address_is_bank else bank + code.parameter_base
        data.relocate(bit=8 * (bank + area.own_address), width=64, slot=IMAGE_SLOT, addend=own_address)
        for number, parameter in enumerate(code.parameters):
            data.leave_blank(bank + code.parameter_base + parameter.offset, parameter.size, number)
        return data

    def grid_places(self, cluster: tuple[int, ...]) -> list[GridPlace]:
        places = [GridPlace(self.bank_offset + self._area.grid + 4 * axis, 4, axis) for axis in range(3)]
        for axis, size in enumerate(cluster or (1, 1, 1)):
            places += [GridPlace(offset, nbytes, axis, divisor=size) for offset, nbytes in self._grid_places[axis]]
        return places

    def _places_of_grid(self, axis: int) -> list[tuple[int, int]]:
        """The offset and length of each copy of one of the grid's sizes in clusters."""
        ((position, width, _),) = self.qmd.fields[("GRID_WIDTH", "GRID_HEIGHT", "GRID_DEPTH")[axis]]
        in_bank = self._area.clusters_in_grid
        return [(position // 8, width // 8), *([(self.bank_offset + in_bank + 4 * axis, 4)] if in_bank else [])]

    def _put_grid(self, data: Section, kernel: _LoadedKernel, axis: int, blocks: Operand) -> None:
        data.store(self.bank_offset + self._area.grid + 4 * axis, 4, blocks)
        clusters = blocks // kernel.cluster[axis] if kernel.cluster else blocks
        for place, nbytes in self._grid_places[axis]:
            data.store(place, nbytes, clusters)

    def _build_launch(
        self, kernel: _LoadedKernel, grid: tuple[int, ...], block: tuple[Dimensions, Operand] | None
    ) -> bytes:
        """The bytes of a launch, without its own addresses, and without its block and shared bytes if they are None."""
        data = Section(SlotTable())
        data.content += self._kernel_bytes(kernel)
        for axis, size in enumerate(grid):
            self._put_grid(data, kernel, axis, size)
        if block is not None:
            self._put_block(data, kernel, *block)
        return bytes(data.content)

    def _build_kernel(self, kernel: _LoadedKernel) -> bytes:
        code, module_address, cluster, grid_barrier = kernel
        bank_bytes = align_up(max(code.bank0_size, self._area.nbytes), 16)
        data = Section(SlotTable())
        data.allocate(self.bank_offset + bank_bytes)
        fields = self._common_fields() | {
            "PROGRAM_ADDRESS": module_address + code.entry,
            "REGISTER_COUNT": code.registers,
            "BARRIER_COUNT": code.barriers,
            "SHADER_LOCAL_MEMORY_HIGH_SIZE": _local_bytes_per_thread(code),
            "MAX_SM_CONFIG_SHARED_MEM_SIZE": _carveout_code(self.chip.carveouts[-1]),
        }
        banks = {number: (module_address + bank.offset, bank.size) for number, bank in code.banks.items()}
        for number, (address, nbytes) in ({0: (0, bank_bytes)} | banks).items():
            fields[f"CONSTANT_BUFFER_VALID({number})"] = fields[f"CONSTANT_BUFFER_INVALIDATE({number})"] = 1
            fields[f"CONSTANT_BUFFER_ADDR({number})"] = address
            fields[f"CONSTANT_BUFFER_SIZE({number})"] = nbytes
        if math.prod(cluster) > 1:
            fields["QMD_TYPE"] = GRID_OF_CLUSTERS
            fields |= zip(("GPC_CGA_WIDTH", "GPC_CGA_HEIGHT", "GPC_CGA_DEPTH"), cluster, strict=True)
        data.put(0, self.qmd, **fields)

        area, sizes = self._area, cluster or (1, 1, 1)  # without clusters, each block is one of its own
        constants_address = banks[CONSTANTS_BANK][0] if CONSTANTS_BANK in banks else 0
        constants: tuple[tuple[int | None, str, *tuple[int, ...]], ...] = (
            (area.stack_pointer, "<I", STACK_TOP),
            (area.shared_window, "<Q", self.shared_window),
            (area.local_window, "<Q", self.local_window),
            (area.reserved_shared, "<I", RESERVED_SHARED_BYTES),
            (area.constants_address, "<Q", constants_address),
            (area.sm_count, "<I", self._geometry.tpcs * self._geometry.sms_per_tpc),
            (area.cluster, "<3I", *sizes),
            (area.cluster_reciprocals, "<3I", *map(_reciprocal, sizes)),
            (area.blocks_in_cluster, "<I", math.prod(sizes)),
            (area.explicit_cluster, "<I", int(math.prod(sizes) > 1)),
            (area.grid_barrier, "<2I", *divmod(grid_barrier, 1 << 32)),
        )
        for offset, form, *values in constants:
            if offset is not None:
                data.write(self.bank_offset + offset, struct.pack(form, *values))
        return bytes(data.content)

    def _common_fields(self) -> dict[str, int]:
        fields = COHERENCE | {"API_VISIBLE_CALL_LIMIT": NO_CALL_LIMIT, "QMD_GROUP_ID": self.options.qmd_group}
        fields |= {"SM_GLOBAL_CACHING_ENABLE": 1} if self.chip.qmd_version == 3 else {"QMD_TYPE": GRID_OF_BLOCKS}
        if self.options.qmd == "full":
            major, minor = divmod(self._geometry.sm_version, 0x100)
            fields |= {
                "SASS_VERSION": major << 4 | minor,
                "SAMPLER_INDEX": 1,
                "INVALIDATE_TEXTURE_HEADER_CACHE": 1,
                "INVALIDATE_TEXTURE_SAMPLER_CACHE": 1,
            }
        return fields

    def _put_block(self, data: Section, kernel: _LoadedKernel, block: Dimensions, dynamic: Operand) -> None:
        shared = _shared_bytes(kernel.code, dynamic)
        target = self._carveout(shared * self._blocks_in_sm(kernel.code, block, shared))
        data.put(
            0,
            self.qmd,
            CTA_THREAD_DIMENSION0=block[0],
            CTA_THREAD_DIMENSION1=block[1],
            CTA_THREAD_DIMENSION2=block[2],
            SHARED_MEMORY_SIZE=shared,
            # A busy SM keeps its carve-out if that has the least size, which would not hold a cooperative grid.
            MIN_SM_CONFIG_SHARED_MEM_SIZE=target if kernel.grid_barrier else self._carveout(shared),
            TARGET_SM_CONFIG_SHARED_MEM_SIZE=target,
        )
        bank = self.bank_offset
        for axis, size in enumerate(block):
            data.store(bank + self._area.block + 4 * axis, 4, size)
        data.store(bank + self._area.dynamic_shared, 4, dynamic)

    def _blocks_in_sm(self, code: NvKernel, block: Dimensions, shared: Operand) -> Operand:
        """How many of these blocks an SM can hold at once."""
        most_warps = min(self._geometry.warps_per_sm, warps_that_fit(code.registers))
        threads = maximum(block[0] * block[1] * block[2], 1)  # a slot holds 0 until it is first set
        by_warps = most_warps // ((threads + (WARP_THREADS - 1)) // WARP_THREADS)
        by_shared = self.chip.carveouts[-1] * 1024 // maximum(shared, 1)
        return maximum(minimum(minimum(by_warps, by_shared), self.chip.blocks_per_sm), 1)

    def _carveout(self, nbytes: Operand) -> Operand:
        """The code of the least share of an SM's L1 that holds this much shared memory. The rest stays cache."""
        *smaller, largest = self.chip.carveouts
        chosen: Operand = _carveout_code(largest)
        if self.options.carveout == "fit":
            for kib in reversed(smaller):
                chosen = where(less(kib * 1024, nbytes), chosen, _carveout_code(kib))
        return chosen


def is_constant(sizes: Dimensions) -> bool:
    x, y, z = sizes
    return isinstance(x, int) and isinstance(y, int) and isinstance(z, int)


def _shared_bytes(code: NvKernel, dynamic: Operand) -> Operand:
    return (dynamic + (RESERVED_SHARED_BYTES + code.static_shared + 0xFF)) & ~0xFF


def _reciprocal(size: int) -> int:
    """The bits of a float. Kernels divide by multiplying and truncating, so it is rounded up."""
    (bits,) = struct.unpack("<I", struct.pack("<f", 1 / size))
    (value,) = struct.unpack("<f", struct.pack("<I", bits))
    return int(bits + (value * size < 1))


def _local_bytes_per_thread(code: KernelCode) -> int:
    return align_up(code.scratch + RESERVED_LOCAL_BYTES, 32) if code.scratch else 0


def _carveout_code(kib: int) -> int:
    return kib // 4 + 1
