/* Bulk copies of a box of a tensor (TMA), which lies densely or swizzled in shared memory. Axis 0 is the innermost. */
#include "bulk.h"

enum { MAX_RANK = 5, MAP_ALIGNMENT = 64, BOX_ALIGNMENT = 128, GATHERED_ROWS = 4, NAN_FILL = 0x7FF7 };

/* As `tensormap.replace` writes it. Sizes, steps, the box and the rank are each one less than they mean. */
typedef struct {
    u64 address;
    u32 kind : 4, rank : 3, element : 4, interleave : 2, swizzle : 2, fills_with_nan : 1, rounds_to_tf32 : 1;
    u32 promotion : 2, atomicity : 2, hint : 1, unknown : 10;
    u32 strides[MAX_RANK - 1], stride_tops; /* in 16 bytes; each has four more bits in the tops */
    u32 sizes[MAX_RANK];
    uint16_t steps; /* three bits each */
    uint8_t unused, box[MAX_RANK], rest[68];
} TensorMap;
_Static_assert(sizeof(TensorMap) == 128, "a CUtensorMap");

typedef struct {
    TensorMap map;
    i32 corner[MAX_RANK]; /* or a column and four rows, when gathering */
    bool gathering;
    u32 row_bytes, row_count;
} Box;

/* The part of a row of the box that is inside the tensor. */
typedef struct {
    u64 address;
    u32 start, size;
} Span;

static u32 step(const TensorMap *map, u32 axis) { return (map->steps >> 3 * axis & 7) + 1; }
static u32 extent(const TensorMap *map, u32 axis) { return map->box[axis] / step(map, axis) + 1; }
static u32 row_bytes(const TensorMap *map) { return (map->box[0] + 1) * ELEMENT_BYTES[map->element]; }

static u64 stride(const TensorMap *map, u32 axis) {
    return GET_u64(map->strides[axis - 1], map->stride_tops >> 4 * (axis - 1) & 15) * BULK_GRANULE;
}

static const char *flaw_of(const TensorMap *map, u32 rank) {
    u32 swizzled_bytes = BULK_GRANULE << map->swizzle;
    if (map->kind || map->unknown) return "128 bytes that are not a tiled tensor map";
    if (map->rank + 1u != rank) return "a tensor map whose rank is not that of the instruction";
    if (map->element >= ELEMENT_TYPES) return "a tensor map of packed 4-bit or 6-bit elements, which the mock lacks";
    if (map->interleave) return "an interleaved tensor map, which the mock lacks";
    if (map->atomicity) return "a tensor map that swizzles more than 16 bytes together, which the mock lacks";
    if (map->address % BULK_GRANULE) return "a tensor map whose tensor's address is not a multiple of 16";
    if (row_bytes(map) % BULK_GRANULE) return "a tensor map whose box's rows are not a multiple of 16 bytes";
    if (map->swizzle && row_bytes(map) > swizzled_bytes) return "a tensor map whose box is wider than its swizzle";
    if (map->swizzle && row_bytes(map) < swizzled_bytes)
        return "a tensor map whose box is narrower than its swizzle, which the mock lacks";
    if (map->fills_with_nan && map->element < F16) return "a tensor map that fills integers with NaN";
    if (map->rounds_to_tf32 && map->element != F32 && map->element != F32_FLUSHED)
        return "a tensor map that rounds to tf32 what is not f32";
    return NULL;
}

/* The operands start with (the map's address, the corner, the shared address). The op's size is the tensor's rank. */
static Box read_box(Wave *wave, const Op *op, u32 lane) {
    BIND(u64, address, 0) BIND(u32, shared, 2)
    Range corner = operand_range(wave, op, 1);
    Box box = {.gathering = corner.count > op->size, .row_count = 1};
    if (address % MAP_ALIGNMENT) fail(wave, lane, "a tensor map whose own address is not a multiple of 64");
    if (shared % BOX_ALIGNMENT) fail(wave, lane, "a tensor copy whose shared address is not a multiple of 128");
    read_global((Accessor){.wave = wave, .lane = lane}, address, &box.map, sizeof box.map);
    const char *flaw = flaw_of(&box.map, op->size);
    if (flaw) fail(wave, lane, flaw);
    for (u32 axis = 0; axis < corner.count; axis++) box.corner[axis] = range_row(wave, corner, axis)[lane];
    if ((u32)box.corner[0] * ELEMENT_BYTES[box.map.element] % BULK_GRANULE)
        fail(wave, lane, "a tensor copy whose first coordinate is not at a multiple of 16 bytes");
    if (box.gathering && box.map.box[1]) fail(wave, lane, "a gather or scatter whose tensor map's box is not one row");

    u64 rows = box.gathering ? GATHERED_ROWS : 1;
    for (u32 axis = 1; axis <= box.map.rank; axis++) rows *= extent(&box.map, axis);
    box.row_bytes = row_bytes(&box.map);
    if (rows * box.row_bytes > wave->dispatch->launch.shared_bytes)
        fail(wave, lane, "a tensor map whose box is larger than the block's shared memory");
    box.row_count = rows;
    return box;
}

static Span locate_row(const Box *box, u32 number) {
    const TensorMap *map = &box->map;
    u64 address = map->address;
    for (u32 axis = 1, rest = number; axis <= map->rank; rest /= extent(map, axis++)) {
        i64 index = box->gathering ? box->corner[1 + number]
                                   : (i64)box->corner[axis] + rest % extent(map, axis) * step(map, axis);
        if (index < 0 || index > map->sizes[axis]) return (Span){0};
        address += index * stride(map, axis);
    }
    i64 left = box->corner[0], right = left + map->box[0], bytes = ELEMENT_BYTES[map->element];
    i64 first = left < 0 ? 0 : left, last = right < map->sizes[0] ? right : map->sizes[0];
    if (first > last) return (Span){0};
    return (Span){address + first * bytes, (first - left) * bytes, (last + 1 - first) * bytes};
}

/* Bits 7 and up of the shared address, not of the place in the box, flip bits 4 and up. It is its own inverse. */
static void swizzle_row(const Box *box, u32 shared, const uint8_t *from, uint8_t *to) {
    u32 flipped = (shared >> 7 & ((1 << box->map.swizzle) - 1)) * BULK_GRANULE;
    for (u32 byte = 0; byte < box->row_bytes; byte += BULK_GRANULE)
        memcpy(to + (byte ^ flipped), from + byte, BULK_GRANULE);
}

static void round_to_tf32(uint8_t *data, u32 size) {
    for (u32 byte = 0, bits; byte < size; byte += sizeof bits) {
        memcpy(&bits, data + byte, sizeof bits);
        if (isfinite(as_f32(bits))) bits = (bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFFu;
        memcpy(data + byte, &bits, sizeof bits);
    }
}

OP(tensor_load, "", "2*21") { /* (map, corner, (address, mbarrier), multicast) */
    u32 lane = issuing_lane(wave, op);
    if (lane == LANES) return;
    BIND(u64, destination, 2) BIND(u32, multicast, 3)
    Box box = read_box(wave, op, lane);
    Landing at = find_landing(wave, lane, destination, destination >> 32, multicast);
    uint16_t fill = box.map.fills_with_nan ? NAN_FILL : 0;
    uint8_t plain[MAX_PIECE_BYTES], swizzled[MAX_PIECE_BYTES];
    for (u32 number = 0; number < box.row_count; number++) {
        Span span = locate_row(&box, number);
        if (span.size < box.row_bytes)
            for (u32 byte = 0; byte < box.row_bytes; byte += sizeof fill) memcpy(plain + byte, &fill, sizeof fill);
        if (span.size) read_global((Accessor){.wave = wave, .lane = lane}, span.address, plain + span.start, span.size);
        if (box.map.rounds_to_tf32) round_to_tf32(plain + span.start, span.size);
        swizzle_row(&box, at.offset + number * box.row_bytes, plain, swizzled);
        land(at, number * box.row_bytes, swizzled, box.row_bytes, (Reduction){.operation = REPLACE});
    }
    announce(at, box.row_count * box.row_bytes);
}

OP(tensor_store, "", "2*1") { /* (map, corner, source), with the operation in the immediate */
    u32 lane = issuing_lane(wave, op);
    if (lane == LANES) return;
    BIND(u32, source, 2)
    Box box = read_box(wave, op, lane);
    for (u32 axis = 0; axis < MAX_RANK; axis++)
        if (box.corner[axis] < 0) fail(wave, lane, "a tensor store at a negative coordinate");
    Accessor by = {.wave = wave, .lane = lane, .completion = COPIES};
    const uint8_t *data = read_shared(by, SHARED, source, box.row_count * box.row_bytes);
    uint8_t plain[MAX_PIECE_BYTES];
    for (u32 number = 0; number < box.row_count; number++) {
        Span span = locate_row(&box, number);
        if (!span.size) continue;
        swizzle_row(&box, source + number * box.row_bytes, data + number * box.row_bytes, plain);
        send_to_global(by, span.address, plain, span.size, (Reduction){op->immediate, box.map.element});
    }
}
