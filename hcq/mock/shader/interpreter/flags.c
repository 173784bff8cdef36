/* Tells flags from data. In machine code a volatile or acquiring access to shared memory is an ordinary one, so this
   looks at what the code around it does. It is only asked about accesses that seem to race. */
#include "sanitizer.h"

enum { REACH_OPS = 256, EXPECTED_SLOT = 4 /* of a compare-exchange */ };

typedef enum { OTHER, BRANCH, FENCE, STORE, UPDATE, BOUNDARY } Role;

static Role role_of(const Op *op) {
    static const struct {
        const char *prefix;
        Role role;
    } roles[] = {{"branch_indirect", BOUNDARY}, {"branch", BRANCH},     {"fence", FENCE},
                 {"store_", STORE},             {"atomic_", UPDATE},    {"barrier", BOUNDARY},
                 {"cluster_arrive", BOUNDARY},  {"cluster_wait", BOUNDARY}};
    const Definition *definition;
    for (u32 index = 0; (definition = hcq_definition(index))->function != op->function; index++) {}
    for (u32 index = 0; index < sizeof roles / sizeof *roles; index++)
        if (!strncmp(definition->name, roles[index].prefix, strlen(roles[index].prefix)))
            return roles[index].role == STORE && op->space == LOCAL ? OTHER : roles[index].role;
    return OTHER;
}

static bool any_marked(const bool *marked, const uint16_t *rows, u32 count) {
    for (u32 index = 0; index < count; index++)
        if (rows[index] < CONSTANT_ROW && marked[rows[index]]) return true;
    return false;
}

static void mark_results(bool *marked, const Op *op, bool value) {
    for (u32 index = 0; index < sizeof op->results / sizeof *op->results; index++)
        if (op->results[index] && op->results[index] < CONSTANT_ROW) marked[op->results[index]] = value;
}

typedef enum { DATA, TESTED, POLLED } Use;

/* Before anything is stored, is what a load gives tested? And does that lead to a loop, a fence or an atomic? */
static Use use_of(const Program *program, const Op *load) {
    bool loaded[MAX_ROWS] = {0}, tested = false, fenced = false;
    mark_results(loaded, load, true);
    for (const Op *op = load + 1; op < program->ops + program->op_count && op - load < REACH_OPS; op++) {
        bool guarded = any_marked(loaded, &op->guard, 1);
        Role role = role_of(op);
        tested |= guarded && (role != OTHER || op->size);
        fenced |= role == FENCE;
        if (role == UPDATE && op->space != GLOBAL && (tested || any_marked(loaded, op->operands + EXPECTED_SLOT, 2)))
            return POLLED;
        if (tested && (fenced || (role == BRANCH && op->immediate <= op->offset))) return POLLED;
        if (role == STORE || role == UPDATE || role == BOUNDARY) break;
        mark_results(loaded, op, guarded || any_marked(loaded, op->operands, sizeof op->operands / sizeof(uint16_t)));
    }
    return tested ? TESTED : DATA;
}

/* Whether a write is the first after a fence that releases. */
static bool follows_fence(const Program *program, const Op *write) {
    for (const Op *op = write - 1; op >= program->ops && write - op < REACH_OPS; op--) {
        Role role = role_of(op);
        if (role == FENCE && op->immediate) return true;
        if (role == STORE || role == UPDATE || role == BOUNDARY) return false;
    }
    return false;
}

bool pass_a_flag(Program *program, u32 reading_op, u32 writing_op) {
    Op *read = &program->ops[reading_op];
    if (!read->results[0]) return false;
    if (!(read->flags & CLASSIFIED)) read->flags |= CLASSIFIED | (use_of(program, read) == POLLED ? IS_FLAG : 0);
    return read->flags & IS_FLAG ||
           (follows_fence(program, &program->ops[writing_op]) && use_of(program, read) == TESTED);
}

/* Every access is seen by all at once, so this only marks the place. With the immediate set, it also releases. */
OP(fence, "", "") {}
