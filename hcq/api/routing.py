"""Which engine makes a copy, and in how many steps. Eager work and graphs differ only in where they stage it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from hcq.api.lattice import FEW_PACKETS, Lattice
from hcq.api.nodes import Copy, Fill, Work
from hcq.api.view import View

if TYPE_CHECKING:
    from hcq.api.device import Device

_WIDE_RUN_BYTES = 64 << 10  # worth a packet of its own


def choose_mover(dest: View, src: View) -> "Device | None":
    """The device whose copy engine reaches both. The source's is preferred: writes cross a link faster than reads."""
    receiver, sender = dest.device, src.device
    if src.root.host:
        return receiver
    if dest.root.host or sender._agent.reaches(receiver._agent):
        return sender
    return receiver if receiver._agent.reaches(sender._agent) else None


def route_copy(copy: Copy, may_overlap: bool, staging: Iterable[tuple[int, View]]) -> Iterable[Work]:
    """One node if an engine reaches both ends and they are apart; else two for each piece, by way of staging memory.

    `staging` gives where each piece starts and the memory for it, and is only read if it is needed.
    """
    mover = choose_mover(copy.dest, copy.src)
    if mover and not may_overlap:
        return (_direct(mover, copy.dest, copy.src),)
    return _staged(mover, copy.dest, copy.src, staging)


def route_strided(node: Copy | Fill) -> list[Work]:
    """Of a copy, an engine reaches both ends and they share no byte: see `pack`."""
    if isinstance(node, Copy):
        mover = choose_mover(node.dest, node.src)
        assert mover is not None
        node = Copy(mover, node.dest, node.src)
    lattice = Lattice(node)
    if (tiling := lattice.tiling(node.device._agent.gpu.box_limits)) and tiling.count <= FEW_PACKETS:
        return [node]
    if lattice.max_runs <= FEW_PACKETS and lattice.max_width > _WIDE_RUN_BYTES:
        return [run for run in lattice.runs() if not run.is_empty]
    return [node.device._as_launch(node)]


def pack(copy: Copy, may_overlap: bool, allocate: Callable[[View, int], View]) -> list[Copy]:
    """A strided copy as contiguous ones and ones that `route_strided` takes, by way of buffers with no gaps.

    `allocate` gives so many bytes in the same memory as a view.
    """
    dest, src = copy.dest, copy.src
    is_reached = choose_mover(dest, src) is not None
    if is_reached and not may_overlap:
        return [copy]

    def packed(end: View) -> View:
        return allocate(end, copy.max_nbytes).reinterpret(end.shape, end.dtype)

    between = [packed(src)] if is_reached else [packed(end) for end in (src, dest) if end.strides]
    return [Copy(to.device, to, source) for source, to in itertools.pairwise([src, *between, dest])]


def _staged(mover: "Device | None", dest: View, src: View, staging: Iterable[tuple[int, View]]) -> Iterator[Work]:
    for start, memory in staging:
        piece = src.piece(start, memory.nbytes)
        staged = memory.window(0, piece.nbytes)
        yield _direct(mover or src.device, staged, piece)
        yield _direct(mover or dest.device, dest.piece(start, memory.nbytes), staged)


def direct_copy(dest: View, src: View) -> Copy | None:
    """The one node that copies between any such views, wherever they lie apart; None if there is no such."""
    mover = choose_mover(dest, src)
    if mover is None or not dest.nbytes:
        return None
    copy, kernel = Copy(mover, dest, src), mover._copy_kernel
    return None if kernel and kernel.is_for(copy) else copy


def _direct(mover: "Device", dest: View, src: View) -> Work:
    copy, kernel = Copy(mover, dest, src), mover._copy_kernel
    return kernel.launch_for(copy) if kernel and kernel.suits(copy) else copy
