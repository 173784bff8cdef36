"""How the corpus is written down.

A family is one CUDA source, so that its kernels share a compile. Each kernel has a check of the same name, which is
given `launch(grid, block, *args, shared=0)` and a seeded generator. `launch` uploads the arrays among its arguments,
runs the kernel, and copies them back in place.
"""

import pkgutil
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import ml_dtypes
import numpy as np

bfloat16 = np.dtype(ml_dtypes.bfloat16)

C_TYPES = {
    np.dtype(dtype): name
    for name, dtype in {
        "int8_t": np.int8,
        "uint8_t": np.uint8,
        "int16_t": np.int16,
        "uint16_t": np.uint16,
        "int32_t": np.int32,
        "uint32_t": np.uint32,
        "long long": np.int64,
        "unsigned long long": np.uint64,
        "__half": np.float16,
        "__nv_bfloat16": bfloat16,
        "float": np.float32,
        "double": np.float64,
    }.items()
}

PREAMBLE = """
#include <stdint.h>
#define KERNEL extern "C" __global__ void
#define THREAD (int)(blockIdx.x * blockDim.x + threadIdx.x)
#define ALL_LANES 0xffffffffu
"""

TABLE = """
__device__ __forceinline__ void {name}_row({result} *out, {operand} a, {operand} b, {operand} c) {{
  typedef {operand} T;
  {statements}
}}
KERNEL {name}({result} *out, const {operand} *x, {bits} a, {bits} b, {bits} c, int n) {{
  int i = THREAD;
  if (i < n) {name}_row(out + i * {columns}, x[i], x[n + i], x[2 * n + i]);
  if (i == n) {name}_row(out + i * {columns}, *({operand} *)&a, *({operand} *)&b, *({operand} *)&c);
}}
"""


@dataclass
class Family:
    """Kernels that compile together. `minimum_sm` marks those that only NVIDIA's compiler takes."""

    source: str = ""
    minimum_sm: int | None = None
    maximum_sm: int = 999
    checks: dict = field(default_factory=dict)

    def __post_init__(self):
        self.source = PREAMBLE + self.source

    def builds_for(self, arch):
        if self.minimum_sm is None:
            return True
        return arch.startswith("sm_") and self.minimum_sm <= int(arch[3:]) <= self.maximum_sm

    def kernel(self, source):
        def register(check):
            self.source += source
            self.checks[check.__name__] = check
            return check

        return register

    def table(self, name, operand, result, expressions, *, draw=None, rtol=0.0, atol=0.0):
        """Add a kernel that evaluates C `expressions` of a, b and c, each against its numpy function.

        A last row takes its operands from the kernel's parameters, which compilers hand to the scalar unit.
        """
        operand, result = np.dtype(operand), np.dtype(result)
        bits = np.dtype(f"u{operand.itemsize}")
        self.source += TABLE.format(
            name=name,
            operand=C_TYPES[operand],
            result=C_TYPES[result],
            bits=C_TYPES[bits],
            columns=len(expressions),
            statements="\n  ".join(f"out[{column}] = {text};" for column, text in enumerate(expressions)),
        )

        def check(launch, rng):
            for count in (500, 1, 1, 1, 1, 1, 1, 1):
                rows = np.stack([(draw or awkward)(rng, operand, count + 1) for _ in "abc"]).astype(operand)
                out = np.zeros((count + 1, len(expressions)), result)
                launch(count // 64 + 1, 64, out, rows[:, :count].copy(), *rows[:, count].copy().view(bits), count)
                for column, (text, reference) in enumerate(expressions.items()):
                    with np.errstate(all="ignore"):
                        expected = np.asarray(reference(*rows)).astype(result)
                    assert_matches(out[:, column], expected, text, rows, rtol, atol)

        self.checks[name] = check


def families():
    """Every family in this folder, by its module and name."""
    names = [module.name for module in pkgutil.iter_modules([Path(__file__).parent])]
    modules = {name: vars(import_module(f"{__package__}.{name}")) for name in names}
    return {(module, name): item for module in names for name, item in modules[module].items() if type(item) is Family}


def assert_matches(actual, expected, text, rows, rtol, atol):
    if actual.dtype.kind in "iu":
        wrong = actual != expected
    else:
        with np.errstate(all="ignore"):
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
            wrong = ~np.isclose(actual, expected, rtol, atol, equal_nan=True)
    row = wrong.argmax()
    assert not wrong.any(), f"{text} of {rows[:, row]} (row {row}) is {actual[row]}, not {expected[row]}"


def awkward(rng, dtype, count):
    """Values of every magnitude, a fifth of them from the edges of the type."""
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, count, dtype, endpoint=True)
        values >>= (rng.integers(0, limits.bits, count) * rng.integers(0, 2, count)).astype(dtype)
        edges = np.array([0, 1, 2, limits.max, limits.max // 2 + 1, limits.min, limits.min + 1], dtype)
    else:
        limits = ml_dtypes.finfo(dtype)
        values = (rng.standard_normal(count) * 2.0 ** rng.integers(-8, 9, count)).astype(dtype)
        extremes = [limits.max, limits.tiny, limits.smallest_subnormal]
        edges = np.array([0.0, -0.0, 1, -1, 0.5, 2.5, np.inf, -np.inf, np.nan, *map(float, extremes)]).astype(dtype)
    return np.where(rng.random(count) < 0.2, rng.choice(edges, count), values)


def between(low, high):
    return lambda rng, dtype, count: rng.uniform(low, high, count).astype(dtype)


def each(function):
    """A reference on Python's unbounded integers, wrapped to 64 bits."""
    return lambda *columns: np.array(
        [int(function(*row)) % 2**64 for row in zip(*(column.tolist() for column in columns), strict=True)], np.uint64
    )


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def integers(rng, low, high, *shape, dtype=np.int32):
    return rng.integers(low, high, shape, dtype)
