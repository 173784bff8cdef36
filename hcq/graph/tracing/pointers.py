"""Finding the buffers that a launch is given by address: as a 64-bit integer, or in a struct."""

import numpy as np

from hcq.api.device import Device
from hcq.api.nodes import Launch
from hcq.api.view import BYTE, View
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

    def of_launch(self, launch: Launch) -> tuple[View, ...]:
        """Whole allocations, since an address tells no length."""
        words: list[int] = []
        for value in launch.arguments:
            if isinstance(value, int):
                words.append(value)
            elif isinstance(value, bytes):
                words += np.frombuffer(value, np.uint64, len(value) // 8).tolist()
        if not words:
            return ()
        found = filter(None, map(self.find, words))
        return tuple(_whole(launch.device, each) for each in found if _reaches(launch.device, each))


def _reaches(device: Device, allocation: Allocation) -> bool:
    return bool((segment := allocation.segment) and segment.reach & device._agent.bit)


def _whole(user: Device, allocation: Allocation) -> View:
    owner = allocation.owner
    return View(user if owner is None else user._devices[owner], allocation, (allocation.nbytes,), BYTE)
