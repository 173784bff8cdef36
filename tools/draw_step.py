"""Draw docs/step.svg: the graph of one step on an AMD and an NVIDIA GPU. It needs Graphviz's `dot`."""

import subprocess
from pathlib import Path

import numpy as np

import hcq

SOURCE = """
__global__ void forward(float *y, const float *x) { y[threadIdx.x] = 2 * x[threadIdx.x]; }
__global__ void update(float *w, const float *a, const float *b, float rate) {
  w[threadIdx.x] -= rate * (a[threadIdx.x] + b[threadIdx.x]);
}
"""
WIDTH = 256
forward, update = hcq.Kernel(SOURCE, "forward"), hcq.Kernel(SOURCE, "update")


def step(w, x, rate):
    """The two vendors have no peer link, so each copy between them becomes two, through the host."""
    own = [each.device.empty(WIDTH, np.float32) for each in w]
    other = [each.device.empty(WIDTH, np.float32) for each in w]
    for rank in (0, 1):
        forward[1, WIDTH](own[rank], x[rank])
    for rank in (0, 1):
        hcq.copy(other[1 - rank], own[rank])
    for rank in (0, 1):
        update[1, WIDTH](w[rank], own[rank], other[rank], rate)


def main() -> None:
    with hcq.open("mock:gfx1100,sm_90") as gpus:
        w, x = ([gpu.empty(WIDTH, np.float32) for gpu in gpus] for _ in range(2))
        text = hcq.capture(step, w, x, 0.1).dot()
    picture = Path(__file__).parents[1] / "docs" / "step.svg"
    subprocess.run(["dot", "-Tsvg", "-o", picture], input=text.encode(), check=True)


if __name__ == "__main__":
    main()
