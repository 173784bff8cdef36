/* Asynchronous copies and reductions of contiguous bytes. Each is done at once. Those into shared memory then tell an
   mbarrier; those into global memory belong to the wave's open group of copies. */
#include "bulk.h"

static bool is_defined(Reduction reduction) {
    enum { WORDS = 1 << U32 | 1 << S32 | 1 << U64, HALVES = 1 << F16 | 1 << BF16, BITS = WORDS | 1 << S64 };
    static const u32 elements[] = {
        [ADD] = WORDS | HALVES | 1 << F32 | 1 << F32_FLUSHED | 1 << F64,
        [MIN] = BITS | HALVES, [MAX] = BITS | HALVES,
        [INCREMENT] = 1 << U32, [DECREMENT] = 1 << U32,
        [AND] = BITS, [OR] = BITS, [XOR] = BITS,
    };
    return elements[reduction.operation] >> reduction.element & 1;
}

static f64 combine_floats(Operation operation, f64 old, f64 value) {
    return operation == ADD ? old + value : operation == MIN ? smaller(old, value) : larger(old, value);
}

static f32 flushed(f32 value) { return fpclassify(value) == FP_SUBNORMAL ? copysignf(0, value) : value; }

static u64 combine(Reduction reduction, u64 old, u64 value) {
    Operation operation = reduction.operation;
    bool less = old < value;
    switch (reduction.element) {
    case F16: return narrow_f16(combine_floats(operation, widen_f16(old), widen_f16(value)), NEAREST_EVEN);
    case BF16: return narrow_bf16(combine_floats(operation, as_f32(old << 16), as_f32(value << 16)), NEAREST_EVEN);
    case F32: return bits_f32(as_f32(old) + as_f32(value));
    case F32_FLUSHED: return bits_f32(flushed(flushed(as_f32(old)) + flushed(as_f32(value))));
    case F64: return bits_f64(as_f64(old) + as_f64(value));
    case S32: less = (i32)old < (i32)value; break;
    case S64: less = (i64)old < (i64)value; break;
    default: break;
    }
    switch (operation) {
    case ADD: return old + value;
    case MIN: return less ? old : value;
    case MAX: return less ? value : old;
    case INCREMENT: return less ? old + 1 : 0;
    case DECREMENT: return old == 0 || old > value ? value : old - 1;
    case AND: return old & value;
    case OR: return old | value;
    default: return old ^ value;
    }
}

/* The host and other machines' threads may share the memory, so this is atomic on the host too. */
#define UPDATE(type)                                                                                   \
    for (type old = __atomic_load_n((type *)cell, __ATOMIC_RELAXED);                                   \
         !__atomic_compare_exchange_n((type *)cell, &old, combine(reduction, old, value), true, __ATOMIC_SEQ_CST, \
                                      __ATOMIC_RELAXED);) {}

static void update(uint8_t *cell, const uint8_t *data, Reduction reduction) {
    u64 value = 0;
    memcpy(&value, data, ELEMENT_BYTES[reduction.element]);
    switch (ELEMENT_BYTES[reduction.element]) {
    case 2: UPDATE(uint16_t) break;
    case 4: UPDATE(u32) break;
    default: UPDATE(u64)
    }
}

static u32 reduced_bytes(Accessor by, Reduction reduction) {
    if (!is_defined(reduction)) fail(by.wave, by.lane, "a bulk reduction that is not defined for its type of element");
    return ELEMENT_BYTES[reduction.element];
}

void send_to_global(Accessor by, u64 address, const uint8_t *data, u32 size, Reduction reduction) {
    if (reduction.operation == REPLACE) {
        write_global(by, address, data, size);
        return;
    }
    for (u32 done = 0, step = reduced_bytes(by, reduction); done < size; done += step) {
        uint8_t *cell = update_global(by, address + done, step);
        if (cell) update(cell, data + done, reduction);
    }
}

Landing find_landing(Wave *wave, u32 lane, u32 address, u32 mbarrier, u32 multicast) {
    if (multicast == ~0u) {
        if (rank_of(address) != rank_of(mbarrier))
            fail(wave, lane, "an asynchronous copy into one block that tells an mbarrier of another");
        locate_mbarrier(wave, lane, mbarrier); /* so the rank is one of the cluster's */
        multicast = 1 << rank_of(address);
    }
    return (Landing){wave, lane, multicast, shared_offset(address), shared_offset(mbarrier)};
}

#define RANKS_IN(mask) for (u32 rank = 0; (mask) >> rank; rank++) if ((mask) >> rank & 1)

void land(Landing at, u32 start, const uint8_t *data, u32 size, Reduction reduction) {
    RANKS_IN(at.ranks) {
        Accessor by = {at.wave, at.lane, ON_MBARRIER, rank << RANK_SHIFT | at.mbarrier};
        u32 address = (rank << RANK_SHIFT | at.offset) + start;
        if (reduction.operation == REPLACE) write_shared(by, CLUSTER, address, data, size);
        else
            for (u32 done = 0, step = reduced_bytes(by, reduction); done < size; done += step)
                update(update_shared(by, CLUSTER, address + done, step), data + done, reduction);
    }
}

void announce(Landing at, u32 bytes) {
    RANKS_IN(at.ranks) complete_transaction(at.wave, at.lane, rank << RANK_SHIFT | at.mbarrier, bytes);
}

/* The immediate has the element above the operation. */
static Reduction reduction_of(const Op *op) { return (Reduction){op->immediate & 15, op->immediate >> 4}; }

static void check_alignment(Wave *wave, u32 lane, u64 source, u64 destination) {
    if ((source | destination) % BULK_GRANULE) fail(wave, lane, "a bulk copy whose address is not a multiple of 16");
}

OP(bulk_copy_to_shared, "", "2211") { /* ((address, mbarrier), source, bytes, multicast), from the op's space */
    u32 lane = issuing_lane(wave, op);
    if (lane == LANES) return;
    BIND(u64, destination, 0) BIND(u64, source, 1) BIND(u32, size, 2) BIND(u32, multicast, 3)
    check_alignment(wave, lane, source, destination);
    Landing at = find_landing(wave, lane, destination, destination >> 32, multicast);
    Accessor by = {.wave = wave, .lane = lane};
    uint8_t piece[MAX_PIECE_BYTES];
    for (u32 done = 0; done < size; done += sizeof piece) {
        u32 count = size - done < sizeof piece ? size - done : sizeof piece;
        if (op->space == GLOBAL) read_global(by, source + done, piece, count);
        else memcpy(piece, read_shared(by, SHARED, source + done, count), count);
        land(at, done, piece, count, reduction_of(op));
    }
    announce(at, size);
}

OP(bulk_copy_to_global, "", "2111") { /* (address, source, bytes, a mask of the bytes to write in every 16) */
    u32 lane = issuing_lane(wave, op);
    if (lane == LANES) return;
    BIND(u64, destination, 0) BIND(u32, source, 1) BIND(u32, size, 2) BIND(u32, mask, 3)
    check_alignment(wave, lane, source, destination);
    if (!size) return;
    Accessor by = {.wave = wave, .lane = lane, .completion = COPIES};
    const uint8_t *data = read_shared(by, SHARED, source, size);
    if (mask == 0xFFFF) send_to_global(by, destination, data, size, reduction_of(op));
    else
        for (u32 byte = 0; byte < size; byte++)
            if (mask >> byte % BULK_GRANULE & 1) write_global(by, destination + byte, data + byte, 1);
}

OP(store_asynchronously, "", "24") { /* ((address, mbarrier), value), in each lane */
    LANES_IN(guarded_lanes(wave, op)) {
        BIND(u64, destination, 0)
        u32 words[4];
        for (u32 word = 0; word < 4; word++) words[word] = row(wave, op->operands[2 + word])[lane];
        if (destination % op->size) fail(wave, lane, "an asynchronous store whose size does not divide its address");
        Landing at = find_landing(wave, lane, destination, destination >> 32, ~0u);
        land(at, 0, (const uint8_t *)words, op->size, reduction_of(op));
        announce(at, op->size);
    }
}

OP(clear_shared, "", "11") { /* (address, how many 8 bytes) */
    static const uint8_t zeros[8];
    u32 lane = issuing_lane(wave, op);
    if (lane == LANES) return;
    BIND(u32, address, 0) BIND(u32, count, 1)
    if (address % sizeof zeros) fail(wave, lane, "a bulk store whose address is not a multiple of 8");
    for (; count--; address += sizeof zeros)
        write_shared((Accessor){.wave = wave, .lane = lane}, SHARED, address, zeros, sizeof zeros);
}
