"""What a graph's nodes read and write, as columns of numbers on which the other passes work."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from hcq.api.modules import image_in
from hcq.api.nodes import Launch, Node
from hcq.api.view import View
from hcq.errors import OutOfMemoryError
from hcq.graph.passes.aliasing import Aliasing

Column: TypeAlias = npt.NDArray[np.int64]
_Item = TypeVar("_Item", bound=Hashable)

_MOST_BYTES = 1 << 61


def column(numbers: Iterable[int]) -> Column:
    return np.fromiter(numbers, np.int64)


def number(items: Iterable[_Item]) -> tuple[list[_Item], Column]:
    """The distinct items in the order in which they first come, and each item's index among those."""
    index_of: defaultdict[_Item, int] = defaultdict(itertools.count().__next__)
    indices = column(map(index_of.__getitem__, items))
    return list(index_of), indices


def to_cells(nodes: Column, starts: Column, stops: Column, writes: Column) -> Column:
    """Accesses to ranges of addresses as the native core takes them: a row for each, in the order of the nodes.

    A *cell* is what lies between two neighbouring ends of ranges. Empty ranges are left out.
    """
    first, end = np.unique(np.concatenate([starts, stops]), return_inverse=True)[1].reshape(2, -1)
    kept = np.flatnonzero(first < end)
    rows: Column = np.column_stack([nodes, first, end, writes]).take(kept[nodes[kept].argsort(kind="stable")], axis=0)
    return rows


class Accesses:
    """Roots lie one after the other in an address space of their own, in which temporaries do not yet share memory."""

    def __init__(self, nodes: Sequence[Node], aliasing: Aliasing) -> None:
        used, writes, ends = _list_uses(nodes)
        self.views, view_of = number(used)
        self.roots, root_of_view = number([view.root for view in self.views])
        sizes = [root.nbytes for root in self.roots]
        if sum(sizes) >= _MOST_BYTES:
            raise OutOfMemoryError(f"the buffers of this graph have {sum(sizes):,} bytes, which no GPU can address")
        self.sizes = column(sizes)
        self.bases: Column = np.cumsum(self.sizes) - self.sizes
        self.end = sum(sizes)

        # By use:
        self.node_of: Column = np.repeat(np.arange(len(nodes)), np.diff(column([0, *ends])))
        self.root_of: Column = root_of_view[view_of]
        self._starts = column([view.extent.start for view in self.views])[view_of]
        self._stops = column([view.extent.stop for view in self.views])[view_of]
        self._writes = np.frombuffer(bytes(writes), np.uint8).astype(np.int64)

        # Buffers that may be the same bytes also meet in one byte for their class, below all roots.
        self._class_of = np.zeros(len(self.roots), np.int64)
        if aliasing.has_classes:
            self._class_of = number([None, *map(aliasing.class_of, self.roots)])[1][1:]

    def cells(self, positions: Column, bases: Column) -> Column:
        """With each node renumbered to its position, and each root at its base."""
        base, classes = bases[self.root_of], self._class_of[self.root_of]
        columns = [positions[self.node_of], base + self._starts, base + self._stops, self._writes]
        if len(shared := np.flatnonzero(classes)):
            extra = columns[0][shared], -classes[shared], 1 - classes[shared], self._writes[shared]
            columns = [np.concatenate(pair) for pair in zip(columns, extra, strict=True)]
        return to_cells(*columns)

    def ring_masks(self, ring_of: Column) -> list[int]:
        """By root: a bit for each ring that uses it."""
        masks = np.zeros(len(self.roots), np.uint64)
        np.bitwise_or.at(masks, self.root_of, np.uint64(1) << ring_of[self.node_of].astype(np.uint64))
        listed: list[int] = masks.tolist()
        return listed

    def first_and_last_users(self, positions: Column) -> tuple[Column, Column]:
        """Their positions, by root."""
        first, last = np.full(len(self.roots), len(positions)), np.zeros(len(self.roots), np.int64)
        np.minimum.at(first, self.root_of, positions[self.node_of])
        np.maximum.at(last, self.root_of, positions[self.node_of])
        return first, last


def _list_uses(nodes: Sequence[Node]) -> tuple[list[View], list[bool], list[int]]:
    """The view of every use, whether it writes, and where each node's uses end."""
    views, written, ends = [], [], []
    image_of = functools.cache(image_in)
    for node in nodes:
        for view, writes in node.uses():
            views.append(view)
            written.append(writes)
        # A kernel reads all variables of its module, and writes them unless they are only `__constant__` data.
        if type(node) is Launch and node.program.has_data:
            module = node.program.variant.module
            views.append(image_of(node.device, node.program.memory, module))
            written.append(module.has_state)
        ends.append(len(views))
    return views, written, ends
