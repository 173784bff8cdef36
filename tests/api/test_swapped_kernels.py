import json
import random

import numpy as np
import pytest

import hcq
from hcq.api.queue import Queue
from hcq.mock import Machine

SOURCE = """
struct Pair { int low; char high; };
extern "C" {
__global__ void times(int *y, int amount, int n) { if (threadIdx.x < n) y[threadIdx.x] *= amount; }
__global__ void __launch_bounds__(64) turn(int *y, int amount, int n) {
  __shared__ int tile[64];
  volatile int spilled[40];
  for (int i = 0; i < 40; i++) spilled[i] = i;
  tile[threadIdx.x] = y[threadIdx.x];
  __syncthreads();
  if (threadIdx.x < n) y[threadIdx.x] = tile[n - 1 - threadIdx.x] + spilled[amount];
}
__global__ void sum(float *y, int *none, float a, signed char b, Pair p) { *y = a + b + p.low + p.high + !!none; }
__global__ void product(float *y, const int *none, float a, signed char b, Pair p) {
  *y = a * b * p.low * p.high + !!none;
}
}
"""
times, turn, sum_, product = (hcq.Kernel(SOURCE, name) for name in ("times", "turn", "sum", "product"))


@pytest.mark.parametrize("bind", [False, True])
def test_swaps_and_patches_agree_with_a_model(gpu, kernels, bind):
    effects = {kernels.add: lambda y, a: y + a, times: lambda y, a: y * a, turn: lambda y, a: y[::-1] + a}
    rng, model, gate = random.Random(0), np.arange(8, dtype=np.int32), gpu.signal()
    y, commands = gpu.array(model), []
    queue = gpu.compute_queue().wait(gate, 1)  # so that every submission is pending
    if bind:
        queue.bind()
    for step in range(36):
        kernel, amount = rng.choice(list(effects)), rng.randrange(1, 9, 2)
        if step % 16 < 2:
            queue.exec(kernel, (y, amount, 8), 1, 8)
            commands.append([kernel, amount])
            continue
        index = rng.randrange(len(commands))
        kernel, amount = rng.choice([(kernel, None), (kernel, None), (None, amount), (kernel, amount)])
        queue.update_exec(index + 1, args=amount and (y, amount, 8), kernel=kernel)
        commands[index] = [kernel or commands[index][0], amount or commands[index][1]]
        if rng.random() < 0.5:
            queue.submit()
            for kernel, amount in commands:
                model = effects[kernel](model, amount)
    gate.value = 1
    assert np.array_equal(y.numpy(), model)


def test_arguments_of_every_kind_are_kept(gpu):
    y, pair = gpu.zeros(1, np.float32), np.int32([5, 7]).tobytes()
    unsigned = hcq.Kernel.from_binary(hcq.compile(SOURCE, gpu.arch), "sum")
    queue = gpu.compute_queue().exec(sum_, (y, None, 0.5, -3, pair), 1, 1)
    for kernel, expected in ((product, -52.5), (unsigned, 9.5), (product, -52.5)):
        queue.update_exec(0, kernel=kernel).submit()
        assert y.numpy()[0] == expected


def test_a_refused_swap_changes_nothing(gpu, kernels):
    y = gpu.zeros(128, np.int32)
    queue = gpu.compute_queue().exec(kernels.add, (y, 1, 128), 1, 128).submit()
    words = queue.words()
    for kernel, message in (
        (kernels.saxpy, "other parameters"),
        (kernels.hash, "other param"),
        (turn, "threads"),
        (3, "Kernel"),
    ):
        with pytest.raises(hcq.UsageError, match=message):
            queue.update_exec(0, grid=2, kernel=kernel)
        assert np.array_equal(queue.words(), words)
    queue.submit().update_exec(0, block=64, args=(y, 5, 64), kernel=turn).submit()
    assert y.numpy().tolist() == [7] * 64 + [2] * 64


def test_a_grid_in_a_buffer_is_kept(gpu, kernels):
    y = gpu.array(np.int32([1, 2]))
    queue = gpu.compute_queue().exec(kernels.add, (y, 3, 2), gpu.array(np.uint32([1, 1, 1])), 2).submit()
    queue.update_exec(0, kernel=times).submit()
    assert y.numpy().tolist() == [12, 15]


def test_alternating_does_not_encode_the_queue_again(gpu, kernels, monkeypatch, tmp_path):
    y, queue, encoded, encode = gpu.array(np.int32([0])), gpu.compute_queue(), [], Queue._encode
    for _ in range(5):
        queue.exec(kernels.add, (y, 2, 1), 1, 1)
    monkeypatch.setattr(Queue, "_encode", lambda self, *given: encoded.append(len(given[0])) or encode(self, *given))
    for kernel in (kernels.add, times) * 3:
        queue.update_exec(1, kernel=kernel).update_exec(3, kernel=kernel).submit()
    assert encoded.count(5) == 2 and y.numpy()[0] == 1134
    with hcq.profile(tmp_path / "trace.json"):
        queue.submit()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["name"] for each in events if each.get("cat") == "kernel"] == ["add", "times", "add", "times", "add"]


def test_a_link_that_is_set_aside_keeps_no_buffer_and_misses_no_free(kernels):
    with hcq.open(Machine("sm_90", vram=96 << 20)) as (gpu,):
        queue = gpu.compute_queue().exec(kernels.add, (gpu.empty(48 << 20), 1, 1), 1, 1).submit()
        y = gpu.zeros(1, np.int32)
        queue.update_exec(0, args=(y, 1, 1), kernel=times).submit()
        gpu.empty(48 << 20)
        y.free()
        with pytest.raises(hcq.UsageError, match="has been freed"):
            queue.update_exec(0, kernel=kernels.add).submit()
