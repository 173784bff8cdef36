"""The kernels that test the mock's interpreters, on the GPUs of `--hcq-devices`: both must give numpy's answer."""

from functools import partial

import numpy as np
import pytest

import hcq
from tests.mock.shader.corpus.family import families
from tests.mock.shader.test_corpus import launch

# Whether these end depends on a GPU's scheduler, and the GPU may be shared.
WAIT_FOR_OTHER_THREADS = {"chained_scan", "lock_between_lanes", "relay_between_lanes", "named_barriers"}


def pytest_generate_tests(metafunc):
    cases = [
        pytest.param(family, name, id=f"{module}-{name}")
        for (module, _), family in families().items()
        for name in family.checks
        if name not in WAIT_FOR_OTHER_THREADS
    ]
    metafunc.parametrize(("family", "name"), cases if metafunc.config.getoption("hcq_devices") else [])


def test_kernel_agrees_with_numpy(gpu, family, name):
    if not family.builds_for(gpu.arch):
        pytest.skip(f"it does not build for {gpu.arch}")
    family.checks[name](partial(launch, gpu, hcq.Kernel(family.source, name)), np.random.default_rng(1))
