"""Scaled dot-product attention: which calls get the fused kernel, and the rest and the gradients in plain operators."""

import math
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch.nn import functional

from hcq.errors import UsageError
from hcq.interop.torch import _private
from hcq.interop.torch._operators.attention_kernel import WIDEST_HEAD, attention
from hcq.interop.torch._operators.products import multiply
from hcq.interop.torch._operators.products_layout import axis_order, broadcast_shape, in_order, is_one, wide_dtype
from hcq.interop.torch._operators.products_tiles import MATRIX_DTYPES
from hcq.interop.torch._operators.registry import decomposes, redirects

aten = torch.ops.aten
_theirs, _multi_head = functional.scaled_dot_product_attention, functional.multi_head_attention_forward
_BY_POSITION = 0, 2, 1, 3  # the order in memory that torch gives the gradients


@redirects(_theirs)
def _scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """torch would choose between its kernels by asking about the lengths, and each question is a guard."""
    if torch.is_autocast_enabled("cpu"):
        query, key, value, attn_mask = map(_autocast, (query, key, value, attn_mask))
    is_valid = query.dtype == key.dtype == value.dtype and query.is_floating_point()
    is_valid &= attn_mask is None or attn_mask.dtype in (torch.bool, torch.float32, query.dtype)
    if dropout_p or not is_valid or min(query.dim(), key.dim(), value.dim()) < 2 + enable_gqa:
        return _theirs(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    dimensions = max(query.dim(), key.dim(), value.dim())
    # As in torch, whose kernel for four dimensions follows the query's strides.
    order = axis_order(query) if query.dim() == dimensions == 4 and is_one(query.stride(-1)) else range(dimensions)
    operands, grouped = _align(query, key, value, attn_mask, enable_gqa)
    out = _Attention.apply(*operands, bool(is_causal), scale, _aligned_order(order, grouped))
    return _unalign(out, dimensions, grouped)


@redirects(_multi_head)
def _multi_head_attention(*args: Any, **keywords: Any) -> Any:
    """What a redirected function calls is not redirected by itself."""
    with mock.patch.object(functional, "scaled_dot_product_attention", _scaled_dot_product_attention):
        return _multi_head(*args, **keywords)


@decomposes(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _flash(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    if dropout_p:
        raise UsageError("torch's flash attention for the CPU has no dropout; call scaled_dot_product_attention")
    operands, grouped = _align(query, key, value, attn_mask, True)
    order = _aligned_order(axis_order(torch.empty_like(query)), grouped)
    out, log_sums = attend(*operands, is_causal, scale, order)
    return _unalign(out, 4, grouped), in_order(log_sums.flatten(1, -2), [0, 2, 1])


@decomposes(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _flash_backward(
    gradient: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _out: torch.Tensor,
    _log_sums: torch.Tensor,
    _dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> tuple[torch.Tensor, ...]:
    operands, grouped = _align(query, key, value, attn_mask, True)
    gradient = gradient.unflatten(1, operands[0].shape[1:-2])
    gradients = _backward(gradient, *operands, is_causal, scale)[:3]
    return tuple(in_order(_unalign(each, 4, grouped), _BY_POSITION) for each in gradients)


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, *arguments: Any) -> torch.Tensor:
        context.save_for_backward(*arguments[:4])
        context.options = arguments[4:6]
        return attend(*arguments)[0].detach()  # autograd would forbid changing a view in place

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *gradients, of_scores = _backward(gradient, *context.saved_tensors, *context.options)
        return *gradients, of_scores if context.needs_input_grad[3] else None, None, None, None


def _autocast(tensor: Any) -> Any:
    is_cast = tensor is not None and tensor.dtype in MATRIX_DTYPES
    return tensor.to(torch.get_autocast_dtype("cpu")) if is_cast else tensor


def _align(
    query: Any, key: Any, value: Any, mask: Any, may_share_heads: bool
) -> tuple[tuple[Any, Any, Any, Any], bool]:
    """Equally many axes, and the whole batch for the query. Heads that share their keys get an axis of their own."""
    dimensions = max(query.dim(), key.dim(), value.dim(), 3)
    if key.shape[-1] != query.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise UsageError(f"attention cannot take the shapes {[*query.shape]}, {[*key.shape]} and {[*value.shape]}")
    query, key, value, mask = (_with_axes(each, dimensions) for each in (query, key, value, mask))
    heads = query.shape[-3]
    if may_share_heads and (heads % key.shape[-3] or heads % value.shape[-3]):
        raise UsageError(f"the heads of the keys and the values must divide the {heads} of the query")
    if may_share_heads and key.shape[-3] != value.shape[-3]:
        key, value = (each.repeat_interleave(heads // each.shape[-3], -3) for each in (key, value))
    if grouped := may_share_heads and not _private.statically_known_true(key.shape[-3] == heads):
        groups = key.shape[-3], heads // key.shape[-3]
        query, key, value = query.unflatten(-3, groups), key.unsqueeze(-3), value.unsqueeze(-3)
        if mask is not None:
            mask = mask.unsqueeze(-3) if is_one(mask.shape[-3]) else mask.unflatten(-3, groups)
    batch = broadcast_shape(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    for each in (key, value):
        each.expand(*batch, -1, -1)  # it raises if they do not broadcast
    if mask is not None:
        mask.expand(*batch, query.shape[-2], key.shape[-2])
    return (query.expand(*batch, -1, -1), key, value, mask), grouped


def _with_axes(tensor: Any, dimensions: int) -> Any:
    return tensor if tensor is None or tensor.dim() >= dimensions else _with_axes(tensor.unsqueeze(0), dimensions)


def _aligned_order(order: Sequence[int], grouped: bool) -> list[int]:
    heads = len(order) - 3
    if heads < 0:
        return [0, 1, 2]
    if not grouped:
        return [*order]
    return [axis for each in order for axis in ([each, each + 1] if each == heads else [each + (each > heads)])]


def _unalign(tensor: torch.Tensor, dimensions: int, grouped: bool) -> torch.Tensor:
    return tensor.flatten(-4, -3) if grouped else tensor.squeeze(0) if dimensions == 2 else tensor


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    order: Sequence[int],
) -> tuple[torch.Tensor, torch.Tensor]:
    """A single row becomes reductions: they spread over the keys, and read a cache where it lies."""
    fits = all(_private.statically_known_true(each.shape[-1] <= WIDEST_HEAD) for each in (query, value))
    if fits and query.dtype in MATRIX_DTYPES and not is_one(query.shape[-2]):
        return attention(query, key, value, mask, is_causal, scale, order)  # type: ignore[no-any-return]
    weights, log_sums = softmax(query, key, mask, is_causal, scale)
    return in_order(multiply(weights, value.to(weights.dtype), query.dtype), order), log_sums


def _scaled(tensor: torch.Tensor, query: torch.Tensor, scale: float | None) -> torch.Tensor:
    if scale is not None:
        return tensor * scale
    return tensor * tensor.new_full((), torch.sym_max(query.shape[-1], 1)).rsqrt()


def softmax(
    query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, is_causal: bool, scale: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights, and the logarithms of their sums. A row that sees no key has zeros."""
    scores = _scaled(multiply(query, key.mT, wide_dtype(query.dtype)), query, scale)
    if _private.statically_known_true(key.shape[-2] == 0):
        return scores, scores.sum(-1)
    if mask is not None:
        scores = scores + (torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask)
    if is_causal:
        rows, columns = map(torch.arange, scores.shape[-2:])
        scores = scores.masked_fill(columns > rows.unsqueeze(1), -math.inf)
    largest = scores.amax(-1, keepdim=True)
    largest = largest.masked_fill(largest == -math.inf, 0)
    weights = (scores - largest).exp()
    sums = weights.sum(-1, keepdim=True)
    sums = sums.masked_fill(sums == 0, 1)
    return weights / sums, (largest + sums.log()).squeeze(-1)


def _backward(
    gradient: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> list[torch.Tensor]:
    """The gradients of the query, the key, the value and the scores."""
    dtype, wide = query.dtype, wide_dtype(query.dtype)
    weights, _ = softmax(query, key, mask, is_causal, scale)
    of_weights = multiply(gradient, value.mT, wide)
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
    of_products = _scaled(of_scores, query, scale).to(dtype)
    of_key = multiply(of_products.mT, query, wide).sum_to_size(key.shape)
    of_value = multiply(weights.to(dtype).mT, gradient, wide).sum_to_size(value.shape)
    return [multiply(of_products, key, dtype), of_key.to(dtype), of_value.to(dtype), of_scores]
