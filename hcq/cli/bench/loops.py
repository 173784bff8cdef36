"""The timed loops: each makes a workload's calls through one of hcq's public entry points."""

import contextlib
import dataclasses
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import hcq
from hcq.cli.bench import workloads
from hcq.cli.bench.timing import CallLoop
from hcq.cli.bench.workloads import THREADS, WINDOWS, CallArguments, Platform, Scenario


class Testbed:
    """The GPUs of one architecture, with the workloads' kernel."""

    communicator: "hcq.Communicator"  # during a row that has a partner

    def __init__(self, devices: hcq.Devices, arch: str) -> None:
        self.devices = devices
        self.gpus = [gpu for gpu in devices if gpu.arch == arch]
        self.kernel = kernel = hcq.Kernel(workloads.source(), "mix")
        self.platform = Platform(
            lambda rank, array: self.gpus[rank].array(array),
            hcq.Buffer.numpy,
            _as_users(lambda out, a, b: kernel[1, THREADS](out, a, b)),
            hcq.copy,
            hcq.fill,
            hcq.Buffer.write,
            lambda buffers, out: hcq.allreduce(buffers, out=out),
            lambda buffer, out: self.communicator.allreduce(buffer, out=out),
        )


class TimedLoop(NamedTuple):
    issue: CallLoop
    settle: Callable[[], bool] = lambda: True  # untimed: uses what the calls returned, and says whether it was right
    around: Callable[[], AbstractContextManager[object]] = nullcontext  # each batch
    nodes: int = 1  # that each call builds


LoopMaker = Callable[[Testbed, Scenario], TimedLoop]


@dataclasses.dataclass
class StepInputs:
    out: hcq.Buffer
    x: hcq.Buffer


def eager(_: Testbed, work: Scenario) -> TimedLoop:
    return _calling(work.step)


def jit(_: Testbed, work: Scenario) -> TimedLoop:
    return _calling(hcq.jit(work.step))


def replay(_: Testbed, work: Scenario) -> TimedLoop:
    return _calling(hcq.capture(work.step, *work.calls[-1]))


def replay_namespace(_: Testbed, work: Scenario) -> TimedLoop:
    return _replay_record(SimpleNamespace, work)


def replay_dataclass(_: Testbed, work: Scenario) -> TimedLoop:
    return _replay_record(StepInputs, work)


def replay_keyword_only(_: Testbed, work: Scenario) -> TimedLoop:
    out, x = work.calls[-1]
    graph = hcq.capture(lambda out, *, x: work.step(out, x), out, x=x)

    def issue(calls: Sequence[CallArguments]) -> None:
        for out, x in calls:
            graph(out, x=x)

    return TimedLoop(issue)


def replay_dropping_results(bed: Testbed, work: Scenario) -> TimedLoop:
    """One more kernel takes the result to where it is checked."""
    zeros = bed.gpus[0].zeros(THREADS, np.uint32)

    def step(out: hcq.Buffer, x: hcq.Buffer) -> hcq.Buffer:
        work.step(result := bed.gpus[0].empty(THREADS, np.uint32), x)
        bed.platform.mix(out, zeros, result)
        return result

    return _calling(hcq.capture(step, *work.calls[-1]))


def replay_keeping_results(bed: Testbed, work: Scenario) -> TimedLoop:
    def step(x: hcq.Buffer) -> hcq.Buffer:
        work.step(result := bed.gpus[0].empty(THREADS, np.uint32), x)
        return result

    def keep(result: hcq.Buffer, out: hcq.Buffer, _: hcq.Buffer) -> None:
        kept.append(result)
        hcq.copy(out, result)

    graph, kept = hcq.capture(step, work.calls[-1][1]), list[hcq.Buffer]()
    return _collecting(lambda calls: [graph(x) for _, x in calls], keep)


def replay_returning_number(_: Testbed, work: Scenario) -> TimedLoop:
    return _replay_returning(work, lambda _, n: 2 * n + 1, lambda number: number)


def replay_returning_slice(_: Testbed, work: Scenario) -> TimedLoop:
    return _replay_returning(work, lambda out, n: out[:n], lambda view: (view.address, view.shape, view.dtype))


def replay_beside_capture(bed: Testbed, work: Scenario) -> TimedLoop:
    return replay(bed, work)._replace(around=lambda: _open_capture(work))


def replay_in_loop(bound: int, bed: Testbed, work: Scenario) -> TimedLoop:
    """The step is the body of a loop, which runs one round."""
    return _calling(hcq.capture(looped(bed, work.step, 1, bound), *work.calls[-1]))


def looped(bed: Testbed, step: Callable[..., object], rounds: int, bound: int) -> Callable[..., None]:
    """A function that repeats the step `rounds` times, in a loop of kernels alone."""
    count_down = hcq.Kernel(workloads.source(), "count_down")
    left = bed.gpus[0].array(np.array([rounds], np.int32))

    def body(*args: Any) -> None:
        step(*args)
        count_down[1, 1](left, rounds)

    def function(*args: Any) -> None:
        hcq.while_loop(left, lambda: body(*args), at_most=bound)
        count_down[1, 1](left, rounds)

    return function


def launch(bed: Testbed, _: Scenario) -> TimedLoop:
    kernel = bed.kernel

    def issue(calls: Sequence[CallArguments]) -> None:
        for out, a, b in calls:
            kernel[1, THREADS](out, a, b)

    return TimedLoop(issue)


def launch_slices(bed: Testbed, _: Scenario) -> TimedLoop:
    kernel = bed.kernel

    def issue(calls: Sequence[CallArguments]) -> None:
        for states, a, b, c, d, x in calls:
            kernel[1, THREADS](states[a:b], states[c:d], x)

    return TimedLoop(issue)


def update_exec(bed: Testbed, work: Scenario) -> TimedLoop:
    queue = bed.gpus[0].compute_queue().exec(bed.kernel, work.calls[-1], 1, THREADS).bind()

    def issue(calls: Sequence[CallArguments]) -> None:
        for args in calls:
            queue.update_exec(0, args=args).submit()

    return TimedLoop(issue)


def update_copy(bed: Testbed, work: Scenario) -> TimedLoop:
    queue = bed.gpus[0].copy_queue().copy(*work.calls[-1]).bind()

    def issue(calls: Sequence[CallArguments]) -> None:
        for dest, src in calls:
            queue.update_copy(0, dest, src).submit()

    return TimedLoop(issue)


def slices(_: Testbed, work: Scenario) -> TimedLoop:
    return _collecting(lambda calls: [x[a:b] for x, a, b in calls], lambda view, _, a, b: work.step(view, 0, b - a))


def views(_: Testbed, work: Scenario) -> TimedLoop:
    def use(view: hcq.Buffer, _: hcq.Buffer, a: int, b: int) -> None:
        work.step(view[4 * a : 4 * b].view(np.uint32), 0, b - a)

    return _collecting(lambda calls: [x.view(np.uint8) for x, _, _ in calls], use)


def reshapes(_: Testbed, work: Scenario) -> TimedLoop:
    def use(view: hcq.Buffer, _: hcq.Buffer, a: int, b: int) -> None:
        work.step(view[a // THREADS], 0, b - a)

    shape = WINDOWS, THREADS
    return _collecting(lambda calls: [x.reshape(shape) for x, _, _ in calls], use)


def allocations(bed: Testbed, work: Scenario) -> TimedLoop:
    """Each buffer replaces the one before. The last of a batch then carries the input of each of its calls."""
    gpu = bed.gpus[0]

    def allocate(calls: Sequence[CallArguments]) -> list[hcq.Buffer]:
        for _ in calls:
            buffer = gpu.empty(THREADS, np.uint32)
        return [buffer] * len(calls)

    def use(buffer: hcq.Buffer, out: hcq.Buffer, a: hcq.Buffer, b: hcq.Buffer) -> None:
        hcq.copy(buffer, b)
        work.step(out, a, buffer)

    return _collecting(allocate, use)


def build(_: Testbed, work: Scenario) -> TimedLoop:
    step = _as_users(work.step)
    return _making_graphs(lambda: hcq.capture(step, *work.calls[-1]))


def load(bed: Testbed, work: Scenario) -> TimedLoop:
    """For a workload without a closure, of which each loaded graph would have a copy of its own."""
    folder = tempfile.TemporaryDirectory()  # it goes with the loop
    hcq.capture(work.step, *work.calls[-1]).save(f"{folder.name}/graph")
    return _making_graphs(lambda: hcq.load(f"{folder.name}/graph", bed.gpus[:1]))


def _as_users(function: Callable[..., object]) -> Callable[..., object]:
    """A capture watches a function for `is`, `id` and `type`, which takes time, unless its file is one of hcq's."""
    function.__code__ = function.__code__.replace(co_filename="<workload>")
    return function


def _calling(function: Callable[..., object]) -> TimedLoop:
    def issue(calls: Sequence[CallArguments]) -> None:
        for args in calls:
            function(*args)

    return TimedLoop(issue)


def _collecting(make: Callable[[Sequence[CallArguments]], list[Any]], use: Callable[..., object]) -> TimedLoop:
    """`make` gives a result for each call. Later `use` gets each with its call, and returns False for a wrong one."""
    batches: list[tuple[list[Any], Sequence[CallArguments]]] = []

    def settle() -> bool:
        answers = [use(result, *call) for batch in batches for result, call in zip(*batch, strict=True)]
        batches.clear()
        return all(answer is not False for answer in answers)

    return TimedLoop(lambda calls: batches.append((make(calls), calls)), settle)


def _making_graphs(make: Callable[[], hcq.Graph]) -> TimedLoop:
    loop = _collecting(lambda calls: [make() for _ in calls], lambda graph, *call: graph(*call))
    return loop._replace(nodes=len(make()))


def _replay_record(record: Callable[..., Any], work: Scenario) -> TimedLoop:
    work.calls[:] = [(record(out=out, x=x),) for out, x in work.calls]
    return _calling(hcq.capture(lambda inputs: work.step(inputs.out, inputs.x), *work.calls[-1]))


def _replay_returning(
    work: Scenario, result: Callable[[hcq.Buffer, int], object], describe: Callable[[Any], object]
) -> TimedLoop:
    """The step takes a number as well, and returns `result` of its output and that number."""

    def step(out: hcq.Buffer, x: hcq.Buffer, n: int) -> object:
        work.step(out, x)
        return result(out, n)

    work.calls[:] = [(*call, n) for n, call in enumerate(work.calls, start=1)]
    graph = hcq.capture(step, *work.calls[-1])
    return _collecting(
        lambda calls: [graph(*args) for args in calls],
        lambda returned, out, _, n: bool(describe(returned) == describe(result(out, n))),
    )


@contextlib.contextmanager
def _open_capture(work: Scenario) -> Iterator[None]:
    """Another thread sleeps inside a capture, so it takes neither the GIL nor the core."""
    entered, may_leave = threading.Event(), threading.Event()

    def step(*args: Any) -> None:
        work.step(*args)
        entered.set()
        may_leave.wait()

    with ThreadPoolExecutor(1) as thread:
        capture = thread.submit(hcq.capture, step, *work.calls[-1])
        capture.add_done_callback(lambda _: entered.set())  # if it fails
        try:
            entered.wait()
            yield
        finally:
            may_leave.set()
        capture.result()
