"""Where ranks read different parts of one tensor, as with `weight.chunk(size)[rank]`, a GPU gets only its own.

That also takes the offsets out of the traces, which are then equal and lowered once.
"""

import math
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from hcq.api.buffer import Buffer
from hcq.api.device import Device
from hcq.api.transfer import copy
from hcq.errors import UsageError
from hcq.interop.torch import _private
from hcq.interop.torch._checksum import checksum
from hcq.interop.torch._memory import Resident, bytes_of, upload
from hcq.interop.torch._recorder import Input
from hcq.interop.torch._tensors import Tensor
from hcq.interop.torch._tracing import Traced

_VIEWS = {"alias", "as_strided", "chunk", "detach", "narrow", "permute", "select", "slice", "split", "split_with_sizes"}
_VIEWS |= {"t", "transpose", "unbind", "unsqueeze", "view"}

_Parts = list[tuple[torch.fx.Node, Any]]  # each with the real view that it stands for


class Shard(Input):
    """Its `real` is a view."""

    placed: Tensor  # the GPU's copy, without the gaps


class ShardedResident(Resident):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        # By geometry, with the checksum of what was uploaded.
        self._shards: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, tuple[Buffer, bytes]]]
        self._shards = weakref.WeakKeyDictionary()

    def has_shards(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._shards

    def place(self, tensor: torch.Tensor, name: str, *, is_written: bool) -> None:
        if is_written and self.has_shards(tensor):
            raise UsageError(
                f"the function writes {name}, of which other work reads a shard, and would miss that; "
                "capture this function first, or give each rank a clone of its shard"
            )
        super().place(tensor, name, is_written=is_written)

    def place_shard(self, view: torch.Tensor) -> Tensor:
        """Like `place`, it uploads what is new or has changed on the CPU."""
        shards = self._shards.setdefault(view.untyped_storage(), {})
        dense = view.permute(_outermost_first(view)).contiguous()
        buffer, uploaded = shards.get(_geometry(view), (None, None))
        if uploaded != (present := checksum(bytes_of(dense))):
            fresh = upload(self.device, dense)
            if buffer is not None:
                copy(buffer, fresh)
            shards[_geometry(view)] = fresh if buffer is None else buffer, present
        buffer, _ = shards[_geometry(view)]
        return Tensor(buffer.reshape(buffer.size), tuple(view.shape), _packed_strides(view))

    def find(self, tensor: torch.Tensor) -> Buffer | None:
        """What this GPU has of the tensor: all of it, or its shard."""
        if not self.has_shards(tensor):
            return self.buffer(tensor) if tensor in self else None
        shards = self._shards[tensor.untyped_storage()]
        if tensor in self or len(shards) > 1:
            raise UsageError("a GPU has this tensor in several parts; give each rank a clone of its shard")
        ((geometry, (buffer, _)),) = shards.items()
        if geometry == _geometry(tensor) and _outermost_first(tensor) == [*range(tensor.dim())]:
            return buffer
        return buffer if _private.whole_storage(tensor) is tensor else None


def cut(traces: Sequence[Traced], memories: Sequence[ShardedResident]) -> None:
    """Makes inputs of the shards, in place of the tensors that they are views of."""
    parts = [dict(_parts_by_storage(traced)) for traced in traces]
    for traced, memory, own in zip(traces, memories, parts, strict=True):
        for storage, (whole, views) in own.items():
            geometries = [[_geometry(view) for _, view in each[storage][1]] for each in parts if storage in each]
            is_own = any(each != geometries[0] for each in geometries)
            if is_own and whole.real not in memory and all(node is not whole.node for node, _ in views):
                _replace(traced, whole, views, memory)
        _rename(traced.graph)


def _parts_by_storage(traced: Traced) -> Iterator[tuple[torch.UntypedStorage, tuple[Input, _Parts]]]:
    # Such a node may reach past the view that it is given, and counts in the strides of the whole.
    if any("as_strided" in _name(node) and node.args[0].op != "placeholder" for node in traced.graph.nodes):
        return
    for each in traced.inputs:
        if each.real is not None and not each.is_written and not each.is_literal:
            yield each.real.untyped_storage(), (each, _parts(each.node, each.real.detach()))


def _parts(node: torch.fx.Node, real: Any) -> _Parts:
    """The smallest views of it that serve all its users. `real` is a list where the node splits a tensor."""
    is_list = not isinstance(real, torch.Tensor)
    if not all(map(_is_fixed_view, node.users)):
        return [(node, real)]
    parts = [part for user in node.users for part in _parts(user, user.target(real, *user.args[1:], **user.kwargs))]
    return parts if is_list or sum(view.numel() for _, view in parts) < real.numel() else [(node, real)]


def _is_fixed_view(node: torch.fx.Node) -> bool:
    return (_name(node) in _VIEWS or node.target is operator.getitem) and len(node.all_input_nodes) == 1


def _replace(traced: Traced, whole: Input, views: _Parts, memory: ShardedResident) -> None:
    shards: list[Shard] = []
    for node, view in views:
        with traced.graph.inserting_before(whole.node), traced.fake_mode:
            placeholder = traced.graph.placeholder(f"{whole.node.name}_{len(shards)}")
            fake = torch.empty_strided(view.shape, _packed_strides(view), dtype=view.dtype)
        node.replace_all_uses_with(placeholder)
        shards.append(Shard(whole.name, fake, view, placeholder))
        shards[-1].placed = memory.place_shard(view)
    _erase(whole.node)
    index = next(index for index, each in enumerate(traced.inputs) if each is whole)
    traced.inputs[index : index + 1] = shards


def _erase(node: torch.fx.Node) -> None:
    for user in [*node.users]:
        _erase(user)
    node.graph.erase_node(node)


def _rename(graph: torch.fx.Graph) -> None:
    """By position, since names would still tell which views there were."""
    for index, node in enumerate(graph.nodes):
        node.name = f"node_{index}"
        if node.op == "placeholder":
            node.target = node.name


def _name(node: torch.fx.Node) -> str:
    is_aten = getattr(node.target, "namespace", None) == "aten"
    return str(node.target.overloadpacket.__name__) if is_aten else ""


def _geometry(view: torch.Tensor) -> tuple[Any, ...]:
    return view.dtype, view.shape, view.stride(), view.storage_offset()


def _outermost_first(view: torch.Tensor) -> list[int]:
    return sorted(range(view.dim()), key=view.stride, reverse=True)


def _packed_strides(view: torch.Tensor) -> tuple[int, ...]:
    order = _outermost_first(view)
    return tuple(math.prod(map(view.size, order[order.index(axis) + 1 :])) for axis in range(view.dim()))
