"""Copies and fills."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, assert_never

from hcq.api import work
from hcq.api.buffer import Buffer, check_buffer
from hcq.api.nodes import Copy, Fill
from hcq.api.scalars import fill_patterns
from hcq.api.view import View
from hcq.encoding.expression import Expr, Operand, less, require
from hcq.runtime.executable import CommandBuffer


def copy(dest: Buffer, src: Buffer) -> None:
    """Copy between any two buffers of equal `nbytes`, as ordered work. They may overlap."""
    to = check_buffer(dest, "the destination")
    work.copy(to, check_buffer(src, "the source", to.device._runtime))


def fill(dest: Buffer, value: Any) -> None:
    """Set every element to `value`, as ordered work."""
    view = check_buffer(dest, "the destination")
    for node in fill_nodes(view, *fill_patterns(value, view.dtype)):
        work.submit(node)


def fill_nodes(dest: View, patterns: Sequence[Operand], itemsize: int) -> Iterator[Copy | Fill]:
    """An engine repeats one pattern. An element of several is written once, and then doubled by copies."""
    if dest.is_concrete and dest.nbytes:
        check_fill_alignment(dest.address, itemsize)
    if len(patterns) == 1:
        yield Fill(dest, patterns[0], itemsize)
        return
    for index, pattern in enumerate(patterns):
        yield Fill(dest.piece(index * itemsize, itemsize), pattern, itemsize)
    done = len(patterns) * itemsize
    while done < dest.max_nbytes:
        rest = dest.piece(done, done)
        yield Copy(dest.device, rest, dest.piece(0, done).window(0, rest.nbytes))
        done *= 2


def encode_transfer(commands: CommandBuffer, node: Copy | Fill, address_of: Callable[[View], Operand]) -> None:
    dest = node.dest
    match node:
        case Copy():
            commands.copy.copy(address_of(dest), address_of(node.src), node.nbytes, node.max_nbytes)
        case Fill(pattern=pattern, itemsize=itemsize):
            if isinstance(condition := check_fill_alignment(address_of(dest), itemsize), Expr):
                commands.out.slots.index(condition)
            commands.copy.fill(address_of(dest), pattern, itemsize, dest.nbytes, dest.max_nbytes // itemsize * itemsize)
        case _:
            assert_never(node)


def check_fill_alignment(address: Operand, itemsize: int) -> Operand:
    message = f"a view that is filled must start at a multiple of its {itemsize}-byte elements"
    return require(less(address & itemsize - 1, 1), message) if itemsize > 1 else 1
