"""Queues that are recorded and patched in turns."""

import random

import numpy as np
import pytest

import hcq
from hcq.runtime.executable import Linker


def test_each_command_is_encoded_only_a_few_times(gpu, monkeypatch):
    source, dest = gpu.array(np.arange(100, dtype=np.int32)), gpu.zeros(100, np.int32)
    encoded, binder = [], Linker.binder
    monkeypatch.setattr(Linker, "binder", lambda *args: encoded.append(1) or binder(*args))
    queue = gpu.copy_queue()
    for index in range(100):
        queue.copy(0, 0, 4).update_copy(index, dest[index], source[99 - index])
    queue.submit()
    assert len(encoded) <= 4 * 100
    assert dest.numpy().tolist() == list(range(99, -1, -1))


@pytest.mark.parametrize("seed", range(4))
def test_no_patch_is_lost_and_no_refused_one_stays(gpu, kernels, seed):
    choose, queue, state, expected = random.Random(seed), gpu.compute_queue(), gpu.zeros(1, np.uint32), 0
    launches = []  # each one's blocks and value
    for _ in range(80):
        index, value = choose.randrange(max(0, len(launches) - 4), len(launches) or 1), choose.randrange(1000)
        match choose.choice(("exec", "exec", "args", "grid", "refused", "other")) if launches else "exec":
            case "exec":
                queue.exec(kernels.hash, [state, value], 1, 1)
                launches.append([1, value])
            case "args":
                queue.update_exec(index, args=(args := [state, value]))
                args[1], launches[index][1] = -1, value
            case "grid":
                queue.update_exec(index, grid=value % 2)
                launches[index][0] = value % 2
            case "refused":
                with pytest.raises(hcq.UsageError, match="threads"):
                    queue.update_exec(index, grid=0, block=(64, 64), args=[state, value])
            case "other" if value % 4 == 0:
                queue.bind()
            case "other" if value % 4 == 1:
                queue.submit()
                expected = hashed(expected, launches)
    queue.submit()
    assert state.numpy().tolist() == [hashed(expected, launches)]


def hashed(state, launches):
    for blocks, value in launches:
        state = (state * 31 + value) % 2**32 if blocks else state
    return state


def test_the_newest_command_is_checked_with_its_earlier_patches(gpu):
    data, done, other = gpu.array(np.arange(16, dtype=np.uint8)), gpu.signal(), gpu.signal()
    queue = gpu.copy_queue().memory_barrier().memory_barrier().bind().copy(0, 0, 8)
    queue.update_copy(2, dest=data[8:])
    with pytest.raises(hcq.UsageError, match="overlap"):
        queue.update_copy(2, src=data[4:])
    with pytest.raises(hcq.UsageError, match="source of command 2 is still a placeholder"):
        queue.submit()
    queue.signal(done, 1).update_signal(3, value=5).update_signal(3, other).update_copy(2, src=data[4:], nbytes=4)
    queue.submit()
    assert data.numpy()[8:].tolist() == [4, 5, 6, 7, 12, 13, 14, 15]
    assert (done.value, other.value) == (0, 5)
