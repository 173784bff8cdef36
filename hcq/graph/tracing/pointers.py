"""Finding the buffers that a launch is given by address: as a 64-bit integer, or in a struct."""

import numpy as np

from hcq.api.buffer import BYTE, Buffer
from hcq.api.device import Device
from hcq.api.work import LaunchWork
from hcq.runtime.allocator import Allocation
from hcq.runtime.runtime import Runtime

_ADDRESSES = range(1 << 24, 1 << 48)  # leaves out most counts, and the bits of nearly all doubles


class Pointers:
    """Remembers its answers, so it serves one capture."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._found: dict[int, Allocation | None] = {}

    def find(self, word: int) -> Allocation | None:
        if word in _ADDRESSES and word not in self._found:
            self._found[word] = self._runtime.find(word)
        return self._found.get(word)

    def of_launch(self, launch: LaunchWork) -> list[Buffer]:
        """Whole allocations, since an address tells no length."""
        words: list[int] = []
        for value in launch.arguments:
            if isinstance(value, int):
                words.append(value)
            elif isinstance(value, bytes):
                words += np.frombuffer(value, np.uint64, len(value) // 8).tolist()
        if not words:
            return []
        return [_whole(launch.device, each) for each in map(self.find, words) if each and _reaches(launch.device, each)]


def _reaches(device: Device, allocation: Allocation) -> bool:
    return bool(allocation.segment.reach & device._agent.bit)


def _whole(user: Device, allocation: Allocation) -> Buffer:
    owner = allocation.pool.owner
    return Buffer(user if owner is None else user._devices[owner], allocation, (allocation.nbytes,), BYTE)
