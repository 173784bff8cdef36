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
