"""The race checker against a model that remembers every access to every byte."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hcq.mock.address_space import Mapping
from hcq.mock.memory import Memory
from hcq.mock.ordering import COUNTER_BITS, COUNTER_MASK, Ordering
from hcq.mock.races import ATOMIC, ATOMIC_READ, READ, WRITE, Command, RaceChecker

QUEUES = 3
MAPPING = Mapping(0, 4096, Memory(4096, 4096), 4096, writable=True, executable=False, void=False)
HARMLESS = [{READ}, {ATOMIC}, {ATOMIC_READ}, {ATOMIC, ATOMIC_READ}, {READ, ATOMIC_READ}]

queues = st.integers(0, QUEUES - 1)
ranges = st.builds(lambda start, length: set(range(start, start + length)), st.integers(1, 24), st.integers(1, 8))
scattered = st.sets(st.integers(1, 32), min_size=1, max_size=5)
accesses = st.tuples(
    st.just("access"), queues, st.sampled_from([READ, READ, WRITE, ATOMIC, ATOMIC_READ]), ranges | scattered
)
orderings = st.tuples(st.just("order"), queues, queues)


def extents_of(places):
    starts = sorted(place for place in places if place - 1 not in places)
    ends = sorted(place + 1 for place in places if place + 1 not in places)
    return np.array([starts, ends]).T


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(accesses | orderings, min_size=4, max_size=24))
def test_the_first_race_is_reported_and_nothing_before_it(program):
    reports, ordering, history = [], Ordering(), []
    checker = RaceChecker(reports.append)
    lanes = [ordering.open_lane()[0] for _ in range(QUEUES)]
    clocks, issued, known = [0] * QUEUES, [set() for _ in lanes], [set() for _ in lanes]
    for number, (action, queue, *rest) in enumerate(program):
        if action == "order":
            (source,) = rest
            signalled = ordering.merge(clocks[source], len(issued[source]) << lanes[source])
            clocks[queue] = ordering.merge(clocks[queue], signalled)
            known[queue] |= known[source] | issued[source]
            continue
        kind, places = rest
        issued[queue].add(number)
        rows = extents_of(places)
        command = Command(f"queue {queue}", "command", lanes[queue], len(issued[queue]), clocks[queue], 0, None)
        checker.record(command, kind, min(places), max(places) + 1, MAPPING, extents=rows if len(rows) > 1 else None)
        racing = any(
            earlier not in known[queue] and places & its_places and {kind, its_kind} not in HARMLESS
            for earlier, its_kind, its_places in history
        )
        assert bool(reports) == racing
        if racing:
            return
        history.append((number, kind, places))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, COUNTER_MASK >> 1)] * 2), min_size=6, max_size=6))
def test_merging_clocks_takes_the_larger_of_each_counter(pairs):
    ordering = Ordering()
    for _ in range(3):
        ordering.open_lane()

    def clock(counters):
        return sum(counter << COUNTER_BITS * index for index, counter in enumerate(counters))

    first, second = zip(*pairs, strict=True)
    assert ordering.merge(clock(first), clock(second)) == clock(map(max, pairs))
