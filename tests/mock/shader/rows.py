"""Which rows a micro-op uses."""

from hcq.mock.shader.native import RANGE, library


def range_at(out, slots):
    start = slots[0] % library.CONSTANT_ROW + slots[1] % library.CONSTANT_ROW * library.CONSTANT_ROW
    return out.ranges[start + 1 : start + 1 + out.ranges[start]]


def rows_of(out, op):
    definition, slots = out.definitions[op.name], op.operands
    rows = [op.guard, *(range_at(out, op.results) if definition.result_rows == RANGE else op.results)]
    for count in definition.operand_rows:
        rows += range_at(out, slots) if count == RANGE else slots[:count]
        slots = slots[2 if count == RANGE else count + count % 2 :]
    return rows
