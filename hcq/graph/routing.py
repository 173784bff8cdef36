"""Giving each node a ring. A copy that no single engine can make becomes several."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hcq.buffer import BYTE, Buffer, Placeholder
from hcq.device import Device
from hcq.expression import same
from hcq.graph.aliasing import Aliasing
from hcq.transfer import choose_mover
from hcq.work import CopyWork, FillWork, LaunchWork, Work

_BOUNCE_BYTES = 4 << 20


class Routed(NamedTuple):
    work: Work
    device: Device  # whose compute or copy engine runs it
    origin: int  # the captured node that it is, or is part of


def route(nodes: Sequence[Work], aliasing: Aliasing) -> list[Routed]:
    """Nodes that are known to do nothing are left out."""
    routed = []
    for origin, node in enumerate(nodes):
        if isinstance(node, LaunchWork):
            if not any(same(blocks, 0) for blocks in node.grid):
                routed.append(Routed(node, node.device, origin))
        elif isinstance(node, FillWork):
            if node.dest._most:
                routed.append(Routed(node, node.dest.device, origin))
        else:
            routed += (Routed(copy, device, origin) for copy, device in _route_copy(node, aliasing))
    return routed


def _route_copy(copy: CopyWork, aliasing: Aliasing) -> Iterator[tuple[CopyWork, Device]]:
    dest, src = copy
    most = min(dest._most, src._most)
    if not most or (dest._root is src._root and same(dest._offset, src._offset)):
        return
    mover = choose_mover(dest, src)
    if mover is None:
        # Two bounce buffers in turn, so that one GPU fills the one while the other GPU drains the other.
        bounces = [Placeholder(src.device, min(most, _BOUNCE_BYTES), True, None) for _ in range(2)]
        for turn, start in enumerate(range(0, most, _BOUNCE_BYTES)):
            piece = src._bytes(start, _BOUNCE_BYTES)
            bounce = _sized_like(piece, bounces[turn % 2])
            yield CopyWork(bounce, piece), src.device
            yield CopyWork(dest._bytes(start, _BOUNCE_BYTES), bounce), dest.device
    elif aliasing.may_overlap(dest, src):
        whole = _sized_like(src, Placeholder(mover, most, src.host, None))
        yield CopyWork(whole, src), mover
        yield CopyWork(dest, whole), mover
    else:
        yield copy, mover


def _sized_like(buffer: Buffer, root: Placeholder) -> Buffer:
    nbytes = min(buffer.nbytes, root.nbytes) if isinstance(buffer.nbytes, int) else buffer.nbytes
    return Buffer(root.device, root, (nbytes,), BYTE, 0, range(root.nbytes))
