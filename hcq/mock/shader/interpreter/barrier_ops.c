/* Micro-ops that wait for other waves: of the block, of a warpgroup, or of the cluster. */
#include "sanitizer.h"

static void release_barrier(Block *block, u32 number) {
    Barrier *barrier = &block->barriers[number];
    if (!barrier->arrived || barrier->arrived < (barrier->expected ? barrier->expected : block->waves_alive)) return;
    acquire_from_barrier(block, number);
    for (u32 index = 0; index < block->waves[0].dispatch->wave_count; index++) {
        Wave *wave = &block->waves[index];
        if (wave->barrier != (i32)number) continue;
        wave->barrier = -1;
        wave->at_barrier = 0;
        wave->votes = barrier->votes;
        wave->voters = barrier->voters;
    }
    *barrier = (Barrier){0};
}

static void arrive(Wave *wave, u32 number, u32 expected_waves, bool wait) {
    Barrier *barrier = &wave->block->barriers[number];
    release_to_barrier(wave, number);
    barrier->arrived++;
    barrier->expected = expected_waves;
    if (wait) {
        barrier->votes += wave->votes;
        barrier->voters += wave->voters;
        wave->barrier = number;
    }
    release_barrier(wave->block, number);
}

void arrive_at_barrier(Wave *wave, const Op *op, u32 lane, bool wait) {
    u32 number = operand(wave, op, 0)[lane];
    if (number >= wave->dispatch->launch.barrier_count) stop_wave(wave, TRAP, number, lane);
    arrive(wave, number, (operand(wave, op, 1)[lane] + LANES - 1) / LANES, wait);
}

OP(barrier, "", "111") { /* (number, threads expected or 0 for the block, a condition to count) */
    Lanes lanes = guarded_lanes(wave, op);
    if (!lanes) return;
    if (!wave->at_barrier) wave->votes = wave->voters = 0;
    wave->votes += count_lanes(lanes & true_lanes(operand(wave, op, 2)));
    wave->voters += count_lanes(lanes);
    wave->at_barrier |= lanes;
    reschedule(wave);
}

OP(barrier_arrive, "", "11") { /* counts the wave in without waiting */
    Lanes lanes = guarded_lanes(wave, op);
    if (lanes) arrive_at_barrier(wave, op, first_lane(lanes), false);
}

/* Of the last barrier: in how many threads the condition held, and how many threads waited. */
OP0(barrier_votes, u32, wave->votes)
OP0(barrier_voters, u32, wave->voters)

OP(warpgroup_barrier, "", "") { /* for what four whole waves do as one */
    Lanes lanes = guarded_lanes(wave, op);
    if (!lanes) return;
    if (lanes != wave->alive) fail(wave, first_lane(lanes), "a warpgroup's instruction that only some threads run");
    wave->paused = true;
    arrive(wave, NAMED_BARRIERS + wave->index / WARPGROUP_WAVES, WARPGROUP_WAVES, true);
}

static void count_in_cluster(Wave *wave, Lanes lanes) {
    Cluster *cluster = wave->block->cluster;
    cluster->threads_awaited -= count_lanes(lanes & ~wave->at_cluster_barrier);
    if (cluster->threads_awaited || !cluster->threads_alive) {
        wave->at_cluster_barrier |= lanes;
        return;
    }
    cluster->threads_awaited = cluster->threads_alive;
    complete_cluster_barrier(wave);
    for (u32 rank = 0; rank < wave->dispatch->cluster_blocks; rank++)
        for (u32 index = 0; index < wave->dispatch->wave_count; index++)
            cluster->blocks[rank]->waves[index].at_cluster_barrier = 0;
}

OP(cluster_arrive, "", "") {
    Lanes lanes = guarded_lanes(wave, op);
    if (!lanes) return;
    release_to_cluster(wave);
    count_in_cluster(wave, lanes);
}

OP(cluster_wait, "", "") {
    Lanes lanes = guarded_lanes(wave, op);
    if (lanes & wave->at_cluster_barrier) stall_and_retry(wave);
    else if (lanes) acquire_from_cluster(wave);
}

/* No barrier waits for threads that have exited. */
void leave_barriers(Wave *wave, Lanes exited) {
    Block *block = wave->block;
    block->cluster->threads_alive -= count_lanes(exited);
    count_in_cluster(wave, exited);
    if (wave->alive) return;
    if (!--block->waves_alive) block->cluster->blocks_alive--;
    else for (u32 number = 0; number < wave->dispatch->launch.barrier_count; number++) release_barrier(block, number);
}
