"""Which earlier nodes each node must follow, from the bytes that they read and write."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import TypeVar

# Bytes `start` to `stop` of a `space`, and whether they are written. Different spaces never overlap.
Access = tuple[Hashable, int, int, bool]
_Use = TypeVar("_Use", bound=Hashable)

# Segment trees by lane and role. For each vertex: the last node that touched all of it, and the last that touched any.
_Trees = dict[tuple[int, bool], tuple[list[int], list[int]]]


class _Separate:
    """The history of a range that overlaps no other, as that of a whole buffer."""

    __slots__ = ("_users", "_writers")

    def __init__(self) -> None:
        self._users: dict[int, int] = {}  # the last, by lane
        self._writers: dict[int, int] = {}

    def add_conflicts(self, found: set[int], writes: bool) -> None:
        found.update((self._users if writes else self._writers).values())

    def note(self, writes: bool, node: int, lane: int) -> None:
        self._users[lane] = node
        if writes:
            self._writers[lane] = node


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

    def note(self, writes: bool, node: int, lane: int) -> None:
        if (lane, writes) not in self._trees:
            self._trees[lane, writes] = [-1] * self._vertices, [-1] * self._vertices
        wholly, partly = self._trees[lane, writes]
        for vertex in self._inside:
            wholly[vertex] = partly[vertex] = node
        for vertex in self._above:
            partly[vertex] = node


def find_dependencies(
    uses: Sequence[Sequence[_Use]], lanes: Sequence[int], locate: Callable[[_Use], Access]
) -> list[tuple[int, ...]]:
    """For each node, earlier ones that it conflicts with, the latest first. Each distinct use is located once.

    A lane is a ring. Waiting for one of its nodes waits for all before it, so only its last conflict must be listed.
    """
    history_of = dict(_histories({use: locate(use) for use in set(chain.from_iterable(uses))}))
    dependencies = []
    for node, (own, lane) in enumerate(zip(uses, lanes, strict=True)):
        found: set[int] = set()
        touched = []
        for use in own:
            if entry := history_of.get(use):
                history, writes = entry
                history.add_conflicts(found, writes)
                touched.append(entry)
        for history, writes in touched:
            history.note(writes, node, lane)
        dependencies.append(tuple(sorted(found, reverse=True) if len(found) > 1 else found))
    return dependencies


def _histories(accesses: Mapping[_Use, Access]) -> Iterator[tuple[_Use, tuple[_Separate | _Overlapping, bool]]]:
    """For all accesses that can conflict: those of some bytes, in a space that is written."""
    written = {space for space, _, _, writes in accesses.values() if writes}
    ranges: defaultdict[Hashable, set[tuple[int, int]]] = defaultdict(set)
    for space, start, stop, _ in accesses.values():
        if start < stop and space in written:
            ranges[space].add((start, stop))
    histories = {space: dict(zip(own, _histories_in_space(own), strict=True)) for space, own in ranges.items()}
    for use, (space, start, stop, writes) in accesses.items():
        if start < stop and space in written:
            yield use, (histories[space][start, stop], writes)


def _histories_in_space(ranges: set[tuple[int, int]]) -> Sequence[_Separate | _Overlapping]:
    if len(ranges) == 1 or all(stop <= start for (_, stop), (start, _) in pairwise(sorted(ranges))):
        return [_Separate() for _ in ranges]
    leaf_of = {bound: leaf for leaf, bound in enumerate(sorted(set(chain.from_iterable(ranges))))}
    leaves, trees = 1 << (len(leaf_of) - 2).bit_length(), _Trees()
    return [_Overlapping(trees, leaves, leaf_of[start], leaf_of[stop]) for start, stop in ranges]
