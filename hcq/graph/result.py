"""Describing what a captured function returned, so that the native core can make it anew for each call."""

from collections.abc import Collection, Container, Mapping
from functools import partial
from typing import Any, NamedTuple

from hcq.api.buffer import Buffer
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
        if type(tree) is View:
            self._add_view(tree)
        elif isinstance(tree, Expr):
            self.parts.append(
                Part(core.REAL_VALUE if tree.is_float else core.INTEGER_VALUE, slot=self._slots[id(tree)])
            )
        elif (items := members(tree)) is None:
            self.parts.append(Part(core.RECEIVER) if tree is RECEIVER else Part(core.FIXED, tree))
        else:
            convert = list if type(tree) is list else partial(rebuild, tree, list(items))
            self._add_container(None if type(tree) is tuple else convert, items.values())

    def _add_container(self, convert: object, items: Collection[Any]) -> None:
        self.parts.append(Part(core.CONTAINER, convert, len(items)))
        for item in items:
            self.add(item)

    def _add_view(self, view: View) -> None:
        if view in self._arguments:
            self.parts.append(Part(core.ARGUMENT, number=self._resources[view.root]))
        elif (first := self._made.setdefault(view, len(self.parts))) < len(self.parts):
            self.parts.append(Part(core.REPEAT, number=first))
        elif view.strides:
            start = View(view.device, view.root, (0,), view.dtype, view.offset, view.extent)
            self._add_container(_make_strided, (start, view.shape, view.strides))
        elif isinstance(view.nbytes, Expr):
            self.parts.append(self._place(core.SHAPED_VIEW, view))
            self.add(view.shape)
        else:
            self.parts.append(self._place(core.VIEW, view))

    def _place(self, kind: int, view: View) -> Part:
        root, offset = view.root, view.offset
        return Part(
            kind,
            type_of(view),
            number=self._resources.get(root, 0),
            base=None if isinstance(root, Placeholder) else core.Span(root, root.address, root.nbytes, None),
            slot=self._slots[id(offset)] if isinstance(offset, Expr) else -1,
            offset=0 if isinstance(offset, Expr) else offset,
        )


def _make_strided(items: tuple[Buffer, tuple[int, ...], tuple[int, ...]]) -> Buffer:
    """The native core knows only contiguous buffers."""
    start, shape, strides = items
    return Buffer(start._view.reinterpret(shape, start.dtype, 0, strides))
