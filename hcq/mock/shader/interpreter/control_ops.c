/* Micro-ops that branch, split a wave's lanes, bring them together again, and wait at barriers. */
#include "interpreter.h"

/* Lanes that merely run a long loop should still reconverge; only those that keep yielding are left behind. */
enum { YIELDS_BEFORE_RELEASE = 64 };
enum { PATIENT = 16 }; /* `converge` tags from here on wait for every lane, whatever happens */

static const Op *op_at(const Wave *wave, u32 index) { return &wave->dispatch->program->ops[index]; }
static const Op *waiting_op(const Wave *wave, u32 lane) { return op_at(wave, wave->resume[lane] - 1); }
INLINE u32 guarded_lanes(const Wave *wave, const Op *op) { return true_lanes(row(wave, op->guard)) & wave->active; }

static void park(Wave *wave, u32 lanes, u32 index) {
    LANES_IN(lanes) wave->resume[lane] = index;
    wave->active &= ~lanes;
}

/* Lets go the groups that are complete, and the impatient ones that are missing any of `stragglers`. */
static void release_converged(Wave *wave, u32 stragglers) {
    for (u32 unseen = wave->converging; unseen;) {
        u32 first = __builtin_ctz(unseen), group = 0;
        const Op *op = waiting_op(wave, first);
        u32 mask = operand(wave, op, 0)[first];
        LANES_IN(unseen) {
            const Op *other = waiting_op(wave, lane);
            if (other->immediate == op->immediate && operand(wave, other, 0)[lane] == mask) group |= 1u << lane;
        }
        unseen &= ~group;
        u32 missing = mask & wave->alive & ~group;
        if (missing && !(op->immediate < PATIENT && missing & stragglers)) continue;
        wave->converging &= ~group;
        if (missing && op->operands[0] < CONSTANT_ROW) EACH_LANE row(wave, op->operands[0])[lane] &= ~group;
    }
}

static void release_barrier(Block *block, u32 number) {
    Barrier *barrier = &block->barriers[number];
    if (!barrier->arrived || barrier->arrived < (barrier->expected ? barrier->expected : block->waves_alive)) return;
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

static void arrive(Wave *wave, const Op *op, u32 lane, bool wait) {
    u32 number = operand(wave, op, 0)[lane];
    if (number >= wave->dispatch->launch.barrier_count) stop_wave(wave, TRAP, number, lane);
    Barrier *barrier = &wave->block->barriers[number];
    barrier->arrived++;
    barrier->expected = (operand(wave, op, 1)[lane] + LANES - 1) / LANES;
    if (wait) {
        barrier->votes += wave->votes;
        barrier->voters += wave->voters;
        wave->barrier = number;
    }
    release_barrier(wave->block, number);
}

/* With no lane active, activates the next group: the earliest in the code of those that have not had their turn. */
void choose_lanes(Wave *wave) {
    release_converged(wave, 0);
    if (!(wave->alive & ~wave->converging & ~wave->at_barrier)) release_converged(wave, wave->alive);
    u32 ready = wave->alive & ~wave->converging & ~wave->at_barrier;
    if (!ready) {
        wave->paused = true;
        if (wave->converging) stop_wave(wave, DEADLOCK, 0, __builtin_ctz(wave->converging));
        u32 lane = __builtin_ctz(wave->at_barrier);
        arrive(wave, waiting_op(wave, lane), lane, true);
        return;
    }
    if (!(ready & ~wave->had_turn)) wave->had_turn = 0;
    u32 best = wave->resume[__builtin_ctz(ready & ~wave->had_turn)];
    LANES_IN(ready & ~wave->had_turn) {
        u32 index = wave->resume[lane];
        if (index != best && op_at(wave, index)->offset < op_at(wave, best)->offset) best = index;
    }
    LANES_IN(ready) wave->active |= (u32)(wave->resume[lane] == best) << lane;
    wave->next = best;
    EACH_LANE wave->rows[0][0][lane] = wave->active;
}

static void reschedule(Wave *wave) {
    park(wave, wave->active, wave->next);
    choose_lanes(wave);
}

/* Gives the wave's other lanes a go, in case the active ones spin on something that those must do. */
void end_turn(Wave *wave) {
    if (!wave->active || wave->active == wave->alive) return;
    wave->had_turn |= wave->active;
    reschedule(wave);
}

static u32 find_label(Wave *wave, i64 offset) {
    const Program *program = wave->dispatch->program;
    for (u32 index = 0; index < program->label_count; index++)
        if (program->labels[index].offset == offset) return program->labels[index].index;
    stop_wave(wave, NEEDS_CODE, offset, __builtin_ctz(wave->active));
}

OP(branch, "", "") { /* to the code offset in the immediate */
    u32 lanes = guarded_lanes(wave, op);
    if (!lanes) return;
    if (!op->link) ((Op *)op)->link = find_label(wave, op->immediate);
    if (lanes == wave->active) {
        wave->next = op->link;
        return;
    }
    park(wave, lanes, op->link);
    reschedule(wave);
}

OP(branch_indirect, "", "2") { /* each lane to its own address */
    u32 lanes = guarded_lanes(wave, op), targets[LANES], target = 0;
    if (!lanes) return;
    u64 previous = 0;
    LANES_IN(lanes) {
        BIND(u64, address, 0)
        if (!target || address != previous) target = find_label(wave, address - wave->dispatch->launch.entry);
        targets[lane] = target;
        previous = address;
    }
    LANES_IN(lanes) park(wave, 1u << lane, targets[lane]);
    reschedule(wave);
}

OP(exit, "", "") {
    u32 lanes = guarded_lanes(wave, op);
    if (!lanes) return;
    wave->alive &= ~lanes;
    wave->active &= ~lanes;
    if (wave->alive) {
        reschedule(wave);
        return;
    }
    wave->paused = true;
    if (!--wave->block->waves_alive) return;
    for (u32 number = 0; number < wave->dispatch->launch.barrier_count; number++) release_barrier(wave->block, number);
}

/* Waits until the live lanes of a mask all wait with the same mask and tag (the immediate). With a tag below PATIENT
   the group goes on without lanes that yield or cannot come, and takes itself out of the mask's row. */
OP(converge, "", "1") {
    u32 lanes = guarded_lanes(wave, op);
    if (!lanes) return;
    if (lanes == wave->alive) return;
    wave->converging |= lanes;
    reschedule(wave);
}

OP(yield_lanes, "", "") {
    if (!guarded_lanes(wave, op) || ++wave->yields % YIELDS_BEFORE_RELEASE) return;
    release_converged(wave, wave->active);
    wave->paused = true;
}

OP(barrier, "", "111") { /* (number, threads expected or 0 for the block, a condition to count) */
    u32 lanes = guarded_lanes(wave, op);
    if (!lanes) return;
    if (!wave->at_barrier) wave->votes = wave->voters = 0;
    wave->votes += __builtin_popcount(lanes & true_lanes(operand(wave, op, 2)));
    wave->voters += __builtin_popcount(lanes);
    wave->at_barrier |= lanes;
    reschedule(wave);
}

OP(barrier_arrive, "", "11") { /* counts the wave in without waiting */
    u32 lanes = guarded_lanes(wave, op);
    if (lanes) arrive(wave, op, __builtin_ctz(lanes), false);
}

/* Of the last barrier: in how many threads the condition held, and how many threads waited. */
OP0(barrier_votes, u32, wave->votes)
OP0(barrier_voters, u32, wave->voters)

OP(trap, "", "") {
    u32 lanes = guarded_lanes(wave, op);
    if (lanes) stop_wave(wave, TRAP, op->immediate, __builtin_ctz(lanes));
}

OP(refuse, "", "") {
    u32 lanes = guarded_lanes(wave, op);
    if (lanes) stop_wave(wave, REFUSED, op->immediate, __builtin_ctz(lanes));
}
