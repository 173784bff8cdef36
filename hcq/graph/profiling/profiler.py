"""Timing work on the GPU. While a profile is open, all work is submitted in a form that has timestamps in it."""

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, assert_never

from hcq.api import eager, work
from hcq.api.device import Device
from hcq.api.nodes import MOST_DEPTH, Copy, Fill, Launch, WhileLoop, Work
from hcq.api.queue import Queue
from hcq.api.view import BYTE, View
from hcq.errors import UsageError
from hcq.graph.encode import Builder
from hcq.graph.graph import Graph
from hcq.graph.passes.plan import Plan, Step
from hcq.graph.passes.regions import Region
from hcq.graph.profiling.logs import Log, lay_out_logs
from hcq.graph.profiling.stamps import PAIR_BYTES, STAMP_BYTES, declare_stamps, timed
from hcq.graph.profiling.timeline import Event, Track, write_timeline
from hcq.graph.storage.files import PathLike, replacing
from hcq.native import core
from hcq.runtime.executable import CommandBuffer, Executable, Linker
from hcq.runtime.ring import Ring
from hcq.runtime.runtime import Runtime

_lock = threading.RLock()  # reentrant, since a finalizer may submit


@contextlib.contextmanager
def profile(path: PathLike) -> Iterator[None]:
    """Write the work that any thread submits meanwhile to `path`, in Chrome's trace format, which Perfetto opens.

    Leaving the block waits for that work. After an exception it waits for nothing, and writes what has ended.
    """
    work.refuse_in_capture("hcq.profile")
    profiler, origin_ns, failure = Profiler(), time.monotonic_ns(), None
    with replacing(path) as file:
        with _lock:
            if work.profiler is not None:
                raise UsageError("a profile is already open, and it records the work of all threads")
            work.profiler = profiler
            core.divert_all_threads(True)
        try:
            try:
                yield
            finally:
                work.profiler = None
                core.divert_all_threads(False)
            profiler.wait()
        except BaseException as error:  # the timeline up to a failure is often the one that is wanted
            failure = error
        write_timeline(file, profiler.finish(), origin_ns)
    if failure:
        raise failure


class _Label(NamedTuple):
    """What one pair of timestamps is around."""

    device: Device
    ring: Ring
    name: str
    category: str
    details: dict[str, Any]
    nesting: int = 0  # of a condition or a loop: 1 if it holds no others, and so on


_Logged: TypeAlias = Sequence[tuple[Log, dict[int, _Label]]]  # with the labels of its ring's nodes, by their pairs


class _Submission(NamedTuple):
    stamps: View
    labels: Sequence[_Label]
    logged: _Logged


class Profiler:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._submissions: dict[Runtime, deque[_Submission]] = {}
        self._eager: dict[Hashable, Executable] = {}
        self._graphs: weakref.WeakKeyDictionary[Graph, dict[bytes, tuple[Executable, list[_Label], _Logged]]]
        self._graphs = weakref.WeakKeyDictionary()

    def add(self, node: Work) -> None:
        form = eager.form_of(node)
        if form not in self._eager:
            self._eager[form] = eager.link(node, lambda linker, commands: timed(commands, declare_stamps(linker), 0))
        stamps = self._stamps(node.device, 1)
        self._eager[form].call(stamps.span(), *eager.arguments_of(node))
        self._follow(stamps, [_label(node)])

    def submit(self, queue: Queue, patched: Executable) -> None:
        """Link the queue's commands anew with timestamps between them, and give them the values of `patched`."""
        device, labels = queue.device, list[_Label]()
        stamps = self._stamps(device, len(queue))

        @contextlib.contextmanager
        def around(linker: Linker, commands: CommandBuffer, index: int) -> Iterator[None]:
            command = queue._commands[index]
            if command.verb in ("signal", "timestamp", "raw"):  # raw packets may span commands
                yield
            else:
                name, category = (command.program.name, "kernel") if command.program else (command.verb,) * 2
                labels.append(_Label(device, queue._ring, name, category, {"command": index}))
                with timed(commands, stamps.address, len(labels) - 1):
                    yield
            if index == len(queue) - 1:
                linker.touch(stamps.allocation, commands.bit)

        executable = queue._encode(dict(enumerate(queue._commands)), around)
        executable.adopt(patched, set())
        assert len(executable._nodes) == len(patched._nodes)  # constant timestamps add no slots
        executable.persist(executable.submit)
        self._follow(stamps, labels)

    def replay(self, graph: Graph, overlaps: bytes, *arguments: object) -> None:
        schedules = self._graphs.setdefault(graph, {})
        if overlaps not in schedules:
            plan = Plan(graph._trace, overlaps)
            labels = _labels(plan)
            logged: _Logged = [
                (log, {index: label for index, label in enumerate(_labels(body)) if label.ring is ring})
                for (body, ring), log in lay_out_logs(plan).items()
            ]
            schedules[overlaps] = Builder(graph._runtime, plan).build(stamped=True), labels, logged
        executable, labels, logged = schedules[overlaps]
        stamps = self._stamps(graph._trace.nodes[0].device, logged[-1][0].end // PAIR_BYTES if logged else len(labels))
        for log, _ in logged:
            log.reset(stamps.address)
        executable.call(*arguments, stamps.span())
        self._follow(stamps, labels, logged)

    def wait(self) -> None:
        for runtime, submissions in list(self._submissions.items()):
            for stamps, *_ in list(submissions) if runtime.context.usable else ():
                runtime.monitor.wait_for_domain(stamps.allocation.domain, "the work in a profile")

    def finish(self) -> list[Event]:
        with _lock:
            for runtime in self._submissions:
                runtime.before_release.remove(self._collect_all)
        self._collect_all()
        return self._events

    def _stamps(self, device: Device, count: int) -> View:
        return device._allocate((count * PAIR_BYTES,), BYTE, host=True)

    def _follow(self, stamps: View, labels: Sequence[_Label], logged: _Logged = ()) -> None:
        """Also reads the timestamps of work that has ended, so that a long profile pins little memory."""
        runtime = stamps.device._runtime
        with _lock:
            if runtime not in self._submissions:
                self._submissions[runtime] = deque()
                runtime.before_release.append(self._collect_all)
            submissions = self._submissions[runtime]
            submissions.append(_Submission(stamps, labels, logged))
            while submissions and not submissions[0].stamps.allocation.domain.pending():
                self._collect(submissions.popleft())

    def _collect_all(self) -> None:
        with _lock:
            for submissions in self._submissions.values():
                for submission in [submissions.popleft() for _ in range(len(submissions))]:
                    if submission.stamps.allocation.domain.pending():
                        submissions.append(submission)
                    else:
                        self._collect(submission)

    def _collect(self, submission: _Submission) -> None:
        if not submission.stamps.device._runtime.context.usable:
            return
        first = submission.stamps.address
        self._events += [_event(label, first + index * PAIR_BYTES) for index, label in enumerate(submission.labels)]
        for log, labels in submission.logged:
            for run, address in enumerate(log.runs(first)):
                self._events += [
                    _event(label._replace(details=label.details | {"run": run}), address + index * PAIR_BYTES)
                    for index, label in labels.items()
                ]


def _event(label: _Label, address: int) -> Event:
    """The slices of one track never overlap, so those that span others have tracks of their own."""
    device, ring, name, category, details, nesting = label
    agent, model = device._agent, getattr(device._devices.machine, "model", None)
    process = f"{agent}, modelled as {model}" if model else str(agent)
    if nesting:
        track = Track(agent.device_id, process, 1 + nesting, f"conditions and loops, {nesting} deep")
    else:
        number = 0 if ring is agent.compute else 1 if ring is agent.copy else 2 + MOST_DEPTH + ring.index
        track = Track(agent.device_id, process, number, f"{ring.role} queue")
    times = agent.gpu.read_timestamp(address), agent.gpu.read_timestamp(address + STAMP_BYTES)
    return Event(track, *times, name, category, details)


def _labels(plan: Plan) -> list[_Label]:
    return [
        _label(plan.transfers.get(node, node), graph=plan.trace.name, node=origin)._replace(ring=node.ring)
        for node, origin in zip(plan.nodes, plan.origins.tolist(), strict=True)
    ]


def _label(node: Step, /, **details: Any) -> _Label:
    nesting = 0
    match node:
        case Launch(config=config):
            if not node.program.is_indirect and all(isinstance(each, int) for each in (*config.grid, *config.block)):
                details |= {"grid": list(config.grid), "block": list(config.block)}
        case Copy():
            details |= _size(node.dest) | {"from": _place(node.src), "to": _place(node.dest)}
        case Fill():
            details |= _size(node.dest)
        case Region():
            nesting = node.nesting
            details |= {"at most": node.node.at_most} if isinstance(node.node, WhileLoop) else {}
        case _:
            assert_never(node)
    return _Label(node.device, node.ring, node.name, node.kind, details, nesting)


def _place(view: View) -> str:
    return "host" if view.host else f"GPU {view.device.index}"


def _size(view: View) -> dict[str, int]:
    return {"bytes" if isinstance(view.nbytes, int) else "bytes at most": view.max_nbytes}
