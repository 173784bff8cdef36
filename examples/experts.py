"""A routed mixture of experts as one graph, in which each expert is launched for its own tokens alone.

    python examples/experts.py --devices mock:gfx1100

The router counts each expert's tokens into that expert's grid, so the host never learns where they went.
"""

import argparse

import numpy as np

import hcq

WIDTH, EXPERTS = 32, 8
SOURCE = """
// A thread for each token, which goes to the expert with the highest score.
__global__ void route(int *grids, int *members, const float *x, const float *gate, int tokens) {
  int token = blockIdx.x * blockDim.x + threadIdx.x, chosen = 0;
  if (token >= tokens) return;
  float best = -INFINITY;
  for (int expert = 0; expert < EXPERTS; expert++) {
    float score = 0;
    for (int i = 0; i < WIDTH; i++) score += x[token * WIDTH + i] * gate[expert * WIDTH + i];
    if (score > best) best = score, chosen = expert;
  }
  members[chosen * tokens + atomicAdd(grids + 3 * chosen, 1)] = token;
}

// A block for each of the expert's tokens.
__global__ void expert(float *y, const float *x, const float *weights, const int *members) {
  int token = members[blockIdx.x];
  float sum = 0;
  for (int i = 0; i < WIDTH; i++) sum += x[token * WIDTH + i] * weights[i * WIDTH + threadIdx.x];
  y[token * WIDTH + threadIdx.x] = fmaxf(sum, 0);
}
"""
route, expert = (hcq.Kernel(SOURCE, name, defines={"WIDTH": WIDTH, "EXPERTS": EXPERTS}) for name in ("route", "expert"))


@hcq.jit
def layer(x, gate, weights):
    """Returns the outputs, and the grid that each expert was given."""
    gpu, tokens = x.device, len(x)
    grids = gpu.array(np.tile(np.int32([0, 1, 1]), (EXPERTS, 1)))
    members, y = gpu.empty((EXPERTS, tokens), np.int32), gpu.empty(x.shape, np.float32)
    route[(tokens + 63) // 64, 64](grids, members, x, gate, tokens)
    for index in range(EXPERTS):
        expert[grids[index], WIDTH](y, x, weights[index], members[index])
    return y, grids


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", metavar="SPEC", help="such as nv:0 or mock:sm_90 (default: the real GPUs)")
    random = np.random.default_rng(0)
    gate, weights = (random.standard_normal(shape, np.float32) for shape in ((EXPERTS, WIDTH), (EXPERTS, WIDTH, WIDTH)))
    with hcq.open(parser.parse_args().devices) as gpus:
        parameters = gpus[0].array(gate), gpus[0].array(weights)
        for _ in range(3):
            x = random.standard_normal((12, WIDTH), np.float32)
            y, grids = layer(gpus[0].array(x), *parameters)
            chosen = (x @ gate.T).argmax(1)
            np.testing.assert_allclose(y.numpy(), np.einsum("ti,tio->to", x, weights[chosen]).clip(0), atol=1e-4)
            blocks = grids.numpy()[:, 0]
            np.testing.assert_array_equal(blocks, np.bincount(chosen, minlength=EXPERTS))
            print(f"blocks launched for each expert: {blocks.tolist()}; the outputs equal numpy's")


if __name__ == "__main__":
    main()
