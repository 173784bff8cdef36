"""Getting whole segments from the drivers, for the pools to cut up: pinned host memory, and VRAM."""

import contextlib
import os
import weakref
from collections.abc import Callable, Sequence

from hcq.hal.backend import Driver, Gpu
from hcq.hal.system import System, memory_file
from hcq.runtime.allocator import Segment
from hcq.runtime.exports import Export


class Pinning:
    """Host memory that every GPU reaches."""

    def __init__(self, system: System, drivers: Sequence[Driver], everyone: int) -> None:
        """`everyone` has a bit for each GPU."""
        self.has_own_pages = len(drivers) == 1 and drivers[0].has_own_pages
        self._system = system
        self._drivers = drivers
        self._everyone = everyone

    def pin(self, nbytes: int, register: Callable[[int, int], None] | None = None, descriptor: int = -1) -> Segment:
        segment = Segment(self._system.map_memory(nbytes, descriptor), nbytes, self._everyone)
        # Not unmapped by close(): an array exported through DLPack may still point here.
        weakref.finalize(segment, _unmap, self._system, segment.address, nbytes, os.getpid()).atexit = False
        (register or self.register)(segment.address, nbytes)
        return segment

    def pin_own(self, nbytes: int) -> Segment:
        return self.pin(nbytes, self._drivers[0].register_own if self.has_own_pages else None)

    def pin_shareable(self, nbytes: int, export: Export | None = None) -> Segment:
        export = export or Export(None, descriptor=memory_file(nbytes))
        assert export.descriptor is not None
        with contextlib.ExitStack() as undo:
            undo.callback(export.close)
            segment = self.pin(nbytes, descriptor=export.descriptor)
            segment.export = export
            undo.pop_all()
        return segment

    def register(self, address: int, nbytes: int) -> None:
        """Let every GPU reach these pages of the process."""
        with contextlib.ExitStack() as undo:
            for driver in self._drivers:
                driver.register(address, nbytes)
                undo.callback(driver.unregister, address)
            undo.pop_all()

    def unregister(self, segment: Segment) -> None:
        for driver in self._drivers:
            driver.unregister(segment.address)


def allocate_vram(gpu: Gpu, index: int, nbytes: int, coherent: bool = False) -> Segment:
    segment = Segment(0, nbytes, 1 << index)  # first, since Ctrl-C strikes where a call begins
    segment.address = gpu.allocate_coherent(nbytes) if coherent else gpu.allocate(nbytes)
    return segment


def allocate_shareable(gpu: Gpu, index: int, nbytes: int, coherent: bool = False) -> Segment:
    export = Export(gpu.location)
    segment = allocate_vram(gpu, index, nbytes, coherent)
    segment.export = export
    return segment


def free_vram(gpu: Gpu, segment: Segment) -> None:
    gpu.free(segment.address)


def _unmap(system: System, address: int, nbytes: int, pid: int) -> None:
    if pid == os.getpid():  # a forked child never had these pages
        system.munmap(address, nbytes)
