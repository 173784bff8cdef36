import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import hcq
from hcq.mock import Machine
from hcq.native import core

QUICK = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
SIZE = 9 << 20
offsets, values = st.integers(0, 999), st.integers(0, 2**32 - 1)
dimensions = st.tuples(st.integers(0, 9), st.integers(1, 3), st.integers(1, 3))


def image(queue):
    data, words = queue._snapshot()
    return data, words.tolist()


def test_patching_a_launch_equals_recording_it_afresh(gpu, kernels):
    y, signals = gpu.empty(2000, np.float32), [gpu.signal(), gpu.signal()]
    states = st.tuples(dimensions, st.integers(1, 1024), offsets, st.floats(), st.sampled_from(signals), values)

    def record(grid, block, offset, a, signal, value):
        queue = gpu.compute_queue().wait(signal, value).exec(kernels.saxpy, [y[offset:], y, a, offset], grid, block)
        return queue.signal(signal, value)

    @settings(max_examples=40, **QUICK)
    @given(states, st.lists(states, min_size=1, max_size=3))
    def check(first, patches):
        queue = record(*first)
        for grid, block, offset, a, signal, value in patches:
            queue.update_wait(0, signal, value).update_signal(2, signal).update_signal(2, value=value)
            queue.update_exec(1, grid=grid).update_exec(1, block=block, args=[y[offset:], y, a, offset])
        assert image(queue) == image(record(*patches[-1]))

    check()


def test_patching_a_copy_equals_recording_it_afresh(gpu):
    dest, src = gpu.empty(SIZE + 1000), gpu.empty(SIZE + 1000, host=True)

    @settings(max_examples=40, **QUICK)
    @given(st.integers(0, SIZE), offsets, offsets)
    def check(nbytes, to, start):
        queue = gpu.copy_queue().copy(0, 0, nbytes).update_copy(0, src, dest, nbytes // 2)
        queue.update_copy(0, dest[to:], src.address + start, nbytes)
        assert image(queue) == image(gpu.copy_queue().copy(dest[to:], src[start:], nbytes))

    check()


@settings(max_examples=500, **QUICK)
@given(st.floats(allow_nan=False) | st.floats(width=16, allow_nan=False).map(lambda half: half * (1 + 2**-11)))
def test_floats_are_narrowed_as_numpy_does(number):
    with np.errstate(over="ignore"):
        assert core.float_bits("to_float16", number) == np.float16(number).view(np.uint16)
        single = float(np.float32(number))
        assert core.float_bits("to_float32", number) == np.float32(single).view(np.uint32)
    bits = int(np.float32(single).view(np.uint32))
    assert core.float_bits("to_bfloat16", single) == (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@pytest.mark.mock
@pytest.mark.parametrize("spec", ["gfx1100*2", "sm_90*2", "gfx1200,sm_86"])
def test_any_sequence_of_operations_agrees_with_numpy(tiny_rings, kernels, spec):
    picks, numbers = st.integers(0, 1000), st.integers(-1000, 1000)

    class Model(RuleBasedStateMachine):
        opened = 0

        def __init__(self):
            super().__init__()
            Model.opened += 1
            self.gpus = hcq.open(Machine(spec, seed=Model.opened, schedule=("lazy", "random")[Model.opened % 2]))
            self.views = []  # (buffer, the array that mirrors it, their common origin)
            self.copiers = [gpu.copy_queue().copy(0, 0, 4 * 300).bind() for gpu in self.gpus]
            self.adders = {}

        def pick(self, index):
            return self.views[index % len(self.views)][:2]

        def submit_in_order(self, queue):
            queue.submit()
            for gpu in self.gpus:  # ordered work in between, or submissions to two engines would race
                hcq.fill(gpu.empty(1), 0)

        @rule(rank=st.integers(0, 1), count=st.integers(1, 300), host=st.booleans(), value=numbers)
        def allocate(self, rank, count, host, value):
            array = np.arange(value, value + count, dtype=np.int32)
            self.views.append((self.gpus[rank].array(array, host=host), array, object()))

        @precondition(lambda self: self.views)
        @rule(index=picks, start=st.integers(-20, 20), stop=st.integers(-20, 300))
        def view(self, index, start, stop):
            buffer, array, origin = self.views[index % len(self.views)]
            self.views.append((buffer[start:stop], array[start:stop], origin))

        @precondition(lambda self: self.views)
        @rule(index=picks, explicitly=st.booleans())
        def free(self, index, explicitly):
            buffer, _, origin = self.views[index % len(self.views)]
            self.views = [view for view in self.views if view[2] is not origin]
            if explicitly:
                buffer.free()

        @precondition(lambda self: self.views)
        @rule(index=picks, amount=numbers, times=st.integers(1, 12))
        def launch(self, index, amount, times):
            buffer, array = self.pick(index)
            for _ in range(times):
                kernels.add[(len(array) + 63) // 64, 64](buffer, amount, len(array))
                array += amount

        @precondition(lambda self: self.views)
        @rule(index=picks, value=numbers, upload=st.booleans())
        def fill(self, index, value, upload):
            buffer, array = self.pick(index)
            array[:] = value
            buffer.write(array) if upload else hcq.fill(buffer, value)

        @precondition(lambda self: self.views)
        @rule(to=picks, start=picks)
        def copy(self, to, start):
            (dest, dest_array), (src, src_array) = self.pick(to), self.pick(start)
            count = min(len(dest), len(src))
            hcq.copy(dest[:count], src[:count])
            dest_array[:count] = src_array[:count].copy()

        @precondition(lambda self: self.views)
        @rule(to=picks, start=picks)
        def patch_a_copy(self, to, start):
            (dest, dest_array), (src, src_array) = self.pick(to), self.pick(start)
            count = min(len(dest), len(src))
            if not (dest.host or src.host or np.shares_memory(dest_array, src_array)) and dest.device.can_reach(
                src.device
            ):
                self.submit_in_order(self.copiers[dest.device.index].update_copy(0, dest, src, 4 * count))
                dest_array[:count] = src_array[:count]

        @precondition(lambda self: self.views)
        @rule(index=picks, amount=numbers)
        def patch_a_launch(self, index, amount):
            buffer, array = self.pick(index)
            if buffer.device not in self.adders:
                self.adders[buffer.device] = (
                    buffer.device.compute_queue().exec(kernels.add, [buffer, 0, 0], 1, 32).bind()
                )
            queue = self.adders[buffer.device].update_exec(
                0, (len(array) + 31) // 32, args=[buffer, amount, len(array)]
            )
            self.submit_in_order(queue)
            array += amount

        @precondition(lambda self: self.views)
        @rule(index=picks)
        def read(self, index):
            buffer, array = self.pick(index)
            assert buffer.numpy().tolist() == array.tolist()

        @invariant()
        def live_allocations_are_disjoint(self):
            ranges = sorted(
                {(view._view.root.address, view._view.root.nbytes, id(origin)) for view, _, origin in self.views}
            )
            assert all(a + nbytes <= b for (a, nbytes, _), (b, _, _) in itertools.pairwise(ranges))

        def teardown(self):
            with self.gpus:
                for index in range(len(self.views)):
                    self.read(index)

    run_state_machine_as_test(Model, settings=settings(max_examples=12, stateful_step_count=60, **QUICK))
