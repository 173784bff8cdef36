"""NVIDIA's conversions to and from the narrow types that feed matrix instructions."""

import ml_dtypes
import numpy as np

from tests.mock.shader.corpus.family import Family, bfloat16
from tests.mock.shader.corpus.ptx import bits_of, elements, moderate

INLINE_PTX = """
#define PTX(text) [&] { uint32_t d; asm("{.reg .b16 h, k; .reg .b8 w, x, y, z; " text ";}" \\
                                        : "=r"(d) : "r"(a), "r"(b), "r"(c)); return d; }()
"""

hopper = Family(INLINE_PTX, minimum_sm=90)
blackwell = Family(INLINE_PTX, minimum_sm=120)
CROSSED_HALVES = "mov.b32 {_, h}, %1; mov.b32 {k, _}, %2"
TF32 = np.uint32(0xFFFFE000)


def codes(words, tiny):
    top = float(ml_dtypes.finfo(tiny).max)
    return np.nan_to_num(words.view(np.float32), nan=top).clip(-top, top).astype(tiny).view(np.uint8).astype(np.uint32)


def widened(words, shifts, tiny, wide):
    mask = 2 ** ml_dtypes.finfo(tiny).bits - 1
    values = np.stack([words >> shift & mask for shift in shifts], axis=1).astype(np.uint8).view(tiny).astype(float)
    bits = np.where(np.isnan(values), 0x7FFF, values.astype(wide).view(np.uint16))
    return bits.astype(np.uint16).view(np.uint32).ravel()


def power(words, round_, largest):
    magnitude = abs(words.view(np.float32).astype(float))
    return np.where(np.isnan(magnitude), 255, (round_(np.log2(magnitude)) + 127).clip(0, largest))


def truncated_tf32(a, b, c):
    return np.where(np.isnan(a.view(np.float32)), 0x7FFFE000, np.where(a >> 31, 0, a & TF32))


hopper.table(
    "tiny_integers",
    np.uint32,
    np.uint32,
    {
        'PTX("cvt.pack.sat.s4.s32.b32 %0, %1, %2, %3")': elements(
            np.int32, lambda a, b, c: c << 8 | a.clip(-8, 7) % 16 << 4 | b.clip(-8, 7) % 16
        ),
        'PTX("cvt.pack.sat.u2.s32.b32 %0, %1, %2, %3")': elements(
            np.int32, lambda a, b, c: c << 4 | a.clip(0, 3) << 2 | b.clip(0, 3)
        ),
        'PTX("cvt.rz.relu.tf32.f32 %0, %1")': truncated_tf32,
    },
)

hopper.table(
    "signs_of_extremes",
    np.uint32,
    np.uint32,
    {
        'PTX("max.xorsign.abs.f16x2 %0, %1, %2")': elements(
            np.float16, lambda a, b, c: np.copysign(np.maximum(abs(a), abs(b)), a * b)
        ),
        f'PTX("{CROSSED_HALVES}; min.xorsign.abs.f16 h, h, k; cvt.u32.u16 %0, h")': lambda a, b, c: (
            np.minimum(a >> 16 & 0x7FFF, b & 0x7FFF) | (a >> 16 ^ b) & 0x8000
        ),
    },
    draw=moderate(np.float16),
)

E2M1 = ml_dtypes.float4_e2m1fn
TWO_PAIRS = "cvt.rn.satfinite.e2m1x2.f32 w, %1, %2; cvt.rn.satfinite.e2m1x2.f32 x, %3, %1; mov.b32 %0, {w, x, x, w}"
narrowing = {
    f'PTX("{TWO_PAIRS}")': lambda a, b, c: (
        (codes(a, E2M1) << 4 | codes(b, E2M1)) * 0x01000001 + (codes(c, E2M1) << 4 | codes(a, E2M1)) * 0x010100
    ),
    'PTX("cvt.rz.ue8m0x2.f32 h, %1, %2; cvt.u32.u16 %0, h") >> 8': lambda a, b, c: power(a, np.floor, 255),
    'PTX("cvt.rp.satfinite.ue8m0x2.f32 h, %1, %2; cvt.u32.u16 %0, h") & 255': lambda a, b, c: power(b, np.ceil, 254),
    'PTX("cvt.rp.ue8m0x2.bf16x2 h, %1; cvt.u32.u16 %0, h") & 255': lambda a, b, c: power(a << 16, np.ceil, 255),
    'PTX("cvt.rz.relu.satfinite.tf32.f32 %0, %1")': lambda a, b, c: np.where(
        a == 0x7F800000, 0x7F7FE000, truncated_tf32(a, b, c)
    ),
}
widening = {
    'PTX("mov.b32 {w, x, y, z}, %1; cvt.rn.f16x2.e2m1x2 %0, z")': lambda a, b, c: widened(
        a, (24, 28), E2M1, np.float16
    ),
    'PTX("mov.b32 {w, x, y, z}, %1; cvt.rn.bf16x2.e2m1x2 %0, x")': lambda a, b, c: widened(a, (8, 12), E2M1, bfloat16),
    'PTX("mov.b32 {h, k}, %1; cvt.rn.bf16x2.e4m3x2 %0, k")': lambda a, b, c: widened(
        a, (16, 24), ml_dtypes.float8_e4m3fn, bfloat16
    ),
    'PTX("mov.b32 {h, k}, %1; cvt.rn.bf16x2.ue8m0x2 %0, k")': lambda a, b, c: widened(
        a, (16, 24), ml_dtypes.float8_e8m0fnu, bfloat16
    ),
}
for name, tiny in (("e3m2", ml_dtypes.float6_e3m2fn), ("e2m3", ml_dtypes.float6_e2m3fn)):
    narrowing[f'PTX("cvt.rn.satfinite.{name}x2.f32 h, %1, %2; cvt.u32.u16 %0, h")'] = lambda a, b, c, tiny=tiny: (
        codes(a, tiny) << 8 | codes(b, tiny)
    )
    widening[f'PTX("mov.b32 {{h, k}}, %1; cvt.rn.f16x2.{name}x2 %0, h")'] = lambda a, b, c, tiny=tiny: widened(
        a, (0, 8), tiny, np.float16
    )
blackwell.table("to_minifloats", np.uint32, np.uint32, narrowing, draw=bits_of(np.float32))
blackwell.table("from_minifloats", np.uint32, np.uint32, widening)
