"""One row for each chip, with the figures of a well-known board."""

from dataclasses import dataclass, replace

from hcq.nv.abi import rm

VOLTA_COMPUTE_A, TURING_COMPUTE_A = 0xC3C0, 0xC5C0
VOLTA_DMA_COPY_A, TURING_DMA_COPY_A = 0xC3B5, 0xC5B5

# Each generation keeps the channel and usermode classes of those before it.
CHANNEL_CLASSES = (
    rm.VOLTA_CHANNEL_GPFIFO_A,
    rm.TURING_CHANNEL_GPFIFO_A,
    rm.AMPERE_CHANNEL_GPFIFO_A,
    rm.HOPPER_CHANNEL_GPFIFO_A,
    rm.BLACKWELL_CHANNEL_GPFIFO_A,
    rm.BLACKWELL_CHANNEL_GPFIFO_B,
)
USERMODE_CLASSES = (
    rm.VOLTA_USERMODE_A,
    rm.TURING_USERMODE_A,
    rm.AMPERE_USERMODE_A,
    rm.HOPPER_USERMODE_A,
    rm.BLACKWELL_USERMODE_A,
)
COMMON_CLASSES = (
    rm.NV01_MEMORY_SYSTEM,
    rm.NV01_MEMORY_LOCAL_USER,
    rm.NV01_MEMORY_VIRTUAL,
    rm.NV01_MEMORY_SYSTEM_OS_DESCRIPTOR,
    rm.NV01_DEVICE_0,
    rm.NV20_SUBDEVICE_0,
    rm.GT200_DEBUGGER,
    rm.FERMI_CONTEXT_SHARE_A,
    rm.FERMI_VASPACE_A,
    rm.KEPLER_CHANNEL_GROUP_A,
)
COPY_ENGINES = tuple(getattr(rm, f"NV2080_ENGINE_TYPE_COPY{index}") for index in range(20))
GRAPHICS_COPY_ENGINES = COPY_ENGINES[:2]  # they are on the graphics runlist


@dataclass(frozen=True, kw_only=True)
class Chip:
    name: str
    pci_device: int
    sm_version: int
    channel_class: int
    usermode_class: int
    compute_class: int
    copy_class: int
    copy_engines: int
    qmd_version: int
    shared_configs: tuple[int, ...]  # the KiB of an SM's L1 that can be shared memory
    warps_per_sm: int
    blocks_per_sm: int
    gpcs: int  # of the full die
    tpcs_per_gpc: int
    enabled_tpcs: int
    nvlink: bool
    sms_per_tpc: int = 2
    has_vram: bool = True

    @property
    def classes(self) -> list[int]:
        channels = [number for number in CHANNEL_CLASSES if number <= self.channel_class]
        usermodes = [number for number in USERMODE_CLASSES if number <= self.usermode_class]
        return [*COMMON_CLASSES, *channels, *usermodes, self.compute_class, self.copy_class]

    @property
    def engines(self) -> tuple[int, ...]:
        return (rm.NV2080_ENGINE_TYPE_GRAPHICS, *COPY_ENGINES[: self.copy_engines])

    @property
    def nvlink_engines(self) -> tuple[int, ...]:
        """The mock's choice: on hardware they depend on how the links are wired."""
        return self.engines[-4:] if self.nvlink else ()

    @property
    def hopper_or_later(self) -> bool:
        return self.channel_class >= rm.HOPPER_CHANNEL_GPFIFO_A

    @property
    def address_bits(self) -> int:
        return 57 if self.hopper_or_later else 49

    @property
    def host_address_bits(self) -> int:
        """Of the addresses that a channel itself uses: pushbuffers, semaphores and context buffers."""
        return 57 if self.hopper_or_later else 40


A100 = Chip(
    name="NVIDIA A100-SXM4-40GB",
    pci_device=0x20B0,
    sm_version=0x802,
    channel_class=rm.AMPERE_CHANNEL_GPFIFO_A,
    usermode_class=rm.AMPERE_USERMODE_A,
    compute_class=rm.AMPERE_COMPUTE_A,
    copy_class=rm.AMPERE_DMA_COPY_A,
    copy_engines=10,
    qmd_version=3,
    shared_configs=(0, 8, 16, 32, 64, 100, 132, 164),
    warps_per_sm=64,
    blocks_per_sm=32,
    gpcs=8,
    tpcs_per_gpc=8,
    enabled_tpcs=54,
    nvlink=True,
)
RTX_3090 = replace(
    A100,
    name="NVIDIA GeForce RTX 3090",
    pci_device=0x2204,
    sm_version=0x806,
    compute_class=rm.AMPERE_COMPUTE_B,
    copy_class=rm.AMPERE_DMA_COPY_B,
    copy_engines=5,
    shared_configs=(0, 8, 16, 32, 64, 100),
    warps_per_sm=48,
    blocks_per_sm=16,
    gpcs=7,
    tpcs_per_gpc=6,
    enabled_tpcs=41,
    nvlink=False,
)
RTX_4090 = replace(
    RTX_3090,
    name="NVIDIA GeForce RTX 4090",
    pci_device=0x2684,
    sm_version=0x809,
    compute_class=rm.ADA_COMPUTE_A,
    blocks_per_sm=24,
    gpcs=12,
    enabled_tpcs=64,
)
H100 = replace(
    A100,
    name="NVIDIA H100 80GB HBM3",
    pci_device=0x2330,
    sm_version=0x900,
    channel_class=rm.HOPPER_CHANNEL_GPFIFO_A,
    usermode_class=rm.HOPPER_USERMODE_A,
    compute_class=rm.HOPPER_COMPUTE_A,
    copy_class=rm.HOPPER_DMA_COPY_A,
    qmd_version=4,
    shared_configs=(*A100.shared_configs, 196, 228),
    tpcs_per_gpc=9,
    enabled_tpcs=66,
)
B200 = replace(
    H100,
    name="NVIDIA B200",
    pci_device=0x2901,
    sm_version=0xA00,
    channel_class=rm.BLACKWELL_CHANNEL_GPFIFO_A,
    compute_class=rm.BLACKWELL_COMPUTE_A,
    copy_class=rm.BLACKWELL_DMA_COPY_A,
    copy_engines=20,
    qmd_version=5,
    tpcs_per_gpc=10,
    enabled_tpcs=74,
)
B300 = replace(B200, name="NVIDIA B300 SXM6 AC", pci_device=0x3182, sm_version=0xA03)
RTX_5090 = replace(
    RTX_4090,
    name="NVIDIA GeForce RTX 5090",
    pci_device=0x2B85,
    sm_version=0xA04,
    channel_class=rm.BLACKWELL_CHANNEL_GPFIFO_B,
    usermode_class=rm.BLACKWELL_USERMODE_A,
    compute_class=rm.BLACKWELL_COMPUTE_B,
    copy_class=rm.BLACKWELL_DMA_COPY_B,
    copy_engines=8,
    qmd_version=5,
    tpcs_per_gpc=8,
    enabled_tpcs=85,
)
GB10 = replace(
    RTX_5090,
    name="NVIDIA GB10",
    pci_device=0x2E12,
    sm_version=0xC01,
    copy_engines=4,
    gpcs=4,
    tpcs_per_gpc=6,
    enabled_tpcs=24,
    has_vram=False,
)
V100 = replace(
    A100,
    name="Tesla V100-SXM2-16GB",
    pci_device=0x1DB1,
    sm_version=0x701,
    channel_class=rm.VOLTA_CHANNEL_GPFIFO_A,
    usermode_class=rm.VOLTA_USERMODE_A,
    compute_class=VOLTA_COMPUTE_A,
    copy_class=VOLTA_DMA_COPY_A,
    copy_engines=9,
    qmd_version=2,
    shared_configs=(0, 8, 16, 32, 64, 96),
    gpcs=6,
    tpcs_per_gpc=7,
    enabled_tpcs=40,
)
T4 = replace(
    V100,
    name="Tesla T4",
    pci_device=0x1EB8,
    sm_version=0x705,
    channel_class=rm.TURING_CHANNEL_GPFIFO_A,
    usermode_class=rm.TURING_USERMODE_A,
    compute_class=TURING_COMPUTE_A,
    copy_class=TURING_DMA_COPY_A,
    copy_engines=5,
    shared_configs=(32, 64),
    warps_per_sm=32,
    blocks_per_sm=16,
    tpcs_per_gpc=4,
    enabled_tpcs=20,
    nvlink=False,
)
CHIPS = {
    "sm_70": V100,
    "sm_75": T4,
    "sm_80": A100,
    "sm_86": RTX_3090,
    "sm_89": RTX_4090,
    "sm_90": H100,
    "sm_100": B200,
    "sm_103": B300,
    "sm_120": RTX_5090,
    "sm_121": GB10,
}
