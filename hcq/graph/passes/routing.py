"""Giving each node a ring. A copy that no single engine can make becomes several."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hcq.api.nodes import Copy, Fill, Node, Work
from hcq.api.routing import choose_mover, direct_copy, pack, route_copy, route_strided
from hcq.api.view import Placeholder, View
from hcq.graph.passes.aliasing import Aliasing
from hcq.runtime import links

_BOUNCE_BYTES = 4 << 20


class Routed(NamedTuple):
    nodes: list[Node]
    origins: list[int]  # for each, the captured node that it is, or is part of


def route(nodes: Sequence[Node], aliasing: Aliasing) -> Routed:
    """Nodes that are known to do nothing are left out."""
    routed: list[Node] = []
    origins: list[int] = []
    crossing: dict[int, Copy] = {}  # by origin: the copies through the host that are to go side by side

    def flush() -> None:
        """A ring runs in order, so in an exchange each GPU sends its own piece before it waits for another's."""
        for turn in itertools.zip_longest(*(_parts(copy, aliasing) for copy in crossing.values())):
            for origin, part in zip(crossing, turn, strict=True):
                if part:
                    routed.append(part)
                    origins.append(origin)
        crossing.clear()

    for origin, node in enumerate(nodes):
        if node.is_empty:
            continue
        if type(node) is Copy and not crossing and (direct := _direct(node, aliasing)):
            routed.append(direct)
            origins.append(origin)
            continue
        if type(node) is Copy and not choose_mover(node.dest, node.src) and not node.is_strided:
            if not all(_are_independent(node, each, aliasing) for each in crossing.values()):
                flush()
            crossing[origin] = node
            continue
        if crossing:
            flush()
        if type(node) is Copy or type(node) is Fill:
            for part in _parts(node, aliasing):
                routed.append(part)
                origins.append(origin)
        else:
            routed.append(node)
            origins.append(origin)
    flush()
    _separate_downloads(routed)
    return Routed(routed, origins)


def _separate_downloads(nodes: list[Node]) -> None:
    """The bus carries both directions at once, but one ring would take turns."""
    crossing = {
        index: node
        for index, node in enumerate(nodes)
        if type(node) is Copy and node.src.root.host != node.dest.root.host and node.max_nbytes >= links.LEAST_BYTES
    }
    uploaders = {copy.device for copy in crossing.values() if copy.src.host}
    for index, copy in crossing.items():
        if copy.dest.host and copy.device in uploaders:
            nodes[index] = Copy(copy.device, copy.dest, copy.src, is_duplex=True)


def _direct(copy: Copy, aliasing: Aliasing) -> Copy | None:
    """Most copies stay one node, and are spared the general route."""
    dest, src = copy.dest, copy.src
    is_plain = type(dest.nbytes) is int and not (dest.strides or src.strides or aliasing.may_overlap(dest, src))
    return direct_copy(dest, src) if is_plain else None


def _parts(node: Copy | Fill, aliasing: Aliasing) -> Iterable[Work]:
    if isinstance(node, Fill):
        return route_strided(node) if node.is_strided else (node,)
    may_overlap = aliasing.may_overlap(node.dest, node.src)
    if not node.is_strided:
        return route_copy(node, may_overlap, _staging(node))
    steps = pack(node, may_overlap, lambda like, nbytes: Placeholder(like.device, nbytes, like.host).whole())
    return [part for step in steps for part in (route_strided(step) if step.is_strided else _parts(step, aliasing))]


def _staging(copy: Copy) -> Iterator[tuple[int, View]]:
    if mover := choose_mover(copy.dest, copy.src):  # which way the ends overlap is not known, so all goes at once
        yield 0, Placeholder(mover, copy.max_nbytes, copy.src.host).whole()
        return
    # Two bounce buffers in turn, so that one GPU fills the one while the other GPU drains the other.
    bounces = [Placeholder(copy.src.device, min(copy.max_nbytes, _BOUNCE_BYTES), True).whole() for _ in range(2)]
    yield from zip(range(0, copy.max_nbytes, _BOUNCE_BYTES), itertools.cycle(bounces))


def _are_independent(first: Copy, second: Copy, aliasing: Aliasing) -> bool:
    """Two from one GPU would gain nothing, since they share its bus."""
    if first.src.device is second.src.device:
        return False
    pairs = (first.dest, second.dest), (first.dest, second.src), (first.src, second.dest)
    return not any(aliasing.may_overlap(*pair) for pair in pairs)
