"""Operators that take indices, held to the ranges that eager PyTorch allows."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hcq.errors import UsageError
from hcq.interop.torch._operators.assertions import Checks, deliver, out_of_range, rewrites
from hcq.interop.torch._operators.registry import redirects

aten = torch.ops.aten
MASKS = torch.bool, torch.uint8


def name_of(overload: Any) -> str:
    return str(overload.overloadpacket.__name__).strip("_")


def axis_length(tensor: Tensor, dim: int) -> Any:
    return tensor.shape[dim] if tensor.dim() else 1


def checked_indices(checks: Checks, tensor: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Those of advanced indexing."""
    return [
        None if index is None else checks.index(index, tensor.shape[dim], "tensor[indices]", wraps=True)
        for dim, index in enumerate(indices)
    ]


@rewrites(aten.index.Tensor)
def _index(checks: Checks, overload: Any, tensor: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return overload(tensor, checked_indices(checks, tensor, indices))


@rewrites(aten.gather.default, aten.index_select.default, aten.index_copy.default, aten.index_copy_.default)
@rewrites(aten.scatter.src, aten.scatter.value, aten.scatter_.src, aten.scatter_.value)
def _along_axis(
    checks: Checks, overload: Any, tensor: Tensor, dim: int, index: Tensor, *rest: Any, **keywords: Any
) -> Any:
    return overload(tensor, dim, checks.index(index, axis_length(tensor, dim), name_of(overload)), *rest, **keywords)


@rewrites(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
@rewrites(aten.index_fill_.int_Scalar, aten.index_fill_.int_Tensor)
def _index_fill(checks: Checks, overload: Any, tensor: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    return overload(tensor, dim, checks.index(index, axis_length(tensor, dim), "index_fill", wraps=True), value)


@rewrites(aten.take.default)
def _take(checks: Checks, _overload: Any, tensor: Tensor, index: Tensor) -> Any:
    return aten.index(tensor.flatten(), [checks.index(index, tensor.numel(), "take", wraps=True)])


@rewrites(aten.embedding.default)
def _embedding(checks: Checks, overload: Any, weight: Tensor, indices: Tensor, *_for_backward: Any) -> Any:
    return overload(weight, checks.index(indices, weight.shape[0], "embedding"))


@rewrites(aten.embedding_dense_backward.default)
def _embedding_backward(
    checks: Checks, overload: Any, gradient: Tensor, indices: Tensor, rows: Any, padding: int, by_frequency: bool
) -> Any:
    indices = checks.index(indices, rows, "embedding")
    if by_frequency:  # torch would count in int64, which Inductor leaves to the CPU
        ones = torch.ones_like(indices, dtype=torch.int32)
        gradient = gradient / ones.new_zeros(rows).index_put((indices,), ones, True)[indices].unsqueeze(-1)
    return overload(gradient, indices, rows, padding, False)


@rewrites(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _unpool(checks: Checks, overload: Any, tensor: Tensor, indices: Tensor, size: Sequence[int], *rest: Any) -> Any:
    return overload(tensor, checks.index(indices, math.prod(size), "max_unpool"), size, *rest)


def _classes(checks: Checks, scores: Tensor, target: Tensor, ignored: int, name: str) -> Tensor:
    is_ignored, target = target.long() == ignored, target.long()
    count = axis_length(scores, 1 if scores.dim() > 1 else 0)
    return torch.where(is_ignored, target, checks.index(target.masked_fill(is_ignored, 0), count, name))


@rewrites(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _loss(checks: Checks, overload: Any, scores: Tensor, target: Tensor, *rest: Any) -> Any:
    return overload(scores, _classes(checks, scores, target, rest[2], "the target of a loss"), *rest)


@rewrites(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _loss_backward(checks: Checks, overload: Any, gradient: Tensor, scores: Tensor, target: Tensor, *rest: Any) -> Any:
    return overload(gradient, scores, _classes(checks, scores, target, rest[2], "the target of a loss"), *rest)


@rewrites(aten.multi_margin_loss.default)
def _margin_loss(checks: Checks, overload: Any, scores: Tensor, target: Tensor, *rest: Any) -> Any:
    return overload(scores, checks.index(target, axis_length(scores, -1), "the target of a loss"), *rest)


@rewrites(aten.multilabel_margin_loss_forward.default)
def _labels_loss(checks: Checks, overload: Any, scores: Tensor, target: Tensor, reduction: int) -> Any:
    return overload(scores, _classes(checks, scores, target, -1, "the target of a loss"), reduction)


@redirects(torch.nn.functional.one_hot)
def _one_hot(tensor: Tensor, num_classes: Any = -1) -> Tensor:
    """No operator shows that this was called."""
    aten._assert_async.msg(((tensor >= 0) & (tensor < num_classes)).all(), out_of_range("one_hot", num_classes))
    return torch.nn.functional.one_hot(tensor, num_classes)


@rewrites(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _search(
    checks: Checks, overload: Any, sequence: Tensor, values: Any, *, sorter: Tensor | None = None, **keywords: Any
) -> Any:
    if sorter is not None:
        sequence = sequence.gather(-1, checks.index(sorter, sequence.shape[-1], "the sorter of searchsorted"))
    return overload(sequence, values, **keywords)


@rewrites(aten.repeat_interleave.Tensor)
def _repeat(checks: Checks, _overload: Any, repeats: Tensor, *, output_size: Any) -> Tensor:
    checks.require(repeats >= 0, "the repeats of repeat_interleave must not be negative")
    checks.require(repeats.sum() == output_size, "the repeats of repeat_interleave must add up to output_size")
    return torch.searchsorted(repeats.cumsum(0), torch.arange(output_size), right=True).to(repeats.dtype)


@rewrites(aten.masked_scatter.default, aten.masked_scatter_.default)
def _masked_scatter(checks: Checks, overload: Any, target: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    whole, mask = torch.broadcast_tensors(target, mask)
    checks.require(mask.sum() <= source.numel(), "an index is out of range in masked_scatter: the source is too short")
    result = torch.where(mask, spread(source.flatten(), 0, mask), whole)
    return deliver(overload, target if overload is aten.masked_scatter_.default else whole, result)


def spread(values: Tensor, dim: int, mask: Tensor) -> Tensor:
    """With the axes of the mask for `dim`, and the values in turn where it is set. Elsewhere they mean nothing."""
    # One more, so that there is always something to read.
    padded = torch.nn.functional.pad(values, [0, 0] * (values.dim() - dim - 1) + [1, 0])
    turns = mask.flatten().cumsum(0).clamp(max=values.shape[dim]).reshape(mask.shape)
    return padded[(slice(None),) * dim + (turns,)]


def masked_put(
    checks: Checks, target: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    """`target[:, mask] = values`, without the list of the mask's places, whose length depends on its values."""
    (dim, mask), *others = [(dim, each) for dim, each in enumerate(indices) if each is not None]
    if others:
        raise UsageError("hcq has no GPU kernel for aten.index_put with a mask beside other indices; use torch.where")
    mask, end = mask.bool(), dim + mask.dim()
    if mask.shape != target.shape[dim:end]:
        raise UsageError(f"a mask of shape {tuple(mask.shape)} does not fit a tensor of shape {tuple(target.shape)}")
    rank = target.dim() - mask.dim() + 1
    values = values.reshape((1,) * (rank - values.dim()) + values.shape)
    if type(count := values.shape[dim]) is int and count == 1:
        values = values.unflatten(dim, (1,) * mask.dim())
    else:
        checks.require((mask.sum() == count) | (count == 1), "tensor[mask] must get a value for each place of the mask")
        values = spread(values, dim, mask)
    values = values.expand(target.shape)
    mask = mask.reshape(mask.shape + (1,) * (target.dim() - end))
    return torch.where(mask, target + values if accumulate else values, target)
