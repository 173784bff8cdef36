"""Timing work on the GPU. While a profile is open, all work is submitted in a form that has timestamps in it."""

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from hcq.api import work
from hcq.api.buffer import BYTE, Buffer
from hcq.api.device import Device
from hcq.api.program import Program
from hcq.api.queue import Queue
from hcq.errors import UsageError
from hcq.graph.encode import Builder
from hcq.graph.graph import Graph
from hcq.graph.passes.plan import Plan
from hcq.graph.profiling.stamps import PAIR_BYTES, STAMP_BYTES, declare_stamps, timed
from hcq.graph.profiling.timeline import Event, Track, write_timeline
from hcq.graph.storage.files import PathLike, replacing
from hcq.native import core
from hcq.runtime.executable import CommandBuffer, Executable, Linker
from hcq.runtime.ring import Ring
from hcq.runtime.runtime import Agent, Runtime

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
            core.divert(True)
        try:
            try:
                yield
            finally:
                work.profiler = None
                core.divert(False)
            profiler.wait()
        except BaseException as error:  # the timeline up to a failure is often the one that is wanted
            failure = error
        write_timeline(file, profiler.finish(), origin_ns)
    if failure:
        raise failure


class _Label(NamedTuple):
    """What one pair of timestamps is around."""

    agent: Agent
    ring: Ring
    name: str
    category: str
    details: dict[str, Any]


class _Submission(NamedTuple):
    stamps: Buffer
    labels: Sequence[_Label]


class Profiler:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._submissions: dict[Runtime, deque[_Submission]] = {}
        self._eager: dict[Hashable, Executable] = {}
        self._graphs: weakref.WeakKeyDictionary[Graph, dict[bytes, tuple[Executable, list[_Label]]]]
        self._graphs = weakref.WeakKeyDictionary()

    def launch(self, device: Device, program: Program, *arguments: Any) -> None:
        def record(linker: Linker, commands: CommandBuffer) -> None:
            program.record(linker, commands, f"kernel {program.name}")
            linker.touch(device._agent.domain, commands.bit)

        if all(arguments[0]):
            details = {"grid": list(arguments[0]), "block": list(arguments[1])}
            label = _Label(device._agent, device._agent.compute, program.name, "kernel", details)
            self._run_eagerly(device, label, program, record, arguments)

    def copy(self, device: Device, dest: Buffer, src: Buffer, most: int) -> None:
        def record(linker: Linker, commands: CommandBuffer) -> None:
            to, nbytes = linker.span("the destination", Buffer, commands)
            commands.copy.copy(to, linker.span("the source", Buffer, commands)[0], nbytes, most)

        label = _Label(device._agent, device._agent.copy, "copy", "copy", _describe_copy(dest, src))
        self._run_eagerly(device, label, (device._agent, most), record, (dest, src))

    def fill(self, device: Device, dest: Buffer, pattern: int, itemsize: int, most: int) -> None:
        def record(linker: Linker, commands: CommandBuffer) -> None:
            to, nbytes = linker.span("the destination", Buffer, commands)
            commands.copy.fill(to, linker.integer("the pattern"), itemsize, nbytes, most)

        label = _Label(device._agent, device._agent.copy, "fill", "fill", {"bytes": dest.nbytes})
        self._run_eagerly(device, label, (device._agent, most, itemsize), record, (dest, pattern))

    def submit(self, queue: Queue, patched: Executable) -> None:
        """Link the queue's commands anew with timestamps between them, and give them the values of `patched`."""
        device, labels = queue.device, list[_Label]()
        stamps = self._stamps(device, len(queue))
        linker = Linker(device._runtime, patched.what)
        commands = linker.add_commands(queue._ring)
        for index, command in enumerate(queue._commands):
            is_timed = command.verb not in ("signal", "timestamp", "raw")  # raw packets may span commands
            around = timed(commands, stamps.address, len(labels)) if is_timed else contextlib.nullcontext()
            with linker.binder(), around:
                command.record(linker, commands, f"command {index}")
            if is_timed:
                name, category = (command.program.name, "kernel") if command.program else (command.verb,) * 2
                labels.append(_Label(device._agent, queue._ring, name, category, {"command": index}))
        linker.touch(device._agent.domain, commands.bit)
        linker.touch(stamps._allocation, commands.bit)
        executable = linker.link(core.SUBMISSION)
        assert len(executable._nodes) == len(patched._nodes)  # constant timestamps add no slots
        executable.adopt(patched)
        executable.persist(executable.submit)
        self._follow(stamps, labels)

    def replay(self, graph: Graph, overlaps: bytes, args: tuple[Any, ...], outputs: Sequence[Buffer]) -> None:
        schedules = self._graphs.setdefault(graph, {})
        if overlaps not in schedules:
            plan = Plan(graph._trace, overlaps)
            schedules[overlaps] = Builder(graph._runtime, plan, graph._heaps).build(stamped=True), _labels_of(plan)
        executable, labels = schedules[overlaps]
        stamps = self._stamps(graph._trace.first_device, len(labels))
        executable.call(args, outputs, stamps)
        self._follow(stamps, labels)

    def wait(self) -> None:
        for runtime, submissions in list(self._submissions.items()):
            for stamps, _ in list(submissions) if runtime.context.usable else ():
                runtime.monitor.wait_for_domain(stamps._allocation.domain, "the work in a profile")

    def finish(self) -> list[Event]:
        with _lock:
            for runtime in self._submissions:
                runtime.before_release.remove(self._collect_all)
        self._collect_all()
        return self._events

    def _run_eagerly(
        self,
        device: Device,
        label: _Label,
        key: Hashable,
        record: Callable[[Linker, CommandBuffer], None],
        arguments: Sequence[Any],
    ) -> None:
        if key not in self._eager:
            linker = Linker(device._runtime, f"a {'launch' if label.category == 'kernel' else label.category}")
            commands = linker.add_commands(label.ring)
            with linker.binder(), timed(commands, declare_stamps(linker), 0):
                record(linker, commands)
            self._eager[key] = linker.link(core.ORDERED)
        stamps = self._stamps(device, 1)
        self._eager[key].call(stamps, *arguments)
        self._follow(stamps, [label])

    def _stamps(self, device: Device, count: int) -> Buffer:
        return device._allocate((count * PAIR_BYTES,), BYTE, host=True)

    def _follow(self, stamps: Buffer, labels: Sequence[_Label]) -> None:
        """Also reads the timestamps of work that has ended, so that a long profile pins little memory."""
        runtime = stamps.device._runtime
        with _lock:
            if runtime not in self._submissions:
                self._submissions[runtime] = deque()
                runtime.before_release.append(self._collect_all)
            submissions = self._submissions[runtime]
            submissions.append(_Submission(stamps, labels))
            while submissions and not submissions[0].stamps._allocation.domain.pending():
                self._collect(submissions.popleft())

    def _collect_all(self) -> None:
        with _lock:
            for submissions in self._submissions.values():
                for submission in [submissions.popleft() for _ in range(len(submissions))]:
                    if submission.stamps._allocation.domain.pending():
                        submissions.append(submission)
                    else:
                        self._collect(submission)

    def _collect(self, submission: _Submission) -> None:
        if not submission.stamps.device._runtime.context.usable:
            return
        first = submission.stamps.address
        for index, (agent, ring, *description) in enumerate(submission.labels):
            address = first + index * PAIR_BYTES
            track = Track(agent.device_id, str(agent), int(ring.engine == "copy"), f"{ring.engine} queue")
            times = agent.gpu.read_timestamp(address), agent.gpu.read_timestamp(address + STAMP_BYTES)
            self._events.append(Event._make((track, *times, *description)))


def _labels_of(plan: Plan) -> list[_Label]:
    labels = []
    for routed in plan.nodes:
        node = routed.work
        details: dict[str, Any] = {"graph": plan.trace.name, "node": routed.origin}
        if isinstance(node, work.LaunchWork):
            name, category = node.program.name, "kernel"
            if all(isinstance(length, int) for length in (*node.grid, *node.block)):
                details |= {"grid": list(node.grid), "block": list(node.block)}
        elif isinstance(node, work.CopyWork):
            name = category = "copy"
            details |= _describe_copy(node.dest, node.src)
        else:
            name = category = "fill"
            details |= _describe_size(node.dest)
        labels.append(_Label(routed.device._agent, routed.ring, name, category, details))
    return labels


def _describe_copy(dest: Buffer, src: Buffer) -> dict[str, Any]:
    places = ("host" if buffer.host else f"GPU {buffer.device.index}" for buffer in (src, dest))
    return _describe_size(dest) | dict(zip(("from", "to"), places, strict=True))


def _describe_size(buffer: Buffer) -> dict[str, Any]:
    return {"bytes" if isinstance(buffer.nbytes, int) else "bytes at most": buffer._most}
