"""Print a small graph file in base64, as the tests keep them for each version of the format.

Run it when the format gets a new version. The fixtures of older versions are never made again.
"""

import argparse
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
add = hcq.Kernel(SOURCE, "add")


def save_graph(path: Path, amd: hcq.Device, nv: hcq.Device) -> None:
    """It needs none of hcq's own kernels, so that a test can see that loading imports no compiler."""
    table = nv.array(np.uint32([[10, 0], [20, 0], [30, 0], [40, 0]]))

    def step(x, start):
        sums, moved, totals = amd.empty(x.shape, np.uint32), nv.empty(x.shape, np.uint32), nv.empty(4, np.uint32)
        rest = x.shape[0] - start
        hcq.fill(sums, start)
        add[1, 1](sums[:2], x[:2], 2)
        add[1, 1](sums[2:4], x[2:4], 2)
        hcq.copy(moved[start:], sums[start:])
        hcq.copy(totals, table[:, 0])
        add[1, 1](moved[start:], totals[start:], rest)
        return {"tail": moved[start:], "rest": rest}

    hcq.capture(step, amd.empty(4, np.uint32), 0, dynamic={"x": {0: 8}}).save(path)


def save_entries(path: Path, amd: hcq.Device, nv: hcq.Device) -> None:
    table, grid = amd.array(np.uint32([[1, 2], [3, 4]])), amd.array(np.uint32([1, 1, 1]))

    def accumulate(flag):
        """Adds the first row to the second three times, or else clears that."""

        def step():
            hcq.copy(row := amd.empty(2, np.uint32), table[0])
            add[grid, 1](table[1], row, 2)

        hcq.cond(flag, lambda: hcq.while_loop(flag, step, at_most=3), lambda: hcq.fill(table[1], 0))

    def fetch():
        hcq.copy(out := nv.empty(table.shape, table.dtype), table)
        return out

    graphs = {"accumulate": hcq.capture(accumulate, amd.empty(1, np.int32)), "fetch": hcq.capture(fetch)}
    hcq.save(path, {**graphs, "column": table[:, 1]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", action="store_true", help="the file of hcq.save, not that of graph.save")
    save = save_entries if parser.parse_args().entries else save_graph
    with hcq.open("mock:gfx1100,sm_90") as gpus, tempfile.TemporaryDirectory() as folder:
        save(path := Path(folder, "graph.hcq"), *gpus)
        sys.stdout.buffer.write(base64.encodebytes(path.read_bytes()))


if __name__ == "__main__":
    main()
