"""The rows of `hcq bench`: the host's time in hcq's public calls."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import hcq
from hcq.cli.bench import workloads
from hcq.cli.bench.timing import Issue, Pair, Sampler, Spread, Timing, repeat
from hcq.cli.bench.workloads import THREADS, Call, Memory, Platform, Work, Workload, chain
from hcq.graph.encode import Builder
from hcq.graph.passes.plan import Plan
from hcq.hal.system import PAGE
from hcq.native import core


class Row(NamedTuple):
    title: str
    mode: str  # how the work is issued: a method of `Bench`, or "build"
    workload: Workload
    target: float | None  # microseconds
    batch: int = 8  # calls
    batches: int = 7  # on mock GPUs, whose time goes into running them
    gpus: int = 1
    control: str | None = None  # the row that its target refers to, which is measured in turns with it


ROWS = {
    "replay-10": Row("replay, 10 kernels, 2 inputs changed", "replay", partial(chain, 10), None, batches=101),
    "replay-1000": Row("replay, 1,000 kernels, 2 inputs changed", "replay", partial(chain, 1000), 1),
    "replay-10000": Row(
        "replay, 10,000 kernels, 2 inputs changed",
        "replay",
        partial(chain, 10_000),
        None,
        batches=5,
        control="replay-10",
    ),
    "replay-shared": Row(
        "replay, 1,000 kernels that all use those 2", "replay", partial(workloads.chain_on_arguments, 1000), None
    ),
    "replay-inputs": Row(
        "replay, 1,000 kernels, 1,000 inputs changed", "replay", partial(workloads.chain_of_inputs, 1000), 20
    ),
    "replay-4-gpus": Row(
        "replay, 4 GPUs, 500 kernels and 500 copies", "replay", partial(workloads.relay, 4, 500), 10, gpus=4
    ),
    "replay-output": Row(
        "replay, 11 kernels, returning a new buffer", "returning", partial(chain, 10), None, batches=101
    ),
    "replay-python": Row(
        "replay, 10 kernels, inputs in a namespace", "namespace", partial(chain, 10), None, batches=31
    ),
    "jit": Row(
        "@hcq.jit, 10 kernels, 2 inputs changed", "jit", partial(chain, 10), None, batches=101, control="replay-10"
    ),
    "eager": Row("eager launch, 3 buffers", "eager", workloads.one_launch, 2, batch=100, batches=31),
    "update-exec": Row("update_exec, then submit", "update_exec", workloads.one_launch, 1, batch=100, batches=31),
    "update-copy": Row("update_copy, then submit", "update_copy", workloads.one_copy, 1, batch=100, batches=31),
    "build": Row("capture and build, for each of 1,000 nodes", "build", partial(chain, 1000), 20, batches=21),
    "build-layers": Row(
        "capture and build, other buffers in each node", "build", partial(workloads.layers, 1000), 20, batches=21
    ),
    "build-4-gpus": Row(
        "capture and build, the 1,000 nodes on 4 GPUs",
        "build",
        partial(workloads.relay, 4, 500),
        20,
        batches=21,
        gpus=4,
    ),
}
REAL_BATCHES = 101
IMPORT_TARGET = 50_000


class Stream(NamedTuple):
    """What the GPUs are sent for each node of a graph."""

    words: float  # of commands
    data_bytes: float  # that the commands point to: arguments and QMDs
    barriers: float  # after earlier work of its own queue
    waits: float  # for another queue


class Result(NamedTuple):
    timing: Timing
    ioctls: float | None = None  # for each call; only a mock counts these two
    doorbells: float | None = None
    stream: Stream | None = None
    in_turns: Pair | None = None


class Bench:
    """Measures on GPUs of one architecture."""

    def __init__(self, devices: hcq.Devices, arch: str) -> None:
        self.devices = devices
        self.gpus = [gpu for gpu in devices if gpu.arch == arch]
        self.kernel = kernel = hcq.Kernel(workloads.source(), "mix")
        self.platform = Platform(
            lambda rank, array: self.gpus[rank].array(array),
            hcq.Buffer.numpy,
            lambda out, a, b: kernel[1, THREADS](out, a, b),
            hcq.copy,
        )
        self._gate = self.gpus[0].signal()
        if devices.machine:
            _touch_rings(devices)

    def measure(self, row: Row, batches: int | None = None) -> Result:
        """Raises `MismatchError` unless every buffer ends as numpy has it."""
        batches = batches or (row.batches if self.devices.machine else REAL_BATCHES)
        for gpu in self.gpus[: row.gpus]:
            self.kernel.load(gpu)
        if row.mode == "build":
            with self.building(row) as (build, nodes):
                return Result(repeat(build, batches, nodes))
        with self._verified(row) as (work, issued):
            sampler = self._sampler(row, work, issued)
            timing = sampler.measure(row.batch, batches)
            in_turns = None
            if row.control:
                with self._verified(control := ROWS[row.control]) as (other, its_issued):
                    in_turns = sampler.compare(self._sampler(control, other, its_issued), row.batch, batches)
            stream = _stream(hcq.capture(work.step, *work.calls[0])) if row.mode == "replay" else None
            return Result(timing, *self._count(sampler), stream, in_turns)

    @contextlib.contextmanager
    def building(self, row: Row) -> Iterator[tuple[Callable[[], object], int]]:
        """What captures the row's graph once more, and its number of nodes. The last graph is run and checked."""
        with self._verified(row) as (work, issued):
            graphs = [hcq.capture(work.step, *work.calls[0])]
            yield lambda: graphs.append(hcq.capture(work.step, *work.calls[0])), len(graphs[0])
            graphs[-1](*work.calls[1])
            issued.append(1)

    def replay(self, work: Work) -> Issue:
        return _loop(hcq.capture(work.step, *work.calls[-1]))

    def returning(self, work: Work) -> Issue:
        """The step writes a buffer that the graph returns, and one more kernel takes that to where it is checked."""
        gpu, zeros = self.gpus[0], self.gpus[0].zeros(THREADS, "uint32")

        def step(out: hcq.Buffer, x: hcq.Buffer) -> hcq.Buffer:
            work.step(returned := gpu.empty(THREADS, "uint32"), x)
            self.platform.mix(out, zeros, returned)
            return returned

        return _loop(hcq.capture(step, *work.calls[-1]))

    def namespace(self, work: Work) -> Issue:
        """One of the calls that the native core leaves to Python."""
        work.calls[:] = [(SimpleNamespace(out=out, x=x),) for out, x in work.calls]
        return _loop(hcq.capture(lambda inputs: work.step(inputs.out, inputs.x), *work.calls[-1]))

    def jit(self, work: Work) -> Issue:
        return _loop(hcq.jit(work.step))

    def eager(self, _: Work) -> Issue:
        kernel = self.kernel

        def issue(calls: Sequence[Call]) -> None:
            for out, a, b in calls:
                kernel[1, THREADS](out, a, b)

        return issue

    def update_exec(self, work: Work) -> Issue:
        queue = self.gpus[0].compute_queue().exec(self.kernel, work.calls[-1], 1, THREADS).bind()

        def issue(calls: Sequence[Call]) -> None:
            for args in calls:
                queue.update_exec(0, args=args).submit()

        return issue

    def update_copy(self, work: Work) -> Issue:
        queue = self.gpus[0].copy_queue().copy(*work.calls[-1]).bind()

        def issue(calls: Sequence[Call]) -> None:
            for dest, src in calls:
                queue.update_copy(0, dest, src).submit()

        return issue

    @contextlib.contextmanager
    def _verified(self, row: Row) -> Iterator[tuple[Work, list[int]]]:
        """The row's work, and a list for the indices of the calls that the GPUs are to run."""
        memory, issued = Memory(self.platform), list[int]()
        work = row.workload(self.platform, memory)
        self.devices.synchronize()
        yield work, issued
        found = [buffer.numpy() for buffer in memory.buffers]
        workloads.verify(f"{row.title} on {self.gpus[0].arch}", row.workload, issued, found)

    def _sampler(self, row: Row, work: Work, issued: list[int]) -> Sampler:
        issue, held = getattr(self, row.mode)(work), partial(self._held, row.gpus)
        return Sampler(issue, work.calls, self._drain, held, issued)

    def _drain(self) -> None:
        self.devices.synchronize()
        if machine := self.devices.machine:
            machine.run()  # the packets behind the last signal

    def _count(self, sampler: Sampler) -> tuple[int | None, int | None]:
        """The ioctls and doorbells of one call."""
        if not (machine := self.devices.machine):
            return None, None
        ioctls, doorbells = machine.stats.ioctls, machine.stats.doorbells
        sampler.time(1)
        return machine.stats.ioctls - ioctls, machine.stats.doorbells - doorbells

    @contextlib.contextmanager
    def _held(self, gpus: int) -> Iterator[None]:
        value = self._gate.value + 1
        for gpu in self.gpus[:gpus]:
            gpu.compute_queue().wait(self._gate, value).submit()
            gpu.copy_queue().wait(self._gate, value).submit()
        try:
            yield
        finally:
            self._gate.value = value


def measure_import(module: str, times: int) -> Timing:
    """In fresh interpreters that have imported numpy. The first also compiles the bytecode, as an installer does."""
    program = f"import numpy, time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        run = partial(subprocess.check_output, [sys.executable, "-c", program], env=environment)
        first, *samples = (float(run()) * 1e6 for _ in range(1 + times))
    return Timing(Spread.of(samples), first)


def _touch_rings(devices: hcq.Devices) -> None:
    """A real driver has pinned these pages. The mock has not, and a ring's first lap would time page faults."""
    runtime = devices._runtime
    spans = [(ring.spec.words, 4 * ring.spec.nwords) for ring in runtime.rings]
    for address, nbytes in spans + [(segment.address, segment.nbytes) for segment in runtime._fixed]:
        first_bytes = core.view(address, nbytes)[::PAGE]
        first_bytes[:] = bytes(first_bytes)


def _loop(function: Callable[..., object]) -> Issue:
    def issue(calls: Sequence[Call]) -> None:
        for args in calls:
            function(*args)

    return issue


def _stream(graph: hcq.Graph) -> Stream:
    plan = Plan(graph._trace)
    data, *commands = Builder(graph._runtime, plan, {}).build().sections
    barriers, waits = sum(step.barrier for step in plan.steps), sum(len(step.waits) for step in plan.steps)
    return Stream(*(total / len(graph) for total in (sum(map(len, commands)) / 4, len(data), barriers, waits)))
