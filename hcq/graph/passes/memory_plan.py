"""Placing temporaries so that those whose lifetimes do not meet share memory."""

import bisect
import heapq
from collections.abc import Sequence
from typing import NamedTuple

from hcq.hal.system import align_up
from hcq.runtime.allocator import ALIGNMENT

_MAX_RESTING_BYTES = 64 << 20


class Lifetime(NamedTuple):
    """From the first node that uses a temporary to the last, both included."""

    first: int
    last: int
    nbytes: int


def plan_memory(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Each temporary's offset, and the bytes that all need together. Best fit, in the order of first use.

    A node that reuses memory must wait for its last user. So a block that is not large rests for one allocation:
    as with double buffering, the upload for one kernel can then overlap the kernel before it.
    """
    offsets = [0] * len(lifetimes)
    holes = _Holes()
    live: list[tuple[int, int, int]] = []  # a heap of (last node, offset, nbytes)
    resting: list[tuple[int, int]] = []
    for index in sorted(range(len(lifetimes)), key=lambda index: lifetimes[index].first):
        first, last, nbytes = lifetimes[index]
        if not nbytes:
            continue
        while resting:
            holes.give(*resting.pop())
        room = _MAX_RESTING_BYTES
        while live and live[0][0] < first:
            _, offset, size = heapq.heappop(live)
            if size <= room:
                resting.append((offset, size))
                room -= size
            else:
                holes.give(offset, size)
        nbytes = align_up(nbytes, ALIGNMENT)
        offsets[index] = holes.take(nbytes)
        heapq.heappush(live, (last, offsets[index], nbytes))
    return offsets, holes.total


class _Holes:
    def __init__(self) -> None:
        self.total = 0
        self._by_size: list[tuple[int, int]] = []
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, nbytes: int) -> int:
        index = bisect.bisect_left(self._by_size, (nbytes, 0))
        # If none fits, grow the heap from the hole at its end.
        start = self._by_size[index][1] if index < len(self._by_size) else self._start_of.get(self.total, self.total)
        stop = self._remove(start) if start in self._stop_of else start
        self.total = max(self.total, start + nbytes)
        if start + nbytes < stop:
            self.give(start + nbytes, stop - start - nbytes)
        return start

    def give(self, start: int, nbytes: int) -> None:
        stop = start + nbytes
        if stop in self._stop_of:
            stop = self._remove(stop)
        if start in self._start_of:
            self._remove(start := self._start_of[start])
        self._stop_of[start], self._start_of[stop] = stop, start
        bisect.insort(self._by_size, (stop - start, start))

    def _remove(self, start: int) -> int:
        stop = self._stop_of.pop(start)
        del self._start_of[stop]
        del self._by_size[bisect.bisect_left(self._by_size, (stop - start, start))]
        return stop
