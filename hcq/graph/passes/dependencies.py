"""Which earlier nodes each node must follow. Two nodes conflict if they touch the same cell and one of them writes."""

from typing import NamedTuple

import numpy as np

from hcq.graph.passes.accesses import Column
from hcq.native import core


class Conflicts(NamedTuple):
    """By node, with -1 for none.

    Each ring's nodes also fall into *chains*. A node continues that of its last conflict on its own ring, its *leader*,
    unless another node has done so.
    """

    latest: Column  # with a column for each ring. Waiting for one of a ring's nodes waits for all before it
    chain_of: Column  # the first node of its chain
    leaders: Column
    outsiders: Column  # its last conflict on its own ring that is in another chain


def find_conflicts(cells: Column, ring_of: Column, rings: int) -> Conflicts:
    conflicts = Conflicts(np.empty((len(ring_of), rings), np.int64), *np.empty((3, len(ring_of)), np.int64))
    core.find_conflicts(cells, ring_of, *conflicts)
    return conflicts


def find_levels(cells: Column, ring_of: Column, least: Column | None = None) -> Column:
    """The lowest that put each node above its conflicts on its own ring, and not below those on others."""
    levels = np.zeros(len(ring_of), np.int64) if least is None else least.copy()
    core.raise_levels(cells, np.ascontiguousarray(ring_of), levels)
    return levels
