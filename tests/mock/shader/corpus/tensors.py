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


tensors = Family(
    MBARRIER
    + BULK
    + r"""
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
""",
    minimum_sm=90,
)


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
