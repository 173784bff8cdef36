"""Translates machine code as waves reach it, and keeps the translations for later dispatches."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from threading import Lock
from typing import Any, Protocol

from hcq.mock.shader.builder import TRUE, Builder
from hcq.mock.shader.faults import UnknownInstructionError, UnsupportedError
from hcq.mock.shader.native import allocated, ffi, interpreter, library
from hcq.mock.shader.pages import PageTable

MAX_INSTRUCTION_BYTES = 16
KEY_BYTES = 256
KEPT_KEYS = 1024
KEPT_PER_KEY = 32


class Lowering(Protocol):
    def lower(self, code: bytes, offset: int) -> tuple[int, bool]:
        """Emit the instruction that `code` starts with, or raise `UnsupportedError`.

        `offset` counts from the entry point. Returns the instruction's length, and whether the next can follow it.
        """


class Target(Hashable, Protocol):
    """An instruction set, with every setting that changes the translation. Equal targets share translations."""

    @property
    def arch(self) -> str: ...

    def begin(self, out: Builder) -> Lowering:
        """Emit what sets up a new wave's registers."""


class Program:
    """The micro-ops of one kernel. They do not depend on its address."""

    def __init__(self, target: Target, lanes: int, key: Hashable) -> None:
        self._library = interpreter(lanes).library
        self.handle = ffi.gc(allocated(self._library.hcq_program_new()), self._library.hcq_program_free)
        self.key = key
        self._arch = target.arch
        self._builder = Builder(lanes)
        self._lowering = target.begin(self._builder)
        self._op_count = 0
        self._op_indices: dict[int, int] = {}
        self._code_start, self._code = 0, b""
        self._builder.branch(immediate=0)
        self._extend(self._take_instruction(0))

    def matches(self, pages: PageTable, entry: int) -> bool:
        """Whether all that has been translated is what lies around `entry` now."""
        return pages.fetch(entry + self._code_start, len(self._code)) == self._code

    def reach(self, pages: PageTable, entry: int, offset: int) -> bool:
        """Make `offset` a place that branches can go to. False if no code can be fetched from there."""
        if offset not in self._op_indices:
            start, end = min(offset, self._code_start), max(offset + 4, self._code_start + len(self._code))
            # One stretch of bytes must cover the program, so that checking it stays cheap.
            if end - start > 2**28 or len(pages.fetch(entry + start, end - start)) < end - start:
                return False
            end = max(end, self._translate(pages, entry, offset))
            self._code_start, self._code = start, pages.fetch(entry + start, end - start)
        allocated(self._library.hcq_program_label(self.handle, offset, self._op_indices[offset]))
        return True

    def refusal(self, number: int, offset: int) -> UnknownInstructionError:
        encoding = self._code[offset - self._code_start :][:MAX_INSTRUCTION_BYTES]
        return UnknownInstructionError(self._arch, offset, encoding, self._builder.refusals[number])

    def _translate(self, pages: PageTable, entry: int, offset: int) -> int:
        """Translate up to the first instruction that nothing follows. Returns where the bytes that mattered end."""
        ops: list[Any] = []
        while True:
            code = pages.fetch(entry + offset, MAX_INSTRUCTION_BYTES)
            if offset in self._op_indices or not code:
                self._builder.branch(immediate=offset)
                ops += self._take_instruction(offset)
                break
            self._op_indices[offset] = self._op_count + len(ops)
            try:
                length, continues = self._lowering.lower(code, offset)
            except UnsupportedError as error:
                # What follows a trap or a call that never returns need not be code, so this fails only if it is run.
                self._builder.take_instruction()
                self._builder.refuse_if(TRUE, str(error))
                length, continues = len(code), False
            ops += self._take_instruction(offset)
            offset += length
            if not continues:
                break
        self._extend(ops)
        return offset

    def _take_instruction(self, offset: int) -> list[Any]:
        ops = self._builder.take_instruction()
        if ops:
            ops[0].flags |= library.STARTS_INSTRUCTION
        return [
            (
                self._builder.definitions[op.name].function,
                op.immediate,
                offset,
                op.guard,
                op.results,
                op.operands,
                op.rounding,
                op.space,
                op.size,
                op.flags,
            )
            for op in ops
        ]

    def _extend(self, ops: list[Any]) -> None:
        out = self._builder
        tables = (ops, len(ops), list(out.constants), len(out.constants), out.ranges, len(out.ranges))
        allocated(self._library.hcq_program_extend(self.handle, *tables, out.row_count))
        self._op_count += len(ops)


class ProgramCache:
    """Finds programs by their code. A program grows while it runs, so it is lent to one dispatch at a time."""

    def __init__(self) -> None:
        self._idle: OrderedDict[Hashable, list[Program]] = OrderedDict()
        self._lock = Lock()

    def borrow(self, target: Target, lanes: int, pages: PageTable, entry: int) -> Program:
        key = (target, lanes, pages.fetch(entry, KEY_BYTES))
        with self._lock:
            candidates = self._idle.get(key, [])
            for program in candidates:
                if program.matches(pages, entry):
                    candidates.remove(program)
                    return program
        return Program(target, lanes, key)

    def give_back(self, program: Program) -> None:
        with self._lock:
            self._idle[program.key] = [program, *self._idle.pop(program.key, ())][:KEPT_PER_KEY]
            if len(self._idle) > KEPT_KEYS:
                self._idle.popitem(last=False)
