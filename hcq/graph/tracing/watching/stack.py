"""The operands of a frame that a hook has stopped. CPython has no API for them, so this knows where it keeps them."""

import ctypes
import dis
import functools
import sys
from types import CodeType, FrameType

# The words of `_PyInterpreterFrame` before `localsplus`, which holds the variables and then the operands.
_HEADER_WORDS = {(3, 11): 9, (3, 12): 9, (3, 13): 9, (3, 14): 10}.get(sys.version_info[:2])
_WORD = ctypes.sizeof(ctypes.c_size_t)
_F_FRAME = object.__basicsize__ + _WORD  # in `PyFrameObject`, after `f_back`
_UNCOUNTED = 1  # from 3.14 on, this bit marks a reference that the frame does not own

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_LAST_OF_BLOCK = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_LAST_OF_BLOCK |= {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}


class Operand:
    """Only for a place that `find_operands` has given for the frame's instruction, and only while it stands there."""

    def __init__(self, frame: FrameType, place: int) -> None:
        assert _HEADER_WORDS
        data = ctypes.c_size_t.from_address(id(frame) + _F_FRAME).value
        self._word = ctypes.c_size_t.from_address(data + _WORD * (_HEADER_WORDS + place))

    @property
    def id(self) -> int:
        """Also for a place that holds no object, as one beside a function that is about to be called may."""
        return self._word.value & ~_UNCOUNTED

    def get(self) -> object:
        """Not by `ctypes.cast`, which would turn a Ctrl-C into an error of its own."""
        return ctypes.py_object.from_buffer_copy(ctypes.c_size_t(self.id)).value

    def set(self, value: object) -> None:
        """In this order, so that a Ctrl-C between the steps only leaks an object."""
        old, is_owned = self.get(), not self._word.value & _UNCOUNTED
        ctypes.pythonapi["Py_IncRef"](ctypes.py_object(value))
        self._word.value = id(value)
        if is_owned:
            ctypes.pythonapi["Py_DecRef"](ctypes.py_object(old))


@functools.cache
def is_layout_known() -> bool:
    """By the table, and by finding a variable where the table says."""
    witness = object()
    return (
        sys.implementation.name == "cpython" and bool(_HEADER_WORDS) and Operand(sys._getframe(), 0).id == id(witness)
    )


def find_operands(code: CodeType, instructions: list[dis.Instruction]) -> dict[int, range]:
    """By offset, the places that are filled before each instruction. Nothing for code whose stack does not add up."""
    first = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    index_of = {each.offset: index for index, each in enumerate(instructions)}
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    pending = [(0, 0), *((index_of[each.target], each.depth + each.lasti + 1) for each in handlers)]
    depths: dict[int, int] = {}
    while pending:
        index, depth = pending.pop()
        each = instructions[index]
        if not 0 <= depth <= code.co_stacksize or depths.get(each.offset, depth) != depth:
            return {}
        if each.offset in depths:
            continue
        depths[each.offset] = depth
        if each.opcode in _JUMPS:
            pending.append((index_of[each.argval], depth + dis.stack_effect(each.opcode, each.arg, jump=True)))
        if each.opname == "RETURN_GENERATOR":  # its first resumption pushes a value, which only 3.13 and later count
            pending.append((index + 1, depth + 1))
        elif each.opname not in _LAST_OF_BLOCK and index + 1 < len(instructions):
            pending.append((index + 1, depth + dis.stack_effect(each.opcode, each.arg, jump=False)))
    return {offset: range(first, first + depth) for offset, depth in depths.items()}
