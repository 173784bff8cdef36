"""Giving each node a ring. A copy that no single engine can make becomes several."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hcq.api.buffer import BYTE, Buffer, Placeholder
from hcq.api.device import Device
from hcq.api.transfer import choose_mover
from hcq.api.work import CopyWork, FillWork, LaunchWork, Work
from hcq.encoding.expression import same
from hcq.graph.passes.aliasing import Aliasing
from hcq.hal.backend import Dimensions
from hcq.runtime.ring import Ring

_BOUNCE_BYTES = 4 << 20


@dataclass(slots=True)
class Routed:
    work: Work
    device: Device  # whose engine runs it
    ring: Ring
    origin: int  # the captured node that it is, or is part of


def route(nodes: Sequence[Work], aliasing: Aliasing) -> list[Routed]:
    """Nodes that are known to do nothing are left out."""
    routed: list[Routed] = []
    staged: dict[int, CopyWork] = {}  # by origin: the copies through the host that are to go side by side

    def flush() -> None:
        routed.extend(_side_by_side(staged))
        staged.clear()

    for origin, node in enumerate(nodes):
        if isinstance(node, LaunchWork):
            if _is_empty(node.grid):
                continue
            parts = [Routed(node, node.device, node.device._agent.compute, origin)]
        elif isinstance(node, FillWork):
            if not node.dest._most:
                continue
            parts = [_transfer(node, node.dest._device, origin)]
        elif _moves_nothing(dest := node.dest, src := node.src):
            continue
        elif (mover := choose_mover(dest, src)) is None:
            if not all(_are_independent(node, each, aliasing) for each in staged.values()):
                flush()
            staged[origin] = node
            continue
        elif aliasing.may_overlap(dest, src):
            whole = _sized_like(src, Placeholder(mover, _most(node), src.host, None))
            parts = [_transfer(half, mover, origin) for half in (CopyWork(whole, src), CopyWork(dest, whole))]
        else:
            parts = [_transfer(node, mover, origin)]
        if staged:
            flush()
        routed += parts
    flush()
    return routed


def _transfer(work: CopyWork | FillWork, device: Device, origin: int) -> Routed:
    if (kernel := device._copy_kernel) and isinstance(work, CopyWork) and kernel.suits(*work):
        return Routed(kernel.node(*work), device, device._agent.compute, origin)
    return Routed(work, device, device._agent.copy_ring_to(work.dest._device._agent, host=work.dest.host), origin)


def _is_empty(grid: Dimensions) -> bool:
    x, y, z = grid
    return (type(x) is int and not x) or (type(y) is int and not y) or (type(z) is int and not z)


def _moves_nothing(dest: Buffer, src: Buffer) -> bool:
    return not (dest._most and src._most) or (dest._root is src._root and same(dest._offset, src._offset))


def _most(copy: CopyWork) -> int:
    return min(copy.dest._most, copy.src._most)


def _are_independent(first: CopyWork, second: CopyWork, aliasing: Aliasing) -> bool:
    """Two from one GPU would gain nothing, since it has one copy queue."""
    if first.src.device is second.src.device:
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
        yield _transfer(CopyWork(bounce, piece), src.device, origin)
        yield _transfer(CopyWork(dest._bytes(start, _BOUNCE_BYTES), bounce), dest.device, origin)


def _sized_like(buffer: Buffer, root: Placeholder) -> Buffer:
    nbytes = min(buffer.nbytes, root.nbytes) if isinstance(buffer.nbytes, int) else buffer.nbytes
    return Buffer(root.device, root, (nbytes,), BYTE, 0, range(root.nbytes))
