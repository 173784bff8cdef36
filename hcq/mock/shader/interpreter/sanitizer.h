/* Finds accesses to shared memory that nothing orders, with vector clocks (`order.c`) and a record of each word's
   latest accesses (`shadow.c`). An *agent* accesses memory in an order of its own: a wave, its queue of copies, its
   warpgroup's queue of products, or the copies that complete on one mbarrier. So an asynchronous result that is used
   before its wait is a race with the agent that makes it. */
#pragma once

#include "scheduler.h"

#pragma GCC visibility push(hidden)

enum { TIME_BITS = 26, AGENT_BITS = 12, OP_BITS = 21, KEPT_GROUPS = 64 };
enum { WAVE_AGENTS = ON_MBARRIER }; /* a wave's are numbered in a row, by `Completion`; those of mbarriers follow */

/* By agent, the latest time that is known to be over. */
typedef struct {
    u32 *times;
    u32 count, capacity;
} Clock;

/* Work is issued at `time`, and is over up to `awaited`. No wait leaves more than KEPT_GROUPS - 1 groups pending. */
typedef struct {
    u32 time, awaited, groups;
    u32 group_times[KEPT_GROUPS]; /* of the latest ones, in a ring */
} Queue;

typedef struct {
    u32 time, op;
} Hold;

struct Observer {
    Clock seen;
    u32 agent, time;
    Queue queues[WAVE_AGENTS]; /* by `Completion` */
    u32 latest_hold;
    Hold *holds; /* by row */
};

typedef struct {
    u32 address, agent, phase;
    Clock released, completed;
} MbarrierClocks;

typedef struct Order {
    Clock arrived, passed; /* at the cluster barrier */
    Clock issued;          /* all asynchronous work so far */
    MbarrierClocks *mbarriers;
    u32 mbarrier_count, mbarrier_capacity, agent_count;
} Order;

typedef union {
    u64 bits; /* zero for no access */
    struct {
        u64 bytes : 4, atomic : 1, op : OP_BITS, agent : AGENT_BITS, time : TIME_BITS;
    };
} Stamp;

/* Of two readers that are different agents, one is not the next writer. */
typedef struct {
    Stamp write, reads[2];
    Stamp plain_write; /* the one that atomic writes have followed */
} Cell;

typedef struct {
    Stamp stamp;
    u32 start, size;
} Read;

/* Most kernels write, meet at a barrier, read, and meet again. While memory is `settled`, every wave comes after every
   write, so reads are only listed. The next barrier discards the list, unless a write needs it first. */
struct Shadow {
    Cell *cells;              /* one for each word */
    u32 capacity, first, end; /* those from `first` to `end` have been used */
    bool settled;
    Read *listed;
    u32 listed_count, listed_capacity;
    Clock barriers[BARRIERS];
};

void start_sanitizer(Dispatch *dispatch, Cluster *cluster);
void free_sanitizer(Cluster *cluster);

Stamp asynchronous_stamp(Accessor by);
Wave *wave_of_agent(const Wave *asking, u32 agent);
void acquire_through_flag(Wave *wave, Stamp write);
void acquire_copies_through_flag(Wave *wave, u32 address);
void release_to_barrier(Wave *wave, u32 number);
void acquire_from_barrier(Block *block, u32 number);
void release_to_cluster(Wave *wave);
void complete_cluster_barrier(Wave *wave);
void acquire_from_cluster(Wave *wave);
void check_held_registers(Wave *wave, const Op *op);

/* `other` has the bytes that a write replaces, or has replaced, those at `host` with. NULL says that they differ. */
void observe(Accessor by, Access access, Block *owner, const uint8_t *host, u32 size, const uint8_t *other);

/* What the code does with the result of a load or an atomic. */
typedef enum {
    DATA = 1,
    SELECTED, /* only some lanes keep it: compilers hoist such a load out of its condition */
    TESTED,
    SWAPPED, /* a compare-exchange expects it, so the load is part of an atomic update */
    POLLED   /* it decides on a loop that loads it again, on a fence, or on an atomic */
} Use;

Use use_of(Program *program, u32 index);
bool follows_fence(const Program *program, u32 index);

#pragma GCC visibility pop

/* Time stands still at its limit, which can only hide races. */
INLINE u32 after(u32 time) { return time + (time < (1 << TIME_BITS) - 1); }

/* Each access has a time of its own, so that a flag publishes nothing that comes after it. */
INLINE Stamp next_stamp(Wave *wave) {
    u32 time = wave->observer->time;
    wave->observer->time = after(time);
    return (Stamp){.agent = wave->observer->agent, .time = time, .op = wave->next - 1};
}

INLINE bool is_ordered(const Observer *observer, Stamp earlier) {
    return earlier.agent == observer->agent ||
           earlier.time <= (earlier.agent < observer->seen.count ? observer->seen.times[earlier.agent] : 0);
}

/* Whether that is all that the read needs. */
INLINE bool list_read(Wave *wave, const Block *owner, const uint8_t *host, u32 size) {
    Shadow *shadow = owner->shadow;
    if (!shadow->settled || shadow->listed_count == shadow->listed_capacity) return false;
    shadow->listed[shadow->listed_count++] = (Read){next_stamp(wave), host - owner->shared, size};
    return true;
}
