import numpy as np
import pytest

import hcq

accumulate = hcq.Kernel("__global__ void accumulate(int *total, int *x) { *x = *total += *x; }", "accumulate")


class Optimizer:
    def __init__(self):
        self.state = {}

    def update(self, x):
        if not self.state:
            self.state["totals"] = [x.device.zeros(1, np.int32)]
        accumulate[1, 1](self.state["totals"][0], x)

    step = hcq.jit(update)


def test_state_made_on_first_use_is_refused_not_reset(gpu):
    in_closure = Optimizer()
    for step in (Optimizer().step, Optimizer().step, hcq.jit(lambda x: in_closure.update(x))):
        step(x := gpu.array(np.int32([3])))
        with pytest.raises(hcq.UsageError, match="before the first call"):
            step(x)
        assert x.numpy().tolist() == [3]


def test_a_function_that_only_notes_a_temporary_is_replayed_all_the_same(gpu):
    noted = []

    @hcq.jit
    def step(x):
        noted.append(x.device.array(np.int32([1])))
        accumulate[1, 1](noted[-1], x)

    x = gpu.zeros(1, np.int32)
    for _ in range(5):
        step(x)
    assert (x.numpy().tolist(), len(noted)) == ([5], 2)
