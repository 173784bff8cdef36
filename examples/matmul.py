"""A tiled matrix product in Triton, on the GPU's matrix units.

    python examples/matmul.py                                    # five mock GPUs of both vendors
    python examples/matmul.py 4096 4096 4096 --devices nv        # or set HCQ_DEVICES

The operands are float16 and the sums float32. A real GPU times the configurations at the first launch of each shape,
and a mock takes the first that fits. The program fails unless the product equals numpy's, eagerly and in a graph.
"""

import argparse
import os
import sys

import numpy as np
import triton
import triton.language as tl

import hcq
from hcq.interop.triton import kernel

TILES = [(64, 64, 32, 4), (128, 64, 32, 4), (128, 128, 32, 4), (128, 128, 64, 8), (128, 256, 64, 8)]
CONFIGS = [
    triton.Config({"ROWS": rows, "COLUMNS": columns, "STEP": step}, num_warps=warps, num_stages=stages)
    for rows, columns, step, warps in TILES
    for stages in (3, 2)
]


@kernel
@triton.autotune(CONFIGS, key=["m", "n", "k"])
@triton.heuristics({"WHOLE_STEPS": lambda args: args["k"] % args["STEP"] == 0})
@triton.jit
def multiply(
    out, a, b, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, WHOLE_STEPS: tl.constexpr
):
    # Blocks that run together take eight rows of tiles, column by column, and so share their operands in L2.
    tiles_down, tiles_across = tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    down, across = tl.program_id(0) // tiles_across, tl.program_id(0) % tiles_across
    down, across = tl.swizzle2d(down, across, tiles_down, tiles_across, 8)
    rows = (down * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    columns = (across * COLUMNS + tl.arange(0, COLUMNS))[None, :]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, STEP):
        inner = start + tl.arange(0, STEP)
        in_a, in_b = rows < m, columns < n
        if not WHOLE_STEPS:
            in_a, in_b = in_a & (inner[None, :] < k), in_b & (inner[:, None] < k)
        left = tl.load(a + rows * k + inner[None, :], mask=in_a, other=0)
        right = tl.load(b + inner[:, None].to(tl.int64) * n + columns, mask=in_b, other=0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * n + columns, total, mask=(rows < m) & (columns < n))


def matmul(a, b):
    (m, k), (depth, n) = a.shape, b.shape
    if depth != k:
        raise ValueError(f"cannot multiply {a} by {b}")
    out = a.device.empty((m, n), np.float32)
    multiply[lambda meta: triton.cdiv(m, meta["ROWS"]) * triton.cdiv(n, meta["COLUMNS"])](out, a, b, m, n, k)
    return out


def largest_error(gpu, m, n, k):
    """Of an eager call, which tunes the kernel, and of a replay with other operands."""
    random, errors = np.random.default_rng(0), []
    for run in (matmul, hcq.jit(matmul)):
        a, b = (random.normal(0, k**-0.25, shape).astype(np.float16) for shape in [(m, k), (k, n)])
        product = run(gpu.array(a), gpu.array(b)).numpy()
        errors.append(np.abs(product - a.astype(np.float32) @ b.astype(np.float32)).max())
    return np.max(errors)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in [("m", 200), ("n", 160), ("k", 256)]:
        parser.add_argument(name, type=int, nargs="?", default=default)
    parser.add_argument("--devices", default=os.environ.get("HCQ_DEVICES") or "mock:gfx1100,gfx1201,sm_80,sm_90,sm_120")
    arguments = parser.parse_args(argv)
    sizes = arguments.m, arguments.n, arguments.k
    if min(sizes) < 1:
        parser.error("m, n and k must be at least 1")
    try:
        with hcq.open(arguments.devices) as gpus:
            for gpu in gpus:
                error = largest_error(gpu, *sizes)
                print(f"{gpu.arch}: at most {error:.1e} from numpy, with {multiply.best_config.kwargs}")
                if not error < 1e-3:
                    sys.exit("the product is wrong")
    except hcq.Error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
