/* The latest accesses to each word of shared memory, against which the next one is checked. */
#include "sanitizer.h"

enum { WHOLE_WORD = 0xF, LEAST_LISTED = 64, MOST_LISTED = 1 << 14 };

static Cell *use_cells(Dispatch *dispatch, Shadow *shadow, u32 first, u32 end) {
    if (!shadow->end) {
        u32 words = (dispatch->launch.shared_bytes + 3) / 4;
        if (words > shadow->capacity) {
            free(shadow->cells);
            shadow->cells = NULL, shadow->capacity = 0;
            shadow->cells = allocated(dispatch, calloc(words, sizeof(Cell)));
            shadow->capacity = words;
        }
        shadow->first = first;
    }
    if (first < shadow->first) shadow->first = first;
    if (end > shadow->end) shadow->end = end;
    return shadow->cells;
}

typedef struct {
    Accessor by;
    Access access;
    const Block *owner;
} Sighting;

static Completion completion_of(const Wave *wave, Stamp stamp) {
    return wave_of_agent(wave, stamp.agent) ? stamp.agent % WAVE_AGENTS : ON_MBARRIER;
}

static void report(const Sighting *sighting, u32 word, Stamp own, Stamp earlier, Access earlier_access) {
    Wave *wave = sighting->by.wave;
    Completion completion = completion_of(wave, earlier);
    if (completion == AT_ONCE && !(wave->dispatch->checks & CHECK_SHARED_RACES)) return;
    Stamp read = earlier_access == READ ? earlier : own;
    if (completion == AT_ONCE && !read.atomic && use_of(wave->dispatch->program, read.op) == SELECTED) return;
    Stop *stop = &wave->dispatch->stop;
    stop->access = sighting->access;
    stop->earlier.offset = wave->dispatch->program->ops[earlier.op].offset;
    stop->earlier.access = earlier.atomic && earlier_access == WRITE ? ATOMIC : earlier_access;
    stop->earlier.completion = completion;
    const Wave *other = wave_of_agent(wave, earlier.agent);
    if (other) {
        stop->earlier.wave = other->index;
        memcpy(stop->earlier.block, other->block->index, sizeof stop->earlier.block);
    }
    u32 address = sighting->owner->rank << RANK_SHIFT | (4 * word + __builtin_ctz(own.bytes & earlier.bytes));
    stop_wave(wave, completion == AT_ONCE ? RACE : NOT_AWAITED, address, sighting->by.lane);
}

/* Whether two accesses that nothing orders are a way of synchronizing. An atomic write also reads. */
static bool synchronize(const Wave *wave, Stamp read, Stamp write) {
    if (read.atomic && write.atomic) return true;
    if (completion_of(wave, read) != AT_ONCE || completion_of(wave, write) != AT_ONCE) return false;
    Program *program = wave->dispatch->program;
    Use use = use_of(program, read.op);
    return use == POLLED || (use == SWAPPED && write.atomic) || (use == TESTED && follows_fence(program, write.op));
}

static void meet_write(const Sighting *sighting, u32 word, Stamp own, Stamp write) {
    Wave *wave = sighting->by.wave;
    if (synchronize(wave, own, write)) {
        if (completion_of(wave, write) == AT_ONCE) acquire_through_flag(wave, write);
    } else if (own.bytes & write.bytes) {
        report(sighting, word, own, write, WRITE);
    }
}

INLINE bool same_agent(Stamp first, Stamp second) { return !(Stamp){first.bits ^ second.bits}.agent; }

INLINE bool is_news(const Observer *observer, Stamp own, Stamp earlier) {
    return !same_agent(earlier, own) && !is_ordered(observer, earlier);
}

/* Atomics order one another, but not after the store that set their word up. */
static void meet_writes(const Sighting *sighting, const Cell *cell, u32 word, Stamp own) {
    const Wave *wave = sighting->by.wave;
    Stamp plain = cell->plain_write;
    if (cell->write.atomic && own.bytes & plain.bytes && is_news(wave->observer, own, plain) &&
        !synchronize(wave, own, plain))
        report(sighting, word, own, plain, WRITE);
    meet_write(sighting, word, own, cell->write);
}

static void check_read(const Sighting *sighting, const Cell *cell, u32 word, Stamp own) {
    Wave *wave = sighting->by.wave;
    Stamp write = cell->write;
    if (is_news(wave->observer, own, write)) meet_writes(sighting, cell, word, own);
    if (write.atomic) acquire_copies_through_flag(wave, sighting->owner->rank << RANK_SHIFT | 4 * word);
}

INLINE void note_read(Cell *cell, Stamp own) {
    Stamp latest = cell->reads[0];
    if (!same_agent(latest, own)) cell->reads[1] = latest;
    cell->reads[0] = own;
}

/* Most reads are of whole words that one store wrote, and that is known to be over. */
INLINE void read_words(const Sighting *sighting, Cell *cells, u32 first, u32 end, Stamp own) {
    u64 harmless = 0;
    for (Cell *cell = cells + first; cell < cells + end; cell++) {
        Stamp write = cell->write;
        if (write.bits != harmless) {
            if (!write.atomic && is_ordered(sighting->by.wave->observer, write)) harmless = write.bits;
            else check_read(sighting, cell, cell - cells, own);
        }
        note_read(cell, own);
    }
}

INLINE void note_write(const Sighting *sighting, Cell *cell, u32 word, Stamp own) {
    Wave *wave = sighting->by.wave;
    for (Stamp *read = cell->reads; read < cell->reads + 2; read++) {
        if (own.bytes & read->bytes && is_news(wave->observer, own, *read) && !synchronize(wave, *read, own))
            report(sighting, word, own, *read, READ);
    }
    if (is_news(wave->observer, own, cell->write)) meet_writes(sighting, cell, word, own);
    if (own.atomic && !cell->write.atomic) cell->plain_write = cell->write;
    cell->write = own;
}

/* A store of what is there already changes nothing. But from now on either writer may be the one relied on. */
static void note_idle_write(const Wave *wave, Cell *cell, Stamp own) {
    if (is_news(wave->observer, own, cell->write) && completion_of(wave, cell->write) == AT_ONCE)
        cell->write.bytes &= ~own.bytes;
}

/* Which of a word's bytes lie from `start` to `end`. */
INLINE u32 bytes_within(u32 word, u32 start, u32 end) {
    u32 before = start > 4 * word ? start % 4 : 0, after = end < 4 * word + 4 ? -end % 4 : 0;
    return WHOLE_WORD << before & WHOLE_WORD >> after;
}

INLINE bool differ(const uint8_t *first, const uint8_t *second, u32 bytes) {
    if (bytes == WHOLE_WORD) return memcmp(first, second, 4);
    return memcmp(first + __builtin_ctz(bytes), second + __builtin_ctz(bytes), __builtin_popcount(bytes));
}

static void unsettle(Dispatch *dispatch, Shadow *shadow) {
    for (const Read *read = shadow->listed; read < shadow->listed + shadow->listed_count; read++) {
        u32 start = read->start, end = start + read->size;
        Cell *cells = use_cells(dispatch, shadow, start / 4, (end + 3) / 4);
        for (u32 word = start / 4; 4 * word < end; word++)
            note_read(cells + word, (Stamp){read->stamp.bits | bytes_within(word, start, end)});
    }
    shadow->listed_count = 0;
    shadow->settled = false;
}

static bool lengthen_list(Dispatch *dispatch, Shadow *shadow) {
    if (shadow->listed_count < shadow->listed_capacity) return true;
    u32 capacity = shadow->listed_capacity ? 2 * shadow->listed_capacity : LEAST_LISTED;
    if (capacity > MOST_LISTED) return false;
    shadow->listed = allocated(dispatch, realloc(shadow->listed, capacity * sizeof(Read)));
    shadow->listed_capacity = capacity;
    return true;
}

void observe(Accessor by, Access access, Block *owner, const uint8_t *host, u32 size, const uint8_t *other) {
    if (!size) return;
    if (owner->shadow->settled) {
        bool is_plain_read = access == READ && by.completion == AT_ONCE;
        if (is_plain_read && lengthen_list(by.wave->dispatch, owner->shadow) && list_read(by.wave, owner, host, size))
            return;
        unsettle(by.wave->dispatch, owner->shadow);
    }
    u32 start = host - owner->shared, end = start + size;
    Cell *cells = use_cells(by.wave->dispatch, owner->shadow, start / 4, (end + 3) / 4);
    Sighting sighting = {by, access, owner};
    Stamp own = by.completion == AT_ONCE ? next_stamp(by.wave) : asynchronous_stamp(by);
    own.bits |= (Stamp){.atomic = access == ATOMIC || access == ATOMIC_READ}.bits;
    bool reads = access == READ || access == ATOMIC_READ;
    if (reads && (start | end) % 4 == 0) {
        read_words(&sighting, cells, start / 4, end / 4, (Stamp){own.bits | WHOLE_WORD});
        return;
    }
    for (u32 word = start / 4; 4 * word < end; word++) {
        Stamp part = {own.bits | bytes_within(word, start, end)};
        i32 at = 4 * word - start;
        if (reads) read_words(&sighting, cells, word, word + 1, part);
        else if (!other || differ(host + at, other + at, part.bytes)) note_write(&sighting, cells + word, word, part);
        else note_idle_write(by.wave, cells + word, part);
    }
}
