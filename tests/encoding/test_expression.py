import numpy as np
import pytest

import hcq
from hcq.encoding.expression import Slot, same


@pytest.mark.parametrize(
    "ask",
    [
        *(bool, int, range, np.sqrt, np.float32, lambda n: n > 4, lambda n: {n}),
        *(lambda n: (n - 1).bit_length(), lambda n: pow(n, 2, 3)),
    ],
)
def test_asking_for_a_symbolic_value_suggests_static(ask):
    with pytest.raises(hcq.UsageError, match="static="):
        hcq.capture(lambda n: ask(n), 1)


def test_a_number_is_named_by_the_arguments_nearest_to_it():
    n, k = Slot("n"), Slot("k")
    assert repr(n * 2 + k * n) == "<a number computed from n, k>"
    for _ in range(2000):
        n = n * 3
    assert (repr(n), repr(n + k)) == ("<a number computed from the arguments>", "<a number computed from k>")


def test_comparing_deep_or_shared_trees_ends_quickly():
    n = Slot("n")
    left, right = n * 2, n * 2
    assert same(left, right)
    for _ in range(2000):
        left, right = left + left, right + right
    assert same(left, left)
    assert not same(left, right + 1)
