"""Calling a functional graph with CPU tensors: uploads, one replay, and downloads."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hcq.api.buffer import Buffer
from hcq.api.device import Device
from hcq.errors import OutOfMemoryError
from hcq.interop.torch import _backend_program as programs
from hcq.interop.torch import _private
from hcq.interop.torch._backend_graph import Functional, Layout, Symbols, View, value_of, values_of
from hcq.interop.torch._backend_memory import Weights
from hcq.interop.torch._memory import check_tensor, download
from hcq.interop.torch._operators.random import reseed
from hcq.interop.torch._program import Program
from hcq.interop.torch._shapes import Lengths

_MOST_GRAPHS = 32  # of one program and one model


class Runner:
    def __init__(self, device: Callable[[], Device], module: torch.fx.GraphModule) -> None:
        self._device, self._module = device, module

    @functools.cached_property
    def _graph(self) -> Functional:
        """At the first call, so that a backward pass that never runs refuses nothing."""
        return Functional(self._module)

    def __call__(self, args: list[Any]) -> list[Any]:
        graph, weights = self._graph, Weights.of(self._device())
        symbols = graph.bind(args)
        given = dict(zip(graph.placeholders, args, strict=True))
        with torch.no_grad(), _private.disable_dispatch_modes():  # AOTAutograd has one on in the first call
            for node in (node for node in graph.placeholders if node in graph.layouts):
                given[node] = _conform(check_tensor(given[node], "an input"), graph.layouts[node], symbols)
            buffers = self._compute(weights, given, symbols) if graph.has_work else []
            for node, buffer in zip(graph.computed, buffers, strict=True):
                given[node] = _new_tensor(graph.layouts[node], symbols)
                graph.layouts[node].pack(given[node]).copy_(download(buffer))
            return [self._result(each, given, symbols) for each in graph.results]

    def _compute(self, weights: Weights, given: Mapping[torch.fx.Node, Any], symbols: Symbols) -> Any:
        graph, arguments, stored = self._graph, {}, []
        numbers = {each: value_of(each, symbols) for each in graph.variables}
        owner = None
        for node in graph.uploaded:
            tensor = given[node].detach().resolve_conj().resolve_neg()
            packed = graph.layouts[node].pack(tensor)
            count = tensor.untyped_storage().nbytes() // tensor.dtype.itemsize
            if node in graph.addressed and not (packed.is_contiguous() and packed.numel() == count):
                stored.append(node)
                numbers.update(zip(programs.place_of(node), (count, tensor.storage_offset()), strict=True))
                packed = tensor.as_strided((count,), (1,), 0)
            copy = weights.find(packed)
            owner = owner or copy
            arguments[node.name] = weights.upload(packed.contiguous(), copy)

        if self not in weights.programs:
            weights.programs[self] = programs.Programs(graph, weights.resident)
        program, lengths = weights.programs[self].find(numbers, stored)
        if program.is_random:  # at each call, so that torch.manual_seed() repeats the numbers
            reseed([weights.resident])
        return _replay(program, (owner or weights).graphs.setdefault(self, {}), arguments, lengths)

    def _result(self, result: Any, tensors: Mapping[torch.fx.Node, torch.Tensor], symbols: Symbols) -> Any:
        if type(result) is not View:
            return value_of(result, symbols)
        base, layout = tensors[result.base], result.layout
        if layout is None:
            return base
        offset = value_of(layout.offset, symbols)
        if not result.is_absolute:
            shift = base.storage_offset() - value_of(self._graph.layouts[result.base].offset, symbols)
            offset += shift * base.dtype.itemsize // layout.dtype.itemsize
        if layout.dtype != base.dtype:
            base = base.as_strided((0,), (1,), 0).view(layout.dtype)
        # It shares the base's version counter, but autograd lets nobody change a view that a function has returned.
        return base.as_strided(values_of(layout.shape, symbols), values_of(layout.strides, symbols), offset).detach()


def _replay(program: Program, graphs: dict[Any, Any], arguments: Mapping[str, Buffer], lengths: Lengths) -> Any:
    """Where memory does not suffice for the bounds, it may for the lengths themselves."""

    def run(ranges: Sequence[tuple[int, int]]) -> Any:
        graph = graphs.pop((program, ranges), None) or programs.capture_program(program, arguments, lengths, ranges)
        results = graph(list(arguments.values()), list(lengths.values()))
        graphs[program, ranges] = graph
        for oldest in list(graphs)[:-_MOST_GRAPHS]:
            graphs.pop(oldest, None)
        return results

    exact, wide = tuple((length, length) for length in lengths.values()), programs.power_of_two_ranges(lengths)
    if (program, exact) not in graphs and exact != wide:
        try:
            return run(wide)
        except OutOfMemoryError:
            graphs.clear()
    return run(exact)


def _new_tensor(layout: Layout, symbols: Symbols) -> torch.Tensor:
    shape, strides = values_of(layout.shape, symbols), values_of(layout.strides, symbols)
    return torch.empty_strided(shape, strides, dtype=layout.dtype, device="cpu")


def _conform(tensor: torch.Tensor, layout: Layout, symbols: Symbols) -> torch.Tensor:
    """Dynamo's guards hold the strides of inputs, but nothing holds those of gradients or saved tensors."""
    axes = zip(tensor.shape, tensor.stride(), values_of(layout.strides, symbols), strict=True)
    if not tensor.numel() or all(length == 1 or stride == wanted for length, stride, wanted in axes):
        return tensor
    conforming = _new_tensor(layout, symbols)
    layout.pack(conforming).copy_(layout.pack(tensor))
    return conforming
