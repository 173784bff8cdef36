/* What asynchronous copies need of Hopper's mbarriers. */
#pragma once

#include "locate.h"
#include "scheduler.h"

#pragma GCC visibility push(hidden)

/* Tells the mbarrier at a CLUSTER address that so many bytes have landed. */
void complete_transaction(Wave *wave, u32 lane, u32 mbarrier, u32 bytes);

#pragma GCC visibility pop

INLINE u32 rank_of(u32 address) { return address >> RANK_SHIFT; }
