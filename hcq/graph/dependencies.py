"""Which earlier nodes each node must follow, from the bytes that they read and write."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Access(NamedTuple):
    """Bytes `start` to `stop` of a `space`. Different spaces never overlap."""

    space: Hashable
    start: int
    stop: int
    writes: bool


class _Cover(NamedTuple):
    """A range in a segment tree. Two ranges overlap exactly if a vertex inside one lies on or above the other's."""

    inside: list[int]  # the fewest vertices that make it up
    above: list[int]  # the paths from its two ends to the root


class _History:
    """The accesses to one space so far. A segment tree makes each cost the logarithm of their number at most."""

    __slots__ = ("_first_leaf", "_leaves", "_trees")

    def __init__(self, bounds: set[int]) -> None:
        self._first_leaf = 1 << (len(bounds) - 2).bit_length()
        self._leaves = {bound: leaf for leaf, bound in enumerate(sorted(bounds), self._first_leaf)}
        # By lane and role, for each vertex: the last node that touched all of it, and the last that touched any.
        self._trees: dict[tuple[int, bool], tuple[list[int], list[int]]] = {}

    def cover(self, start: int, stop: int) -> _Cover:
        low, high = self._leaves[start], self._leaves[stop]
        left, right = low, high - 1
        inside: list[int] = []
        above: list[int] = []
        while left := left >> 1:
            right >>= 1
            above += (left, right)
        while low < high:
            if low & 1:
                inside.append(low)
            if high & 1:
                inside.append(high - 1)
            low, high = (low + 1) >> 1, high >> 1
        return _Cover(inside, above)

    def conflicts(self, cover: _Cover, writes: bool) -> list[int]:
        """The last of each lane and role; -1 for none."""
        return [
            max([*map(partly.__getitem__, cover.inside), *map(wholly.__getitem__, cover.above)])
            for (_, wrote), (wholly, partly) in self._trees.items()
            if wrote or writes
        ]

    def note(self, cover: _Cover, writes: bool, node: int, lane: int) -> None:
        if (lane, writes) not in self._trees:
            self._trees[lane, writes] = [-1] * 2 * self._first_leaf, [-1] * 2 * self._first_leaf
        wholly, partly = self._trees[lane, writes]
        for vertex in cover.inside:
            wholly[vertex] = partly[vertex] = node
        for vertex in cover.above:
            partly[vertex] = node


def find_dependencies(accesses: Sequence[Sequence[Access]], lanes: Sequence[int]) -> list[tuple[int, ...]]:
    """For each node, earlier ones that it conflicts with, the latest first.

    A lane is a ring. Waiting for one of its nodes waits for all before it, so for each access only a lane's last
    conflicting reader and writer are listed.
    """
    bounds: defaultdict[Hashable, set[int]] = defaultdict(set)
    written = {space for own in accesses for space, _, _, writes in own if writes}
    for own in accesses:
        for space, start, stop, _ in own:
            if start < stop and space in written:
                bounds[space].update((start, stop))
    histories = {space: _History(each) for space, each in bounds.items()}

    dependencies = []
    for node, (own, lane) in enumerate(zip(accesses, lanes, strict=True)):
        uses = [
            (history, history.cover(start, stop), writes)
            for space, start, stop, writes in own
            if start < stop and (history := histories.get(space))
        ]
        after = {earlier for history, cover, writes in uses for earlier in history.conflicts(cover, writes)}
        dependencies.append(tuple(sorted(after - {-1}, reverse=True)))
        for history, cover, writes in uses:
            history.note(cover, writes, node, lane)
    return dependencies
