"""Happens-before between queues, as vector clocks, and the semaphores that carry them from queue to queue.

A clock is one integer of 48-bit counters, so that a snapshot is free and merging two takes a few operations. Each
queue has a *lane* of two counters: how many of its commands have ended, and how many have also been written back.
"""

from bisect import bisect_left
from dataclasses import dataclass
from typing import TypeAlias

Clock: TypeAlias = int
COUNTER_BITS = 48
COUNTER_MASK = (1 << COUNTER_BITS) - 1
KEPT_RELEASES = 4096


@dataclass(slots=True)
class Releases:
    """The rising values that a semaphore has held, and what was ordered before each."""

    values: list[int]
    clocks: list[Clock]


class Ordering:
    def __init__(self) -> None:
        self.published: Clock = 0  # all that any queue has signalled, and so all that the host may know of
        self._guards = 0  # the top bit of every counter
        self._free_lanes: list[tuple[int, int]] = []
        self._semaphores: dict[int, Releases] = {}

    def open_lane(self) -> tuple[int, int]:
        """The position of a lane's lowest bit, and the count to go on from."""
        if self._free_lanes:
            return self._free_lanes.pop()
        lane = self._guards.bit_length()
        self._guards |= (1 << COUNTER_BITS - 1 | 1 << 2 * COUNTER_BITS - 1) << lane
        return lane, 0

    def close_lane(self, lane: int, count: int) -> None:
        """A destroyed queue has stopped for good, which orders its work before whatever the host does next."""
        self.published = self.merge(self.published, (count | count << COUNTER_BITS) << lane)
        self._free_lanes.append((lane, count))

    def merge(self, first: Clock, second: Clock) -> Clock:
        """The larger of each pair of counters. A guard bit survives the subtraction where `first` is not smaller."""
        survivors = (first | self._guards) - second & self._guards
        return second ^ (first ^ second) & survivors - (survivors >> COUNTER_BITS - 1)

    def release(self, host: int, old: int, new: int, clock: Clock, *, accumulate: bool) -> None:
        """A queue changes a semaphore from `old` to `new`."""
        releases = self._semaphores.get(host)
        if releases is None or releases.values[-1] != old:  # the host stored it
            releases = self._semaphores[host] = Releases([old], [self.published])
        if accumulate:
            clock = self.merge(clock, releases.clocks[-1])
        if new <= old:
            releases.values, releases.clocks = [new], [clock]
        else:
            releases.values.append(new)
            releases.clocks.append(clock)
            if len(releases.values) > KEPT_RELEASES:
                del releases.values[: KEPT_RELEASES // 2], releases.clocks[: KEPT_RELEASES // 2]
        self.published = self.merge(self.published, clock)

    def observe(self, host: int, value: int) -> None:
        """Drop a semaphore's history once the host has stored to it, even if the host later restores the value."""
        if host in self._semaphores and self._semaphores[host].values[-1] != value:
            del self._semaphores[host]

    def acquire(self, host: int, value: int, least: int) -> Clock:
        """The clock of the first release that reached `least`. The wait did not depend on later ones."""
        releases = self._semaphores.get(host)
        if releases is None or releases.values[-1] != value:
            return self.published
        return releases.clocks[bisect_left(releases.values, min(least, value))]

    def forget(self, start: int, end: int) -> None:
        self._semaphores = {host: entry for host, entry in self._semaphores.items() if not start <= host < end}
