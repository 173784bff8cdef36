"""Queues of launches."""

from collections.abc import Sequence
from typing import Any, Self, cast

from hcq.api import work
from hcq.api.buffer import Buffer
from hcq.api.kernel import Kernel, Placed
from hcq.api.program import KernelParameter, Program
from hcq.api.queue import EXEC, Command, Queue, only_on, patched
from hcq.api.scalars import check_integer, from_bits, to_pattern
from hcq.errors import UsageError
from hcq.native import core
from hcq.runtime.arguments import held_arguments
from hcq.runtime.executable import CommandBuffer, Linker


class ComputeQueue(Queue):
    """Get one from `Device.compute_queue`."""

    copy = fill = update_copy = only_on("copy")

    def exec(self, kernel: core.Kernel, args: Sequence[Any], grid: Any, block: Any = None, shared: int = 0) -> Self:
        work.refuse_in_capture("recording a queue")
        program = self._program(kernel, args, is_indirect=type(grid) is Buffer)
        call = program.native_call(program.check_launch(self.device, (grid, block, shared), args))
        return self._append(_launch(program, call))

    def update_exec(
        self,
        index: int,
        grid: Any = None,
        block: Any = None,
        args: Sequence[Any] | None = None,
        kernel: core.Kernel | None = None,
        shared: int | None = None,
    ) -> Self:
        """What is not given stays. Another `kernel` must have the same parameters."""
        if kernel is not None or not self._linked or self._linked.update(index, EXEC, grid, block, shared, args):
            work.refuse_in_capture("patching a queue")
            old = self._command(index, "exec").program
            assert old is not None
            program = old if kernel is None else self._program(kernel, args, is_indirect=old.is_indirect)
            if program is old:
                self._update(index, *_check_patch(program, grid, block, shared, args))
            else:
                _check_parameters(old, program, index)
                *config, kept = held_arguments(*self._binder(int(index)))
                kept = tuple(map(_convert, cast(tuple[Any], kept), old.given, program.given)) if args is None else ()
                block = program.variant.block if block is None else block  # Triton chooses its own
                given = _check_patch(program, grid, block, shared, args)
                self._replace(int(index), _launch(program, patched((*config, kept), given)))
        return self

    def _program(self, kernel: object, args: Any, *, is_indirect: bool) -> Program:
        if isinstance(kernel, Placed):
            if kernel._device is not self.device:
                raise UsageError(f"this kernel is placed on {kernel._device._agent}, and the queue is of {self._agent}")
            kernel = kernel._kernel
        if not isinstance(kernel, Kernel):
            raise UsageError(f"exec takes a Kernel, not {type(kernel).__name__}")
        program = kernel._program_for(self.device, args)
        return self.device._preparer.program_for(program) if is_indirect else program


def _launch(program: Program, call: tuple[object, ...]) -> Command:
    def record(linker: Linker, commands: CommandBuffer, name: str) -> None:
        commands.encoder.barrier()
        program.record(linker, commands, f"{name} (kernel {program.name})", f" in {name}")

    return Command("exec", record, call, EXEC, form=program, program=program)


def _check_patch(program: Program, grid: Any, block: Any, shared: Any, args: Any) -> tuple[object, ...]:
    """Each by itself. The executable checks them together with those that stay."""
    return (
        None if grid is None else program.native_grid(grid),
        None if block is None else program.check_config(program.grouping.cluster or 1, block).block,
        None if shared is None else check_integer(shared, 0, program.agent.gpu.limits.shared_bytes, "shared"),
        None if args is None else program.to_native(program.check_arguments(args)),
    )


def _check_parameters(old: Program, new: Program, index: int) -> None:
    if len(old.given) != len(new.given) or not all(map(_are_alike, old.given, new.given)):
        before, after = (", ".join(str(one.type or f"{one.size} bytes") for one in each.given) for each in (old, new))
        raise UsageError(
            f"command {index} launches {old.name}({before}), and {new.name}({after}) has other parameters; "
            "record another command for it"
        )


def _are_alike(old: KernelParameter, new: KernelParameter) -> bool:
    """Whether a pointer is to const does not matter, and of a binary with no signature only sizes are known."""
    kinds = {each.type.kind for each in (old, new) if each.type}
    return (old.size, old.may_be_map) == (new.size, new.may_be_map) and len(kinds) < 2


def _convert(value: Any, old: KernelParameter, new: KernelParameter) -> object:
    """Where only one of two kernels has a signature, the other holds a number or a null pointer as bytes."""
    if old.number and not new.number:
        return int(to_pattern(value, old.number, old.what)).to_bytes(old.size, "little")
    if old.type or not new.type or new.may_be_map:
        return value
    if isinstance(value, bytes) and new.number:
        return from_bits(int.from_bytes(value, "little", signed=new.number.kind == "signed"), new.number)
    if new.is_pointer and value == bytes(new.size):
        return None
    if isinstance(value, bytes) == new.is_pointer:
        raise UsageError(f"{new.what} is of the type {new.type}, and the one that is recorded is not; give args too")
    return value
