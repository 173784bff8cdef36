"""Flash attention in Triton: softmax(Q K^T / sqrt(d)) V, without ever storing the scores.

    python examples/flash_attention.py --causal                      # five mock GPUs of both vendors
    python examples/flash_attention.py --length 4096 --devices nv    # or set HCQ_DEVICES

A block holds some queries of one head and passes over the keys, with a running maximum and sum for each query. Tiles
move through tensor descriptors, which use TMA where a GPU has it. One graph serves every length up to the buffers', and
the program fails unless its results equal numpy's.
"""

import argparse
import math
import os
import sys

import numpy as np
import triton
import triton.language as tl

import hcq
from hcq.interop.triton import TensorDescriptor, kernel

QUERIES, KEYS = 64, 32  # in a tile


@kernel
@triton.jit
def attend(out, q, k, v, length, scale, CAUSAL: tl.constexpr):
    QUERIES: tl.constexpr = q.block_shape[1]
    KEYS: tl.constexpr = k.block_shape[1]
    WIDTH: tl.constexpr = q.block_shape[2]
    first, head = tl.program_id(0) * QUERIES, tl.program_id(1)
    queries = q.load([head, first, 0]).reshape(QUERIES, WIDTH)
    last_seen = first + tl.arange(0, QUERIES)[:, None] if CAUSAL else length - 1

    peak = tl.full((QUERIES,), -float("inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, WIDTH), tl.float32)
    for start in range(0, tl.minimum(first + QUERIES, length) if CAUSAL else length, KEYS):
        scores = tl.dot(queries, k.load([head, start, 0]).reshape(KEYS, WIDTH).T) * scale
        scores = tl.where(start + tl.arange(0, KEYS)[None, :] <= last_seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = v.load([head, start, 0]).reshape(KEYS, WIDTH)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    out.store([head, first, 0], (mixed / total[:, None]).to(out.dtype).reshape(1, QUERIES, WIDTH))


def attention(q, k, v, length, causal):
    """Over the first `length` positions of buffers of [heads, positions, width]. The other rows of the result are 0."""
    heads, positions, width = q.shape
    out = q.device.zeros(q.shape, q.dtype)

    def tiles(buffer, rows):  # a load beyond the shape gives zeros, and a store there is dropped
        return TensorDescriptor(buffer, [heads, length, width], [positions * width, width, 1], [1, rows, width])

    descriptors = tiles(out, QUERIES), tiles(q, QUERIES), tiles(k, KEYS), tiles(v, KEYS)
    attend[triton.cdiv(length, QUERIES), heads](*descriptors, length, math.log2(math.e) / math.sqrt(width), causal)
    return out


def attention_in_numpy(q, k, v, length, causal):
    out = np.zeros(q.shape, np.float32)
    q, k, v = (each[:, :length].astype(np.float32) for each in (q, k, v))
    scores = q @ k.swapaxes(1, 2) / math.sqrt(q.shape[2])
    if causal:
        scores[:, ~np.tri(length, dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(2, keepdims=True))
    out[:, :length] = weights / weights.sum(2, keepdims=True) @ v
    return out


def largest_error(gpu, heads, length, width, causal):
    """Of one graph, at the full length and at two shorter ones."""
    arrays = np.random.default_rng(0).standard_normal((3, heads, length, width)).astype(np.float16)
    buffers = [gpu.array(each) for each in arrays]
    graph = hcq.capture(attention, *buffers, length, causal)
    return np.max(
        [
            np.abs(graph(*buffers, each, causal).numpy() - attention_in_numpy(*arrays, each, causal)).max()
            for each in (length, length // 2 + 1, 1)
        ]
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--heads", type=int, default=2)
    parser.add_argument("--length", type=int, default=150)
    parser.add_argument("--width", type=int, default=64, choices=(16, 32, 64, 128))
    parser.add_argument("--causal", action="store_true")
    parser.add_argument("--devices", default=os.environ.get("HCQ_DEVICES") or "mock:gfx1100,gfx1201,sm_80,sm_90,sm_120")
    arguments = parser.parse_args(argv)
    if min(arguments.heads, arguments.length) < 1:
        parser.error("--heads and --length must be at least 1")
    try:
        with hcq.open(arguments.devices) as gpus:
            for gpu in gpus:
                error = largest_error(gpu, arguments.heads, arguments.length, arguments.width, arguments.causal)
                print(f"{gpu.arch}: at most {error:.1e} from numpy")
                if not error < 4e-3:  # a few steps of float16
                    sys.exit("the attention is wrong")
    except hcq.Error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
