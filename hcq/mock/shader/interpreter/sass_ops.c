/* Micro-ops that only NVIDIA's instructions need. */
#include "interpreter.h"

/* Arithmetic gives one NaN, whatever went in. For 16-bit formats the immediate is the bits of infinity. */
INLINE u32 canonical(f32 value) { return value == value ? bits_f32(value) : 0x7FFFFFFF; }
OP1(sass_canonical, u32, f32, canonical(a))
OP2(sass_add, u32, f32, f32, canonical(a + b))
OP2(sass_multiply, u32, f32, f32, canonical(a * b))
OP3(sass_fma, u32, f32, f32, f32, canonical(fmaf(a, b, c)))
OP1(sass_canonical_half, u32, u32, (a & 0x7FFF) > (u32)op->immediate ? 0x7FFF : a)
OP1(sass_flush_half, u32, u32, a & (u32)op->immediate ? a : a & 0x8000)
OP1(sass_flush_upper, u32, u32, a & 0x7FF00000 ? a : a & 0x80000000) /* the upper word of a double */

/* Whether a quotient needs the compiler's slow path. That is right for all operands, so erring towards it is safe. */
INLINE bool is_moderate(u32 bits) { return (bits >> 23 & 0xFF) - (127 - 48) <= 2 * 48; }
OP2(sass_hard_to_divide, u32, u32, u32, TRUTH(!is_moderate(a) || !is_moderate(b)))

/* To the formats of `minifloat_to_f32`, saturating. A NaN sets all bits but the sign. */
static u32 to_minifloat(f32 value, u32 format, Rounding rounding) {
    i32 fraction_bits = format & 15, width = format / 16 + fraction_bits, least = 2 - (1 << (format / 16 - 1));
    u32 ones = (1 << width) - 1, largest = format == 0x52 ? 0x7B : format == 0x43 ? 0x7E : ones;
    if (isnan(value)) return ones;
    f32 magnitude = fminf(fabsf(value), 0x1p16f);
    i32 exponent = magnitude < ldexpf(1, least) ? least : ilogbf(magnitude);
    f32 scaled = ldexpf(magnitude, fraction_bits - exponent);
    u32 bits = ((exponent - least) << fraction_bits) + (u32)(rounding ? scaled : rintf(scaled));
    return bits_f32(value) >> 31 << width | (bits < largest ? bits : largest);
}
OP1(sass_to_minifloat, u32, f32, to_minifloat(a, op->immediate, op->rounding))

/* E8M0 is a power of two from 2^-127 on, or a NaN. The immediate says whether it saturates. */
static u32 to_power(u32 magnitude, Rounding rounding, bool saturates) {
    if (magnitude > 0x7F800000) return 0xFF;
    u32 power = (magnitude + (rounding == UP && magnitude > 0x400000 ? 0x7FFFFF : 0)) >> 23;
    return saturates && power == 0xFF ? 0xFE : power;
}
OP1(sass_to_e8m0, u32, u32, to_power(a & 0x7FFFFFFF, op->rounding, op->immediate))
OP1(sass_e8m0_to_bf16, u32, u32, a == 0xFF ? 0x7FFF : a ? a << 7 : 0x40)
OP1(sass_to_tf32, u32, u32, (isnan(as_f32(a)) ? 0x7FFFFFFF : op->rounding ? a : a + 0xFFF + (a >> 13 & 1)) & ~0x1FFFu)

/* Counts do not wrap. */
OP2(sass_shift_left, u64, u64, u32, b < 64 ? a << b : 0)
OP2(sass_u64_shift_right, u64, u64, u32, b < 64 ? a >> b : 0)
OP2(sass_i64_shift_right, i64, i64, u32, a >> (b < 64 ? b : 63))
OP1(sass_saturate_i32, i32, i64, a > INT32_MAX ? INT32_MAX : a < INT32_MIN ? INT32_MIN : a)

/* A nibble of the selector picks one of eight bytes or, with its top bit, that byte's sign. */
INLINE u32 pick_byte(u64 bytes, u32 selector, u32 place) {
    u32 nibble = selector >> 4 * place, byte = bytes >> 8 * (nibble & 7) & 0xFF;
    return (nibble & 8 ? (byte >> 7) * 0xFF : byte) << 8 * place;
}
OP2(sass_permute, u32, u64, u32, pick_byte(a, b, 0) | pick_byte(a, b, 1) | pick_byte(a, b, 2) | pick_byte(a, b, 3))

/* Gives (the lane to read, whether the one asked for is in bounds). `bounds` has a clamp, and a segment mask above. */
INLINE u64 shuffle_source(i32 lane, i32 distance, u32 bounds, u32 mode) {
    enum { INDEX, UPWARD, DOWNWARD, BUTTERFLY };
    i32 segment = bounds >> 8 & 31, first = lane & segment, limit = first | (bounds & 31 & ~segment);
    i32 source = mode == INDEX      ? first | (distance & ~segment)
                 : mode == UPWARD   ? lane - distance
                 : mode == DOWNWARD ? lane + distance
                                    : lane ^ distance;
    return (mode == UPWARD ? source >= limit : source <= limit) ? GET_u64(source & 31, ~0u) : (u64)lane;
}
OP2(sass_shuffle_source, u64, u32, u32, shuffle_source(lane, a & 31, b, op->immediate))

INLINE void write_uniform(const Wave *wave, const Op *op, u32 value) {
    Row result;
    ALL_LANES result[lane] = value;
    write_result(wave, op, 0, result);
}

OP(sass_any, "1", "1") { write_uniform(wave, op, TRUTH(true_lanes(operand(wave, op, 0)))); }

/* (value, the lanes that take part) */
#define REDUCTION(name, type, identity, expression)      \
    OP(sass_reduce_##name, "1", "11") {                  \
        type total = identity;                           \
        LANES_IN(true_lanes(operand(wave, op, 1))) {     \
            type value = operand(wave, op, 0)[lane];     \
            total = expression;                          \
        }                                                \
        write_uniform(wave, op, total);                  \
    }

REDUCTION(and, u32, UINT32_MAX, total & value)
REDUCTION(or, u32, 0, total | value)
REDUCTION(xor, u32, 0, total ^ value)
REDUCTION(sum, u32, 0, total + value)
REDUCTION(min, u32, UINT32_MAX, value < total ? value : total)
REDUCTION(max, u32, 0, value > total ? value : total)
REDUCTION(signed_min, i32, INT32_MAX, value < total ? value : total)
REDUCTION(signed_max, i32, INT32_MIN, value > total ? value : total)
REDUCTION(float_min, u32, UINT32_MAX, bits_f32(smaller(as_f32(total), as_f32(value))))
REDUCTION(float_max, u32, UINT32_MAX, bits_f32(larger(as_f32(total), as_f32(value))))

static u32 lanes_holding(const Wave *wave, const Op *op, u64 wanted) {
    u32 mask = 0;
    EACH_LANE {
        BIND(u64, value, 0)
        mask |= (u32)(value == wanted) << lane;
    }
    return mask;
}
OP2(sass_match, u32, u64, u32, lanes_holding(wave, op, a) & b)

INLINE bool within(Region window, u64 address) { return address - window.start < window.size; }
INLINE bool lies_in(const Wave *wave, u64 address, Space space) {
    const Launch *launch = &wave->dispatch->launch;
    if (!within(launch->shared_window, address)) return space == (within(launch->local_window, address) ? LOCAL : GLOBAL);
    u32 rank = (address - launch->shared_window.start) >> RANK_SHIFT;
    return space == CLUSTER || (space == SHARED && rank == wave->block->rank);
}
OP1(sass_lies_in, u32, u64, TRUTH(lies_in(wave, a, op->immediate)))
OP0(sass_shared_bytes, u32, wave->dispatch->launch.shared_bytes)
OP0(sass_local_origin, u32, wave->dispatch->launch.local_origin)
OP0(sass_alive, u32, wave->alive)

/* Follows a `converge`. The first active lane goes on with those of its mask; the rest try again later. With the
   immediate set, that includes lanes of the mask that were released at other places in the code. */
OP(sass_run_together, "", "1") {
    u32 first = __builtin_ctz(wave->active);
    u32 available = op->immediate ? wave->alive & ~wave->converging & ~wave->at_barrier : wave->active;
    u32 group = (operand(wave, op, 0)[first] & available) | 1u << first;
    LANES_IN(wave->active & ~group) wave->resume[lane] = wave->next - 1;
    wave->active = group;
    EACH_LANE wave->rows[0][0][lane] = group;
}
