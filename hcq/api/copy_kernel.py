"""Large copies within one GPU's VRAM as launches, since a copy engine reaches only part of that memory's bandwidth."""

import logging
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from hcq.api.buffer import Buffer
from hcq.api.kernel import Kernel
from hcq.api.program import Program
from hcq.api.work import LaunchWork
from hcq.encoding.expression import Operand
from hcq.errors import CompileError, OutOfMemoryError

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

    def suits(self, dest: Buffer, src: Buffer) -> bool:
        is_within = dest._device is src._device is self._device and not (dest.host or src.host)
        return is_within and min(dest._most, src._most) >= LEAST_BYTES and self._load()

    def launch(self, dest: Buffer, src: Buffer) -> None:
        _kernel().on(self._device)[_tiles(dest.nbytes), THREADS](dest, src, dest.nbytes)

    def node(self, dest: Buffer, src: Buffer) -> LaunchWork:
        assert self._program is not None
        nbytes = dest.nbytes if isinstance(dest.nbytes, int) else src.nbytes  # each call checks that they are equal
        return LaunchWork(self._device, self._program, (_tiles(nbytes), 1, 1), (THREADS, 1, 1), 0, (dest, src, nbytes))

    def _load(self) -> bool:
        """On first use, so that opening pays nothing. While this fails, the copy engine does the work."""
        device = self._device
        if self._program is None and self._is_compilable and device._agent.gpu.memory_info()[0] >= LEAST_FREE_BYTES:
            try:
                self._program = _kernel()._program(device)
            except CompileError as error:
                log.info("large copies on %r stay on the copy engine: %s", device, error)
                self._is_compilable = False
            except OutOfMemoryError:
                pass
        return self._program is not None


def _tiles(nbytes: Operand) -> Operand:
    return (nbytes + (TILE_BYTES - 1)) // TILE_BYTES


@cache
def _kernel() -> Kernel:
    return Kernel(Path(__file__).with_suffix(".cu").read_text("utf-8"), "copy_bytes")
