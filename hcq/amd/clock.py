"""Puts a GPU's timestamps on the clock of `time.monotonic_ns`."""

import bisect
import time

from hcq.amd.abi import kfd
from hcq.amd.process import Kfd
from hcq.amd.topology import Node

SECOND = 10**9


class Clock:
    """The two crystals drift apart, so the clocks are compared again for a timestamp a second past the last comparison.

    The map is a line through points that never move: a timestamp reads the same each time, and order is kept.
    """

    def __init__(self, driver: Kfd, node: Node) -> None:
        self._kfd = driver
        self._gpu_id = node.gpu_id
        self._hertz: int = 1000 * driver.device_info(node).gpu_counter_freq
        self._points = [(0, 0)]  # ticks and nanoseconds; a timestamp that was never stored reads 0
        self._compare()

    def nanoseconds(self, ticks: int) -> int:
        if ticks >= self._points[-1][0]:
            self._compare()
        index = min(bisect.bisect(self._points, (ticks + 1,)), len(self._points) - 1)
        (first_ticks, first_time), (last_ticks, last_time) = self._points[index - 1 : index + 1]
        return first_time + (ticks - first_ticks) * (last_time - first_time) // (last_ticks - first_ticks)

    def _compare(self) -> None:
        arguments = kfd.kfd_ioctl_get_clock_counters_args(gpu_id=self._gpu_id)
        counters = self._kfd.call(kfd.AMDKFD_IOC_GET_CLOCK_COUNTERS, arguments)
        ticks = counters.gpu_clock_counter
        now = counters.cpu_clock_counter - time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW) + time.monotonic_ns()
        for point_ticks, point_time in ((ticks, now), (ticks + self._hertz, now + SECOND)):
            last_ticks, last_time = self._points[-1]
            if point_ticks > last_ticks:
                self._points.append((point_ticks, max(point_time, last_time)))
