"""Placing temporaries so that those whose lifetimes do not meet share memory."""

import bisect
import heapq
from collections.abc import Sequence
from typing import NamedTuple

from hcq.hal.system import align_up
from hcq.runtime.allocator import ALIGNMENT

_MAX_RESTING_BYTES = 64 << 20


class Lifetime(NamedTuple):
    """From the first stage that uses a temporary to the last, both included."""

    first: int
    last: int
    nbytes: int
    chain: int = 0  # of its last user
    chain_end: int = 0  # the last stage of that chain


def plan_memory(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Each temporary's offset, and the bytes that all need together. Best fit, in the order of first use.

    A node that reuses memory must wait for its last user. So a block that is not large rests for one allocation:
    as with double buffering, the upload for one kernel can then overlap the kernel before it. And a chain keeps its
    blocks to itself until it ends, so that no other has to wait for it.
    """
    offsets = [0] * len(lifetimes)
    heap = _Heap()
    live: list[tuple[int, int, int, Lifetime]] = []  # a heap of (last stage, offset, nbytes, lifetime)
    resting: list[tuple[int, int, Lifetime]] = []
    for index in sorted(range(len(lifetimes)), key=lambda index: lifetimes[index].first):
        own = lifetimes[index]
        if not own.nbytes:
            continue
        heap.advance(own.first)
        while resting:
            heap.give(*resting.pop())
        room = _MAX_RESTING_BYTES
        while live and live[0][0] < own.first:
            _, offset, size, ended = heapq.heappop(live)
            if size <= room:
                resting.append((offset, size, ended))
                room -= size
            else:
                heap.give(offset, size, ended)
        nbytes = align_up(own.nbytes, ALIGNMENT)
        offsets[index] = heap.take(nbytes, own.chain)
        heapq.heappush(live, (own.last, offsets[index], nbytes, own))
    return offsets, heap.total


class _Heap:
    def __init__(self) -> None:
        self.total = 0
        self._stage = 0
        self._common = _Holes()
        self._kept: dict[int, _Holes] = {}  # by chain
        self._ends: list[tuple[int, int]] = []  # a heap of those chains, by their last stage

    def advance(self, stage: int) -> None:
        self._stage = stage
        while self._ends and self._ends[0][0] < stage:
            for start, stop in self._kept.pop(heapq.heappop(self._ends)[1]).stop_of.items():
                self._common.give(start, stop - start)

    def take(self, nbytes: int, chain: int) -> int:
        for holes in (self._kept.get(chain), self._common):
            if holes and (start := holes.take(nbytes)) is not None:
                return start
        # None fits, so grow from the hole at the end.
        start = self._kept[chain].take_end(self.total) if chain in self._kept else self.total
        if start == self.total:
            start = self._common.take_end(self.total)
        self.total = start + nbytes
        return start

    def give(self, start: int, nbytes: int, ended: Lifetime) -> None:
        if ended.chain_end < self._stage:
            self._common.give(start, nbytes)
            return
        if ended.chain not in self._kept:
            self._kept[ended.chain] = _Holes()
            heapq.heappush(self._ends, (ended.chain_end, ended.chain))
        self._kept[ended.chain].give(start, nbytes)


class _Holes:
    def __init__(self) -> None:
        self._by_size: list[tuple[int, int]] = []
        self.stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, nbytes: int) -> int | None:
        index = bisect.bisect_left(self._by_size, (nbytes, 0))
        if index == len(self._by_size):
            return None
        start = self._by_size[index][1]
        if rest := self._remove(start) - start - nbytes:
            self.give(start + nbytes, rest)
        return start

    def take_end(self, stop: int) -> int:
        """Take the hole that ends at `stop`, and return its start; or `stop`, if there is none."""
        if (start := self._start_of.get(stop, stop)) < stop:
            self._remove(start)
        return start

    def give(self, start: int, nbytes: int) -> None:
        stop = start + nbytes
        if stop in self.stop_of:
            stop = self._remove(stop)
        if start in self._start_of:
            self._remove(start := self._start_of[start])
        self.stop_of[start], self._start_of[stop] = stop, start
        bisect.insort(self._by_size, (stop - start, start))

    def _remove(self, start: int) -> int:
        stop = self.stop_of.pop(start)
        del self._start_of[stop]
        del self._by_size[bisect.bisect_left(self._by_size, (stop - start, start))]
        return stop
