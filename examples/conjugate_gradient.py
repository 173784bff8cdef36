"""Poisson's equation by conjugate gradients, on two GPUs. One graph call solves it, and stops at its tolerance.

python examples/conjugate_gradient.py --devices "mock:gfx1100,sm_90"
python examples/conjugate_gradient.py --size 512 --tolerance 1e-10 --at-most 4000
"""

import argparse
import itertools
import sys
from typing import NamedTuple

import numpy as np

import hcq

THREADS = 64
SOURCE = (
    f"constexpr int THREADS = {THREADS};\n"
    + r"""
#define EACH(i, n) for (int i = blockIdx.x * THREADS + threadIdx.x; i < n; i += gridDim.x * THREADS)

// The five-point stencil. `p` has one more row above and below: a neighbour's, or zeros at the boundary.
__global__ void apply(double *q, const double *p, int width, int n) {
  EACH(i, n) {
    const double *at = p + width + i;
    double left = i % width ? at[-1] : 0, right = (i + 1) % width ? at[1] : 0;
    q[i] = 4 * at[0] - left - right - at[-width] - at[width];
  }
}

// Adds to `*sum`.
__global__ void dot(double *sum, const double *a, const double *b, int n) {
  double own = 0;
  EACH(i, n) own += a[i] * b[i];
  for (int distance = 16; distance; distance /= 2) own += __shfl_xor_sync(~0u, own, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(sum, own);
}

__global__ void descend(double *x, double *r, const double *p, const double *q, const double *rr, const double *pq,
                        int n) {
  double alpha = *rr / *pq;
  EACH(i, n) x[i] += alpha * p[i], r[i] -= alpha * q[i];
}

__global__ void turn(double *p, const double *r, const double *next_rr, const double *rr, int n) {
  double beta = *next_rr / *rr;
  EACH(i, n) p[i] = r[i] + beta * p[i];
}

__global__ void judge(int *again, int *rounds, const double *rr, const double *bb, double tolerance) {
  *again = *rr > tolerance * tolerance * *bb;
  ++*rounds;
}
"""
)
apply, dot, descend, turn, judge = (hcq.Kernel(SOURCE, name) for name in ("apply", "dot", "descend", "turn", "judge"))


class Strip(NamedTuple):
    """One GPU's rows of each vector."""

    x: hcq.Buffer
    r: hcq.Buffer  # the residual
    padded: hcq.Buffer  # the direction, between a row of each neighbour's
    q: hcq.Buffer  # the stencil of the direction

    @classmethod
    def start(cls, b: hcq.Buffer) -> "Strip":
        rows, width = b.shape
        strip = cls(*(b.device.zeros((rows + more, width), np.float64) for more in (0, 0, 2, 0)))
        hcq.copy(strip.r, b)
        hcq.copy(strip.p, b)
        return strip

    @property
    def p(self) -> hcq.Buffer:
        return self.padded[1:-1]


def launch(kernel: hcq.Kernel, strip: Strip, *arguments) -> None:
    kernel[min(-(-strip.x.size // THREADS), 1024), THREADS](*arguments, strip.x.size)


def inner(strips: list[Strip], first: str, second: str) -> list[hcq.Buffer]:
    """The product of two of the vectors, on every GPU."""
    sums = [strip.x.device.zeros(1, np.float64) for strip in strips]
    for strip, total in zip(strips, sums, strict=True):
        launch(dot, strip, total, getattr(strip, first), getattr(strip, second))
    hcq.allreduce(sums)
    return sums


@hcq.jit(static="at_most")
def solve(bs: list[hcq.Buffer], tolerance: float, at_most: int):
    """For the strips of the right side: those of the solution, the number of rounds, and whether it needs more."""
    strips = [Strip.start(b) for b in bs]
    bb, rr = inner(strips, "r", "r"), inner(strips, "r", "r")
    again, rounds = (bs[0].device.empty((), np.int32) for _ in range(2))

    def step():
        for upper, lower in itertools.pairwise(strips):
            hcq.copy(upper.padded[-1], lower.p[0])
            hcq.copy(lower.padded[0], upper.p[-1])
        for strip in strips:
            launch(apply, strip, strip.q, strip.padded, strip.q.shape[1])
        for strip, old, pq in zip(strips, rr, inner(strips, "p", "q"), strict=True):
            launch(descend, strip, strip.x, strip.r, strip.p, strip.q, old, pq)
        for strip, old, new in zip(strips, rr, inner(strips, "r", "r"), strict=True):
            launch(turn, strip, strip.p, strip.r, new, old)
            hcq.copy(old, new)
        judge[1, 1](again, rounds, rr[0], bb[0], tolerance)

    hcq.fill(rounds, -1)
    judge[1, 1](again, rounds, rr[0], bb[0], tolerance)
    hcq.while_loop(again, step, at_most=at_most)
    return [strip.x for strip in strips], rounds, again


def residual(x: np.ndarray, b: np.ndarray) -> float:
    """Relative to the right side, by numpy."""
    p = np.pad(x, 1)
    return np.linalg.norm(b - (4 * x - p[:-2, 1:-1] - p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:])) / np.linalg.norm(b)


def run(arguments: argparse.Namespace) -> int:
    if arguments.size < 2 or not arguments.tolerance > 0:
        raise ValueError("--size must be 2 or more, and --tolerance above 0")
    b = np.random.default_rng(0).normal(size=(arguments.size, arguments.size))
    with hcq.open(arguments.devices) as gpus:
        if len(gpus) < 2:
            raise ValueError('this needs two GPUs; try --devices "mock:gfx1100*2"')
        bs = [gpu.array(half) for gpu, half in zip(gpus[:2], np.array_split(b, 2), strict=True)]
        xs, rounds, again = solve(bs, arguments.tolerance, arguments.at_most)
        x, is_short = np.concatenate([each.numpy() for each in xs]), bool(again.numpy())
        outcome = "Reached the bound of" if is_short else "Converged in"
        print(f"{outcome} {rounds.numpy()} rounds; the relative residual is {residual(x, b):.1e}")
    return int(is_short)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=16, help="points along each side of the grid (default: 16)")
    parser.add_argument("--tolerance", type=float, default=1e-8, help="of the relative residual (default: 1e-8)")
    parser.add_argument("--at-most", type=int, default=200, help="the bound on the rounds (default: 200)")
    parser.add_argument("--devices", help='such as "nv" or "mock:sm_90*2" (default: $HCQ_DEVICES, else the GPUs here)')
    try:
        return run(parser.parse_args(argv))
    except (hcq.Error, ValueError) as error:
        print(f"conjugate_gradient: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
