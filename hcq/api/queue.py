"""Queues: recordings of commands for one engine, which can be patched and submitted again and again."""

import contextlib
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
import numpy.typing as npt

from hcq.api import work
from hcq.api.buffer import Buffer, check_buffer
from hcq.api.decode import check_words, decode_recording, format_packets
from hcq.api.kernel import Kernel, Placed
from hcq.api.program import Program
from hcq.api.scalars import check_integer
from hcq.api.signal import CLOCK_OFFSET, TIMESTAMP_OFFSET, Signal, check_signal, check_value
from hcq.api.transfer import encode_transfer, fill_nodes
from hcq.api.view import BYTE, View
from hcq.encoding.expression import Operand, bounded, less, maximum, require, where
from hcq.encoding.layout import Packet
from hcq.errors import UsageError
from hcq.native import core
from hcq.runtime.executable import CommandBuffer, Executable, Linker
from hcq.runtime.ring import Ring

if TYPE_CHECKING:
    from hcq.api.device import Device

_VERBS = ("exec", "copy", "fill", "signal", "wait", "timestamp", "memory_barrier", "raw")
_EXEC, _COPY, _SIGNAL, _WAIT = map(_VERBS.index, ("exec", "copy", "signal", "wait"))
_VERBS_SHOWN = 8
_MAX_COPY_BYTES = 1 << 40
_PLAIN = contextlib.nullcontext()
_Around = Callable[[Linker, CommandBuffer, int], contextlib.AbstractContextManager[None]]


@dataclass
class _Command:
    verb: str
    record: Callable[
        [Linker, CommandBuffer, str], None
    ]  # declares its parameters and encodes; is given its name in errors
    arguments: tuple[object, ...]  # until it is linked; from then on the executable has them, as patched
    program: Program | None = None


class Queue:
    """The verbs of both engines. Each returns the queue, and each recorded command takes one index, from 0."""

    def __init__(self, device: "Device", ring: Ring) -> None:
        device._runtime.monitor.check()
        self.device = device
        self._runtime = device._runtime
        self._agent = device._agent
        self._ring = ring
        self._commands: list[_Command] = []
        self._bound = False
        self._linked: Executable | None = None  # None while it lacks a command
        self._outdated: Executable | None = None  # meanwhile holds the patches of the commands that it has

    def __len__(self) -> int:
        return len(self._commands)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._agent}: {self._summary()}>"

    def __str__(self) -> str:
        return f"{self!r}\n{format_packets(self.packets())}"

    def __reduce__(self) -> NoReturn:
        raise UsageError("a queue cannot be pickled or copied as an object; record another")

    def signal(self, signal: Signal, value: int) -> Self:
        """Set the signal, once all earlier commands have ended and their writes are visible."""

        def record(linker: Linker, commands: CommandBuffer, name: str) -> None:
            commands.encoder.signal(*_declare_signal(linker, commands, name))

        return self._append("signal", record, check_signal(signal, self._runtime), check_value(value, self._runtime))

    def wait(self, signal: Signal, value: int) -> Self:
        """Hold later commands until the signal is at least `value`."""

        def record(linker: Linker, commands: CommandBuffer, name: str) -> None:
            address, value = _declare_signal(linker, commands, name)
            linker.user_waits.extend(map(linker.slots.index, (address, value)))
            commands.encoder.wait(address, value)
            commands.encoder.acquire()

        return self._append("wait", record, check_signal(signal, self._runtime), check_value(value, self._runtime))

    def timestamp(self, signal: Signal) -> Self:
        """Set the signal's `timestamp_ns` once all earlier commands have ended. Its value is left alone."""

        def record(linker: Linker, commands: CommandBuffer, name: str) -> None:
            address, _ = linker.span(f"the signal of {name}", Signal, commands)
            commands.encoder.timestamp(address + TIMESTAMP_OFFSET)
            commands.encoder.signal(address + CLOCK_OFFSET, commands.ring.gpu_index + 1)

        return self._append("timestamp", record, check_signal(signal, self._runtime))

    def memory_barrier(self) -> Self:
        """Finish earlier commands, and write back and drop the GPU's caches."""
        return self._append("memory_barrier", lambda _linker, commands, _name: commands.encoder.memory_barrier())

    def raw(self, words: npt.ArrayLike) -> Self:
        """Your own packets, unchecked. They must be whole, and are never split at the ring's end."""
        checked = check_words(words)
        spec = self._ring.spec
        bounded(len(checked), 0, spec.call_words or spec.nwords // 4, "the number of words in one raw command")

        def record(_linker: Linker, commands: CommandBuffer, _name: str) -> None:
            commands.encoder.barrier()
            commands.encoder.raw(checked)

        return self._append("raw", record)

    def update_signal(self, index: int, signal: Signal | None = None, value: int | None = None) -> Self:
        if not self._linked or self._linked.update(index, _SIGNAL, signal, value):
            self._update_signal(index, "signal", signal, value)
        return self

    def update_wait(self, index: int, signal: Signal | None = None, value: int | None = None) -> Self:
        if not self._linked or self._linked.update(index, _WAIT, signal, value):
            self._update_signal(index, "wait", signal, value)
        return self

    def bind(self) -> Self:
        """Keep the recording in GPU-visible memory, so that submitting no longer copies it where the engine allows."""
        if not self._bound:
            self._outdate()
            self._bound = True
        (self._linked or self._link()).prepare()
        return self

    def submit(self) -> Self:
        """Start after earlier ordered work on the devices touched. Later patches do not affect this submission."""
        executable = self._linked or self._link()
        if outcome := executable.try_submit():
            if outcome[0] == core.BACKLOG:
                executable.drain()
            else:
                work.refuse_in_capture("submit()")
                if profiler := work.profiler:
                    profiler.submit(self, executable)
                else:
                    executable.persist(executable.submit)
        return self

    def words(self) -> npt.NDArray[np.uint32]:
        """The recording as it is now. Pointers to its own kernel arguments and QMDs count from zero."""
        return self._snapshot()[1]

    def packets(self) -> list[Packet]:
        data, words = self._snapshot()
        return decode_recording(words.tolist(), data, self._ring.engine, self.device.arch)

    def _summary(self) -> str:
        verbs = [command.verb for command in self._commands[:_VERBS_SHOWN]]
        if omitted := len(self) - len(verbs):
            verbs.append(f"and {omitted:,} more")
        return f"[{', '.join(verbs)}]"

    def _snapshot(self) -> tuple[bytes, npt.NDArray[np.uint32]]:
        executable = self._linked or self._link()
        image = executable.snapshot()
        data, commands = (image[section.start : section.stop] for section in executable.sections)
        return bytes(data), np.frombuffer(commands, np.uint32)

    def _append(
        self,
        verb: str,
        record: Callable[[Linker, CommandBuffer, str], None],
        *arguments: object,
        program: Program | None = None,
    ) -> Self:
        self._runtime.monitor.check()
        self._outdate()  # first, so that Ctrl-C cannot leave a command that counts but does not run
        self._commands.append(_Command(verb, record, arguments, program))
        return self

    def _outdate(self) -> None:
        self._linked, self._outdated = None, self._linked or self._outdated

    def _link(self) -> Executable:
        self._runtime.monitor.check()
        executable = self._encode(range(len(self)), self._outdated)
        self._linked, self._outdated = executable, None
        for command in self._commands:
            command.arguments = ()
        return executable

    def _encode(self, indices: range, earlier: Executable | None = None, around: _Around | None = None) -> Executable:
        """The first of these commands take their arguments from `earlier`. A profiler puts timestamps `around` each."""
        linker = Linker(self._runtime, f"a submission of {self._summary()}")
        commands = linker.add_commands(self._ring)
        recorded = [self._commands[index] for index in indices]
        for index, command in zip(indices, recorded, strict=True):
            with linker.binder(_VERBS.index(command.verb)), around(linker, commands, index) if around else _PLAIN:
                command.record(linker, commands, f"command {index}")
        linker.touch(self._agent.domain, commands.bit)
        executable = linker.link(core.SUBMISSION, bound=self._bound and not around)
        if earlier:
            executable.adopt(earlier)
        for binder in range(earlier.nbinders if earlier else 0, len(recorded)):
            tag, arguments = _VERBS.index(recorded[binder].verb), recorded[binder].arguments
            if arguments and (outcome := executable.restore(binder, tag, *arguments)):
                raise executable.error(outcome)
        return executable

    def _command(self, index: object, verb: str) -> _Command:
        self._runtime.monitor.check()
        if not isinstance(index, numbers.Integral) or not 0 <= int(index) < len(self):
            raise UsageError(f"this queue has {len(self)} commands, counted from 0, and no command {index!r}")
        command = self._commands[int(index)]
        if command.verb != verb:
            raise UsageError(f"command {index} is {command.verb}(), so update_{verb} cannot patch it")
        return command

    def _update(self, index: int, verb: str, *checked: object) -> None:
        """Links only when the queue has doubled, so that recording and patching in turns takes linear time."""
        index, executable = int(index), self._linked or self._outdated
        if executable is None or 2 * executable.nbinders < len(self):
            executable = self._link()
        if index < executable.nbinders:
            _patch(executable, index, verb, checked)
        else:
            _patch(self._encode(range(index, index + 1)), 0, verb, checked)  # only to have it checked
            command = self._commands[index]
            pairs = zip(command.arguments, checked, strict=True)
            command.arguments = tuple(old if new is None else new for old, new in pairs)

    def _update_signal(self, index: int, verb: str, signal: object, value: object) -> None:
        self._command(index, verb)
        signal = None if signal is None else check_signal(signal, self._runtime)
        self._update(index, verb, signal, None if value is None else check_value(value, self._runtime))


def _patch(executable: Executable, binder: int, verb: str, values: Sequence[object]) -> None:
    if outcome := executable.update(binder, _VERBS.index(verb), *values):
        raise executable.error(outcome)


def _only_on(engine: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise UsageError(f"this command belongs to the other engine; record it on device.{engine}_queue()")

    return refuse


class ComputeQueue(Queue):
    """Get one from `Device.compute_queue`."""

    copy = fill = update_copy = _only_on("copy")

    def exec(self, kernel: core.Kernel, args: Sequence[Any], grid: Any, block: Any = None, shared: int = 0) -> Self:
        work.refuse_in_capture("recording a queue")
        if isinstance(kernel, Placed):
            if kernel._device is not self.device:
                raise UsageError(f"this kernel is placed on {kernel._device._agent}, and the queue is of {self._agent}")
            kernel = kernel._kernel
        if not isinstance(kernel, Kernel):
            raise UsageError(f"exec takes a Kernel, not {type(kernel).__name__}")
        program = kernel._program_for(self.device, args)
        if type(grid) is Buffer:
            program = self.device._preparer.program_for(program)
        call = program.native_call(program.check_launch(self.device, (grid, block, shared), args))

        def record(linker: Linker, commands: CommandBuffer, name: str) -> None:
            commands.encoder.barrier()
            program.record(linker, commands, f"{name} (kernel {program.name})", f" in {name}")

        return self._append("exec", record, *call, program=program)

    def update_exec(self, index: int, grid: Any = None, block: Any = None, args: Sequence[Any] | None = None) -> Self:
        if not self._linked or self._linked.update(index, _EXEC, grid, block, None, args):
            work.refuse_in_capture("patching a queue")
            program = self._command(index, "exec").program
            assert program is not None
            least_grid = program.grouping.cluster or 1
            least_block = program.variant.code.required_block or program.variant.block or 1
            new_block = program.check_config(least_grid, least_block if block is None else block, 0).block
            arguments = None if args is None else program.to_native(program.check_arguments(args))
            grid, block = None if grid is None else program.native_grid(grid), None if block is None else new_block
            self._update(index, "exec", grid, block, None, arguments)
        return self


class CopyQueue(Queue):
    """Get one from `Device.copy_queue`."""

    exec = update_exec = _only_on("compute")

    def copy(self, dest: Buffer | int, src: Buffer | int, nbytes: int | None = None) -> Self:
        """Each end is a buffer, an address inside one, or 0 as a placeholder. They must not partly overlap."""
        to, source = self._resolve(dest, "the destination"), self._resolve(src, "the source")
        if nbytes is None:
            sizes = {end.nbytes for end in (dest, src) if isinstance(end, Buffer)}
            if len(sizes) != 1:
                found = (
                    f"has {source.nbytes:,} bytes for a buffer of {to.nbytes:,}"
                    if sizes and to and source
                    else "has none"
                )
                raise UsageError(f"without nbytes a copy needs buffers of one size, but {found}")
            nbytes = sizes.pop()
        most = check_integer(nbytes, 0, _MAX_COPY_BYTES, "nbytes")
        (to_address, to_room), (source_address, source_room) = (
            (end.address, end.nbytes) if end else (0, 0) for end in (to, source)
        )
        _check_copy(to_address, to_room, source_address, source_room, most, most)

        def record(linker: Linker, commands: CommandBuffer, name: str) -> None:
            dest, dest_room = linker.span(f"the destination of {name}", Buffer, commands)
            src, src_room = linker.span(f"the source of {name}", Buffer, commands)
            nbytes = _check_copy(dest, dest_room, src, src_room, linker.integer("nbytes"), most)
            linker.slots.index(nbytes)
            commands.encoder.barrier()
            commands.copy.copy(dest, src, nbytes, most)

        return self._append("copy", record, to and to.span(), source and source.span(), most)

    def fill(self, dest: Buffer, value: Any) -> Self:
        """Set every element of the buffer."""
        view = check_buffer(dest, "the destination")
        self._resolve(dest, "the destination")
        nodes = [node for node in fill_nodes(view, value) if not node.is_empty]

        def record(linker: Linker, commands: CommandBuffer, name: str) -> None:
            linker.touch(view.allocation, commands.bit, f"the destination of {name}")
            for node in nodes:
                commands.encoder.barrier()
                encode_transfer(commands, node, lambda view: view.address)

        return self._append("fill", record)

    def update_copy(
        self, index: int, dest: Buffer | int | None = None, src: Buffer | int | None = None, nbytes: int | None = None
    ) -> Self:
        """`nbytes` is at most the recorded one."""
        if not self._linked or self._linked.update(index, _COPY, dest, src, nbytes):
            self._command(index, "copy")
            ends = [
                None if end is None else self._resolve(end, what, placeholder=False)
                for end, what in ((dest, "the destination"), (src, "the source"))
            ]
            self._update(
                index,
                "copy",
                *(end and end.span() for end in ends),
                None if nbytes is None else check_integer(nbytes, 0, _MAX_COPY_BYTES, "nbytes"),
            )
        return self

    def _resolve(self, end: object, what: str, *, placeholder: bool = True) -> View | None:
        """An address stands for the bytes from there to the end of its buffer."""
        work.refuse_in_capture("recording a queue")
        if isinstance(end, numbers.Integral):
            address = int(end)
            if placeholder and not address:
                return None
            if not (found := self._runtime.find(address)):
                raise UsageError(f"{what}, {address:#x}, is in no live buffer of these devices")
            offset = address - found.address
            view = View(self.device, found, (found.nbytes - offset,), BYTE, offset)
        else:
            view = check_buffer(end, what, self._runtime)
        self._runtime.map_for(view.allocation, self._agent, what)
        return view


def _declare_signal(linker: Linker, commands: CommandBuffer, name: str) -> tuple[Operand, Operand]:
    address, _ = linker.span(f"the signal of {name}", Signal, commands)
    return address, bounded(linker.integer("value"), 0, linker.runtime.max_signal_value, "a signal's value")


def _check_copy(
    dest: Operand, dest_room: Operand, src: Operand, src_room: Operand, nbytes: Operand, most: int
) -> Operand:
    """Returns the bytes to move: none from a place to itself. A placeholder has the address 0."""
    nbytes = bounded(nbytes, 0, most, "nbytes, which cannot grow beyond the recorded one,")
    nbytes = bounded(nbytes, 0, where(dest, dest_room, most), "nbytes, which must fit the destination,")
    nbytes = bounded(nbytes, 0, where(src, src_room, most), "nbytes, which must fit the source,")
    distance = where(where(dest, src, 0), maximum(dest - src, src - dest), most + 1)
    is_apart = require(where(distance, less(nbytes, distance + 1), 1), "source and destination overlap; use hcq.copy")
    return where(distance * is_apart, nbytes, 0)
