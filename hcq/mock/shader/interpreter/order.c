/* What has happened before what, among the agents of a cluster. */
#include "sanitizer.h"

static void lengthen(Wave *wave, Clock *clock, u32 count) {
    if (count <= clock->count) return;
    if (count > clock->capacity) {
        clock->times = allocated(wave->dispatch, realloc(clock->times, 2 * count * sizeof(u32)));
        clock->capacity = 2 * count;
    }
    memset(clock->times + clock->count, 0, (count - clock->count) * sizeof(u32));
    clock->count = count;
}

VECTORIZED static void join(Wave *wave, Clock *clock, const Clock *other) {
    lengthen(wave, clock, other->count);
    u32 *restrict times = clock->times;
    for (u32 agent = 0, count = other->count; agent < count; agent++)
        times[agent] = times[agent] > other->times[agent] ? times[agent] : other->times[agent];
}

static void advance_to(Wave *wave, Clock *clock, u32 agent, u32 time) {
    lengthen(wave, clock, agent + 1);
    if (time > clock->times[agent]) clock->times[agent] = time;
}

static void release(Wave *wave, Clock *clock) {
    Observer *observer = wave->observer;
    join(wave, clock, &observer->seen);
    advance_to(wave, clock, observer->agent, observer->time);
    observer->time = after(observer->time);
}

static void acquire(Wave *wave, const Clock *clock) { join(wave, &wave->observer->seen, clock); }

static u32 agent_of(const Wave *wave, Completion completion) {
    u32 to_first_of_warpgroup = completion == PRODUCTS ? wave->index % WARPGROUP_WAVES : 0;
    return wave->observer->agent - to_first_of_warpgroup * WAVE_AGENTS + completion;
}

/* NULL for an mbarrier's. */
Wave *wave_of_agent(const Wave *asking, u32 agent) {
    u32 waves = asking->dispatch->wave_count, rank = agent / WAVE_AGENTS / waves;
    if (rank >= asking->dispatch->cluster_blocks) return NULL;
    return &asking->block->cluster->blocks[rank]->waves[agent / WAVE_AGENTS % waves];
}

static MbarrierClocks *find_mbarrier(const Wave *wave, u32 address) {
    Order *order = wave->block->cluster->order;
    for (u32 index = 0; index < order->mbarrier_count; index++)
        if (order->mbarriers[index].address == address) return &order->mbarriers[index];
    return NULL;
}

static MbarrierClocks *mbarrier_at(Wave *wave, u32 address) {
    MbarrierClocks *clocks = find_mbarrier(wave, address);
    if (clocks) return clocks;
    Order *order = wave->block->cluster->order;
    if (order->mbarrier_count == order->mbarrier_capacity) {
        size_t bytes = (order->mbarrier_capacity + 1) * sizeof(MbarrierClocks);
        order->mbarriers = allocated(wave->dispatch, realloc(order->mbarriers, bytes));
        order->mbarriers[order->mbarrier_capacity++] = (MbarrierClocks){0};
    }
    clocks = &order->mbarriers[order->mbarrier_count++];
    clocks->address = address;
    clocks->agent = clocks->phase = clocks->released.count = clocks->completed.count = 0;
    return clocks;
}

/* While waits are not checked, the access counts as the wave's own. */
Stamp asynchronous_stamp(Accessor by) {
    Observer *observer = by.wave->observer;
    Order *order = by.wave->block->cluster->order;
    Stamp own = next_stamp(by.wave);
    if (!(by.wave->dispatch->checks & CHECK_WAITS)) {
        if (by.completion == ON_MBARRIER) release_to_mbarrier(by.wave, by.mbarrier);
    } else if (by.completion != ON_MBARRIER) {
        own.agent = agent_of(by.wave, by.completion);
        own.time = observer->queues[by.completion].time;
    } else {
        MbarrierClocks *clocks = mbarrier_at(by.wave, by.mbarrier);
        release(by.wave, &clocks->released);
        if (!clocks->agent && order->agent_count < 1 << AGENT_BITS) clocks->agent = order->agent_count++;
        if (clocks->agent) own.agent = clocks->agent, own.time = after(clocks->phase);
    }
    advance_to(by.wave, &order->issued, own.agent, own.time);
    return own;
}

void release_to_mbarrier(Wave *wave, u32 mbarrier) {
    if (wave->observer) release(wave, &mbarrier_at(wave, mbarrier)->released);
}

void release_copies_to_mbarrier(Wave *wave, u32 mbarrier) {
    if (!wave->observer) return;
    Clock *released = &mbarrier_at(wave, mbarrier)->released;
    release(wave, released);
    Queue *copies = &wave->observer->queues[COPIES];
    advance_to(wave, released, agent_of(wave, COPIES), copies->time);
    copies->time = after(copies->time);
}

void complete_mbarrier_phase(Wave *wave, u32 mbarrier) {
    if (!wave->observer) return;
    MbarrierClocks *clocks = mbarrier_at(wave, mbarrier);
    clocks->phase = after(clocks->phase);
    if (clocks->agent) advance_to(wave, &clocks->released, clocks->agent, clocks->phase);
    join(wave, &clocks->completed, &clocks->released);
}

void acquire_from_mbarrier(Wave *wave, u32 mbarrier) {
    if (wave->observer) acquire(wave, &mbarrier_at(wave, mbarrier)->completed);
}

/* What the writer knew at the time is not kept, so it passes on all that it knows by now. */
void acquire_through_flag(Wave *wave, Stamp write) {
    const Wave *writer = wave_of_agent(wave, write.agent);
    if (writer && writer != wave) acquire(wave, &writer->observer->seen);
    advance_to(wave, &wave->observer->seen, write.agent, write.time);
}

/* On sm_80 an mbarrier is a flag that atomics update and plain loads poll. */
void acquire_copies_through_flag(Wave *wave, u32 address) {
    const MbarrierClocks *clocks = find_mbarrier(wave, address - address % sizeof(u64));
    if (clocks) acquire(wave, &clocks->released);
}

/* A wave that has exited counts as having arrived. */
static void release_exited(Block *block, Clock *clock) {
    u32 waves = block->waves[0].dispatch->wave_count;
    for (u32 index = 0; index < waves && block->waves_alive < waves; index++)
        if (!block->waves[index].alive) release(&block->waves[index], clock);
}

void release_to_barrier(Wave *wave, u32 number) {
    if (wave->observer) release(wave, &wave->block->shadow->barriers[number]);
}

static bool covers(const Clock *clock, const Clock *other) {
    for (u32 agent = 0; agent < other->count; agent++)
        if (other->times[agent] > (agent < clock->count ? clock->times[agent] : 0)) return false;
    return true;
}

void acquire_from_barrier(Block *block, u32 number) {
    if (!block->waves[0].observer) return;
    const Dispatch *dispatch = block->waves[0].dispatch;
    Shadow *shadow = block->shadow;
    Clock *clock = &shadow->barriers[number];
    if (number < NAMED_BARRIERS) release_exited(block, clock);
    u32 waiting = 0;
    for (Wave *wave = block->waves; wave < block->waves + dispatch->wave_count; wave++)
        if (wave->barrier == (i32)number) acquire(wave, clock), waiting++;
    if (number < NAMED_BARRIERS && waiting == block->waves_alive && dispatch->cluster_blocks == 1) {
        shadow->settled = covers(clock, &block->cluster->order->issued);
        shadow->listed_count = 0;
    }
    clock->count = 0;
}

void release_to_cluster(Wave *wave) {
    if (wave->observer) release(wave, &wave->block->cluster->order->arrived);
}

void complete_cluster_barrier(Wave *wave) {
    if (!wave->observer) return;
    Cluster *cluster = wave->block->cluster;
    for (u32 rank = 0; rank < wave->dispatch->cluster_blocks; rank++)
        release_exited(cluster->blocks[rank], &cluster->order->arrived);
    join(wave, &cluster->order->passed, &cluster->order->arrived);
}

void acquire_from_cluster(Wave *wave) {
    if (wave->observer) acquire(wave, &wave->block->cluster->order->passed);
}

/* The immediate is the queue, COPIES or PRODUCTS. */
OP(commit_group, "", "") {
    if (!wave->observer || !guarded_lanes(wave, op)) return;
    Queue *queue = &wave->observer->queues[op->immediate];
    queue->group_times[queue->groups++ % KEPT_GROUPS] = queue->time;
    queue->time = after(queue->time);
}

OP(wait_groups, "", "1") { /* (how many of the latest groups may still be pending) */
    Observer *observer = wave->observer;
    Lanes lanes = guarded_lanes(wave, op);
    if (!observer || !lanes) return;
    Queue *queue = &observer->queues[op->immediate];
    u32 pending = operand(wave, op, 0)[first_lane(lanes)];
    if (pending >= queue->groups) return;
    u32 time = queue->group_times[(queue->groups - 1 - pending) % KEPT_GROUPS];
    if (time > queue->awaited) queue->awaited = time;
    advance_to(wave, &observer->seen, agent_of(wave, op->immediate), time);
    wave->holds_registers = observer->latest_hold > observer->queues[PRODUCTS].awaited;
}

void hold_registers(Wave *wave, Range rows) {
    Observer *observer = wave->observer;
    if (!observer || !(wave->dispatch->checks & CHECK_WAITS)) return;
    if (!observer->holds) observer->holds = allocated(wave->dispatch, calloc(MAX_ROWS, sizeof(Hold)));
    observer->latest_hold = observer->queues[PRODUCTS].time;
    for (u32 index = 0; index < rows.count; index++)
        if (rows.rows[index] < CONSTANT_ROW)
            observer->holds[rows.rows[index]] = (Hold){observer->latest_hold, wave->next - 1};
    wave->holds_registers = true;
}

static void check_rows(Wave *wave, const uint16_t *rows, u32 count, Access access) {
    const Observer *observer = wave->observer;
    u32 awaited = observer->queues[PRODUCTS].awaited;
    for (u32 index = 0; index < count; index++) {
        if (rows[index] >= CONSTANT_ROW || observer->holds[rows[index]].time <= awaited) continue;
        Stop *stop = &wave->dispatch->stop;
        stop->access = access;
        stop->earlier.offset = wave->dispatch->program->ops[observer->holds[rows[index]].op].offset;
        stop_wave(wave, HELD, 0, first_lane(wave->active));
    }
}

void check_held_registers(Wave *wave, const Op *op) {
    check_rows(wave, op->operands, sizeof op->operands / sizeof *op->operands, READ);
    check_rows(wave, op->results, sizeof op->results / sizeof *op->results, WRITE);
}
