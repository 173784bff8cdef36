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
    known = [[-1] * count for _ in range(count)]  # by lane: up to which node of each lane it knows all to have ended
    known_at: list[tuple[int, ...]] = []  # by node
    previous = [-1] * count
    steps: list[Step] = []
    for node, (after, lane) in enumerate(zip(dependencies, lanes, strict=True)):
        clock, waits, latest_own = known[lane], [], -1
        for earlier in after:
            other = lanes[earlier]
            if other == lane:
                if earlier > latest_own:
                    latest_own = earlier
            elif clock[other] < earlier:
                waits.append(earlier)
                steps[earlier].signals = True
                for each, ended in enumerate(known_at[earlier]):
                    if ended > clock[each]:
                        clock[each] = ended
                clock[other] = earlier
        if barrier := clock[lane] < latest_own:
            clock[lane] = previous[lane]
        previous[lane] = node
        known_at.append(tuple(clock))
        steps.append(Step(waits, barrier))
    return steps
