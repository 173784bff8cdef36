"""The calls that the mock answers, but that gVisor's nvproxy does not forward with its default capabilities.

They work on a plain kernel, so the mock only notes them, in `MockSystem.refused_by_gvisor`.
"""

from hcq.mock.system import MockSystem
from hcq.nv.abi import rm


def _by_number(*names: str) -> dict[int, str]:
    return {getattr(rm, name): name for name in names}


REFUSED = {
    "escape": _by_number("NV_ESC_RM_MAP_MEMORY_DMA"),
    "class": _by_number("NV01_MEMORY_VIRTUAL", "VOLTA_USERMODE_A", "AMPERE_USERMODE_A", "VOLTA_CHANNEL_GPFIFO_A"),
    "control": _by_number(
        "NV0000_CTRL_CMD_SYSTEM_GET_BUILD_VERSION_V2",
        "NV2080_CTRL_CMD_FB_FLUSH_GPU_CACHE",
        "NV83DE_CTRL_CMD_DEBUG_READ_MMU_FAULT_INFO",
    ),
}


def note(system: MockSystem, kind: str, number: int) -> None:
    if number in REFUSED[kind]:
        system.refused_by_gvisor.add(REFUSED[kind][number])
