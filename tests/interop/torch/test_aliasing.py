"""Random programs of views and writes in place, where a compiler most easily reads a value at the wrong time."""

import random

import pytest
import torch
from torch.testing import assert_close

VIEWS = [lambda x: x, torch.t, lambda x: x.view_as(x), lambda x: x.detach()]
VALUES = [
    lambda x, y: x.clone(),
    lambda x, y: x + y,
    lambda x, y: x.flip(0) - y,
    lambda x, y: x.roll(1, 1),
    lambda x, y: x.amax(0).expand_as(x).contiguous(),
    lambda x, y: torch.cat([x[3:], y[:3]]),
    lambda x, y: x.index_copy(0, torch.tensor([4, 1]), y[:2]),
]
WRITES = [
    lambda x, y: x.copy_(y),
    lambda x, y: x.add_(y),
    lambda x, y: x[1:].copy_(y[:-1]),
    lambda x, y: x[:, 2].sub_(y[0]),
    lambda x, y: x.index_copy_(0, torch.tensor([5, 0]), y[:2]),
    lambda x, y: x.index_add_(1, torch.tensor([2, 2]), y[:, :2]),
    lambda x, y: x.masked_fill_(y > 2, 1),
    lambda x, y: x.diagonal().zero_(),
]


def program(seed, state):
    def function(x, y):
        choose = random.Random(seed).choice
        values = [x, y, state[0], state[1]]
        for _ in range(12):
            first, second = (choose(VIEWS)(choose(values)) for _ in range(2))
            if choose([True, False]):
                values.append(choose(VALUES)(first, second))
            else:
                choose(WRITES)(first, second.clone())
        return values[2:]

    return function


@pytest.mark.parametrize(("seed", "arch"), [(seed, ("gfx1100", "sm_90")[seed % 2]) for seed in range(4)])
def test_a_random_program_equals_eager(bridge, seed):
    x, y, state = (torch.randint(9, shape).float() for shape in [(6, 6), (6, 6), (2, 6, 6)])
    graph, buffers = bridge.capture(program(seed, state), x, y), [bridge.upload(x), bridge.upload(y)]
    for _ in range(2):
        got, wanted = graph(*buffers), program(seed, state)(x, y)
        assert_close([*map(bridge.download, [*got, *buffers, bridge.buffer(state)])], [*wanted, x, y, state])
