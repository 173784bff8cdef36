/* Barriers that lie in shared memory. Compiled code builds their 64 bits and takes tokens apart by itself, so the
   layouts are the hardware's. Counts of arrivals are kept negated. */
#include "mbarrier.h"

enum { COUNT_LIMIT = 1 << 20, INSTRUCTION_BYTES = 16, FAILURES_BEFORE_BLOCKING = 256 };

typedef union {
    u64 bits;
    struct {
        u64 invalid : 1, expected : 20;
        i64 bytes : 21;
        u64 locked : 1, pending : 20, phase : 1;
    };
} Mbarrier;

/* The CLUSTER address of an op's first operand. */
static u32 named_mbarrier(Wave *wave, const Op *op, u32 lane) {
    u32 address = operand(wave, op, 0)[lane];
    if (op->space == CLUSTER) return address;
    if (rank_of(address) && rank_of(address) != wave->block->rank)
        fail(wave, lane, "an mbarrier of another block, in an instruction for the block's own");
    return own_address(wave, address);
}

/* Fresh shared memory has both of these bits set. */
static Mbarrier *initialized(Wave *wave, u32 lane, u32 mbarrier) {
    Mbarrier *state = (Mbarrier *)locate_mbarrier(wave, lane, mbarrier);
    if (state->invalid || state->locked) fail(wave, lane, "an mbarrier that is not initialized");
    return state;
}

/* Returns the state before. */
static u64 advance(Wave *wave, u32 lane, u32 mbarrier, u32 arrivals, i32 bytes, bool dropping) {
    Mbarrier *state = initialized(wave, lane, mbarrier), before = *state;
    if (arrivals > -(u32)state->pending % COUNT_LIMIT)
        fail(wave, lane, "more arrivals at an mbarrier than its phase expects");
    if (llabs((i64)state->bytes + bytes) >= COUNT_LIMIT)
        fail(wave, lane, "a megabyte or more of transactions at an mbarrier");
    state->bytes += bytes;
    state->pending += arrivals;
    if (dropping) state->expected += arrivals;
    if (!state->pending && !state->bytes && state->bits != before.bits) {
        state->pending = state->expected;
        state->phase ^= 1;
        complete_mbarrier_phase(wave, mbarrier);
    }
    return before.bits;
}

void complete_transaction(Wave *wave, u32 lane, u32 mbarrier, u32 bytes) {
    advance(wave, lane, mbarrier, 0, -bytes, false);
}

static void write_pair(const Wave *wave, const Op *op, const u32 *low, const u32 *high) {
    write_result(wave, op, 0, low);
    write_result(wave, op, 1, high);
}

OP(mbarrier_exchange, "2", "12") { /* (address, state), once for the wave */
    u32 lanes = guarded_lanes(wave, op);
    if (!lanes) return;
    u32 lane = first_lane(lanes);
    BIND(u64, state, 1)
    u64 *cell = locate_mbarrier(wave, lane, named_mbarrier(wave, op, lane));
    Row low, high;
    EACH_LANE low[lane] = *cell, high[lane] = *cell >> 32;
    *cell = state;
    write_pair(wave, op, low, high);
}

OP(mbarrier_invalidate, "", "1") {
    LANES_IN(guarded_lanes(wave, op))
        ((Mbarrier *)locate_mbarrier(wave, lane, named_mbarrier(wave, op, lane)))->invalid = true;
}

/* (address, arrivals, bytes to expect) gives each lane's token. With the immediate set, the arrivals also leave for
   good. */
OP(mbarrier_arrive, "2", "111") {
    Row low = {0}, high = {0};
    LANES_IN(guarded_lanes(wave, op)) {
        u32 mbarrier = named_mbarrier(wave, op, lane);
        initialized(wave, lane, mbarrier);
        release_to_mbarrier(wave, mbarrier);
        BIND(u32, arrivals, 1) BIND(i32, bytes, 2)
        u64 token = advance(wave, lane, mbarrier, arrivals, bytes, op->immediate);
        low[lane] = token, high[lane] = token >> 32;
    }
    write_pair(wave, op, low, high);
}

OP(mbarrier_follow_copies, "", "1") { /* the next phase to complete covers the wave's `cp.async` copies */
    LANES_IN(guarded_lanes(wave, op)) {
        u32 mbarrier = named_mbarrier(wave, op, lane);
        locate_mbarrier(wave, lane, mbarrier);
        release_copies_to_mbarrier(wave, mbarrier);
    }
}

/* Whether the next instruction has branched back to this one, or to a yield just before: a loop with no way out. */
static bool is_bare_loop(const Wave *wave, const Op *op) {
    const Program *program = wave->dispatch->program;
    const Op *start = op, *branch = op, *last = &program->ops[program->op_count - 1];
    while (!(start->flags & STARTS_INSTRUCTION)) start--;
    while (branch < last && !branch->link && branch[1].offset - (u32)op->offset <= INSTRUCTION_BYTES) branch++;
    const Op *target = &program->ops[branch->link];
    return branch->link && (target == start || (target == start - 1 && !target->results[0] && !target->operands[0]));
}

/* A test may only be a peek, so it does not block. But a wave that does nothing else is as good as blocked, once its
   yields have let its other lanes go, and saying so lets the scheduler find a deadlock. */
OP(mbarrier_test, "1", "11") { /* (address, a phase in the top bit) gives whether that phase is over */
    Row over = {0};
    const u32 *addresses = operand(wave, op, 0), *phases = operand(wave, op, 1);
    u32 previous = LANES;
    LANES_IN(guarded_lanes(wave, op)) {
        if (previous < LANES && addresses[lane] == addresses[previous] && phases[lane] == phases[previous]) {
            over[lane] = over[previous];
            continue;
        }
        u32 mbarrier = named_mbarrier(wave, op, lane);
        over[lane] = TRUTH(initialized(wave, lane, mbarrier)->phase != phases[lane] >> 31);
        if (over[lane]) acquire_from_mbarrier(wave, mbarrier);
        else stall(wave);
        previous = lane;
    }
    if (previous == LANES) return;
    u64 *failures = &wave->state[1];
    *failures = true_lanes(over) || !is_bare_loop(wave, op) ? 0 : *failures + 1;
    if (*failures > FAILURES_BEFORE_BLOCKING) stall_and_retry(wave);
    else write_result(wave, op, 0, over);
}

/* Ampere's has 2^30 less the expected count below, and 2^31 less the pending count above, which carries into the
   phase. Only the arrival is an instruction: the rest are plain stores, loads and additions. */
OP(mbarrier_arrive_on_ampere, "2", "1") {
    const u32 phase = 1u << 31, expected_origin = 1 << 30;
    Row low = {0}, high = {0};
    LANES_IN(guarded_lanes(wave, op)) {
        u32 mbarrier = named_mbarrier(wave, op, lane);
        locate_mbarrier(wave, lane, mbarrier);
        u64 *state = (u64 *)update_shared((Accessor){.wave = wave, .lane = lane}, CLUSTER, mbarrier, sizeof(u64));
        low[lane] = *state, high[lane] = *state >> 32;
        if (expected_origin - low[lane] >= COUNT_LIMIT) fail(wave, lane, "an mbarrier that is not initialized");
        u32 upper = high[lane] + 1;
        if (!(upper & ~phase)) upper |= (low[lane] + expected_origin) & ~phase;
        *state = GET_u64(low[lane], upper);
    }
    write_pair(wave, op, low, high);
}
