"""The memory of graphs' recent outputs, which the native core reuses once the user has dropped them."""

import weakref
from collections import deque

from hcq.runtime.allocator import CACHED_BYTES, Allocation, exclusive

MAX_CALLS = 4  # whose outputs one graph holds on to
GRAPH_BYTES = 64 << 20  # of those together. A GPU takes longer to write more than Python takes to allocate it
_LEAST_CHARGE = 64 << 10  # bounds the number of charges


class Spares(list[tuple[Allocation, ...]]):
    """Of one graph: for each call, the allocations of its outputs."""


class SpareBudget:
    """Keeps the spares of all graphs within `CACHED_BYTES`. Each held call has a charge, and the oldest goes first."""

    def __init__(self) -> None:
        self._charges: deque[tuple[weakref.ref[Spares], int]] = deque()
        self._charged = 0

    @exclusive
    def keep(self, spares: Spares, outputs: tuple[Allocation, ...]) -> None:
        nbytes = sum(output.lease.block.nbytes for output in outputs if output.lease)
        if not 0 < nbytes <= GRAPH_BYTES:
            return
        calls = min(MAX_CALLS, GRAPH_BYTES // nbytes)
        if len(spares) < calls:
            charge = max(nbytes, _LEAST_CHARGE)
            self.trim(CACHED_BYTES - charge)
            self._charged += charge  # first, so that Ctrl-C can at worst leave the budget smaller
            self._charges.append((weakref.ref(spares), charge))
        spares.append(outputs)
        del spares[:-calls]

    @exclusive
    def trim(self, nbytes: int) -> None:
        while self._charges and self._charged > nbytes:
            if spares := self._charges[0][0]():
                del spares[0]
            self._charged -= self._charges.popleft()[1]
