"""One row under measurement: its buffers, its loop, and the check of what its calls did.

`tools/compare_commits.py` runs this on other versions of hcq, so it and what it imports use public names alone.
"""

import contextlib
import gc
from collections.abc import Iterator

from hcq.cli.bench.loops import Testbed
from hcq.cli.bench.rows import BenchRow
from hcq.cli.bench.timing import Sampler
from hcq.cli.bench.workloads import NumpyTwin, Operands


class Trial:
    def __init__(self, bed: Testbed, row: BenchRow) -> None:
        self._bed = bed
        self._row = row
        self._gpus = bed.gpus[: row.gpus]
        for gpu in self._gpus:
            bed.kernel.load(gpu)
        self._gate = self._gpus[0].signal()
        self._operands = Operands(bed.platform)
        self._twin = NumpyTwin(row.workload)
        self._right = True
        self.work = row.workload(bed.platform, self._operands)
        self._loop = row.loop(bed, self.work)
        bed.devices.synchronize()
        if row.per_node:
            self.sampler = Sampler(self._loop.issue, self.work.calls, self._drain, units=self._loop.nodes, lead_in=0)
        else:
            self.sampler = Sampler(self._loop.issue, self.work.calls, self._drain, self._held)

    def count(self) -> tuple[int | None, int | None]:
        """The ioctls and doorbells of one call, which only a mock counts."""
        if not (machine := self._bed.devices.machine) or self._row.per_node:
            return None, None
        with self._loop.around():
            ioctls, doorbells = machine.stats.ioctls, machine.stats.doorbells
            self.sampler.time(1)
            counts = machine.stats.ioctls - ioctls, machine.stats.doorbells - doorbells
        self._drain()
        return counts

    def verify(self) -> bool:
        """Whether every call so far has returned what it should, and left every buffer as numpy has it."""
        found = [buffer.numpy() for buffer in self._operands.buffers]
        self._right &= self._twin.agrees(self.sampler.issued, found)
        return self._right

    def _drain(self) -> None:
        self._right &= self._loop.settle()
        if self._row.overwrites:
            self.verify()
        self._bed.devices.synchronize()
        if machine := self._bed.devices.machine:
            machine.run()  # the packets behind the last signal
            gc.collect(0)  # or the next build would pay for searching the mock's new objects

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        value = self._gate.value + 1
        try:
            for gpu in self._gpus:
                gpu.compute_queue().wait(self._gate, value).submit()
                gpu.copy_queue().wait(self._gate, value).submit()
            with self._loop.around():
                yield
        finally:
            self._gate.value = value
