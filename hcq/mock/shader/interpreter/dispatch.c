/* Runs a grid. Blocks run one after another, but one that takes long is joined by the next, since it may be waiting
   for it. Waves take turns in the same way. */
#include <fenv.h>

#include "interpreter.h"

enum { WAVE_TURN_OPS = 4096, BLOCK_TURN_OPS = 1 << 17, MAX_RESIDENT_WAVES = 2048 };

Dispatch *hcq_dispatch_new(void) { return calloc(1, sizeof(Dispatch)); }

static void free_blocks(Dispatch *dispatch, u32 first) {
    for (u32 slot = first; slot < MAX_RESIDENT_BLOCKS && dispatch->blocks[slot]; slot++) {
        Block *block = dispatch->blocks[slot];
        for (u32 index = 0; index < MAX_WAVES; index++) {
            free(block->waves[index].rows[0]);
            free(block->waves[index].local);
        }
        free(block->shared);
        free(block);
        dispatch->blocks[slot] = NULL;
    }
}

void hcq_dispatch_free(Dispatch *dispatch) {
    free_blocks(dispatch, 0);
    footprint_free(&dispatch->footprint);
    free(dispatch);
}

void hcq_dispatch_start(Dispatch *dispatch, const PageTable *pages, Program *program, const Launch *launch) {
    free_blocks(dispatch, 1);
    footprint_clear(&dispatch->footprint);
    dispatch->launch = *launch;
    dispatch->pages = pages;
    dispatch->program = program;
    u32 count = 0;
    for (u32 z = 0; z < launch->block[2]; z++)
        for (u32 y = 0; y < launch->block[1]; y++)
            for (u32 x = 0; x < launch->block[0]; x++) dispatch->thread_indices[count++] = x | y << 10 | z << 20;
    dispatch->thread_count = count;
    dispatch->wave_count = (count + LANES - 1) / LANES;
    memset(dispatch->next_block, 0, sizeof dispatch->next_block);
    dispatch->all_started = !launch->grid[0] || !launch->grid[1] || !launch->grid[2];
    dispatch->resident = dispatch->turn = 0;
    dispatch->slice = dispatch->clock = 0;
}

const Stop *hcq_dispatch_stop(const Dispatch *dispatch) { return &dispatch->stop; }

void stop_wave(Wave *wave, Status status, u64 address, u32 lane) {
    Stop *stop = &wave->dispatch->stop;
    stop->address = address;
    stop->offset = wave->dispatch->program->ops[--wave->next].offset;
    stop->thread = wave->index * LANES + lane;
    memcpy(stop->block, wave->block->index, sizeof stop->block);
    longjmp(wave->dispatch->escape, status);
}

static void *allocated(Dispatch *dispatch, void *memory) {
    if (!memory) longjmp(dispatch->escape, OUT_OF_MEMORY);
    return memory;
}

static void start_wave(Dispatch *dispatch, Block *block, u32 index) {
    Wave *wave = &block->waves[index];
    if (!wave->rows[0]) wave->rows[0] = allocated(dispatch, aligned_alloc(sizeof(Row), MAX_ROWS * sizeof(Row)));
    u32 threads = dispatch->thread_count - index * LANES;
    wave->alive = wave->active = threads >= LANES ? ~0u : (1u << threads) - 1;
    wave->next = wave->converging = wave->at_barrier = wave->had_turn = wave->yields = 0;
    wave->index = index;
    wave->barrier = -1;
    wave->local_in_use = false;
    wave->fresh_rows = 1;
    wave->block = block;
    wave->dispatch = dispatch;
    EACH_LANE wave->rows[0][0][lane] = wave->active;
}

static void start_block(Dispatch *dispatch) {
    Block **slot = &dispatch->blocks[dispatch->resident];
    if (!*slot) *slot = allocated(dispatch, calloc(1, sizeof(Block)));
    Block *block = *slot;
    u32 shared_bytes = dispatch->launch.shared_bytes;
    if (shared_bytes > block->shared_capacity) {
        block->shared = allocated(dispatch, realloc(block->shared, shared_bytes));
        block->shared_capacity = shared_bytes;
    }
    if (shared_bytes) memset(block->shared, FRESH_BYTE, shared_bytes);
    memset(block->barriers, 0, sizeof block->barriers);
    memcpy(block->index, dispatch->next_block, sizeof block->index);
    block->waves_alive = dispatch->wave_count;
    block->turn = 0;
    for (u32 index = 0; index < dispatch->wave_count; index++) start_wave(dispatch, block, index);

    u32 axis = 0;
    while (axis < 3 && ++dispatch->next_block[axis] == dispatch->launch.grid[axis]) dispatch->next_block[axis++] = 0;
    dispatch->all_started = axis == 3;
    dispatch->turn = dispatch->resident++;
}

/* Returns how many ops ran. */
static i64 run_wave(Wave *wave) {
    static const int host_rounding[] = {FE_TONEAREST, FE_DOWNWARD, FE_UPWARD, FE_TOWARDZERO};
    const Program *program = wave->dispatch->program;
    const Op *ops = program->ops;
    /* The program gains rows as more of it is decoded. */
    memset(wave->rows[0] + wave->fresh_rows, FRESH_BYTE, (program->row_count - wave->fresh_rows) * sizeof(Row));
    wave->fresh_rows = program->row_count;
    wave->rows[1] = program->constants;
    wave->paused = false;
    if (!wave->active) choose_lanes(wave);
    i64 count = 0;
    for (; !wave->paused; count++) {
        /* Lanes share temporaries, so a turn ends only where a machine instruction starts. */
        if (count >= WAVE_TURN_OPS && ops[wave->next].flags & STARTS_INSTRUCTION) break;
        const Op *op = &ops[wave->next++];
        if (op->rounding) fesetround(host_rounding[op->rounding]);
        ((OpFunction *)op->function)(wave, op);
        if (op->rounding) fesetround(FE_TONEAREST);
    }
    end_turn(wave);
    return count;
}

static Wave *next_wave(Dispatch *dispatch, Block *block) {
    Wave *waiting = NULL;
    for (u32 tried = 0; tried < dispatch->wave_count; tried++, block->turn++) {
        if (block->turn >= dispatch->wave_count) block->turn = 0;
        Wave *wave = &block->waves[block->turn];
        if (wave->alive && wave->barrier < 0) return wave;
        if (wave->alive) waiting = wave;
    }
    stop_wave(waiting, DEADLOCK, 0, __builtin_ctz(waiting->alive));
}

static Status run_blocks(Dispatch *dispatch, i64 budget) {
    while (dispatch->resident || !dispatch->all_started) {
        if (budget <= 0) return RUNNING;
        if (dispatch->slice <= 0) {
            bool room = dispatch->resident < MAX_RESIDENT_BLOCKS &&
                        (dispatch->resident + 1) * dispatch->wave_count <= MAX_RESIDENT_WAVES;
            if (room && !dispatch->all_started && dispatch->turn + 1 >= dispatch->resident) start_block(dispatch);
            else dispatch->turn = (dispatch->turn + 1) % dispatch->resident;
            dispatch->slice = BLOCK_TURN_OPS;
        }
        Block *block = dispatch->blocks[dispatch->turn];
        i64 count = run_wave(next_wave(dispatch, block));
        block->turn++;
        budget -= count;
        dispatch->slice -= count;
        dispatch->clock += count;
        if (block->waves_alive) continue;
        dispatch->blocks[dispatch->turn] = dispatch->blocks[--dispatch->resident];
        dispatch->blocks[dispatch->resident] = block;
        dispatch->slice = 0;
    }
    return FINISHED;
}

int hcq_dispatch_run(Dispatch *dispatch, i64 budget) {
    /* Some libraries leave their thread flushing denormals to zero. */
    fenv_t environment;
    fegetenv(&environment);
    fesetenv(FE_DFL_ENV);
    memset(dispatch->recent, 0, sizeof dispatch->recent);
    dispatch->backing_checked = false;
    int status = setjmp(dispatch->escape);
    if (!status) status = run_blocks(dispatch, budget);
    fesetenv(&environment);
    return status;
}
