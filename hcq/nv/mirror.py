"""A copy in VRAM of the QMDs and banks that a recording is about to launch.

The host patches them in its own memory, where a launch would read them across the bus in several round trips. One
transfer of them all, by the compute channel's own copy engine, takes a small part of that time.
"""

from hcq.encoding.image import Recording
from hcq.hal.system import align_up
from hcq.nv import copy, methods
from hcq.nv.launch import ALIGNMENT, MOST_LAUNCH_BYTES

MIRROR_BYTES = 2 << 20  # for each GPU; submissions run one after the other, so they share it
LEAST_LAUNCHES = 4  # with fewer, starting the transfer costs more than it saves


class Mirror:
    """Holds the part of the image's data that is appended from now on, as far as it fits."""

    def __init__(self, out: Recording, address: int) -> None:
        """No launch may still be running."""
        self._out = out
        self._start = align_up(len(out.data.content), ALIGNMENT)
        self.end = self._start + ALIGNMENT  # of the data to copy; the caller moves it on with each launch
        self.limit = self._start + MIRROR_BYTES - MOST_LAUNCH_BYTES  # any launch that starts by here fits
        self.base = out.slots.index(address - self._start)  # the slot that stands in for the image's address
        source = out.data.address(self._start)
        out.emit(*copy.addresses(address, source), copy.LINE_LENGTH, 0)
        self._length_offset = len(out.content) - 4
        out.emit(copy.LAUNCH, copy.LINEAR | copy.ORDERED | copy.FLUSHED, methods.WAIT_FOR_ENGINE)

    def close(self) -> None:
        self._out.store(self._length_offset, 4, self.end - self._start)
