"""Giving each node a ring. A copy that no single engine can make becomes several."""

import itertools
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
    routed: list[Routed] = []
    staged: dict[int, CopyWork] = {}  # by origin: the copies through the host that are to go side by side
    for origin, node in enumerate(nodes):
        if _does_nothing(node):
            continue
        mover = _choose_device(node)
        if staged and (mover or not all(_are_independent(node, each, aliasing) for each in staged.values())):
            routed += _side_by_side(staged)
            staged = {}
        if mover is None:
            assert isinstance(node, CopyWork)
            staged[origin] = node
        elif isinstance(node, CopyWork) and aliasing.may_overlap(*node):
            whole = _sized_like(node.src, Placeholder(mover, _most(node), node.src.host, None))
            routed += (
                Routed(CopyWork(whole, node.src), mover, origin),
                Routed(CopyWork(node.dest, whole), mover, origin),
            )
        else:
            routed.append(Routed(node, mover, origin))
    return routed + _side_by_side(staged)


def _does_nothing(node: Work) -> bool:
    if isinstance(node, LaunchWork):
        return 0 in [blocks for blocks in node.grid if isinstance(blocks, int)]
    if isinstance(node, FillWork):
        return not node.dest._most
    return not _most(node) or (node.dest._root is node.src._root and same(node.dest._offset, node.src._offset))


def _choose_device(node: Work) -> Device | None:
    if isinstance(node, CopyWork):
        return choose_mover(node.dest, node.src)
    return node.device if isinstance(node, LaunchWork) else node.dest.device


def _most(copy: CopyWork) -> int:
    return min(copy.dest._most, copy.src._most)


def _are_independent(first: Work, second: CopyWork, aliasing: Aliasing) -> bool:
    """Two from one GPU would gain nothing, since it has one copy queue."""
    if not isinstance(first, CopyWork) or first.src.device is second.src.device:
        return False
    pairs = (first.dest, second.dest), (first.dest, second.src), (first.src, second.dest)
    return not any(aliasing.may_overlap(*pair) for pair in pairs)


def _side_by_side(staged: dict[int, CopyWork]) -> list[Routed]:
    """A queue runs in order, so in an exchange each GPU sends its own piece before it waits for another's."""
    turns = itertools.zip_longest(*(_through_host(copy, origin) for origin, copy in staged.items()))
    return [half for turn in turns for half in turn if half]


def _through_host(copy: CopyWork, origin: int) -> Iterator[Routed]:
    """Two bounce buffers in turn, so that one GPU fills the one while the other GPU drains the other."""
    (dest, src), most = copy, _most(copy)
    bounces = [Placeholder(src.device, min(most, _BOUNCE_BYTES), True, None) for _ in range(2)]
    for turn, start in enumerate(range(0, most, _BOUNCE_BYTES)):
        piece = src._bytes(start, _BOUNCE_BYTES)
        bounce = _sized_like(piece, bounces[turn % 2])
        yield Routed(CopyWork(bounce, piece), src.device, origin)
        yield Routed(CopyWork(dest._bytes(start, _BOUNCE_BYTES), bounce), dest.device, origin)


def _sized_like(buffer: Buffer, root: Placeholder) -> Buffer:
    nbytes = min(buffer.nbytes, root.nbytes) if isinstance(buffer.nbytes, int) else buffer.nbytes
    return Buffer(root.device, root, (nbytes,), BYTE, 0, range(root.nbytes))
