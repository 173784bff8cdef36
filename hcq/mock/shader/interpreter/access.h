/* For micro-ops that reach memory by themselves, or wait for one another: checked access, and what the sanitizer must
   be told. A bad access stops the wave and does not return. The mock does asynchronous work at once; the sanitizer
   knows from the `Accessor` which wait it would have needed. */
#pragma once

#include "interpreter.h"

#pragma GCC visibility push(hidden)

typedef struct {
    Wave *wave;
    u32 lane;
    Completion completion;
    u32 mbarrier; /* for ON_MBARRIER, its CLUSTER address */
} Accessor;

/* The space is SHARED or CLUSTER. Few long accesses are quicker than many short ones. */
const uint8_t *read_shared(Accessor by, Space space, u32 address, u32 size);
void write_shared(Accessor by, Space space, u32 address, const void *data, u32 size);
uint8_t *update_shared(Accessor by, Space space, u32 address, u32 size); /* counts as atomic */

void read_global(Accessor by, u64 address, void *data, u64 size);
void write_global(Accessor by, u64 address, const void *data, u64 size);
uint8_t *update_global(Accessor by, u64 address, u32 size); /* of one aligned element; NULL if it is void */

/* The CLUSTER address of a SHARED one. */
INLINE u32 own_address(const Wave *wave, u32 address) { return wave->block->rank << RANK_SHIFT | address; }

/* An mbarrier, named by its CLUSTER address. Whoever sees a phase complete comes after all that was released to it,
   and after the accesses that complete ON_MBARRIER. A plain load of an mbarrier acquires too, as sm_80 polls so. */
u64 *locate_mbarrier(Wave *wave, u32 lane, u32 mbarrier);
void release_to_mbarrier(Wave *wave, u32 mbarrier);
void release_copies_to_mbarrier(Wave *wave, u32 mbarrier); /* the wave's COPIES so far, committed or not */
void complete_mbarrier_phase(Wave *wave, u32 mbarrier);
void acquire_from_mbarrier(Wave *wave, u32 mbarrier);

/* Until the wave has waited for its open group of PRODUCTS, only ops that take these rows as a range may touch them. */
void hold_registers(Wave *wave, Range rows);

/* The wave has polled in vain. It finishes this machine instruction, and others get a turn. */
void stall(Wave *wave);
/* The same, for what only the wave's own cluster can bring about; the instruction then runs again from its first op.
   The caller returns without writing a result. */
void stall_and_retry(Wave *wave);

/* Takes the next cluster that has not started out of the grid, if there is one. */
bool take_next_cluster(Dispatch *dispatch, u32 first_block[3]);

/* A fault that no Status names. `what` is a literal, such as "an arrival at an mbarrier that expects none". */
_Noreturn void fail(Wave *wave, u32 lane, const char *what);

#pragma GCC visibility pop
