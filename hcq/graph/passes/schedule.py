"""From dependencies to the fewest waits, barriers and signals that keep them."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class Step:
    """What surrounds one node on its ring."""

    waits: list[int]  # nodes of other rings
    barrier: bool  # it must follow nodes of its own ring that may still be running
    signals: bool = False  # another ring waits for it


def schedule(dependencies: Sequence[Sequence[int]], ring_of: Sequence[int]) -> list[Step]:
    """Nodes keep their order on each ring, so no cycle of waits can form. A wait that others imply is dropped.

    Each node's dependencies come latest first, since a later one may imply an earlier one.
    """
    count = max(ring_of, default=-1) + 1
    known = [[-1] * count for _ in range(count)]  # by ring: up to which node of each ring it knows all to have ended
    known_at: list[tuple[int, ...]] = []  # by node
    previous = [-1] * count
    steps: list[Step] = []
    for node, (after, ring) in enumerate(zip(dependencies, ring_of, strict=True)):
        clock, waits, latest_own = known[ring], [], -1
        for earlier in after:
            other = ring_of[earlier]
            if other == ring:
                if earlier > latest_own:
                    latest_own = earlier
            elif clock[other] < earlier:
                waits.append(earlier)
                steps[earlier].signals = True
                for each, ended in enumerate(known_at[earlier]):
                    if ended > clock[each]:
                        clock[each] = ended
                clock[other] = earlier
        if barrier := clock[ring] < latest_own:
            clock[ring] = previous[ring]
        previous[ring] = node
        known_at.append(tuple(clock))
        steps.append(Step(waits, barrier))
    return steps
