/* The interpreter's state, and the macros that define micro-ops. `builder.py` describes the machine model. */
#pragma once

#include <math.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

#pragma GCC visibility push(hidden)

enum { LANES = 32, MAX_WAVES = MAX_THREADS / LANES, BARRIERS = 16, MAX_RESIDENT_BLOCKS = 256 };
enum { FRESH_BYTE = 0xCD }; /* fills new registers, shared and local memory */

typedef uint32_t u32;
typedef int32_t i32;
typedef uint64_t u64;
typedef int64_t i64;
typedef float f32;
typedef double f64;
typedef u32 Row[LANES];

typedef struct {
    i64 offset;
    u32 index;
} Label;

struct Program {
    Op *ops;
    Row *constants;
    Label *labels;
    u32 op_count, constant_count, label_count, row_count;
};

typedef struct Block Block;

typedef struct {
    Row *rows[2]; /* registers, constants */
    u32 next;     /* the op that the active lanes run next */
    bool paused;
    u32 alive, active, converging, at_barrier, had_turn; /* lane masks */
    u32 resume[LANES];                                   /* where each lane that is not active goes on */
    u32 index, yields, fresh_rows;
    i32 barrier;           /* the one that the whole wave waits at, or -1 */
    u32 votes, voters;     /* this wave's on arrival at a barrier; the whole block's after it */
    uint8_t *local;
    size_t local_capacity;
    bool local_in_use;
    Block *block;
    Dispatch *dispatch;
} Wave;

typedef struct {
    u32 arrived, expected, votes, voters; /* `arrived` and `expected` count waves; 0 expects all that are alive */
} Barrier;

struct Block {
    u32 index[3], waves_alive, turn;
    Barrier barriers[BARRIERS];
    uint8_t *shared;
    size_t shared_capacity;
    Wave waves[MAX_WAVES];
};

enum { CHUNK_BYTES = 4096, RECENT_CHUNKS = 256, KIND_SHIFT = 60 };

/* One bit for each byte of an aligned piece of address space, for one kind of access. */
typedef struct {
    u64 key;
    u64 bits[CHUNK_BYTES / 64];
} Chunk;

typedef struct {
    Chunk *chunks;
    u32 *slots; /* an open hash table of chunk numbers plus one */
    u32 count, capacity;
    u32 recent[RECENT_CHUNKS]; /* guesses at chunk numbers, by address */
    i64 *ranges;
    size_t range_capacity;
} Footprint;

struct Dispatch {
    Launch launch;
    const PageTable *pages;
    Program *program;
    u32 thread_count, wave_count;
    u32 thread_indices[MAX_THREADS]; /* x, y and z in ten bits each */
    u32 next_block[3];
    bool all_started, backing_checked;
    Block *blocks[MAX_RESIDENT_BLOCKS];
    u32 resident, turn;
    i64 slice, clock;
    Mapping recent[4];
    u32 recent_turn;
    Footprint footprint;
    Stop stop;
    jmp_buf escape;
};

typedef void OpFunction(Wave *wave, const Op *op);

void define_op(const char *name, const char *results, const char *operands, OpFunction *function);
/* Abandons the run at the current op, which runs again if the dispatch is resumed. */
_Noreturn void stop_wave(Wave *wave, Status status, u64 address, u32 lane);
void choose_lanes(Wave *wave);
void end_turn(Wave *wave);
bool footprint_mark_slowly(Footprint *footprint, Access access, u64 start, u64 end);
void footprint_clear(Footprint *footprint);
void footprint_free(Footprint *footprint);

/* Halves and bfloat16s lie in the low 16 bits. */
f32 widen_f16(u32 bits);
u32 narrow_f16(f64 value, Rounding rounding);
u32 narrow_bf16(f64 value, Rounding rounding);

#pragma GCC visibility pop

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define VECTORIZED
#endif
#define INLINE static inline __attribute__((always_inline))

INLINE bool footprint_mark(Footprint *footprint, Access access, u64 start, u64 end) {
    u32 guess = footprint->recent[start / CHUNK_BYTES % RECENT_CHUNKS];
    if (start / 64 != (end - 1) / 64 || guess >= footprint->count ||
        footprint->chunks[guess].key != ((u64)access << KIND_SHIFT | start / CHUNK_BYTES))
        return footprint_mark_slowly(footprint, access, start, end);
    footprint->chunks[guess].bits[start % CHUNK_BYTES / 64] |= ~0ull >> (64 - (end - start)) << start % 64;
    return true;
}

#define EACH_LANE for (u32 lane = 0; lane < LANES; lane++)
/* Without this a loop of 32 is unrolled before the vectorizer sees it. */
#define ALL_LANES _Pragma("GCC unroll 4") EACH_LANE
#define LANES_IN(mask) \
    for (u32 rest_ = (mask), lane; rest_ && (lane = __builtin_ctz(rest_), true); rest_ &= rest_ - 1)

static const Row LANE_BIT = {1u << 0,  1u << 1,  1u << 2,  1u << 3,  1u << 4,  1u << 5,  1u << 6,  1u << 7,
                             1u << 8,  1u << 9,  1u << 10, 1u << 11, 1u << 12, 1u << 13, 1u << 14, 1u << 15,
                             1u << 16, 1u << 17, 1u << 18, 1u << 19, 1u << 20, 1u << 21, 1u << 22, 1u << 23,
                             1u << 24, 1u << 25, 1u << 26, 1u << 27, 1u << 28, 1u << 29, 1u << 30, 1u << 31};

INLINE u32 *row(const Wave *wave, u32 index) { return wave->rows[index / CONSTANT_ROW][index % CONSTANT_ROW]; }
INLINE const u32 *operand(const Wave *wave, const Op *op, u32 number) { return row(wave, op->operands[2 * number]); }

INLINE u32 true_lanes(const u32 *condition) {
    u32 mask = 0;
    ALL_LANES mask |= condition[lane] & LANE_BIT[lane];
    return mask;
}

INLINE void write_result(const Wave *wave, const Op *op, u32 number, const u32 *restrict values) {
    u32 *result = wave->rows[0][op->results[number]];
    if (op->guard == CONSTANT_ROW) { /* the first constant is all ones */
        ALL_LANES result[lane] = values[lane];
        return;
    }
    const u32 *guard = row(wave, op->guard);
    Row merged;
    ALL_LANES {
        u32 keep = guard[lane] & LANE_BIT[lane] ? 0 : ~0u;
        merged[lane] = (result[lane] & keep) | (values[lane] & ~keep);
    }
    ALL_LANES result[lane] = merged[lane];
}

INLINE f32 as_f32(u32 bits) { return (union { u32 bits; f32 value; }){bits}.value; }
INLINE f64 as_f64(u64 bits) { return (union { u64 bits; f64 value; }){bits}.value; }
INLINE u32 bits_f32(f32 value) { return (union { f32 value; u32 bits; }){value}.bits; }
INLINE u64 bits_f64(f64 value) { return (union { f64 value; u64 bits; }){value}.bits; }

#define ROWS_u32 "1"
#define ROWS_i32 "1"
#define ROWS_f32 "1"
#define ROWS_u64 "2"
#define ROWS_i64 "2"
#define ROWS_f64 "2"
#define GET_u32(low, high) (low)
#define GET_i32(low, high) (i32)(low)
#define GET_f32(low, high) as_f32(low)
#define GET_u64(low, high) ((u64)(high) << 32 | (low))
#define GET_i64(low, high) (i64) GET_u64(low, high)
#define GET_f64(low, high) as_f64(GET_u64(low, high))
#define BITS_u32(value) (u32)(value)
#define BITS_i32(value) (u32)(i32)(value)
#define BITS_f32(value) bits_f32(value)
#define BITS_u64(value) (u64)(value)
#define BITS_i64(value) (u64)(i64)(value)
#define BITS_f64(value) bits_f64(value)

/* Defines a micro-op and makes it known to Python. The body follows, and sees `wave` and `op`. */
#define OP(name, results, operands)                                     \
    static OpFunction op_##name;                                        \
    __attribute__((constructor)) static void define_##name##_op(void) { \
        define_op(#name, results, operands, op_##name);                 \
    }                                                                   \
    VECTORIZED static void op_##name(Wave *wave, __attribute__((unused)) const Op *op)

#define BIND(type, name, number)                                    \
    type name = GET_##type(row(wave, op->operands[2 * number])[lane], \
                           row(wave, op->operands[2 * number + 1])[lane]);

#define LANE_OP(name, result, operands, bindings, expression) \
    OP(name, ROWS_##result, operands) {                       \
        Row low, high;                                        \
        ALL_LANES {                                           \
            bindings u64 bits = BITS_##result(expression);    \
            low[lane] = (u32)bits;                            \
            high[lane] = (u32)(bits >> 32);                   \
        }                                                     \
        write_result(wave, op, 0, low);                       \
        if (sizeof(result) == 8) write_result(wave, op, 1, high); \
    }

/* Ops whose lanes are independent. The expression sees the operands `a` to `d`, and `lane`, `wave` and `op`. */
#define OP0(name, result, expression) LANE_OP(name, result, "", , expression)
#define OP1(name, result, A, expression) LANE_OP(name, result, ROWS_##A, BIND(A, a, 0), expression)
#define OP2(name, result, A, B, expression) \
    LANE_OP(name, result, ROWS_##A ROWS_##B, BIND(A, a, 0) BIND(B, b, 1), expression)
#define OP3(name, result, A, B, C, expression) \
    LANE_OP(name, result, ROWS_##A ROWS_##B ROWS_##C, BIND(A, a, 0) BIND(B, b, 1) BIND(C, c, 2), expression)
#define OP4(name, result, A, B, C, D, expression)                 \
    LANE_OP(name, result, ROWS_##A ROWS_##B ROWS_##C ROWS_##D, \
            BIND(A, a, 0) BIND(B, b, 1) BIND(C, c, 2) BIND(D, d, 3), expression)

#define TRUTH(condition) ((condition) ? ~0u : 0u)

/* An op on `a` and `b` that gives the pair (`value`, the condition that the top bit of `flag` is set). */
#define FLAGGED_OP(name, operands, more_bindings, expression, flag) \
    OP(name, "2", operands) {                                       \
        Row values, flags;                                          \
        ALL_LANES {                                                 \
            BIND(u32, a, 0) BIND(u32, b, 1) more_bindings;          \
            u32 value = values[lane] = expression;                  \
            flags[lane] = (i32)(flag) >> 31;                        \
        }                                                           \
        write_result(wave, op, 0, values);                          \
        write_result(wave, op, 1, flags);                           \
    }

/* The immediate of a comparison has a bit for each relation that makes it true: less, equal, greater, unordered. */
#define RELATED(a, b)                                                                                   \
    TRUTH((u32)op->immediate & ((u32)((a) < (b)) | (u32)((a) == (b)) << 1 | (u32)((a) > (b)) << 2))

/* A NaN loses to a number, and -0 is less than +0. */
INLINE f64 smaller(f64 a, f64 b) { return a < b || b != b || (a == b && bits_f64(a) >> 63) ? a : b; }
INLINE f64 larger(f64 a, f64 b) { return a > b || b != b || (a == b && bits_f64(b) >> 63) ? a : b; }
