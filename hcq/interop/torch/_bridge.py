"""The public face: examples in, a graph out."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch

from hcq.api import work
from hcq.api.buffer import Buffer
from hcq.api.device import Device
from hcq.api.symbol import Symbol, is_a, unwrap
from hcq.encoding.expression import compared, require
from hcq.errors import UsageError
from hcq.graph.graph import Graph, name_of
from hcq.graph.tracing.arguments import BufferSpec
from hcq.graph.tracing.containers import leaves, map_leaves
from hcq.graph.tracing.signature import Signature
from hcq.graph.tracing.tracer import Tracer
from hcq.interop.torch import _branches, _memory
from hcq.interop.torch._objects import Snapshot
from hcq.interop.torch._operators.random import reseed
from hcq.interop.torch._ranks import Function, Job
from hcq.interop.torch._shapes import Axes, Lengths, read_axes, solve
from hcq.interop.torch._shards import ShardedResident
from hcq.interop.torch._sharing import Sharing
from hcq.interop.torch._tensors import numpy_dtype
from hcq.interop.torch._tracing import named_leaves


class Bridge:
    """Carries PyTorch's modules over to hcq's GPUs. Parameters and state are uploaded once, for all its graphs."""

    def __init__(self, devices: Device | Sequence[Device]) -> None:
        listed = list(devices) if isinstance(devices, Sequence) else [devices]
        if not listed or not all(isinstance(device, Device) for device in listed):
            raise UsageError(f"Bridge takes the devices that hcq.open returns, or some of them, not {devices!r}")
        self._memories = [ShardedResident(device) for device in listed]
        self._sharing = Sharing(len(listed))

    def capture(
        self, module_or_function: Function | Sequence[Function], /, *examples: Any, dynamic_shapes: Any = None
    ) -> Graph:
        """A graph that takes and returns buffers where the function has tensors. Nothing runs, and nothing changes.

        `dynamic_shapes` is that of `torch.export`, and each `Dim` needs a `max`.

        A function that uses `torch.distributed` runs on all GPUs, as does a list with a function for each. The graph
        then has a list of buffers, in rank order, for each tensor.
        """
        work.refuse_in_capture("Bridge.capture")
        job = Job(module_or_function, self._memories)
        bound, *_ = [_bind(function, examples) for function in job.functions]
        axes = read_axes(dynamic_shapes, job.functions[0], bound)
        lengths = cast(Lengths, solve(axes, {name: named_leaves(bound)[name].shape for name in axes}))
        build = functools.partial(job.build, bound, axes)
        programs = _branches.explore(build, lengths)
        if any(len(each.programs) != len(job.devices) for each in programs):  # only some lengths need the others
            programs = _branches.explore(build, lengths)
        self._sharing.admit([[each.programs[rank].traced for each in programs] for rank in range(len(job.devices))])
        if any(program.is_random for each in programs for program in each.programs):
            reseed(self._memories)

        suffixes = [f"[{rank}]" for rank in range(len(job.devices))] if job.is_parallel else [""]
        all_axes = {name + suffix: by_index for name, by_index in axes.items() for suffix in suffixes}
        tensors = [name for name, leaf in named_leaves(bound).items() if isinstance(leaf, torch.Tensor)]

        def issue(*args: Any) -> Any:
            given = named_leaves(bound.signature.bind(*args))
            _require_same_numbers(named_leaves(bound), given)
            arguments = [{name: given[name + suffix] for name in tensors} for suffix in suffixes]
            shapes = {name: given[name]._view.shape for name in all_axes}
            results = _branches.issue_ranks(programs, arguments, solve(all_axes, shapes))
            return _with_lists(results) if job.is_parallel else results[0]

        static = [name for name, value in bound.arguments.items() if not _has_tensors(value)]
        signature = Signature(list(bound.signature.parameters.values()), static, None, _bounds(all_axes))
        specs = map_leaves(lambda leaf: _spec(leaf, job), examples)
        return Graph(Tracer(name_of(job.functions[0])).run(issue, signature.flatten(specs, None)), signature)

    def buffer(self, tensor: torch.Tensor) -> Any:
        """The GPU's copy of a parameter or of state that a captured function uses. The graphs see writes to it.

        If several GPUs have it, or each a shard of it, this is a list in rank order.
        """
        _memory.check_tensor(tensor, "the argument of buffer()")
        found = [buffer for memory in self._memories if (buffer := memory.find(tensor)) is not None]
        if not found:
            raise UsageError("no function that this bridge has captured uses this tensor; upload() gives a new buffer")
        return found if len(found) > 1 else found[0]

    def upload(self, tensor: torch.Tensor | Sequence[torch.Tensor]) -> Any:
        """A new, contiguous buffer on the first GPU. For a list with a tensor for each GPU, a list of those."""
        if not isinstance(tensor, list | tuple) or not any(isinstance(each, torch.Tensor) for each in tensor):
            return _memory.upload(self._memories[0].device, _memory.check_tensor(tensor, "what is uploaded"))
        if len(tensor) != len(self._memories):
            raise UsageError(f"upload takes one tensor for each of {len(self._memories)} GPUs, not {len(tensor)}")
        pairs = zip(self._memories, tensor, strict=True)
        return [_memory.upload(memory.device, _memory.check_tensor(each, "what is uploaded")) for memory, each in pairs]

    def download(self, buffer: Buffer) -> torch.Tensor:
        """Wait for earlier work, and return a new CPU tensor."""
        return _memory.download(buffer)


def _bind(function: Any, examples: Sequence[Any]) -> inspect.BoundArguments:
    if not callable(function):
        raise UsageError(f"capture takes a module or a function, not {type(function).__name__}")
    try:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:  # torch's own functions are written in C
        signature = inspect.signature(lambda *args: None)
    try:
        bound = signature.bind(*examples)
    except TypeError as error:
        raise UsageError(f"the examples do not fit {name_of(function)}: {error}") from None
    for parameter, value in bound.arguments.items():
        for name, leaf in leaves(value, parameter):
            _check_example(leaf, name, is_beside_tensors=_has_tensors(value))
    return bound


def _check_example(leaf: Any, name: str, *, is_beside_tensors: bool) -> None:
    if isinstance(leaf, torch.Tensor | Buffer | np.ndarray):
        _memory.check_tensor(leaf, f"the example for {name}")
    elif isinstance(leaf, bool | np.bool_ | complex) and is_beside_tensors:
        raise UsageError(f"{name} is built into the graph, so pass it as a parameter of its own")
    elif not callable(leaf) and Snapshot(leaf).paths:
        raise UsageError(
            f"{name} is a {type(leaf).__name__} with tensors in it; pass the tensors themselves, "
            "or let the function reach it by itself, which makes them state on the GPU"
        )


def _has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for _, leaf in leaves(value))


def _spec(leaf: Any, job: Job) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    specs = [BufferSpec(device, False, numpy_dtype(leaf.dtype), (*leaf.shape,)) for device in job.devices]
    return specs if job.is_parallel else specs[0]


def _with_lists(results: Sequence[Any]) -> Any:
    """One result for all ranks, which agree in all but their buffers."""
    by_leaf = zip(*([leaf for _, leaf in leaves(result)] for result in results), strict=True)

    def merge(leaf: Any) -> Any:
        same = next(by_leaf)
        return [*same] if is_a(leaf, Buffer) else leaf

    return map_leaves(merge, results[0])


def _bounds(axes: Axes) -> dict[str, dict[int, int]]:
    return {name: {index: axis.most for index, axis in by_index.items()} for name, by_index in axes.items()}


def _require_same_numbers(examples: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if is_a(value, Symbol):
            problem = f"{name} is built into the graph as {examples[name]}; pass what changes as a tensor"
            work.check(require(compared("eq", unwrap(value), np.asarray(examples[name]).item()), problem))
