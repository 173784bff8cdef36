"""What the collectives must compute, in numpy, and machines to try them on."""

from functools import reduce

import numpy as np
from ml_dtypes import bfloat16

import hcq
from hcq.mock import Machine

FLOATS = [np.dtype(each) for each in (np.float16, bfloat16, np.float32, np.float64)]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum, "mean": np.add}


def mock(gpus, **options):
    return hcq.open(Machine(gpus, **options))


def upload(gpus, arrays):
    return [gpu.array(array) for gpu, array in zip(gpus, arrays, strict=True)]


def samples(ranks, count, dtype=np.float32, seed=0):
    """Floats whose sums and products round, and integers whose sums and products wrap."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (ranks, count), dtype)
    return random.standard_normal((ranks, count), np.float64 if dtype == np.float64 else np.float32).astype(dtype)


def accumulator(dtype):
    return np.float32 if dtype in FLOATS and dtype.itemsize == 2 else dtype


def reduced(arrays, op="sum"):
    """In rank order, 16-bit floats in float32, rounded once, with numpy's NaN."""
    dtype = arrays[0].dtype
    with np.errstate(all="ignore"):
        total = reduce(UFUNCS[op], [array.astype(accumulator(dtype)) for array in arrays])
        if op == "mean":
            total /= len(arrays)
        if dtype.kind not in "iu":
            total[np.isnan(total)] = np.nan
        return total.astype(dtype)


def bits(array):
    return array.reshape(-1).view(f"u{array.itemsize}")


def assert_all_hold(buffers, expected):
    assert_each_holds(buffers, [expected] * len(buffers))


def assert_each_holds(buffers, arrays):
    for rank, (buffer, expected) in enumerate(zip(buffers, arrays, strict=True)):
        np.testing.assert_array_equal(bits(buffer.numpy()), bits(expected), f"rank {rank}")
