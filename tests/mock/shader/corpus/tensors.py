"""Copies of a box of a tensor (TMA), through maps of every rank, type and swizzle."""

import struct
from dataclasses import dataclass

import numpy as np

from tests.mock.shader.corpus.asynchronous import BULK, MBARRIER, OPERATIONS
from tests.mock.shader.corpus.family import Family, bfloat16

ELEMENTS = [np.dtype(name) for name in ("u1", "u2", "u4", "i4", "u8", "i8", "f2", "f4", "f4", "f8", bfloat16)]
F32, NAN_FILL, TF32 = 7, 1 << 15, 1 << 16
COORDINATES = [", ".join(f"%{3 + axis}" for axis in range(rank)) for rank in range(6)]


def each_rank(instruction):
    """A statement for each rank, in which %0 is the map, %1 the box and %2 the mbarrier."""
    texts = {rank: instruction.format(rank=rank, corner=f"{{{COORDINATES[rank]}}}") for rank in range(1, 6)}
    return "".join(f'if (rank == {rank}) PTX("{text};" :: OPERANDS);\n' for rank, text in texts.items())


TENSORS = r"""
#define PARAMETERS u64 *map, char *tensor, char *copy, const int *corner, int rank, int start, int bytes
#define OPERANDS \
  "l"(map), AT(box), AT(&barrier), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(corner[4])
#define PROLOGUE \
  __shared__ alignas(1024) char memory[40960]; \
  __shared__ u64 barrier; \
  char *box = memory + start; \
  if (threadIdx.x == 0) { \
    map[0] += (u64)tensor; \
    PTX("fence.proxy.tensormap::generic.release.gpu;" ::); \
    PTX("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" :: "l"(map)); \
    PTX("prefetch.tensormap [%0];" :: "l"(map)); \
  }
"""

tensors = Family(MBARRIER + BULK + TENSORS, minimum_sm=90)
multicasts = Family(MBARRIER + BULK + TENSORS, minimum_sm=90, maximum_sm=103)  # sm_120 leaves these to libcuda
gathers = Family(MBARRIER + BULK + TENSORS, minimum_sm=100, maximum_sm=103)


@dataclass
class Case:
    """A box of a tensor whose rows may be cut short. Axes are in numpy's order."""

    tensor: np.ndarray
    element: int
    width: int
    box: list
    corner: list
    steps: list
    swizzle: int = 0
    start: int = 0
    flags: int = 0

    def map(self):
        rank = self.tensor.ndim
        sizes = [*self.tensor.shape[:-1], self.width]
        sizes, box, steps = (
            [n - 1 for n in values[::-1]] + [0] * (5 - rank) for values in (sizes, self.box, self.steps)
        )
        strides = [stride // 16 for stride in self.tensor.strides[-2::-1]] + [0] * (6 - rank)
        kind = (rank - 1) << 4 | self.element << 7 | self.swizzle << 13 | self.flags
        steps = sum(step << 3 * axis for axis, step in enumerate(steps))
        return np.frombuffer(struct.pack("<Q11IHx5B68x", 0, kind, *strides, *sizes, steps, *box), np.uint64).copy()

    def indices(self):
        """Those of each element of the box that is inside the tensor, and which these are."""
        axes = [start + np.arange(0, n, step) for start, n, step in zip(self.corner, self.box, self.steps, strict=True)]
        indices = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
        inside = ((indices >= 0) & (indices < [*self.tensor.shape[:-1], self.width])).all(-1)
        return tuple(indices[inside].T), inside

    def swizzled(self, box):
        """In the nth 128 bytes of shared memory, 16-byte chunk i is at i ^ n, both within the swizzle's span."""
        chunks = box.reshape(-1).view(np.uint8).reshape(-1, 16)
        places = np.arange(len(chunks))
        return chunks[places ^ (places // 8 + self.start // 128) % 2**self.swizzle].reshape(-1)

    def run(self, launch, copy, *more):
        corner = np.int32(self.corner[::-1] + [0] * (5 - len(self.corner)))
        arrays = (self.map(), self.tensor.view(np.uint8), copy, corner)
        launch(1, 32, *arrays, self.tensor.ndim, self.start, copy.nbytes, *more)


def random_values(rng, shape, dtype):
    return rng.integers(-50, 50, shape).astype(dtype)


def random_case(rng, rank, swizzle, element, least_corner):
    dtype = ELEMENTS[element]
    chunk, outer = 16 // dtype.itemsize, rank - 1
    shape = [*rng.integers(2, 7, outer), chunk * rng.integers(2, 12)]
    box = [*rng.integers(1, 5 if rank > 2 else 20, outer), chunk * (2**swizzle if swizzle else rng.integers(1, 9))]
    corner = [*rng.integers(least_corner, 2, outer), chunk * rng.integers(least_corner, 2)]
    steps = [*rng.choice([1, 1, 2, 3], outer), 1]
    width, start = shape[-1] - rng.integers(chunk), 128 * int(rng.integers(8))
    return Case(random_values(rng, shape, dtype), element, width, box, corner, steps, swizzle, start)


def random_cases(rng, least_corner):
    for number in range(20):
        yield random_case(rng, 1 + number % 5, number % 4, number % len(ELEMENTS), least_corner)


@tensors.kernel(
    r"""
KERNEL load_box(PARAMETERS) {
  PROLOGUE
  prepare(&barrier, 1);
  publish();
  if (threadIdx.x == 0) {
    expect(&barrier, bytes);
"""
    + each_rank("cp.async.bulk.prefetch.tensor.{rank}d.L2.global [%0, {corner}]")
    + each_rank('cp.async.bulk.tensor.{rank}d.shared::cta.global" COMPLETING " [%1], [%0, {corner}], [%2]')
    + r"""
  }
  wait(&barrier, 0);
  for (int i = threadIdx.x; i < bytes; i += 32) copy[i] = box[i];
}"""
)
def load_box(launch, rng):
    for case in random_cases(rng, -1):
        indices, inside = case.indices()
        box = np.zeros(inside.shape, case.tensor.dtype)
        if case.tensor.dtype.kind not in "iu" and rng.integers(2):
            case.flags = NAN_FILL
            box.view(np.uint16)[...] = 0x7FF7
        box[inside] = case.tensor[indices]
        copy = np.ones(box.nbytes, np.uint8)
        case.run(launch, copy)
        np.testing.assert_array_equal(copy, case.swizzled(box), str(case))

    copy, ulp = np.zeros(4, np.float32), 2**-10
    values = np.float32([1 + ulp / 2, 1 + 3 * ulp / 2, 2 - ulp / 4, np.inf])
    Case(values, F32, 4, [4], [0], [1], flags=TF32).run(launch, copy.view(np.uint8))
    assert copy.tolist() == [1, 1 + 2 * ulp, 2, np.inf]


@tensors.kernel(
    r"""
KERNEL store_box(PARAMETERS, int operation) {
  PROLOGUE
  for (int i = threadIdx.x; i < bytes; i += 32) box[i] = copy[i];
  publish();
  if (threadIdx.x) return;
  switch (operation) {
"""
    + "".join(
        f"case {number}:\n"
        + each_rank(
            f"cp.reduce.async.bulk.tensor.{{rank}}d.global.shared::cta.{name}.bulk_group [%0, {{corner}}], [%1]"
        )
        + "break;\n"
        for number, name in enumerate(OPERATIONS)
    )
    + "default:\n"
    + each_rank("cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [%0, {corner}], [%1]")
    + "}\n  finish_stores();\n}"
)
def store_box(launch, rng):
    def check(case, number, update):
        indices, inside = case.indices()
        box, expected = random_values(rng, inside.shape, case.tensor.dtype), case.tensor.copy()
        expected[indices] = update(expected[indices], box[inside])
        case.run(launch, case.swizzled(box), number)
        np.testing.assert_array_equal(case.tensor, expected, f"operation {number}")

    for case in random_cases(rng, 0):
        check(case, -1, lambda old, value: value)
    elements = {"add": (2, 4, 6, 7, 10), "min": (3, 6), "max": (5, 10), "and": (4,)}
    for number, (name, update) in enumerate(OPERATIONS.items()):
        for element in elements.get(name, (2,)):
            check(random_case(rng, 1 + number % 5, number % 4, element, 0), number, update)


@tensors.kernel(r"""
#define REPLACE(field, ...) PTX("tensormap.replace.tile." field ";" :: AT(built), ##__VA_ARGS__)
#define WORD ".shared::cta.b1024.b32 [%0], "
KERNEL built_map(unsigned *map, short *out, const short *tensor, int width, u64 pitch) {
  __shared__ alignas(1024) short box[3][2][32];
  __shared__ alignas(128) unsigned built[32];
  __shared__ u64 barrier;
  built[threadIdx.x] = 0;
  prepare(&barrier, 1);
  if (threadIdx.x == 0) {
    REPLACE("global_address.shared::cta.b1024.b64 [%0], %1", "l"(tensor));
    REPLACE("global_stride.shared::cta.b1024.b64 [%0], 0, %1", "l"(pitch));
    REPLACE("global_stride.shared::cta.b1024.b64 [%0], 1, %1", "l"(5 * pitch));
    REPLACE("global_dim" WORD "0, %1", "r"(width));
    REPLACE("global_dim" WORD "1, 5"); REPLACE("global_dim" WORD "2, 4");
    REPLACE("box_dim" WORD "0, 32"); REPLACE("box_dim" WORD "1, 4"); REPLACE("box_dim" WORD "2, 3");
    REPLACE("element_stride" WORD "0, 1"); REPLACE("element_stride" WORD "1, 2"); REPLACE("element_stride" WORD "2, 1");
    REPLACE("rank" WORD "2"); REPLACE("elemtype" WORD "6"); REPLACE("swizzle_mode" WORD "2");
    REPLACE("fill_mode" WORD "1");
  }
  __syncwarp();
  PTX("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;"
      "fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" :: "l"(map), AT(built));
  if (threadIdx.x == 0) {
    expect(&barrier, sizeof box);
    PTX("cp.async.bulk.tensor.3d.shared::cta.global" COMPLETING " [%1], [%0, {8, 1, 2}], [%2];"
        :: "l"(map), AT(box), AT(&barrier));
  }
  wait(&barrier, 0);
  for (int row = 0; row < 6; row++) out[32 * row + threadIdx.x] = box[row / 2][row % 2][threadIdx.x];
}""")
def built_map(launch, rng):
    case = Case(random_values(rng, (4, 5, 40), np.float16), 6, 37, [3, 4, 32], [2, 1, 8], [1, 2, 1], 2, flags=NAN_FILL)
    built, out = np.zeros(16, np.uint64), np.zeros((3, 2, 32), np.int16)
    launch(1, 32, built.view(np.uint32), out, case.tensor.view(np.int16), 37, 80)
    np.testing.assert_array_equal(built[1:], case.map()[1:])
    box = np.full(out.shape, 0x7FF7, np.int16)
    box[:2, :, :29] = case.tensor[2:, 1::2, 8:37].view(np.int16)
    np.testing.assert_array_equal(out.view(np.uint8).ravel(), case.swizzled(box))


@multicasts.kernel(r"""
KERNEL __cluster_dims__(4, 1, 1) multicast(u64 *map, int *out, const int *x) {
  __shared__ alignas(128) int halves[2][32];
  __shared__ u64 barrier;
  halves[0][threadIdx.x] = halves[1][threadIdx.x] = -1;
  prepare(&barrier, 1);
  publish();
  sync_cluster();
  if (THREAD == 0) {
    map[0] = (u64)x;
    PTX("fence.proxy.tensormap::generic.release.gpu;" ::);
    PTX("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" :: "l"(map));
    PTX("cp.async.bulk.tensor.1d.shared::cluster.global" COMPLETING ".multicast::cluster [%1], [%0, {32}], [%2], %3;"
        :: "l"(map), AT(halves[1]), AT(&barrier), "h"((short)0b0110));
  }
  if (THREAD == 96)
    PTX("cp.async.bulk.shared::cluster.global" COMPLETING ".multicast::cluster [%1], [%0], 128, [%2], %3;"
        :: "l"(x), AT(halves[0]), AT(&barrier), "h"((short)0b1011));
  if (threadIdx.x == 0) expect(&barrier, RANK == 1 ? 256 : 128);
  wait(&barrier, 0);
  for (int half = 0; half < 2; half++) out[64 * RANK + 32 * half + threadIdx.x] = halves[half][threadIdx.x];
  sync_cluster();
}""")
def multicast(launch, rng):
    out, x = np.zeros((4, 2, 32), np.int32), random_values(rng, 64, np.int32)
    launch(4, 32, Case(x, 3, 64, [32], [0], [1]).map(), out, x)
    reached = np.array([[1, 0], [1, 1], [0, 1], [1, 0]])[..., None]
    np.testing.assert_array_equal(out, np.where(reached, x.reshape(2, 32), -1))


@gathers.kernel(r"""
KERNEL gathered_rows(PARAMETERS) {
  PROLOGUE
  prepare(&barrier, 1);
  if (threadIdx.x) return;
  expect(&barrier, bytes);
  PTX("cp.async.bulk.tensor.2d.shared::cta.global.tile::gather4" COMPLETING " [%1], [%0, {%3, 5, 1, 99, 3}], [%2];"
      :: OPERANDS);
  wait(&barrier, 0);
  for (int i = 0; i < bytes; i++) copy[i] = box[i];
  PTX("cp.async.bulk.tensor.2d.global.shared::cta.tile::scatter4.bulk_group [%0, {0, 0, 99, 2, 4}], [%1];" :: OPERANDS);
  finish_stores();
}""")
def gathered_rows(launch, rng):
    case = Case(random_values(rng, (6, 40), np.int32), 3, 40, [1, 32], [0, 4], [1, 1], swizzle=3, start=512)
    expected, copy = case.tensor.copy(), np.zeros(512, np.uint8)
    rows = expected[[5, 1, 0, 3], 4:36] * np.int32([1, 1, 0, 1])[:, None]
    expected[[0, 2, 4], :32] = rows[[0, 2, 3]]
    case.run(launch, copy)
    np.testing.assert_array_equal(copy, case.swizzled(rows))
    np.testing.assert_array_equal(case.tensor, expected)
