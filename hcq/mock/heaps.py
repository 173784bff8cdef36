"""Which bytes of the client's memory are in live buffers, as far as the client says."""

from bisect import bisect_right, insort
from collections.abc import Callable

ADDRESS_LIMIT = 1 << 63


class Heaps:
    """Ranges that hcq divides into buffers. All else, such as an outside client's memory, counts as live."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._heaps: dict[int, tuple[int, Callable[[int], range]]] = {}

    def name(self, address: int, nbytes: int, nearest_buffer: Callable[[int], range] | None) -> None:
        if self._heaps.pop(address, None):
            del self._starts[bisect_right(self._starts, address) - 1]
        if nearest_buffer:
            self._heaps[address] = address + nbytes, nearest_buffer
            insort(self._starts, address)

    def nearest_buffer(self, address: int) -> range:
        index, end = bisect_right(self._starts, address), 0
        if index:
            end, nearest_buffer = self._heaps[self._starts[index - 1]]
            if address < end:
                return nearest_buffer(address)
        return range(end, self._starts[index] if index < len(self._starts) else ADDRESS_LIMIT)
