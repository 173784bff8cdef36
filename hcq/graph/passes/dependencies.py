"""Which earlier nodes each node must follow, from the bytes that they read and write."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import chain, pairwise
from typing import TypeVar

Extent = tuple[Hashable, int, int]  # a space, and the start and stop of some of its bytes. Spaces never overlap
_Key = TypeVar("_Key", bound=Hashable)

# Segment trees by ring and role. For each vertex: the last node that touched all of it, and the last that touched any.
_Trees = dict[tuple[int, bool], tuple[list[int], list[int]]]


class _Separate:
    """The history of a range that overlaps no other, as that of a whole buffer."""

    __slots__ = ("_users", "_writers")

    def __init__(self) -> None:
        self._users: dict[int, int] = {}  # the last, by ring
        self._writers: dict[int, int] = {}

    def add_conflicts(self, found: set[int], writes: bool) -> None:
        found.update((self._users if writes else self._writers).values())

    def note(self, writes: bool, node: int, ring: int) -> None:
        if node > self._users.get(ring, -1):
            self._users[ring] = node
        if writes:
            self._writers[ring] = node


class _Overlapping:
    """The history of a range among others, in segment trees that they share, so an access costs a logarithm.

    Two ranges overlap exactly if a vertex inside one lies on or above the other's.
    """

    __slots__ = ("_above", "_inside", "_trees", "_vertices")

    def __init__(self, trees: _Trees, leaves: int, start: int, stop: int) -> None:
        self._trees = trees
        self._vertices = 2 * leaves
        self._inside: list[int] = []  # the fewest vertices that make it up
        self._above: list[int] = []  # the paths from its two ends to the root
        low, high = leaves + start, leaves + stop
        left, right = low, high - 1
        while left := left >> 1:
            right >>= 1
            self._above += (left, right)
        while low < high:
            if low & 1:
                self._inside.append(low)
            if high & 1:
                self._inside.append(high - 1)
            low, high = (low + 1) >> 1, high >> 1

    def add_conflicts(self, found: set[int], writes: bool) -> None:
        for (_, wrote), (wholly, partly) in self._trees.items():
            if wrote or writes:
                last = max([*map(partly.__getitem__, self._inside), *map(wholly.__getitem__, self._above)])
                if last >= 0:
                    found.add(last)

    def note(self, writes: bool, node: int, ring: int) -> None:
        if (ring, writes) not in self._trees:
            self._trees[ring, writes] = [-1] * self._vertices, [-1] * self._vertices
        wholly, partly = self._trees[ring, writes]
        for vertex in self._inside:
            wholly[vertex] = max(wholly[vertex], node)
        for vertex in (*self._inside, *self._above):
            partly[vertex] = max(partly[vertex], node)


_History = _Separate | _Overlapping


def find_dependencies(
    uses: Sequence[Sequence[tuple[_Key, bool]]], ring_of: Sequence[int], extents: Mapping[_Key, Extent]
) -> list[tuple[int, ...]]:
    """For each node, earlier ones that it conflicts with, the latest first. A use tells whether it writes.

    Waiting for one of a ring's nodes waits for all before it, so only its last conflict must be listed.
    """
    histories = _histories_of_written(uses, extents)
    dependencies = []
    for node, (own, ring) in enumerate(zip(uses, ring_of, strict=True)):
        found: set[int] = set()
        for key, writes in own:
            if history := histories.get(key):
                history.add_conflicts(found, writes)
        for key, writes in own:
            if history := histories.get(key):
                history.note(writes, node, ring)
        dependencies.append(tuple(sorted(found, reverse=True) if len(found) > 1 else found))
    return dependencies


def find_levels(uses: Sequence[Sequence[tuple[_Key, bool]]], extents: Mapping[_Key, Extent]) -> list[int]:
    """For each node, how many stand before it on its longest chain of conflicts. Here histories keep levels."""
    histories, levels = _histories_of_written(uses, extents), []
    for own in uses:
        found = {-1}
        for key, writes in own:
            if history := histories.get(key):
                history.add_conflicts(found, writes)
        levels.append(level := max(found) + 1)
        for key, writes in own:
            if history := histories.get(key):
                history.note(writes, level, 0)
    return levels


def _histories_of_written(
    uses: Sequence[Sequence[tuple[_Key, bool]]], extents: Mapping[_Key, Extent]
) -> dict[_Key, _History]:
    written = {extents[key][0] for own in uses for key, writes in own if writes}
    return _histories({key: each for key, each in extents.items() if each[0] in written and each[1] < each[2]})


def _histories(extents: Mapping[_Key, Extent]) -> dict[_Key, _History]:
    histories: dict[_Key, _History] = {}
    first: dict[Hashable, _Key] = {}
    crowded: defaultdict[Hashable, list[_Key]] = defaultdict(list)  # by space: the keys after its first
    for key, (space, _, _) in extents.items():
        if space in first:
            crowded[space].append(key)
        else:
            first[space], histories[key] = key, _Separate()
    for space, others in crowded.items():
        keys = [first[space], *others]
        shared = _histories_in_one_space({extents[key] for key in keys})
        histories |= {key: shared[extents[key]] for key in keys}
    return histories


def _histories_in_one_space(extents: set[Extent]) -> Mapping[Extent, _History]:
    bounds = sorted(each[1:] for each in extents)
    if all(stop <= start for (_, stop), (start, _) in pairwise(bounds)):
        return {each: _Separate() for each in extents}
    leaf_of = {bound: leaf for leaf, bound in enumerate(sorted(set(chain.from_iterable(bounds))))}
    leaves, trees = 1 << (len(leaf_of) - 2).bit_length(), _Trees()
    return {each: _Overlapping(trees, leaves, leaf_of[each[1]], leaf_of[each[2]]) for each in extents}
