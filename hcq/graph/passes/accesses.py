"""What a graph's nodes read and write, as columns of numbers on which the other passes work.

The native core makes the columns. In a graph of a thousand nodes, each call of numpy would cost as much as ten nodes.
"""

import functools
from collections.abc import Container
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from hcq.api.modules import image_in
from hcq.api.nodes import Accessed, Accessor, Launch, Mode
from hcq.api.view import Placeholder, View
from hcq.encoding.image import column
from hcq.errors import OutOfMemoryError
from hcq.graph.passes.aliasing import Aliasing
from hcq.native import core
from hcq.runtime.allocator import Allocation

Column: TypeAlias = npt.NDArray[np.int64]
_Node = TypeVar("_Node")

_MOST_BYTES = 1 << 61


class Kinds(NamedTuple, Generic[_Node]):
    """Launches that differ only in their arguments are of one *kind*. Any other node is its own."""

    first: list[_Node]  # by kind
    of_node: Column


def find_kinds(nodes: list[_Node]) -> Kinds[_Node]:
    first, of_node = core.find_kinds(nodes)
    return Kinds(first, np.frombuffer(of_node, np.int64))


def to_cells(uses: Column, ranges: Column, bases: Column, positions: Column) -> Column:
    """Uses of ranges, as `Accesses` has them, in the form that the passes take: a row each, in the order of positions.

    A *cell* is what lies between two neighbouring ends of ranges. Empty ranges are left out.
    """
    return _rows(core.find_cells(uses, ranges, bases, positions), 4)


class Accesses:
    """Roots lie one after the other in an address space of their own, in which temporaries do not yet share memory."""

    def __init__(self, nodes: list[Any], kinds: Kinds[Any], aliasing: Aliasing) -> None:
        modes = core.pick(list(map(_modes, kinds.first)), kinds.of_node)
        self.views, uses = core.list_uses(nodes, modes, functools.partial(_accessed, {}))
        # A view is *placed* if its address is a constant. `reach` has a bit for each GPU that reaches all allocations.
        self.roots, ranges, bases, self.unplaced, total, self.reach = core.describe_views(self.views)
        if total >= _MOST_BYTES:
            raise OutOfMemoryError(f"the buffers of this graph have {total:,.0f} bytes, which no GPU can address")
        self._uses = _rows(uses, 3)  # a node, a view, and whether it writes
        self._ranges = _rows(ranges, 3)  # by view: its root, and its start and stop in that
        self.bases: Column = np.frombuffer(bases, np.int64)  # by root, and then the end of the last
        self.placeholders = {
            index: view.root for view, index in self.unplaced.items() if type(view.root) is Placeholder
        }
        self._class_uses = self._find_class_uses(aliasing) if aliasing.has_classes else None

    def cells(self, positions: Column, bases: Column) -> Column:
        """With each node renumbered to its position, and each root at its base."""
        if self._class_uses is None:
            return to_cells(self._uses, self._ranges, bases, positions)
        own_bytes = column([number for at in range(len(self.roots)) for number in (len(bases), at, at + 1)])
        uses, ranges = np.vstack([self._uses, self._class_uses]), np.vstack([self._ranges, own_bytes.reshape(-1, 3)])
        return to_cells(uses, ranges, np.append(bases, -len(self.roots)), positions)  # below all roots

    def written_views(self) -> list[bool]:
        """By view: whether any node may write it."""
        listed: list[bool] = (np.bincount(self._uses[:, 1], self._uses[:, 2], len(self.views)) > 0).tolist()
        return listed

    def ring_masks(self, ring_of: Column) -> dict[object, int]:
        """By root: a bit for each ring that uses it. A node whose ring is -1 does not count."""
        return core.find_ring_masks(self._uses, self._ranges, ring_of, self.roots)

    def users(self, roots: Container[object]) -> Column:
        """The nodes that use any of these."""
        users: Column = self._uses[np.array([root in roots for root in self.roots], np.bool_)[self._root_of], 0]
        return users

    def first_and_last_users(self, positions: Column) -> tuple[Column, Column]:
        """Their positions, by root."""
        first, last = np.full(len(self.roots), len(positions)), np.zeros(len(self.roots), np.int64)
        np.minimum.at(first, self._root_of, positions[self._uses[:, 0]])
        np.maximum.at(last, self._root_of, positions[self._uses[:, 0]])
        return first, last

    @functools.cached_property
    def _root_of(self) -> Column:
        """By use."""
        roots: Column = self._ranges[self._uses[:, 1], 0]
        return roots

    def _find_class_uses(self, aliasing: Aliasing) -> Column:
        """Buffers that may be the same bytes also meet in one byte for their class, whose range follows the views'."""
        numbers: dict[object, int] = {None: -1}
        class_of = column([numbers.setdefault(aliasing.class_of(root), len(numbers) - 1) for root in self.roots])
        uses = self._uses.copy()
        uses[:, 1] = len(self.views) + class_of[self._root_of]
        shared: Column = uses[class_of[self._root_of] >= 0]
        return shared


def _modes(node: Accessor) -> bytes | None:
    return node.program.modes if type(node) is Launch and node.uses_only_arguments else None


def _accessed(images: dict[Allocation, View], node: Accessor) -> Accessed:
    operands, modes = node.accessed()
    # A kernel reads all variables of its module, and writes them unless they are only `__constant__` data.
    if type(node) is Launch and node.program.has_data:
        memory, module = node.program.memory, node.program.variant.module
        if memory not in images:
            images[memory] = image_in(node.device, memory, module)
        operands += (images[memory],)
        modes += bytes([Mode.WRITTEN if module.has_state else Mode.READ])
    return operands, modes


def _rows(table: bytes, width: int) -> Column:
    return np.frombuffer(table, np.int64).reshape(-1, width)
