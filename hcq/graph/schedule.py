"""From dependencies to the fewest waits, barriers and signals that keep them."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class Step:
    """What surrounds one node on its lane."""

    waits: list[int]  # nodes of other lanes
    barrier: bool  # it must follow nodes of its own lane that may still be running
    signals: bool = False  # another lane waits for it


def schedule(dependencies: Sequence[Sequence[int]], lanes: Sequence[int]) -> list[Step]:
    """Nodes keep their order on each lane, so no cycle of waits can form. A wait that others imply is dropped.

    Each node's dependencies come latest first, since a later one may imply an earlier one.
    """
    count = max(lanes, default=-1) + 1
    known = [(-1,) * count] * count  # by lane: up to which node of each lane it knows the work to have ended
    known_at: list[tuple[int, ...]] = []  # by node
    previous = [-1] * count
    steps: list[Step] = []
    for node, (after, lane) in enumerate(zip(dependencies, lanes, strict=True)):
        clock, waits, latest_own = known[lane], [], -1
        for earlier in after:
            other = lanes[earlier]
            if other == lane:
                latest_own = max(latest_own, earlier)
            elif clock[other] < earlier:
                waits.append(earlier)
                steps[earlier].signals = True
                clock = _advanced(tuple(map(max, clock, known_at[earlier])), other, earlier)
        if barrier := clock[lane] < latest_own:
            clock = _advanced(clock, lane, previous[lane])
        known[lane], previous[lane] = clock, node
        known_at.append(clock)
        steps.append(Step(waits, barrier))
    return steps


def _advanced(clock: tuple[int, ...], lane: int, node: int) -> tuple[int, ...]:
    return (*clock[:lane], node, *clock[lane + 1 :])
