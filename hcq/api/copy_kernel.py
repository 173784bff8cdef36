"""Large copies within one GPU's VRAM as launches, since a copy engine reaches only part of that memory's bandwidth."""

import logging
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from hcq.api.kernel import Kernel
from hcq.api.nodes import Copy, Launch
from hcq.api.program import Program
from hcq.errors import CompileError, OutOfMemoryError
from hcq.hal.backend import LaunchConfig

if TYPE_CHECKING:
    from hcq.api.device import Device

log = logging.getLogger("hcq")

LEAST_BYTES = 4 << 20  # below this an engine's copy is over in about the time of a launch
LEAST_FREE_BYTES = 16 << 20  # the last of the VRAM is left to the user, and not spent on this kernel
# copy_kernel.cu has these two as well.
THREADS = 256
TILE_BYTES = 4096


class CopyKernel:
    def __init__(self, device: "Device") -> None:
        self._device = device
        self._program: Program | None = None
        self._is_compilable = True

    def suits(self, copy: Copy) -> bool:
        return self.is_for(copy) and self._load()

    def is_for(self, copy: Copy) -> bool:
        dest, src = copy.dest, copy.src
        is_within = dest.device is src.device is self._device and not (dest.host or src.host)
        return is_within and copy.max_nbytes >= LEAST_BYTES

    def launch_for(self, copy: Copy) -> Launch:
        assert self._program is not None
        tiles = (copy.nbytes + (TILE_BYTES - 1)) // TILE_BYTES
        config = LaunchConfig((tiles, 1, 1), (THREADS, 1, 1), 0)
        return Launch(self._device, self._program, config, (copy.dest, copy.src, copy.nbytes))

    def _load(self) -> bool:
        """On first use, so that opening pays nothing. While this fails, the copy engine does the work."""
        device = self._device
        if self._program is None and self._is_compilable and device.memory_info().free >= LEAST_FREE_BYTES:
            try:
                self._program = _kernel()._program(device)
            except CompileError as error:
                log.info("large copies on %r stay on the copy engine: %s", device, error)
                self._is_compilable = False
            except OutOfMemoryError:
                pass
        return self._program is not None


@cache
def _kernel() -> Kernel:
    return Kernel(Path(__file__).with_suffix(".cu").read_text("utf-8"), "copy_bytes")
