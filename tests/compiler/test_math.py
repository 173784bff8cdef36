"""The AMD math library is hcq's own, so its accuracy and special values are checked on the machine code."""

import math
from statistics import NormalDist

import numpy as np
import pytest

import hcq

COUNT = 256
MAX_ULP = 5
SPECIALS = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.0, -3.0, math.inf, -math.inf, math.nan]


def between(low, high):
    return lambda random, info: random.uniform(low, high, COUNT)


def any_magnitude(random, info):
    return random.choice([-1, 1], COUNT) * np.exp2(random.uniform(info.minexp - info.nmant, info.maxexp - 1, COUNT))


def any_exponent(random, info):
    return random.uniform(-1.1, 1.1, COUNT) * info.maxexp


def from_python(function):
    """Python raises where C returns NaN or an infinity."""

    def evaluate(*arguments):
        try:
            return function(*map(float, arguments))
        except ValueError:
            return math.nan

    return np.vectorize(evaluate, otypes=[np.float64])


def gamma(x):
    return math.copysign(math.inf, x) if x == 0 else math.gamma(x)


def erfcinv(y):
    return {0: math.inf, 1: 0.0, 2: -math.inf}[y] if y in (0, 1, 2) else -NormalDist().inv_cdf(y / 2) / math.sqrt(2)


WIDE, UNIT, SMALL = [any_magnitude, between(-4, 4)], [between(-1, 1)], [between(-6, 6)]
GROWING = [*WIDE, any_exponent]

# By name: the reference, which works in extended precision where numpy has it, and where to sample.
FUNCTIONS = {
    "exp": (np.exp, GROWING),
    "exp2": (np.exp2, GROWING),
    "exp10": (lambda x: 10**x, WIDE),
    "expm1": (np.expm1, GROWING),
    "log": (np.log, WIDE),
    "log2": (np.log2, WIDE),
    "log10": (np.log10, WIDE),
    "log1p": (np.log1p, WIDE),
    "sin": (np.sin, WIDE),
    "cos": (np.cos, WIDE),
    "tan": (np.tan, WIDE),
    "asin": (np.arcsin, UNIT),
    "acos": (np.arccos, UNIT),
    "atan": (np.arctan, WIDE),
    "sinh": (np.sinh, GROWING),
    "cosh": (np.cosh, GROWING),
    "tanh": (np.tanh, WIDE),
    "asinh": (np.arcsinh, WIDE),
    "acosh": (np.arccosh, WIDE),
    "atanh": (np.arctanh, UNIT),
    "cbrt": (np.cbrt, WIDE),
    "rsqrt": (lambda x: 1 / np.sqrt(x), WIDE),
    "erf": (from_python(math.erf), WIDE),
    "erfc": (from_python(math.erfc), [between(-4, 28), *SMALL]),
    "erfcinv": (from_python(erfcinv), [between(0, 2)]),
    "tgamma": (from_python(gamma), SMALL),
    "pow": (np.power, [between(0, 40), *WIDE]),
    "atan2": (np.arctan2, WIDE),
    "hypot": (np.hypot, WIDE),
    "fmod": (np.fmod, WIDE),
    "remainder": (from_python(math.remainder), WIDE),
}
BINARY = {"pow", "atan2", "hypot", "fmod", "remainder"}

SOURCE = "".join(
    f"__global__ void {name}_{type}({type} *out, const {type} *x, const {type} *y) {{\n"
    "  int i = blockIdx.x * blockDim.x + threadIdx.x;\n"
    f"  out[i] = {name}(x[i]{', y[i]' if name in BINARY else ''});\n"
    "}\n"
    for name in FUNCTIONS
    for type in ("float", "double")
)


@pytest.fixture(scope="module")
def amd():
    with hcq.open("mock:gfx1100") as gpus:
        yield gpus[0]


def evaluate(gpu, name, x, y):
    out = gpu.empty(len(x), x.dtype)
    kernel = hcq.Kernel(SOURCE, f"{name}_{'float' if x.dtype == np.float32 else 'double'}")
    kernel[len(x) // 128, 128](out, gpu.array(x), gpu.array(y))
    return out.numpy()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
@np.errstate(all="ignore")
def test_a_function_is_accurate_and_knows_its_special_values(amd, name, dtype):
    reference, domains = FUNCTIONS[name]
    random = np.random.default_rng(0)
    x, y = (
        np.concatenate([np.resize(specials, 128), *(domain(random, np.finfo(dtype)) for domain in domains)]).astype(
            dtype
        )
        for specials in np.meshgrid(SPECIALS, SPECIALS)
    )
    exact = reference(*(values.astype(np.longdouble) for values in ((x, y) if name in BINARY else (x,))))
    expected, result = exact.astype(dtype), evaluate(amd, name, x, y)

    close = abs(result - exact) <= MAX_ULP * np.spacing(abs(expected))
    same = (result == expected) & (np.signbit(result) == np.signbit(expected))
    right = np.where(np.isfinite(expected) & (result != expected), close, same | np.isnan(result) & np.isnan(expected))
    assert not [*zip(x[~right], y[~right], result[~right], expected[~right], strict=True)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_power_that_the_type_can_hold_is_exact(amd, dtype):
    base, exponent = (grid.ravel() for grid in np.meshgrid(np.arange(-5, 11), np.arange(8)))
    assert evaluate(amd, "pow", base.astype(dtype), exponent.astype(dtype)).tolist() == (base**exponent).tolist()
