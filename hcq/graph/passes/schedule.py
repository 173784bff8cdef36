"""From conflicts to the fewest waits, barriers and signals that keep them."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from hcq.graph.passes.accesses import Column
from hcq.native import core


class Schedule(NamedTuple):
    """What surrounds each node on its ring."""

    waits: dict[int, tuple[int, ...]]  # by node, if it has any: the nodes of other rings, which signal for it
    barriers: Column  # by node: 1 if it must follow nodes of its own ring that may still be running, else 0
    has_waits: npt.NDArray[np.bool_]  # by node
    is_awaited: npt.NDArray[np.bool_]


def schedule(latest: Column, ring_of: Column) -> Schedule:
    """A node waits only for earlier ones, and each ring keeps their order, so no cycle of waits can form.

    A wait or a barrier that others imply is dropped.
    """
    awaited, barriers = np.empty(latest.shape, np.int64), np.empty(len(ring_of), np.int64)
    has_waits, is_awaited = np.zeros((2, len(ring_of)), np.bool_)
    waits: dict[int, tuple[int, ...]] = {}  # lists would each burden the garbage collector
    if core.synchronize(ring_of, latest, awaited, barriers):
        found = np.nonzero(awaited >= 0)
        waiting, signalling = found[0], awaited[found]
        for node, earlier in zip(waiting.tolist(), signalling.tolist(), strict=True):
            waits[node] = (*waits[node], earlier) if node in waits else (earlier,)
        has_waits[waiting] = is_awaited[signalling] = True
    return Schedule(waits, barriers, has_waits, is_awaited)
