"""From conflicts to the fewest waits, barriers and signals that keep them."""

from typing import NamedTuple

import numpy as np

from hcq.graph.passes.accesses import Column
from hcq.native import core


class Schedule(NamedTuple):
    """What surrounds each node on its ring."""

    waits: dict[int, list[int]]  # by node, if it has any: the nodes of other rings, which signal for it
    barriers: Column  # by node: 1 if it must follow nodes of its own ring that may still be running, else 0

    @property
    def signalling(self) -> set[int]:
        return set().union(*self.waits.values())


def schedule(latest: Column, ring_of: Column) -> Schedule:
    """A node waits only for earlier ones, and each ring keeps their order, so no cycle of waits can form.

    A wait or a barrier that others imply is dropped.
    """
    awaited, barriers = np.full_like(latest, -1), np.empty_like(ring_of)
    core.synchronize(ring_of, latest, awaited, barriers)
    waits: dict[int, list[int]] = {}
    found = np.nonzero(awaited >= 0)
    for node, earlier in zip(found[0].tolist(), awaited[found].tolist(), strict=True):
        waits.setdefault(node, []).append(earlier)
    return Schedule(waits, barriers)
