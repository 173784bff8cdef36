/* The list of micro-ops, and programs made of them. */
#include "interpreter.h"

enum { MAX_DEFINITIONS = 1024 };

static Definition definitions[MAX_DEFINITIONS];
static u32 definition_count;

void define_op(const char *name, const char *results, const char *operands, OpFunction *function) {
    if (definition_count == MAX_DEFINITIONS) abort();
    definitions[definition_count++] = (Definition){name, results, operands, (uintptr_t)function};
}

const Definition *hcq_definition(u32 index) { return index < definition_count ? &definitions[index] : NULL; }

Program *hcq_program_new(void) { return calloc(1, sizeof(Program)); }

void hcq_program_free(Program *program) {
    free(program->ops);
    free(program->constants);
    free(program->labels);
    free(program->ranges);
    free(program);
}

bool hcq_program_extend(Program *program, const Op *ops, u32 op_count, const u32 *constants, u32 constant_count,
                        const uint16_t *ranges, u32 range_words, u32 row_count) {
    Op *all_ops = realloc(program->ops, (program->op_count + op_count) * sizeof(Op));
    if (!all_ops) return false;
    program->ops = all_ops;
    if (constant_count > program->constant_count) {
        Row *rows = aligned_alloc(sizeof(Row), constant_count * sizeof(Row));
        if (!rows) return false;
        for (u32 index = 0; index < constant_count; index++) EACH_LANE rows[index][lane] = constants[index];
        free(program->constants);
        program->constants = rows;
        program->constant_count = constant_count;
    }
    if (range_words) {
        uint16_t *all_ranges = realloc(program->ranges, range_words * sizeof *ranges);
        if (!all_ranges) return false;
        program->ranges = memcpy(all_ranges, ranges, range_words * sizeof *ranges);
    }
    memcpy(all_ops + program->op_count, ops, op_count * sizeof(Op));
    program->op_count += op_count;
    program->row_count = row_count;
    return true;
}

bool hcq_program_label(Program *program, i64 offset, u32 index) {
    Label *labels = realloc(program->labels, (program->label_count + 1) * sizeof(Label));
    if (!labels) return false;
    program->labels = labels;
    labels[program->label_count++] = (Label){offset, index};
    return true;
}
