import numpy as np
import pytest

import hcq
from hcq.mock import Machine


@pytest.mark.mock
@pytest.mark.parametrize("arch", ["gfx1100", "sm_90"])
def test_cached_graphs_give_their_temporaries_back_when_memory_runs_out(arch):
    with hcq.open(Machine(arch, vram=256 << 20)) as (gpu,):

        @hcq.jit
        def swap_halves(x):
            half, spare = len(x) // 2, gpu.empty(60 << 20)
            hcq.copy(spare[:half], x[:half])
            hcq.copy(x[:half], x[half:])
            hcq.copy(x[half:], spare[:half])

        for half in (*range(1, 8), 1):
            swap_halves(x := gpu.array(np.arange(2 * half, dtype=np.uint8)))
            assert x.numpy().tolist() == [*range(half, 2 * half), *range(half)]


@pytest.mark.mock
@pytest.mark.parametrize("arch", ["gfx1100", "sm_90"])
def test_cached_graphs_make_way_for_any_allocation_except_the_one_used_last(arch):
    with hcq.open(Machine(arch, vram=256 << 20)) as (gpu,):
        captured = []

        @hcq.jit(static="value")
        def set_to(x, value):
            captured.append(value)
            spare = gpu.empty(50 << 20)
            hcq.fill(spare[:1], value)
            hcq.copy(x, spare[:1])

        x = gpu.empty(1)
        for value in (1, 2, 3, 4, 1):
            set_to(x, value)
        assert gpu.empty(150 << 20).nbytes == 150 << 20
        with pytest.raises(hcq.OutOfMemoryError):
            gpu.empty(230 << 20)
        for value in (1, 2):
            set_to(x, value)
            assert x.numpy().tolist() == [value]
        assert captured == [1, 2, 3, 4, 2]
