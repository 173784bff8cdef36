/* The sanitizer's records of a cluster. They serve the next one when it finishes. */
#include "sanitizer.h"

static void start_observer(Dispatch *dispatch, Wave *wave, u32 agent) {
    if (!wave->own_observer) wave->own_observer = allocated(dispatch, calloc(1, sizeof(Observer)));
    Observer *observer = wave->observer = wave->own_observer;
    if (observer->latest_hold) memset(observer->holds, 0, MAX_ROWS * sizeof(Hold));
    observer->seen.count = observer->latest_hold = 0;
    observer->agent = agent;
    observer->time = 1;
    for (Queue *queue = observer->queues; queue < observer->queues + WAVE_AGENTS; queue++)
        queue->time = 1, queue->awaited = queue->groups = 0;
}

static void start_shadow(Dispatch *dispatch, Block *block) {
    if (!block->shadow) block->shadow = allocated(dispatch, calloc(1, sizeof(Shadow)));
    Shadow *shadow = block->shadow;
    if (shadow->end) memset(shadow->cells + shadow->first, 0, (shadow->end - shadow->first) * sizeof(Cell));
    shadow->end = shadow->listed_count = 0;
    shadow->settled = false;
    for (u32 number = 0; number < BARRIERS; number++) shadow->barriers[number].count = 0;
}

void start_sanitizer(Dispatch *dispatch, Cluster *cluster) {
    if (!cluster->order) cluster->order = allocated(dispatch, calloc(1, sizeof(Order)));
    Order *order = cluster->order;
    order->arrived.count = order->passed.count = order->issued.count = order->mbarrier_count = order->agent_count = 0;
    for (u32 rank = 0; rank < dispatch->cluster_blocks; rank++) {
        start_shadow(dispatch, cluster->blocks[rank]);
        for (u32 index = 0; index < dispatch->wave_count; index++, order->agent_count += WAVE_AGENTS)
            start_observer(dispatch, &cluster->blocks[rank]->waves[index], order->agent_count);
    }
}

static void free_block_records(Block *block) {
    for (u32 index = 0; index < MAX_WAVES && block->waves[index].own_observer; index++) {
        Observer *observer = block->waves[index].own_observer;
        free(observer->seen.times);
        free(observer->holds);
        free(observer);
    }
    if (!block->shadow) return;
    for (u32 number = 0; number < BARRIERS; number++) free(block->shadow->barriers[number].times);
    free(block->shadow->cells);
    free(block->shadow->listed);
    free(block->shadow);
}

void free_sanitizer(Cluster *cluster) {
    Order *order = cluster->order;
    if (!order) return;
    for (u32 rank = 0; rank < MAX_CLUSTER_BLOCKS && cluster->blocks[rank]; rank++)
        free_block_records(cluster->blocks[rank]);
    for (u32 index = 0; index < order->mbarrier_capacity; index++) {
        free(order->mbarriers[index].released.times);
        free(order->mbarriers[index].completed.times);
    }
    free(order->mbarriers);
    free(order->arrived.times);
    free(order->passed.times);
    free(order->issued.times);
    free(order);
}
