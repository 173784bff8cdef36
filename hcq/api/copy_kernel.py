"""Large copies within one GPU's VRAM as launches, since a copy engine reaches only part of that memory's bandwidth."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from hcq.api.buffer import Buffer
from hcq.api.kernel import Kernel
from hcq.api.work import LaunchWork
from hcq.encoding.expression import Operand

if TYPE_CHECKING:
    from hcq.api.device import Device

LEAST_BYTES = 4 << 20  # below this an engine's copy is over in about the time of a launch
THREADS = 256  # as in copy_kernel.cu, like the next
TILE_BYTES = 4096


class CopyKernel:
    def __init__(self, device: "Device") -> None:
        """Loads it now, so that neither a copy nor the planning of a graph has to."""
        self._device = device
        self._program = _kernel()._program(device)
        self._placed = _kernel().on(device)

    def suits(self, dest: Buffer, src: Buffer) -> bool:
        is_within = dest._device is src._device is self._device and not (dest.host or src.host)
        return is_within and min(dest._most, src._most) >= LEAST_BYTES

    def launch(self, dest: Buffer, src: Buffer) -> None:
        self._placed[_tiles(dest.nbytes), THREADS](dest, src, dest.nbytes)

    def node(self, dest: Buffer, src: Buffer) -> LaunchWork:
        nbytes = dest.nbytes if isinstance(dest.nbytes, int) else src.nbytes  # each call checks that they are equal
        return LaunchWork(self._device, self._program, (_tiles(nbytes), 1, 1), (THREADS, 1, 1), 0, (dest, src, nbytes))


def _tiles(nbytes: Operand) -> Operand:
    return (nbytes + (TILE_BYTES - 1)) // TILE_BYTES


@cache
def _kernel() -> Kernel:
    return Kernel(Path(__file__).with_suffix(".cu").read_text("utf-8"), "copy_bytes")
