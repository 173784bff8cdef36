"""Which earlier nodes each node must follow, from the bytes that they read and write."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple


class Access(NamedTuple):
    """Bytes `start` to `stop` of a `space`. Different spaces never overlap."""

    space: Hashable
    start: int
    stop: int
    writes: bool


class _Run:
    """Bytes with one history: their last writer, and each lane's last reader since."""

    __slots__ = ("readers", "writer")

    def __init__(self, writer: int | None, readers: dict[int, int]) -> None:
        self.writer = writer
        self.readers = readers


class _History:
    def __init__(self) -> None:
        self.starts = [0]
        self.runs = [_Run(None, {})]

    def split(self, start: int, stop: int) -> slice:
        """The runs that cover exactly these bytes."""
        first = bisect_right(self.starts, start) - 1
        if self.starts[first] != start:
            self._cut(first := first + 1, start)
        last = bisect_left(self.starts, stop, first)
        if last == len(self.starts) or self.starts[last] != stop:
            self._cut(last, stop)
        return slice(first, last)

    def _cut(self, index: int, at: int) -> None:
        whole = self.runs[index - 1]
        self.starts.insert(index, at)
        self.runs.insert(index, _Run(whole.writer, whole.readers.copy()))


def find_dependencies(accesses: Iterable[Iterable[Access]], lanes: Sequence[int]) -> list[dict[int, int]]:
    """For each node, by lane, the last earlier node that it conflicts with.

    A lane is a ring. Waiting for one of its nodes waits for all before it, so the last is the only one that counts.
    """
    histories: defaultdict[Hashable, _History] = defaultdict(_History)
    dependencies = []
    for node, (own, lane) in enumerate(zip(accesses, lanes, strict=True)):
        after: dict[int, int] = {}
        # Writes first: a read would put this node in the place of its lane's last reader, which a write must follow.
        for space, start, stop, writes in sorted(own, key=lambda access: not access.writes):
            if start >= stop:
                continue
            history = histories[space]
            covered = history.split(start, stop)
            for run in history.runs[covered]:
                for earlier in (run.writer, *run.readers.values()) if writes else (run.writer,):
                    if earlier is not None and earlier != node and earlier > after.get(lanes[earlier], -1):
                        after[lanes[earlier]] = earlier
                run.readers[lane] = node
            if writes:
                history.starts[covered] = [start]
                history.runs[covered] = [_Run(node, {})]
        dependencies.append(after)
    return dependencies
