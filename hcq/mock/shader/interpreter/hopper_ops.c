/* How a kernel shares out registers among its warps, and work among its clusters. */
#include "bulk.h"

/* (how many each thread is to have, how many it was launched with) waits until the block can spare them. */
OP(resize_registers, "", "11") {
    u32 lane = issuing_lane(wave, op);
    if (lane == LANES) return;
    BIND(u32, wanted, 0) BIND(u32, launched, 1)
    u64 *held = &wave->state[0], *spare = &wave->block->state[0];
    u64 available = *spare + (*held ? *held : launched);
    if (wanted > available) {
        stall_and_retry(wave);
        return;
    }
    *held = wanted;
    *spare = available - wanted;
}

/* (address, mbarrier) gets the first block of a cluster that now never starts, and whether there was one. With the
   immediate set, so does the same place in every block of the cluster. */
OP(cancel_next_cluster, "", "2") {
    u32 lane = issuing_lane(wave, op), first[3] = {0};
    if (lane == LANES) return;
    BIND(u64, destination, 0)
    if (destination % BULK_GRANULE) fail(wave, lane, "an asynchronous store whose size does not divide its address");
    const u32 *cluster = wave->dispatch->launch.cluster;
    u32 everyone = (1 << cluster[0] * cluster[1] * cluster[2]) - 1;
    Landing at = find_landing(wave, lane, destination, destination >> 32, op->immediate ? everyone : ~0u);
    bool taken = take_next_cluster(wave->dispatch, first);
    u32 answer[4] = {first[0], first[1] | first[2] << 16, taken};
    land(at, 0, (const uint8_t *)answer, sizeof answer, (Reduction){.operation = REPLACE});
    announce(at, sizeof answer);
}
