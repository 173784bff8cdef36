"""Timestamps around commands, for a profile. They go to host memory, two for each command."""

import contextlib
from collections.abc import Iterator

from hcq.encoding.expression import Operand, Slot
from hcq.native import core
from hcq.runtime.executable import CommandBuffer, Linker, Resource

STAMP_BYTES = 32
PAIR_BYTES = 2 * STAMP_BYTES


def declare_stamps(linker: Linker) -> Slot:
    """A parameter for that memory. Each submission gets memory of its own, so it orders nothing."""
    address, every_ring = Slot("the timestamps"), (1 << len(linker.command_buffers)) - 1
    linker.declare(core.ADDRESS, address, resource=Resource("the timestamps", every_ring), exact_type=core.Span)
    return address


def start_timing(commands: CommandBuffer, stamps: Operand, index: int) -> None:
    """A timestamp tells when all earlier work on its queue has ended, so timed commands run one at a time."""
    commands.encoder.barrier()
    commands.encoder.timestamp(stamps + index * PAIR_BYTES)


def end_timing(commands: CommandBuffer, stamps: Operand, index: int) -> None:
    commands.encoder.timestamp(stamps + index * PAIR_BYTES + STAMP_BYTES)


@contextlib.contextmanager
def timed(commands: CommandBuffer, stamps: Operand, index: int) -> Iterator[None]:
    start_timing(commands, stamps, index)
    yield
    end_timing(commands, stamps, index)
