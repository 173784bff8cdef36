/* Tells flags from data. In machine code a volatile or acquiring access to shared memory is an ordinary one, so this
   looks at what the code around it does. It is only asked about accesses that seem to race. */
#include "sanitizer.h"

enum { REACH_OPS = 256, EXPECTED_SLOT = 4 /* of a compare-exchange */ };

typedef enum { OTHER, SELECT, BRANCH, FENCE, STORE, UPDATE, BOUNDARY } Role;

static Role role_of(const Op *op) {
    static const struct {
        const char *prefix;
        Role role;
    } roles[] = {{"select", SELECT},    {"branch_indirect", BOUNDARY}, {"branch", BRANCH},
                 {"fence", FENCE},      {"store_", STORE},             {"atomic_", UPDATE},
                 {"barrier", BOUNDARY}, {"cluster_arrive", BOUNDARY},  {"cluster_wait", BOUNDARY}};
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

static bool reads_marked(const bool *marked, const Op *op) {
    return any_marked(marked, op->operands, sizeof op->operands / sizeof *op->operands);
}

/* Code is translated as it is reached, so ops are not stored in this order. */
static int by_offset(const void *first, const void *second) {
    const Op *a = *(const Op **)first, *b = *(const Op **)second;
    return a->offset != b->offset ? a->offset - b->offset : a - b;
}

/* Whether the loop that a backward branch closes loads from the same shared addresses each time round. */
static bool spins(const Program *program, const Op *branch) {
    const Op *body[REACH_OPS];
    bool varying[MAX_ROWS] = {0}, polls = false;
    u32 count = 0;
    for (const Op *op = program->ops; op < program->ops + program->op_count; op++) {
        if (op->offset < branch->immediate || op->offset > branch->offset) continue;
        if (count == REACH_OPS) return false;
        mark_results(varying, body[count++] = op, true);
    }
    qsort(body, count, sizeof *body, by_offset);
    for (const Op **op = body; op < body + count; op++) {
        bool loads = (*op)->size && (*op)->results[0], shared = (*op)->space == SHARED || (*op)->space >= GENERIC;
        if (loads && shared && any_marked(varying, (*op)->operands, 2)) return false;
        polls |= loads && shared;
        mark_results(varying, *op, (loads && (*op)->space != CONSTANT) || reads_marked(varying, *op));
    }
    return polls;
}

/* Follows the loaded value as far as the next store or barrier. */
static Use follow(const Program *program, const Op *load) {
    bool loaded[MAX_ROWS] = {0}, tested = false, fenced = false, selected = false;
    mark_results(loaded, load, true);
    for (const Op *op = load + 1; op < program->ops + program->op_count && op - load < REACH_OPS; op++) {
        bool guarded = any_marked(loaded, &op->guard, 1), depends = guarded || reads_marked(loaded, op);
        Role role = role_of(op);
        tested |= guarded && (role > SELECT || op->size);
        fenced |= role == FENCE;
        if (role == UPDATE && op->space != GLOBAL && any_marked(loaded, op->operands + EXPECTED_SLOT, 2))
            return SWAPPED;
        if (tested && (fenced || (role == UPDATE && op->space != GLOBAL))) return POLLED;
        if (tested && role == BRANCH && op->immediate <= op->offset && spins(program, op)) return POLLED;
        if (role == SELECT && depends && !guarded && !any_marked(loaded, op->operands, 1))
            selected = true, depends = false;
        if (role == STORE || role == UPDATE || role == BOUNDARY) {
            selected &= !depends;
            break;
        }
        mark_results(loaded, op, depends);
    }
    return tested ? TESTED : selected ? SELECTED : DATA;
}

Use use_of(Program *program, u32 index) {
    Op *op = &program->ops[index];
    if (!op->size || !op->results[0]) return DATA;
    if (!op->link) op->link = follow(program, op);
    return op->link;
}

/* Whether a write is the first after a fence that releases. */
bool follows_fence(const Program *program, u32 index) {
    for (u32 distance = 1; distance <= index && distance < REACH_OPS; distance++) {
        const Op *op = &program->ops[index - distance];
        Role role = role_of(op);
        if (role == FENCE && op->immediate) return true;
        if (role == STORE || role == UPDATE || role == BOUNDARY) return false;
    }
    return false;
}

/* Every access is seen by all at once, so this only marks the place. With the immediate set, it also releases. */
OP(fence, "", "") {}
