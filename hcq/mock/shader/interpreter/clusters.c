/* Starts clusters, with their blocks and waves. Their memory serves the next ones when they finish. */
#include "sanitizer.h"

void *allocated(Dispatch *dispatch, void *memory) {
    if (!memory) longjmp(dispatch->escape, OUT_OF_MEMORY);
    return memory;
}

static void free_block(Block *block) {
    for (u32 index = 0; index < MAX_WAVES; index++) {
        free(block->waves[index].rows[0]);
        free(block->waves[index].local);
    }
    free(block->shared);
    free(block);
}

void free_clusters(Dispatch *dispatch, u32 kept) {
    while (dispatch->allocated > kept) {
        Cluster *cluster = dispatch->clusters[--dispatch->allocated];
        free_sanitizer(cluster);
        for (u32 rank = 0; rank < MAX_CLUSTER_BLOCKS && cluster->blocks[rank]; rank++)
            free_block(cluster->blocks[rank]);
        free(cluster);
    }
}

static void start_wave(Dispatch *dispatch, Block *block, u32 index) {
    Wave *wave = &block->waves[index];
    u32 threads = dispatch->thread_count - index * LANES;
    wave->alive = wave->active = threads >= LANES ? ~(Lanes)0 : only_lane(threads) - 1;
    wave->converging = wave->at_barrier = wave->at_cluster_barrier = wave->had_turn = 0;
    wave->next = wave->yields = wave->fresh_rows = wave->polls = wave->last_poll = 0;
    wave->index = index;
    wave->barrier = -1;
    wave->local_in_use = wave->holds_registers = false;
    wave->observer = NULL;
    memset(wave->state, 0, sizeof wave->state);
    wave->block = block;
    wave->dispatch = dispatch;
}

static void start_block(Dispatch *dispatch, Cluster *cluster, const u32 first_block[3], u32 rank) {
    if (!cluster->blocks[rank]) cluster->blocks[rank] = allocated(dispatch, calloc(1, sizeof(Block)));
    Block *block = cluster->blocks[rank];
    const Launch *launch = &dispatch->launch;
    if (launch->shared_bytes > block->shared_capacity) {
        block->shared = allocated(dispatch, realloc(block->shared, launch->shared_bytes));
        block->shared_capacity = launch->shared_bytes;
    }
    if (launch->shared_bytes) memset(block->shared, FRESH_BYTE, launch->shared_bytes);
    memset(block->barriers, 0, sizeof block->barriers);
    memset(block->state, 0, sizeof block->state);
    for (u32 axis = 0, rest = rank; axis < 3; rest /= launch->cluster[axis++])
        block->index[axis] = first_block[axis] + rest % launch->cluster[axis];
    block->rank = rank;
    block->cluster = cluster;
    block->waves_alive = dispatch->wave_count;
    for (u32 index = 0; index < dispatch->wave_count; index++) start_wave(dispatch, block, index);
}

static Cluster *spare_cluster(Dispatch *dispatch) {
    if (dispatch->resident == dispatch->allocated) {
        size_t bytes = (dispatch->allocated + 1) * sizeof(Cluster *);
        dispatch->clusters = allocated(dispatch, realloc(dispatch->clusters, bytes));
        dispatch->clusters[dispatch->allocated] = allocated(dispatch, calloc(1, sizeof(Cluster)));
        dispatch->allocated++;
    }
    return dispatch->clusters[dispatch->resident];
}

bool take_next_cluster(Dispatch *dispatch, u32 first_block[3]) {
    if (dispatch->all_started) return false;
    memcpy(first_block, dispatch->next_block, sizeof dispatch->next_block);
    const Launch *launch = &dispatch->launch;
    u32 axis = 0;
    while (axis < 3 && (dispatch->next_block[axis] += launch->cluster[axis]) == launch->grid[axis])
        dispatch->next_block[axis++] = 0;
    dispatch->all_started = axis == 3;
    return true;
}

/* Makes the grid's next cluster resident, and gives it the turn. */
void start_cluster(Dispatch *dispatch) {
    Cluster *cluster = spare_cluster(dispatch);
    u32 first_block[3] = {0};
    take_next_cluster(dispatch, first_block);
    for (u32 rank = 0; rank < dispatch->cluster_blocks; rank++) start_block(dispatch, cluster, first_block, rank);
    cluster->blocks_alive = dispatch->cluster_blocks;
    cluster->threads_alive = cluster->threads_awaited = dispatch->cluster_blocks * dispatch->thread_count;
    cluster->block_turn = cluster->wave_turn = cluster->blocked_turns = 0;
    if (dispatch->checks && dispatch->launch.shared_bytes) start_sanitizer(dispatch, cluster);
    dispatch->turn = dispatch->resident++;
}
