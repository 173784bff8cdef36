"""The chips that hcq drives, one row each."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from hcq.hal.backend import Limits
from hcq.hal.vendor import NVIDIA
from hcq.nv.abi import rm

RESERVED_SHARED_BYTES = 1024  # of every block
MAX_CLUSTER_BLOCKS = 8  # what every GPC can hold; some boards manage 16
V100_SM_VERSION = 0x701


@dataclass(frozen=True, kw_only=True)
class DriverArea:
    """Where compiled code expects the driver's values in constant bank 0, as byte offsets. None: not on this chip."""

    nbytes: int
    block: int
    grid: int
    stack_pointer: int
    shared_window: int | None
    local_window: int
    dynamic_shared: int
    reserved_shared: int
    own_address: int  # of the parameters or, before Hopper, of the bank
    own_address_is_bank: bool
    constants_address: int  # of bank 3
    sm_count: int
    cluster: int | None
    cluster_reciprocals: int | None
    clusters_in_grid: int | None
    blocks_in_cluster: int | None
    explicit_cluster: int | None  # without this flag, a cluster's barrier is only the block's
    grid_barrier: int  # its address, with the high word first


AMPERE_AREA = DriverArea(
    nbytes=0x160,
    block=0x00,
    grid=0x0C,
    stack_pointer=0x28,
    shared_window=0x18,
    local_window=0x20,
    dynamic_shared=0x2C,
    reserved_shared=0x114,
    own_address=0x40,
    own_address_is_bank=True,
    constants_address=0x50,
    sm_count=0x10C,
    cluster=None,
    cluster_reciprocals=None,
    clusters_in_grid=None,
    blocks_in_cluster=None,
    explicit_cluster=None,
    grid_barrier=0x8C,
)
HOPPER_AREA = DriverArea(
    nbytes=0x210,
    block=0x00,
    grid=0x0C,
    stack_pointer=0x28,
    shared_window=None,
    local_window=0x20,
    dynamic_shared=0x2C,
    reserved_shared=0x114,
    own_address=0x198,
    own_address_is_bank=False,
    constants_address=0xD0,
    sm_count=0x10C,
    cluster=0x144,
    cluster_reciprocals=0x150,
    clusters_in_grid=0x15C,
    blocks_in_cluster=0x188,
    explicit_cluster=0x140,
    grid_barrier=0x44,
)
BLACKWELL_AREA = DriverArea(
    nbytes=0x380,
    block=0x360,
    grid=0x370,
    stack_pointer=0x37C,
    shared_window=0x2F0,
    local_window=0x2F8,
    dynamic_shared=0x2AC,
    reserved_shared=0x16C,
    own_address=0x348,
    own_address_is_bank=False,
    constants_address=0x120,
    sm_count=0x2D0,
    cluster=0x2A0,
    cluster_reciprocals=0x2B0,
    clusters_in_grid=0x2C0,
    blocks_in_cluster=0x2CC,
    explicit_cluster=0x36C,
    grid_barrier=0x254,
)


def driver_area(sm: int) -> DriverArea:
    return AMPERE_AREA if sm < 90 else HOPPER_AREA if sm < 100 else BLACKWELL_AREA


@dataclass(frozen=True, kw_only=True)
class Chip:
    arch: str
    sm_versions: tuple[int, ...]  # as the kernel driver reports them, which is not always the architecture's number
    usermode_class: int
    channel_class: int
    compute_class: int
    copy_class: int
    qmd_version: int
    carveouts: tuple[int, ...]  # the KiB of an SM's L1 cache that can be shared memory; like libcuda, from 32 up
    blocks_per_sm: int

    @property
    def driver_area(self) -> DriverArea:
        return driver_area(int(self.arch.removeprefix("sm_")))

    @property
    def limits(self) -> Limits:
        return Limits(
            block=(1024, 1024, 64),
            grid=((1 << 31) - 1, 65535, 65535),
            shared_bytes=self.carveouts[-1] * 1024 - RESERVED_SHARED_BYTES,
            threads_in_dimension=1 << 41,  # more than any grid and block reach: NVIDIA has no such limit
            cluster=0 if self.driver_area.cluster is None else MAX_CLUSTER_BLOCKS,
            has_tensor_maps=self.driver_area.cluster is not None,
        )


# Ampere and Ada take Turing's usermode class because gVisor does not forward Ampere's.
_ROWS = (
    Chip(
        arch="sm_80",
        sm_versions=(0x800, 0x802),
        usermode_class=rm.TURING_USERMODE_A,
        channel_class=rm.AMPERE_CHANNEL_GPFIFO_A,
        compute_class=rm.AMPERE_COMPUTE_A,
        copy_class=rm.AMPERE_DMA_COPY_A,
        qmd_version=3,
        carveouts=(32, 64, 100, 132, 164),
        blocks_per_sm=32,
    ),
    Chip(
        arch="sm_86",
        sm_versions=(0x806,),
        usermode_class=rm.TURING_USERMODE_A,
        channel_class=rm.AMPERE_CHANNEL_GPFIFO_A,
        compute_class=rm.AMPERE_COMPUTE_B,
        copy_class=rm.AMPERE_DMA_COPY_B,
        qmd_version=3,
        carveouts=(32, 64, 100),
        blocks_per_sm=16,
    ),
    Chip(
        arch="sm_89",
        sm_versions=(0x809,),
        usermode_class=rm.TURING_USERMODE_A,
        channel_class=rm.AMPERE_CHANNEL_GPFIFO_A,
        compute_class=rm.ADA_COMPUTE_A,
        copy_class=rm.AMPERE_DMA_COPY_B,
        qmd_version=3,
        carveouts=(32, 64, 100),
        blocks_per_sm=24,
    ),
    Chip(
        arch="sm_90",
        sm_versions=(0x900,),
        usermode_class=rm.HOPPER_USERMODE_A,
        channel_class=rm.HOPPER_CHANNEL_GPFIFO_A,
        compute_class=rm.HOPPER_COMPUTE_A,
        copy_class=rm.HOPPER_DMA_COPY_A,
        qmd_version=4,
        carveouts=(32, 64, 100, 132, 164, 196, 228),
        blocks_per_sm=32,
    ),
    Chip(
        arch="sm_100",
        sm_versions=(0xA00,),
        usermode_class=rm.HOPPER_USERMODE_A,
        channel_class=rm.BLACKWELL_CHANNEL_GPFIFO_A,
        compute_class=rm.BLACKWELL_COMPUTE_A,
        copy_class=rm.BLACKWELL_DMA_COPY_A,
        qmd_version=5,
        carveouts=(32, 64, 100, 132, 164, 196, 228),
        blocks_per_sm=32,
    ),
    Chip(
        arch="sm_120",
        sm_versions=(0xA04, 0xC00),
        usermode_class=rm.HOPPER_USERMODE_A,
        channel_class=rm.BLACKWELL_CHANNEL_GPFIFO_B,
        compute_class=rm.BLACKWELL_COMPUTE_B,
        copy_class=rm.BLACKWELL_DMA_COPY_B,
        qmd_version=5,
        carveouts=(32, 64, 100),
        blocks_per_sm=24,
    ),
)
CHIPS = {chip.arch: chip for chip in _ROWS}
# These have the classes and the limits of their family's first chip.
CHIPS["sm_103"] = replace(CHIPS["sm_100"], arch="sm_103", sm_versions=(0xA03,))
CHIPS["sm_121"] = replace(CHIPS["sm_120"], arch="sm_121", sm_versions=(0xC01,))


def arch_of(sm_version: int) -> str:
    unlisted = "sm_70" if sm_version == V100_SM_VERSION else f"sm_{sm_version >> 8}{sm_version & 0xFF}"
    return next((chip.arch for chip in CHIPS.values() if sm_version in chip.sm_versions), unlisted)


def problem_with(arch: str, classes: Collection[int]) -> str | None:
    """Why hcq cannot drive a GPU that offers these classes."""
    if arch not in CHIPS:
        return f"{arch} is not supported; use a GPU of {', '.join(NVIDIA.architectures)}"
    chip = CHIPS[arch]
    needed = (chip.usermode_class, chip.channel_class, chip.compute_class, chip.copy_class)
    if missing := [f"{number:#x}" for number in needed if number not in classes]:
        return f"the kernel driver does not offer class {', '.join(missing)} on it; turn MIG off, or update the driver"
    return None


@dataclass(frozen=True)
class Geometry:
    """What the kernel driver says of a chip's SMs. The counts are the full die's, so they are upper bounds."""

    sm_version: int
    warps_per_sm: int
    sms_per_tpc: int
    tpcs: int
    gpcs: int
