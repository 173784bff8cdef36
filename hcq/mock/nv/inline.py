"""Data that comes among the compute engine's methods, and that the engine writes to memory."""

from __future__ import annotations

from array import array

from hcq.mock.errors import RuleError
from hcq.mock.nv.methods import Registers, named
from hcq.mock.nv.pipeline import Pipeline
from hcq.nv.abi import clc6c0


class InlineToMemory:
    """One line of whole words, as libcuda sends a constant bank."""

    def __init__(self, pipeline: Pipeline, registers: Registers) -> None:
        self._pipeline = pipeline
        self._registers = registers
        self._address = self._missing = 0
        self._flushes = False
        self._words = array("I")

    def launch(self, word: int) -> None:
        fields, registers = named(clc6c0.LAUNCH_DMA, word), self._registers
        nbytes = registers[clc6c0.LINE_LENGTH_IN.number]
        is_line = fields["DST_MEMORY_LAYOUT"] == "PITCH" and registers[clc6c0.LINE_COUNT.number] == 1
        if not is_line or nbytes % 4 or not fields["COMPLETION_TYPE"].startswith("FLUSH"):
            raise RuleError("the mock cannot run LAUNCH_DMA, except for one line of whole words without a semaphore")
        self.require_complete()
        self._address = registers[clc6c0.OFFSET_OUT_UPPER.number] << 32 | registers[clc6c0.OFFSET_OUT.number]
        self._missing, self._flushes = nbytes // 4, fields["COMPLETION_TYPE"] == "FLUSH_ONLY"

    def load(self, word: int) -> None:
        if not self._missing:
            raise RuleError("LOAD_INLINE_DATA brings more than LAUNCH_DMA has announced")
        self._words.append(word)
        self._missing -= 1
        if not self._missing:
            self._pipeline.store_inline(self._address, self._words.tobytes(), flush=self._flushes)
            del self._words[:]

    def require_complete(self) -> None:
        if self._missing:
            raise RuleError(f"the inline data for {self._address:#x} lacks its last {self._missing} words")
