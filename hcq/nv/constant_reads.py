"""Which words of the constant banks a kernel's code reads. No record of a cubin tells."""

import numpy as np

from hcq.nv.chips import driver_area

_CONSTANT_OPERAND_FORMS = (3, 5)  # in bits 11:9 of an instruction
_UNIFORM_LOAD = 0x7AC  # Blackwell's, whose offset starts a bit lower than that of all others


def constant_reads(text: memoryview, bank: int) -> set[int]:
    """The offsets that its instructions name."""
    low = np.frombuffer(text, np.uint64)[::2].astype(np.int64)
    low = low[np.isin(low >> 9 & 7, _CONSTANT_OPERAND_FORMS) & (low >> 54 & 0x1F == bank)]
    return set((low >> np.where(low & 0xFFF == _UNIFORM_LOAD, 37, 38) & 0xFFFC).tolist())


def reads_grid_barrier(text: memoryview, sm: int) -> bool:
    """Its address is in two special registers, which the compiler reads one by one."""
    high = driver_area(sm).grid_barrier
    return {high, high + 4} <= constant_reads(text, 0)
