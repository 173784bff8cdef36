"""A call that repeats an earlier one's signature skips Python's checks, yet must be refused for the same faults."""

import random

import numpy as np
import pytest

import hcq


def test_views_agree_with_numpy_the_second_time_too(any_gpu):
    array, pick = np.arange(48, dtype=np.int32).reshape(12, 4), random.Random(0)
    buffer, bounds = any_gpu.array(array), [None, 1 << 70, -(1 << 70), *range(-14, 15)]
    for _ in range(150):
        key = pick.choice([slice(pick.choice(bounds), pick.choice(bounds)), pick.randrange(-12, 12)])
        dtype, shape = pick.choice([np.uint8, "i8", np.dtype("f4")]), pick.choice([-1, (-1, 2), (2, 1, -1)])
        ours, theirs = (each[key].view(dtype) for each in (buffer, array))
        if theirs.size:
            ours, theirs = ours.reshape(shape), theirs.reshape(shape)
        assert (ours.shape, ours.dtype, ours.numpy().tobytes()) == (theirs.shape, theirs.dtype, theirs.tobytes())


WRONG = {
    "a float for a shape": lambda gpu, x: gpu.empty(8.0, np.uint8),
    "a float in a shape": lambda gpu, x: x.reshape((2.0, 4)),
    "an index past the end": lambda gpu, x: x[8],
    "a huge index": lambda gpu, x: x[(1 << 64) - 1],
    "a step": lambda gpu, x: x[::-2],
    "a value out of range": lambda gpu, x: hcq.fill(x, 256),
    "a fraction": lambda gpu, x: hcq.fill(x, 1.5),
    "a misaligned fill": lambda gpu, x: hcq.fill(x[1:5].view(np.uint32), 1),
}
CALLS = {
    "slice": lambda gpu, x: x[1:5],
    "view": lambda gpu, x: hcq.fill(x[:4].view(np.uint32), 1),
    "reshape": lambda gpu, x: x.reshape((2, 4)),
    "fill": lambda gpu, x: hcq.fill(x, 1),
    "copy": lambda gpu, x: hcq.copy(gpu.empty(8, np.uint8), x),
    "write": lambda gpu, x: x.write(np.ones(8, np.uint8)),
}


@pytest.fixture
def used(gpu):
    x = gpu.empty(8, np.uint8)
    for call in [*CALLS.values()] * 2:
        call(gpu, x)
    return x


def test_wrong_calls_stay_refused(gpu, used):
    for call in WRONG.values():
        with pytest.raises(hcq.UsageError):
            call(gpu, used)
    assert used.numpy().tolist() == [1] * 8


@pytest.mark.parametrize("end", ["freed", "closed"])
def test_a_dead_buffer_stays_refused(gpu, hcq_devices, used, end):
    used.free() if end == "freed" else hcq_devices.close()
    for call in CALLS.values():
        with pytest.raises(hcq.UsageError, match=end):
            call(gpu, used)


def test_they_are_captured_and_profiled(gpu, used, tmp_path):
    assert len(hcq.capture(lambda: [call(gpu, used) for call in CALLS.values()] and None)) == 4
    with hcq.profile(tmp_path / "trace.json"):
        for call in CALLS.values():
            call(gpu, used)
    assert (tmp_path / "trace.json").read_text().count('"ph": "X"') == 4


def test_a_copy_between_known_types_may_still_overlap(gpu):
    x = gpu.array(np.arange(16, dtype=np.uint8))
    hcq.copy(x[8:], x[:8])
    hcq.copy(x[1:9], x[:8])
    assert x.numpy().tolist() == [0, *range(8), *range(1, 8)]


def test_writes_that_are_all_queued_keep_their_own_data(gpu):
    rows, gate = gpu.zeros((200, 3), np.int64), gpu.signal()
    gpu.copy_queue().wait(gate, 1).submit()
    expected = np.arange(1200).reshape(200, 6)[:, ::2]
    for index, row in enumerate(expected):
        rows[index].write(row if index % 5 else row.copy())
        rows[index].write(row.copy())
    gate.value = 1
    assert rows.numpy().tolist() == expected.tolist()


def test_dropped_memory_that_a_queue_still_reads_is_not_handed_out(gpu):
    seen, gate = gpu.zeros(4, np.uint8), gpu.signal()
    source = gpu.array(np.uint8([1, 2, 3, 4]))
    gpu.synchronize()
    address = source.address
    gpu.copy_queue().wait(gate, 1).copy(seen, source).submit()
    del source
    assert address not in [gpu.empty(4, np.uint8).address for _ in range(100)]
    gate.value = 1


@pytest.mark.parametrize(("base", "method"), [(np.int64, "__index__"), (np.float32, "__float__")])
def test_a_number_whose_conversion_launches_the_same_kernel_loses_no_launch(any_gpu, base, method):
    store = hcq.Kernel('extern "C" __global__ void store(float *out, float value) { *out = value; }', "store")
    out, other = any_gpu.zeros(1, np.float32), any_gpu.zeros(1, np.float32)

    def convert(self):
        store[1, 1](other, 2)
        return self.item()

    store[1, 1](out, 1)
    store[1, 1](out, type("Launching", (base,), {method: convert})(7))
    assert out.numpy()[0] == 7
