"""Complex numbers, as far as rotary embeddings use them. Inductor has no kernels for them, so they become pairs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hcq.interop.torch._operators.registry import decomposes

aten = torch.ops.aten


@decomposes(aten.view_as_complex.default)
def _from_pairs(pairs: torch.Tensor) -> Any:
    """The result remembers its pairs. If only operators of this module use it, it is never made."""
    if pairs.dim() < 2:
        return NotImplemented
    numbers = pairs.clone(memory_format=torch.contiguous_format).flatten(-2).view(pairs.dtype.to_complex())
    vars(numbers)["hcq_pairs"] = pairs
    return numbers


@decomposes(aten.view_as_real.default)
def _known_pairs(numbers: torch.Tensor) -> Any:
    pairs = vars(numbers).get("hcq_pairs")
    return NotImplemented if pairs is None else pairs.contiguous()


@decomposes(aten.complex.default)
def _from_parts(real: torch.Tensor, imaginary: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(torch.where(torch.arange(2) == 0, real.unsqueeze(-1), imaginary.unsqueeze(-1)))


@decomposes(aten.polar.default)
def _from_angle(length: torch.Tensor, angle: torch.Tensor) -> torch.Tensor:
    return _from_parts(length * angle.cos(), length * angle.sin())


def _is_complex(value: Any) -> bool:
    return value.is_complex() if torch.is_tensor(value) else type(value) is complex


def _parts(value: Any) -> Sequence[Any]:
    if not _is_complex(value):
        return value, 0
    return torch.view_as_real(value).unbind(-1) if torch.is_tensor(value) else (value.real, value.imag)


@decomposes(aten.mul.Tensor, aten.mul.Scalar)
def _product(left: Any, right: Any) -> Any:
    if not _is_complex(left) and not _is_complex(right):
        return NotImplemented
    (a, b), (c, d), dtype = _parts(left), _parts(right), torch.result_type(left, right).to_real()
    return _from_parts((a * c - b * d).to(dtype), (a * d + b * c).to(dtype))


def _view_the_pairs(view: Any, with_last_axis: Callable[..., Sequence[Any]]) -> None:
    """`with_last_axis` takes the rank and the view's arguments, and gives those for the pairs."""

    @decomposes(view)
    def decompose(numbers: torch.Tensor, *args: Any, **keywords: Any) -> Any:
        if not numbers.is_complex():
            return NotImplemented
        return torch.view_as_complex(
            view(torch.view_as_real(numbers), *with_last_axis(numbers.dim(), *args), **keywords)
        )


for _view in (aten.view.default, aten.expand.default):
    _view_the_pairs(_view, lambda _rank, shape: [[*shape, 2]])
for _view in (aten.slice.Tensor, aten.select.int):
    _view_the_pairs(_view, lambda rank, axis=0, *others: [axis % rank, *others])
_view_the_pairs(aten.unsqueeze.default, lambda rank, axis: [axis % (rank + 1)])
_view_the_pairs(aten.permute.default, lambda rank, axes: [[*(axis % rank for axis in axes), rank]])
_view_the_pairs(aten.alias.default, lambda _rank: [])
