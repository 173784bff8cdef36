"""Single and double precision: exact arithmetic, conversions, and library functions."""

import math
from fractions import Fraction

import numpy as np

from tests.mock.shader.corpus.family import Family, between

family = Family()


def fused(a, b, c):
    """a * b + c for values whose exact result, rounded to double, is not a tie of a narrower type."""
    rows = zip(a.tolist(), b.tolist(), c.tolist(), strict=True)
    return np.array([float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in rows])


def exact(suffix):
    return {
        "a + b": lambda a, b, c: a + b,
        f"fabs{suffix}(a) - b": lambda a, b, c: abs(a) - b,
        "-a * b": lambda a, b, c: -a * b,
        "a / b": lambda a, b, c: a / b,
        "1 / a": lambda a, b, c: 1 / a,
        f"sqrt{suffix}(a)": lambda a, b, c: np.sqrt(a),
        f"fmin{suffix}(a, b)": lambda a, b, c: np.fmin(a, b),
        f"fmax{suffix}(fmax{suffix}(a, b), c)": lambda a, b, c: np.fmax(np.fmax(a, b), c),
        f"floor{suffix}(a)": lambda a, b, c: np.floor(a),
        f"ceil{suffix}(a)": lambda a, b, c: np.ceil(a),
        f"trunc{suffix}(a)": lambda a, b, c: np.trunc(a),
        f"rint{suffix}(a)": lambda a, b, c: np.rint(a),
        f"copysign{suffix}(a, b)": lambda a, b, c: np.copysign(a, b),
        "a < b": lambda a, b, c: a < b,
        "!(a >= b) && b != c": lambda a, b, c: ~(a >= b) & (b != c),
        "a == b || a > c ? b : c": lambda a, b, c: np.where((a == b) | (a > c), b, c),
        "isnan(a) + 2 * isinf(b)": lambda a, b, c: np.isnan(a) + 2 * np.isinf(b),
        "(float)a": lambda a, b, c: a.astype(np.float32),
    }


def library(suffix):
    functions = {name: getattr(np, name) for name in ("exp", "exp2", "expm1", "sin", "cos", "tanh", "cbrt")}
    functions |= {"atan": np.arctan, "erf": np.vectorize(math.erf)}
    of_positives = {"log": np.log, "log2": np.log2, "log1p": np.log1p, "rsqrt": lambda a: a**-0.5}
    return {
        **{f"{name}{suffix}(a)": lambda a, b, c, f=f: f(a.astype(float)) for name, f in functions.items()},
        **{f"{name}{suffix}(a < 0 ? -a : a)": lambda a, b, c, f=f: f(abs(a)) for name, f in of_positives.items()},
        f"pow{suffix}(a < 0 ? -a : a, b)": lambda a, b, c: abs(a.astype(float)) ** b,
        f"atan2{suffix}(a, b)": lambda a, b, c: np.arctan2(a, b),
        f"fmod{suffix}(a, b)": lambda a, b, c: np.fmod(a, b),
        f"ldexp{suffix}(a, (int)b)": lambda a, b, c: np.ldexp(a, b.astype(int)),
        f"round{suffix}(a)": lambda a, b, c: np.trunc(a + np.copysign(0.5, a.astype(float))),
    }


TO_INTEGERS = {
    "(int)a": lambda a, b, c: np.trunc(a),
    "(unsigned)(a < 0 ? -a : a)": lambda a, b, c: np.trunc(abs(a)),
    "(long long)(a * 1048576)": lambda a, b, c: np.trunc(a * 1048576),
    "(unsigned long long)(a * a)": lambda a, b, c: np.trunc(a * a),
    "(int16_t)(a / 64)": lambda a, b, c: np.trunc(a / 64),
    "(uint8_t)((a < 0 ? -a : a) / 4096)": lambda a, b, c: np.trunc(abs(a) / 4096),
    "(int)floor(a)": lambda a, b, c: np.floor(a),
    "(int)rint(a)": lambda a, b, c: np.rint(a),
}

FROM_INTEGERS = {
    "a": lambda a, b, c: a,
    "(unsigned long long)a": lambda a, b, c: a.astype(np.uint64),
    "(int)a": lambda a, b, c: a.astype(np.int32),
    "(unsigned)a": lambda a, b, c: a.astype(np.uint32),
    "(int16_t)(a >> 16)": lambda a, b, c: (a >> 16).astype(np.int16),
    "(uint8_t)(a >> 8)": lambda a, b, c: (a >> 8).astype(np.uint8),
    "(int8_t)(a >> 24)": lambda a, b, c: (a >> 24).astype(np.int8),
}

for real, letter, tolerance in ((np.float32, "f", 4e-6), (np.float64, "", 1e-13)):
    name = real.__name__
    family.table(f"{name}_exact", real, real, exact(letter))
    family.table(f"{name}_fused", real, real, {f"fma{letter}(a, b, c)": fused}, draw=between(-9, 9))
    family.table(f"{name}_library", real, real, library(letter), draw=between(-9, 9), rtol=tolerance, atol=tolerance)
    family.table(f"{name}_to_integers", real, np.int64, TO_INTEGERS, draw=between(-1e6, 1e6))
    family.table(f"{name}_from_integers", np.int64, real, FROM_INTEGERS)

family.table(
    "fast_math",
    np.float32,
    np.float32,
    {
        "__expf(a)": lambda a, b, c: np.exp(a),
        "__logf(fabsf(a))": lambda a, b, c: np.log(abs(a)),
        "__sinf(a)": lambda a, b, c: np.sin(a),
        "__cosf(a)": lambda a, b, c: np.cos(a),
        "__fdividef(a, b)": lambda a, b, c: a / b,
        "__saturatef(a)": lambda a, b, c: np.clip(a, 0, 1),
        "a * b * 4": lambda a, b, c: a * b * 4,
    },
    draw=between(-3, 3),
    rtol=1e-5,
    atol=1e-5,
)

family.table(
    "large_angles",
    np.float32,
    np.float64,
    {"sinf(a)": lambda a, b, c: np.sin(a.astype(float)), "cos((double)a)": lambda a, b, c: np.cos(a.astype(float))},
    draw=between(-1e12, 1e12),
    atol=1e-6,
)
