/* Micro-ops on floating-point numbers. The host's rounding mode is the op's while it runs. */
#include "interpreter.h"

f32 widen_f16(u32 bits) {
    u32 sign = (bits & 0x8000) << 16, magnitude = (bits & 0x7FFF) << 13;
    return as_f32(sign | ((bits & 0x7C00) == 0x7C00 ? magnitude | 0x7F800000 : bits_f32(as_f32(magnitude) * 0x1p112f)));
}

/* Rounds once, to a 16-bit format with the given number of fraction bits. */
INLINE u32 narrow(f64 value, Rounding rounding, i32 fraction_bits) {
    u64 bits = bits_f64(value);
    u32 sign = bits >> 63 << 15, infinity = 0x7FFF >> fraction_bits << fraction_bits;
    if (isnan(value)) return sign | infinity | 1u << (fraction_bits - 1);
    if (isinf(value)) return sign | infinity;
    if (value == 0) return sign;
    i32 exponent = (i32)(bits >> 52 & 0x7FF) - 1023 + (i32)(infinity >> fraction_bits >> 1);
    i32 dropped = 52 - fraction_bits + (exponent < 1 ? 1 - exponent : 0);
    if (dropped > 60) dropped = 60;
    u64 significand = (bits & ((1ull << 52) - 1)) | 1ull << 52;
    u64 kept = significand >> dropped, rest = significand - (kept << dropped), half = 1ull << (dropped - 1);
    bool outward = rounding == (sign ? DOWN : UP);
    kept += rounding == NEAREST_EVEN ? rest + (kept & 1) > half : outward && rest;
    kept += exponent < 1 ? 0 : (u64)(exponent - 1) << fraction_bits;
    if (kept >= infinity) kept = rounding == NEAREST_EVEN || outward ? infinity : infinity - 1;
    return sign | (u32)kept;
}

u32 narrow_f16(f64 value, Rounding rounding) { return narrow(value, rounding, 10); }
u32 narrow_bf16(f64 value, Rounding rounding) { return narrow(value, rounding, 7); }

/* A sum whose last bit is set if it is inexact, so that narrowing it does not round twice. */
static f64 sticky_sum(f64 a, f64 b) {
    f64 sum = a + b, part = sum - a, error = (a - (sum - part)) + (b - part);
    if (!isfinite(sum) || error == 0 || bits_f64(sum) & 1) return sum;
    return as_f64(bits_f64(sum) + ((error < 0) == (sum < 0) ? 1 : -1));
}

#define FLOAT_OPS(T, suffix)                                                                       \
    OP2(T##_add, T, T, T, a + b)                                                                   \
    OP2(T##_subtract, T, T, T, a - b)                                                              \
    OP2(T##_multiply, T, T, T, a * b)                                                              \
    OP2(T##_divide, T, T, T, a / b)                                                                \
    OP3(T##_fma, T, T, T, T, fma##suffix(a, b, c))                                                 \
    OP2(T##_min, T, T, T, smaller(a, b))                                                           \
    OP2(T##_max, T, T, T, larger(a, b))                                                            \
    OP2(T##_compare, u32, T, T, RELATED(a, b) | TRUTH(((u32)op->immediate >> 3) & ((a != a) | (b != b)))) \
    OP1(T##_saturate, T, T, a > 0 ? (a < 1 ? a : 1) : 0)                                           \
    OP1(T##_round, T, T, whole(a, op->rounding))                                                   \
    OP1(T##_sqrt, T, T, sqrt##suffix(a))                                                           \
    OP1(T##_rsqrt, T, T, 1 / sqrt(a))                                                              \
    OP2(T##_ldexp, T, T, i32, ldexp##suffix(a, b))                                                 \
    OP1(i32_to_##T, T, i32, (T)a)                                                                  \
    OP1(u32_to_##T, T, u32, a ? (T)(i64)a : 0)                                                     \
    OP1(i64_to_##T, T, i64, (T)a)                                                                  \
    OP1(u64_to_##T, T, u64, a ? (T)a : 0)                                                          \
    /* These truncate and saturate, and turn a NaN into 0. */                                      \
    OP1(T##_to_i32, i32, T, a >= 0x1p31 ? INT32_MAX : a <= -0x1p31 ? INT32_MIN : a == a ? (i32)a : 0) \
    OP1(T##_to_u32, u32, T, a >= 0x1p32 ? UINT32_MAX : a > 0 ? (u32)a : 0)                         \
    OP1(T##_to_i64, i64, T, a >= 0x1p63 ? INT64_MAX : a <= -0x1p63 ? INT64_MIN : a == a ? (i64)a : 0) \
    OP1(T##_to_u64, u64, T, a >= 0x1p64 ? UINT64_MAX : a > 0 ? (u64)a : 0)

/* Compilers expand rint() in ways that hold only when rounding to nearest. */
INLINE f64 whole(f64 value, Rounding rounding) {
    if (rounding == NEAREST_EVEN) return rint(value);
    return copysign(rounding == DOWN ? floor(value) : rounding == UP ? ceil(value) : trunc(value), value);
}

FLOAT_OPS(f32, f)
FLOAT_OPS(f64, )

OP1(f32_flush, u32, u32, a & 0x7F800000 ? a : a & 0x80000000) /* denormals become zeros */
OP1(f32_exp2, f32, f32, exp2f(a))
OP1(f32_log2, f32, f32, log2f(a))
OP1(f32_tanh, f32, f32, tanhf(a))

/* Angles count whole turns. Folding them into a quarter turn first keeps the zeros exact. */
static f64 sine_of_turns(f64 turns) {
    f64 angle = turns == 0 ? turns : turns - rint(turns);
    return sin(6.283185307179586 * (fabs(angle) > 0.25 ? copysign(0.5, angle) - angle : angle));
}
OP1(f32_sin_turns, f32, f32, sine_of_turns(a))
OP1(f32_cos_turns, f32, f32, sine_of_turns(0.25 - fabs((f64)a - rint(a))))

OP1(f32_to_f64, f64, f32, a)
OP1(f64_to_f32, f32, f64, a)
OP1(f16_to_f32, f32, u32, widen_f16(a))
OP1(bf16_to_f32, u32, u32, a << 16)
OP1(f32_to_f16, u32, f32, narrow_f16(a, op->rounding))
OP1(f64_to_f16, u32, f64, narrow_f16(a, op->rounding))
OP1(f32_to_bf16, u32, f32, narrow_bf16(a, op->rounding))
OP1(f64_to_bf16, u32, f64, narrow_bf16(a, op->rounding))

/* Floats of up to 8 bits. The immediate's two hex digits count the bits of exponent and of fraction. Only E5M2 has
   infinities, and E4M3 a NaN as well. */
static f32 widen_minifloat(u32 bits, u32 format) {
    i32 fraction_bits = format & 15, width = format / 16 + fraction_bits, bias = (1 << (format / 16 - 1)) - 1;
    if (format == 0x52) return widen_f16(bits << 8);
    if (format == 0x43 && (bits & 0x7F) == 0x7F) return NAN;
    u32 half = (bits >> width & 1) << 15 | bits % (1 << width) << (10 - fraction_bits);
    return widen_f16(half) * (1 << (15 - bias));
}
OP1(minifloat_to_f32, f32, u32, widen_minifloat(a, op->immediate))

/* Fused multiply-adds of floats that round once, to nearest, to 16 bits. */
OP3(f32_fma_to_f16, u32, f32, f32, f32, narrow_f16(sticky_sum((f64)a * b, c), NEAREST_EVEN))
OP3(f32_fma_to_bf16, u32, f32, f32, f32, narrow_bf16(sticky_sum((f64)a * b, c), NEAREST_EVEN))
