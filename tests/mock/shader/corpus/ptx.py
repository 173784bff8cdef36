"""What only NVIDIA's compiler takes: its own intrinsics, and inline PTX."""

from fractions import Fraction

import ml_dtypes
import numpy as np
from numpy.testing import assert_array_equal

from tests.mock.shader.corpus.family import Family, awkward, between, bfloat16, each, integers, normal, signed

INLINE_PTX = """
#define PTX(text) [&] { uint32_t d; asm("{.reg .b16 h, k; " text ";}" : "=r"(d) : "r"(a), "r"(b), "r"(c)); return d; }()
"""

family = Family(INLINE_PTX, minimum_sm=80)
ada = Family(INLINE_PTX + "#include <cuda_fp16.h>\n", minimum_sm=89)
hopper = Family(minimum_sm=90)
blackwell = Family(INLINE_PTX, minimum_sm=100)
LANES = np.arange(32)


def elements(dtype, function):
    """A reference that works on the bytes or halves of a word."""
    wide = np.int64 if np.dtype(dtype).kind in "iu" else np.float64
    return lambda *words: function(*(word.view(dtype).astype(wide) for word in words)).astype(dtype).view(np.uint32)


def dot(a, b, c):
    return (a.astype(np.int64).reshape(len(c), -1) * b.reshape(len(c), -1)).sum(1) + c


def pick(a, b, places):
    return sum(((b << 32 | a) >> 8 * (place % 8) & 255) << 8 * index for index, place in enumerate(places))


family.table(
    "packed_integers",
    np.uint32,
    np.uint32,
    {
        "__vadd2(a, b)": elements(np.uint16, lambda a, b, c: a + b),
        "__vsub4(a, b)": elements(np.uint8, lambda a, b, c: a - b),
        "__vaddss2(a, b)": elements(np.int16, lambda a, b, c: np.clip(a + b, -32768, 32767)),
        "__vsubus4(a, b)": elements(np.uint8, lambda a, b, c: np.maximum(a - b, 0)),
        "__vsubss4(a, b)": elements(np.int8, lambda a, b, c: np.clip(a - b, -128, 127)),
        "__vmaxs2(a, b)": elements(np.int16, lambda a, b, c: np.maximum(a, b)),
        "__vminu4(a, b)": elements(np.uint8, lambda a, b, c: np.minimum(a, b)),
        "__vabsdiffs4(a, b)": elements(np.int8, lambda a, b, c: abs(a - b)),
        "__vcmpgtu4(a, b)": elements(np.uint8, lambda a, b, c: 255 * (a > b)),
        "__vimax3_s16x2_relu(a, b, c)": elements(np.int16, lambda a, b, c: np.max([a, b, c, 0 * a], 0)),
        "__viaddmin_u16x2(a, b, c)": elements(np.uint16, lambda a, b, c: np.minimum((a + b) % 2**16, c)),
        "[&] { bool first; return __vibmax_u32(a, b, &first) + first; }()": each(lambda a, b, c: max(a, b) + (a >= b)),
        "[&] { bool first; return __vibmin_u32(a, b, &first) + first; }()": each(lambda a, b, c: min(a, b) + (a <= b)),
        "__vsadu4(a, b)": lambda a, b, c: abs(a.view(np.uint8).astype(int) - b.view(np.uint8)).reshape(-1, 4).sum(1),
        "__sad(a, b, c)": each(lambda a, b, c: abs(signed(a, 32) - signed(b, 32)) + c),
        "__dp4a((int)a, (int)b, (int)c)": lambda a, b, c: dot(a.view(np.int8), b.view(np.int8), c),
        "__dp2a_hi(a, b, c)": lambda a, b, c: dot(a.view(np.uint16), (b >> 16).astype(np.uint16).view(np.uint8), c),
    },
)

family.table(
    "bit_fields",
    np.uint32,
    np.uint32,
    {
        'PTX("bmsk.clamp.b32 %0, %1, %2")': each(lambda a, b, c: (1 << min(b, 32)) - 1 << min(a, 32)),
        'PTX("bmsk.wrap.b32 %0, %1, %2")': each(lambda a, b, c: (1 << b % 32) - 1 << a % 32),
        'PTX("bfind.s32 %0, %1")': each(lambda a, b, c: (a ^ 2**32 - 1 if a >> 31 else a).bit_length() - 1),
        'PTX("shr.s32 %0, %1, %2")': each(lambda a, b, c: signed(a, 32) >> b),
        'PTX("shl.b32 %0, %1, %2")': each(lambda a, b, c: a << min(b, 32)),
        "__funnelshift_rc(a, b, c)": each(lambda a, b, c: (b << 32 | a) >> min(c, 32)),
        'PTX("prmt.b32 %0, %1, %2, 0xf83b")': each(
            lambda a, b, c: (a >> 31) * 0xFF | a >> 24 << 8 | (a >> 7 & 1) * 0xFF0000 | (b >> 31) * 0xFF000000
        ),
        'PTX("prmt.b32.f4e %0, %1, %2, %3")': each(lambda a, b, c: pick(a, b, [c % 4 + n for n in range(4)])),
        'PTX("prmt.b32.b4e %0, %1, %2, %3")': each(lambda a, b, c: pick(a, b, [c % 4 - n for n in range(4)])),
        'PTX("prmt.b32.ecl %0, %1, %2, %3")': each(lambda a, b, c: pick(a, b, [max(c % 4, n) for n in range(4)])),
        'PTX("prmt.b32.ecr %0, %1, %2, %3")': each(lambda a, b, c: pick(a, b, [min(c % 4, n) for n in range(4)])),
        'PTX("add.sat.s32 %0, %1, %2")': elements(np.int32, lambda a, b, c: np.clip(a + b, -(2**31), 2**31 - 1)),
        'PTX("sub.sat.s32 %0, %1, %2")': elements(np.int32, lambda a, b, c: np.clip(a - b, -(2**31), 2**31 - 1)),
        'PTX("cvt.sat.s8.s32 %0, %1")': elements(np.int32, lambda a, b, c: np.clip(a, -128, 127)),
        'PTX("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3")': elements(
            np.int32, lambda a, b, c: c << 16 | np.clip(a, 0, 255) << 8 | np.clip(b, 0, 255)
        ),
        'PTX("cvt.pack.sat.s16.s32 %0, %1, %2")': elements(
            np.int32, lambda a, b, c: np.clip(a, -32768, 32767) << 16 | np.clip(b, -32768, 32767) & 0xFFFF
        ),
        'PTX("sub.cc.u32 %0, %1, %2; subc.u32 %0, %3, 5")': each(lambda a, b, c: c - 5 - (a < b)),
        'PTX("mad.lo.cc.u32 %0, %1, %2, %3; madc.hi.u32 %0, %1, %2, 0")': each(lambda a, b, c: a * b + c >> 32),
    },
)

family.table(
    "wide_integers",
    np.uint64,
    np.uint64,
    {
        "((unsigned __int128)a * b + ((unsigned __int128)c << 40)) >> 64": each(
            lambda a, b, c: a * b + (c << 40) >> 64
        ),
        "((unsigned __int128)a << 64 | b) / (c | 1)": each(lambda a, b, c: (a << 64 | b) // (c | 1)),
        "((__int128)a - b - c) >> 64": each(lambda a, b, c: a - b - c >> 64),
    },
)


def directed(function, dtype, way):
    """The exact result of a function of fractions, rounded down, up or towards zero."""

    def one(*row):
        exact = function(*map(Fraction, row))
        nearest, upward = dtype(float(exact)), way == "ru" or (way == "rz" and exact < 0)
        error = Fraction(float(nearest)) - exact
        return np.nextafter(nearest, dtype(np.inf if upward else -np.inf)) if error * (-1) ** upward > 0 else nearest

    return lambda *columns: [one(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]


for real, letter, fma in ((np.float32, "f", "__fmaf"), (np.float64, "d", "__fma")):
    exact_results = {
        f"__{letter}add_{{}}(a, b)": lambda a, b, c: a + b,
        f"__{letter}mul_{{}}(a, b)": lambda a, b, c: a * b,
        f"__{letter}div_{{}}(a, b)": lambda a, b, c: a / b,
        f"{fma}_{{}}(a, b, c)": lambda a, b, c: a * b + c,
    }
    rounded = {
        text.format(way): directed(f, real, way) for text, f in exact_results.items() for way in ("rd", "ru", "rz")
    }
    family.table(f"{real.__name__}_directed", real, real, rounded, draw=between(-9, 9))

family.table(
    "integers_directed",
    np.int64,
    np.float32,
    {
        "__ll2float_rd(a)": directed(lambda a, b, c: a, np.float32, "rd"),
        "__ull2float_ru(a)": directed(lambda a, b, c: a % 2**64, np.float32, "ru"),
        "__int2float_rz(a)": directed(lambda a, b, c: signed(a, 32), np.float32, "rz"),
    },
)


def bits_of(dtype):
    def draw(rng, word, count):
        values = awkward(rng, np.dtype(dtype), count * 4 // np.dtype(dtype).itemsize)
        return values.view(word)

    return draw


def floats(function, dtype=np.float32):
    """A reference from floats to the bits of `dtype`, whose NaN is all ones but the sign."""

    def reference(*words):
        values = function(*(word.view(np.float32) for word in words)).astype(dtype)
        bits = values.view(f"u{values.itemsize}").astype(np.uint32)
        return np.where(np.isnan(values), 2 ** (8 * values.itemsize - 1) - 1, bits).astype(np.uint32)

    return reference


def saturated(low, high, rounding):
    return lambda a, b, c: np.clip(np.nan_to_num(rounding(a.view(np.float32).astype(float))), low, high).astype(int)


def flush(values):
    return np.where(abs(values) < np.finfo(np.float32).tiny, values * 0, values)


family.table(
    "float_edges",
    np.uint32,
    np.uint32,
    {
        'PTX("mul.rn.f32 %0, %1, %2")': floats(lambda a, b, c: a * b),
        'PTX("add.ftz.f32 %0, %1, %2")': floats(lambda a, b, c: flush(flush(a) + flush(b))),
        'PTX("add.sat.f32 %0, %1, %2")': floats(lambda a, b, c: np.fmin(np.fmax(a + b, 0), 1) + 0),
        'PTX("max.NaN.f32 %0, %1, 0f3F800000")': floats(lambda a, b, c: np.maximum(a, 1)),
        'PTX("cvt.rzi.s32.f32 %0, %1")': saturated(-(2**31), 2**31 - 1, np.trunc),
        'PTX("cvt.rpi.u32.f32 %0, %1")': saturated(0, 2**32 - 1, np.ceil),
        'PTX("cvt.rmi.s16.f32 %0, %1")': saturated(-32768, 32767, np.floor),
        'PTX("cvt.rni.u8.f32 %0, %1")': saturated(0, 255, np.rint),
        'PTX("cvt.rn.relu.f16x2.f32 %0, %1, %2") >> 16': floats(lambda a, b, c: np.maximum(a, 0) + 0, np.float16),
        'PTX("cvt.rn.satfinite.f16x2.f32 %0, %1, %2") >> 16': floats(lambda a, b, c: a.clip(-65504, 65504), np.float16),
        'PTX("cvt.rz.bf16x2.f32 %0, %1, %2") & 0xffff': lambda a, b, c: floats(lambda b: b)(b) >> 16,
    },
    draw=bits_of(np.float32),
)


def moderate(dtype):
    return lambda rng, word, count: (
        (rng.integers(1, 16, 2 * count) * rng.choice([-0.25, 0.5], 2 * count)).astype(dtype).view(word)
    )


family.table(
    "half_modifiers",
    np.uint32,
    np.uint32,
    {
        'PTX("fma.rn.relu.f16x2 %0, %1, %2, %3")': elements(np.float16, lambda a, b, c: np.maximum(a * b + c, 0)),
        'PTX("fma.rn.relu.bf16x2 %0, %1, %2, %3")': elements(bfloat16, lambda a, b, c: np.maximum(a * b + c, 0)),
        'PTX("mul.sat.f16x2 %0, %1, %2")': elements(np.float16, lambda a, b, c: np.clip(a * b, 0, 1)),
        'PTX("set.lt.f16x2.f16x2 %0, %1, %2")': elements(np.float16, lambda a, b, c: a < b),
        'PTX("set.ge.u32.f16x2 %0, %1, %2")': lambda a, b, c: (
            np.uint16(0xFFFF) * (a.view(np.float16) >= b.view(np.float16))
        ).view(np.uint32),
        'PTX("ex2.approx.f16x2 %0, %1")': elements(np.float16, lambda a, b, c: np.exp2(a)),
    },
    draw=moderate(np.float16),
)

for name, tiny in (("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)):
    top = float(ml_dtypes.finfo(tiny).max)
    clipped = floats(lambda a, b, c, top=top: a.clip(-top, top), tiny)
    there = f"cvt.rn.satfinite.{name}x2.f32 h, %1, %2"
    conversions = {
        f'PTX("{there}; cvt.u32.u16 %0, h") >> 8': clipped,
        f'PTX("{there}; cvt.rn.f16x2.{name}x2 %0, h") >> 16': floats(
            lambda a, b, c, top=top, tiny=tiny: a.clip(-top, top).astype(tiny).astype(np.float32), np.float16
        ),
    }
    ada.table(f"{name}_conversions", np.uint32, np.uint32, conversions, draw=bits_of(np.float32))


def half_at(words, index):
    return words.view(np.float16)[index::2].astype(np.float32)


blackwell.table(
    "mixed_precision",
    np.uint32,
    np.uint32,
    {
        'PTX("mov.b32 {h, k}, %1; sub.f32.f16 %0, k, %2")': lambda a, b, c: floats(lambda b: half_at(a, 1) - b)(b),
        'PTX("mov.b32 {h, k}, %1; fma.rn.f32.f16 %0, h, k, %2")': lambda a, b, c: floats(
            lambda b: half_at(a, 0) * half_at(a, 1) + b
        )(b),
        'PTX("mov.b32 {h, k}, %1; add.f32.bf16 %0, h, %2")': lambda a, b, c: floats(np.add)(a << 16, b),
    },
    draw=moderate(np.float16),
)


@ada.kernel("""
KERNEL complex_halves(__half2 *x) { x[THREAD] = __hcmadd(x[THREAD], x[THREAD + 32], x[THREAD + 64]); }""")
def complex_halves(launch, rng):
    x = integers(rng, -9, 9, 3, 32, 2).astype(np.float16)
    a, b, c = x @ [1, 1j]
    launch(1, 32, x)
    assert_array_equal(x[0] @ [1, 1j], a * b + c)


@family.kernel("""
KERNEL matches(unsigned *out, const int *x) {
  int value = x[THREAD], same;
  unsigned peers = __match_any_sync(ALL_LANES, value);
  out += THREAD;
  out[0] = peers;
  out[32] = __match_any_sync(ALL_LANES, (long long)value << 32);
  out[64] = __match_all_sync(ALL_LANES, value, &same) + same;
  out[96] = __reduce_add_sync(peers, THREAD);
  out[128] = __reduce_min_sync(ALL_LANES, value);
  out[160] = __reduce_max_sync(ALL_LANES, (unsigned)value);
  out[192] = __ballot_sync(peers, THREAD & 1);
  out[224] = __shfl_sync(peers, THREAD, __ffs(peers) - 1);
}""")
def matches(launch, rng):
    out, x = np.zeros((8, 32), np.uint32), integers(rng, -2, 3, 32)
    launch(1, 32, out, x)
    same = x[:, None] == x
    peers = (same << LANES).sum(1)
    expected = [peers, peers, 0, same @ LANES, 2**32 - 2, 2**32 - 1, peers & 0xAAAAAAAA, same.argmax(1)]
    assert_array_equal(out, np.broadcast_arrays(*expected))


@family.kernel("""
KERNEL shuffle_across_branches(int *x) {
  int value = x[THREAD];
  if (value & 1) x[THREAD] = __shfl_xor_sync(ALL_LANES, value, 1) * 3;
  else x[THREAD + 32] = __shfl_xor_sync(ALL_LANES, value + 100, 2) / 2;
}""")
def shuffle_across_branches(launch, rng):
    x = integers(rng, 0, 99, 2, 32)
    odd = x[0] % 2 == 1
    offered = np.where(odd, x[0], x[0] + 100)
    expected = [np.where(odd, offered[LANES ^ 1] * 3, x[0]), np.where(odd, x[1], offered[LANES ^ 2] // 2)]
    launch(1, 32, x)
    assert_array_equal(x, expected)


@family.kernel("""
KERNEL lock_between_lanes(int *lock, volatile int *total) {
  while (atomicCAS(lock, 0, 1)) {}
  __threadfence();
  *total = *total + THREAD;
  __threadfence();
  atomicExch(lock, 0);
}
""")
def lock_between_lanes(launch, rng):
    total = np.zeros(1, np.int32)
    launch(2, 40, np.zeros(1, np.int32), total)
    assert total[0] == sum(range(80))


@family.kernel("""
KERNEL relay_between_lanes(volatile int *turn, int *order) {
  while (*turn != 31 - THREAD) __nanosleep(20);
  order[*turn] = THREAD;
  *turn = *turn + 1;
}
""")
def relay_between_lanes(launch, rng):
    order = np.zeros(32, np.int32)
    launch(1, 32, np.zeros(1, np.int32), order)
    assert_array_equal(order, LANES[::-1])


@family.kernel("""
KERNEL named_barriers(int *x, int number, int threads) {
  __shared__ int mailbox[32];
  if (THREAD >= 64) {
    mailbox[THREAD % 32] = x[THREAD];
    asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
  } else if (THREAD < 32) {
    asm volatile("bar.sync 2, 64;" ::: "memory");
    x[THREAD] += mailbox[THREAD];
  }
}""")
def named_barriers(launch, rng):
    x = integers(rng, 0, 999, 3, 32)
    expected = x[0] + x[2]
    launch(1, 96, x, 2, 64)
    assert_array_equal(x[0], expected)


@family.kernel("""
KERNEL asynchronous_copy(uint4 *out, const uint4 *x) {
  __shared__ uint4 stage[2][32];
  unsigned to = __cvta_generic_to_shared(&stage[0][THREAD]);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(x + THREAD), "r"(THREAD % 17));
  asm volatile("cp.async.ca.shared.global [%0+512], [%1], 8;" ::"r"(to), "l"(x + THREAD));
  asm volatile("cp.async.ca.shared.global [%0+520], [%1+8], 8, %2;" ::"r"(to), "l"(x + THREAD), "r"(THREAD % 2 * 8));
  asm volatile("cp.async.wait_all;" ::: "memory");
  out[THREAD] = stage[0][THREAD];
  out[THREAD + 32] = stage[1][THREAD];
}""")
def asynchronous_copy(launch, rng):
    out, x = np.zeros((2, 32, 16), np.uint8), integers(rng, 1, 256, 32, 16, dtype=np.uint8)
    launch(1, 32, out, x)
    assert_array_equal(out, x * (np.arange(16) < np.array([LANES % 17, 8 + LANES % 2 * 8])[..., None]))


@family.kernel("""
KERNEL load_matrices(unsigned *out, const uint4 *x) {
  __shared__ uint4 rows[32];
  rows[THREAD] = x[THREAD];
  __syncwarp();
  unsigned from = __cvta_generic_to_shared(rows + (THREAD ^ 7)), a, b, c;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(a), "=r"(b) : "r"(from) : "memory");
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%0}, [%1];" : "=r"(c) : "r"(from) : "memory");
  out[THREAD] = a, out[THREAD + 32] = b, out[THREAD + 64] = c;
}""")
def load_matrices(launch, rng):
    out, x = np.zeros((3, 8, 8), np.int16), integers(rng, 0, 9999, 4, 8, 8, dtype=np.int16)
    launch(1, 32, out, x)
    assert_array_equal(out, [x[0, ::-1], x[1, ::-1], x[0, ::-1].T])


@family.kernel("""
KERNEL address_spaces(int *out, int which) {
  __shared__ int common;
  int own[4], *volatile pointer = THREAD == 0 ? out : THREAD == 1 ? &common : own + which;
  out[THREAD] = __isGlobal(pointer) + 2 * __isShared(pointer) + 4 * __isLocal(pointer);
}""")
def address_spaces(launch, rng):
    out = np.zeros(3, np.int32)
    launch(1, 3, out, 1)
    assert out.tolist() == [1, 2, 4]


@hopper.kernel("""
KERNEL store_matrix(uint4 *out, const unsigned *x) {
  __shared__ uint4 rows[8];
  unsigned to = __cvta_generic_to_shared(rows + THREAD % 8), elected;
  asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(to), "r"(x[THREAD]) : "memory");
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p;}" : "=r"(elected)::"memory");
  for (int row = 0; elected && row < 8; row++) out[row] = rows[row];
}""")
def store_matrix(launch, rng):
    out, x = integers(rng, 0, 9999, 2, 8, 8, dtype=np.int16)
    launch(1, 32, out, x)
    assert_array_equal(out, x.T)


@hopper.kernel("""
KERNEL vector_atomics(float4 *total, const float4 *x) { atomicAdd(total, x[THREAD]); }""")
def vector_atomics(launch, rng):
    total, x = np.zeros(4, np.float32), np.rint(normal(rng, 40, 4) * 9)
    launch(1, 40, total, x)
    assert_array_equal(total, x.sum(0))


@blackwell.kernel("""
KERNEL sectors_and_pairs(float *x, float scale) {
  float2 v[4];
  asm volatile("ld.global.v8.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8+32];"
               : "=f"(v[0].x), "=f"(v[0].y), "=f"(v[1].x), "=f"(v[1].y), "=f"(v[2].x), "=f"(v[2].y), "=f"(v[3].x),
                 "=f"(v[3].y) : "l"(x + THREAD * 16));
  v[0] = __ffma2_rn(v[0], make_float2(scale, scale), make_float2(v[1].y, v[1].x));
  v[2] = __fadd2_rn(v[2], v[1]);
  v[3] = __fmul2_rn(v[3], make_float2(2, 2));
  asm volatile("st.global.v8.f32 [%8], {%0, %1, %2, %3, %4, %5, %6, %7};" ::"f"(v[0].x), "f"(v[0].y), "f"(v[1].x),
               "f"(v[1].y), "f"(v[2].x), "f"(v[2].y), "f"(v[3].x), "f"(v[3].y), "l"(x + THREAD * 16));
}""")
def sectors_and_pairs(launch, rng):
    x = normal(rng, 32, 2, 4, 2)
    first, second, third, fourth = x[:, 1].transpose(1, 0, 2)
    expected = np.stack([first * 4 + second[:, ::-1], second, third + second, fourth * 2], 1)
    launch(1, 32, x, 4.0)
    assert_array_equal(x[:, 0], expected)
