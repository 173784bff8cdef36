/* The two ends of a bulk copy, for plain copies and for those through a tensor map. */
#pragma once

#include "mbarrier.h"

#pragma GCC visibility push(hidden)

/* Both are numbered as the hardware does: elements in a tensor map, operations in an instruction. */
typedef enum { U8, U16, U32, S32, U64, S64, F16, F32, F32_FLUSHED, F64, BF16, ELEMENT_TYPES } Element;
typedef enum { ADD, MIN, MAX, INCREMENT, DECREMENT, AND, OR, XOR, REPLACE } Operation;

enum { BULK_GRANULE = 16, MAX_PIECE_BYTES = 2048 };
static const uint8_t ELEMENT_BYTES[ELEMENT_TYPES] = {1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2};

typedef struct {
    Operation operation;
    Element element;
} Reduction;

/* The same offsets in the shared memory of each block of `ranks`. */
typedef struct {
    Wave *wave;
    u32 lane, ranks, offset, mbarrier;
} Landing;

/* Takes CLUSTER addresses. `multicast` is a mask of ranks, or all ones for just the block of the address. */
Landing find_landing(Wave *wave, u32 lane, u32 address, u32 mbarrier, u32 multicast);
void land(Landing at, u32 start, const uint8_t *data, u32 size, Reduction reduction);
void announce(Landing at, u32 bytes);
void send_to_global(Accessor by, u64 address, const uint8_t *data, u32 size, Reduction reduction);

#pragma GCC visibility pop

/* A bulk op runs once for the wave, on uniform operands. Returns the lane to blame, or LANES if it does not run. */
INLINE u32 issuing_lane(const Wave *wave, const Op *op) {
    u32 lanes = guarded_lanes(wave, op);
    return lanes ? first_lane(lanes) : LANES;
}
