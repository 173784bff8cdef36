"""A file lists its nodes flat, each condition or loop before the nodes of its bodies. This makes the tree again."""

from collections.abc import Iterator, Sequence

from hcq.api.nodes import MOST_DEPTH, Body, Cond, Control, Node, WhileLoop, uses
from hcq.api.view import Placeholder, Root


class Nesting:
    def __init__(self) -> None:
        self.local: set[Root] = set()  # what bodies allocate
        self._lengths: dict[Node, Sequence[int]] = {}

    def add(self, node: Control, lengths: Sequence[int]) -> None:
        """Its bodies have their temporaries, and will get this many nodes each."""
        self._lengths[node] = lengths
        for root in (view.root for body in node.bodies for view in body.temporaries):
            if not isinstance(root, Placeholder) or root.is_argument or root in self.local:
                raise ValueError("a body's temporary is not its own")
            self.local.add(root)

    def nest(self, nodes: list[Node]) -> None:
        if self._lengths:
            flat = iter(nodes)
            nodes[:] = [self._complete(node, flat, set(), 0) for node in flat]

    def _complete(self, node: Node, flat: Iterator[Node], alive: set[Root], depth: int) -> Node:
        if any(view.root in self.local and view.root not in alive for view, _ in uses(node)):
            raise ValueError("a body's temporary is used outside it")
        if not isinstance(node, Control):
            return node
        if depth == MOST_DEPTH:
            raise ValueError(f"its bodies are nested deeper than {MOST_DEPTH} levels")
        bodies = [
            self._fill(*each, flat, alive, depth + 1) for each in zip(node.bodies, self._lengths[node], strict=True)
        ]
        return Cond(node.flag, *bodies) if isinstance(node, Cond) else WhileLoop(node.flag, bodies[0], node.at_most)

    def _fill(self, body: Body, length: int, flat: Iterator[Node], alive: set[Root], depth: int) -> Body:
        own = {view.root for view in body.temporaries}
        alive |= own
        nodes = [self._complete(node, flat, alive, depth) for _, node in zip(range(length), flat, strict=False)]
        alive -= own
        if len(nodes) < length:
            raise ValueError("a body is longer than its graph")
        return Body(tuple(nodes), body.temporaries)
