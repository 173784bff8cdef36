"""Describing what a captured function returned, so that the native core can make it anew for each call."""

from collections.abc import Container, Mapping
from functools import partial
from typing import Any, NamedTuple

from hcq.api.buffer_type import type_of
from hcq.api.view import Placeholder, View
from hcq.encoding.expression import Expr
from hcq.graph.tracing.containers import members, rebuild
from hcq.graph.tracing.trace import RECEIVER, Trace
from hcq.native import core


class Part(NamedTuple):
    """One node of a result, in preorder; core.h has the kinds."""

    kind: int
    detail: object = None
    number: int = 0
    base: core.Span | None = None
    slot: int = -1
    rows_slot: int = -1
    offset: int = 0


class Output(NamedTuple):
    """Memory that the function allocates and returns."""

    bin: core.Bin | None
    nbytes: int
    is_used: bool  # by some node


def describe_outputs(trace: Trace, used: Container[object]) -> tuple[Output, ...]:
    """Host memory has no bin: each allocation of it is ordered by itself."""
    return tuple(
        Output(None if root.host else root.device._agent.vram.bin_for(root.nbytes), root.nbytes, root in used)
        for root in trace.outputs
    )


def describe_result(trace: Trace, slots: Mapping[int, int]) -> tuple[Part, ...]:
    """`slots` has those of its symbolic numbers, by their ids."""
    describer = _Describer(trace, slots)
    describer.add(trace.result)
    return tuple(describer.parts)


class _Describer:
    def __init__(self, trace: Trace, slots: Mapping[int, int]) -> None:
        self.parts: list[Part] = []
        self._slots = slots
        self._arguments = {parameter.value for parameter in trace.buffers}
        roots = [*(parameter.value.root for parameter in trace.buffers), *trace.outputs]
        self._resources = {root: index for index, root in enumerate(roots)}
        self._made: dict[View, int] = {}

    def add(self, tree: Any) -> None:
        if (items := members(tree)) is None:
            self.parts.append(self._leaf(tree))
            return
        convert = list if type(tree) is list else partial(rebuild, tree, list(items))
        self.parts.append(Part(core.CONTAINER, None if type(tree) is tuple else convert, len(items)))
        for item in items.values():
            self.add(item)

    def _leaf(self, leaf: Any) -> Part:
        if isinstance(leaf, Expr):
            return Part(core.REAL_VALUE if leaf.is_float else core.INTEGER_VALUE, slot=self._slots[id(leaf)])
        if type(leaf) is not View:
            return Part(core.RECEIVER) if leaf is RECEIVER else Part(core.FIXED, leaf)
        if leaf in self._arguments:
            return Part(core.ARGUMENT, number=self._resources[leaf.root])
        if (first := self._made.setdefault(leaf, len(self.parts))) < len(self.parts):
            return Part(core.REPEAT, number=first)
        root, offset = leaf.root, leaf.offset
        return Part(
            core.VIEW,
            type_of(leaf),
            number=self._resources.get(root, 0),
            base=None if isinstance(root, Placeholder) else core.Span(root, root.address, root.nbytes, None),
            slot=self._slots[id(offset)] if isinstance(offset, Expr) else -1,
            rows_slot=self._slots[id(leaf.shape[0])] if isinstance(leaf.nbytes, Expr) else -1,
            offset=0 if isinstance(offset, Expr) else offset,
        )
