"""Print a small graph file in base64, as the tests keep one for each version of the format.

Run it when the format gets a new version. The fixtures of older versions are never made again.
"""

import base64
import sys
import tempfile
from pathlib import Path

import numpy as np

import hcq

SOURCE = """
__device__ unsigned calls;
extern "C" __global__ void add(unsigned *y, const unsigned *x, int n) {
  ++calls;
  #pragma unroll 1
  for (int i = 0; i < n; i++) y[i] += x[i];
}
"""


def main() -> None:
    add = hcq.Kernel(SOURCE, "add")
    with hcq.open("mock:gfx1100,sm_90") as (amd, nv), tempfile.TemporaryDirectory() as folder:
        totals = nv.array(np.uint32([10, 20, 30, 40]))

        def step(x, start):
            ones, moved = amd.empty(4, np.uint32), nv.empty(4, np.uint32)
            hcq.fill(ones, start)
            add[1, 1](ones[:2], x[:2], 2)
            add[1, 1](ones[2:], x[2:], 2)
            hcq.copy(moved[start:], ones[start:])
            add[1, 1](moved[start:], totals[start:], 4 - start)
            return {"tail": moved[start:], "rest": 4 - start}

        path = Path(folder, "graph.hcq")
        hcq.capture(step, amd.empty(4, np.uint32), 0).save(path)
        sys.stdout.buffer.write(base64.encodebytes(path.read_bytes()))


if __name__ == "__main__":
    main()
