"""Arithmetic for which Inductor has no kernel, or one with other results than eager PyTorch's."""

import functools
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from hcq.interop.torch import _private
from hcq.interop.torch._memory import Resident
from hcq.interop.torch._operators.registry import decomposes, operator, redirects
from hcq.interop.torch._tensors import Tensor, numpy_dtype
from hcq.interop.triton import kernel

aten = torch.ops.aten
_BLOCK = 128
_HALVES = torch.float16, torch.bfloat16


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """In the type that eager PyTorch computes in."""
    return tensor.float() if tensor.dtype in _HALVES else tensor


def _promoted(*operands: Any) -> list[torch.Tensor]:
    dtype = torch.result_type(*operands)
    return [each.to(dtype) if torch.is_tensor(each) else torch.full((), each, dtype=dtype) for each in operands]


@decomposes(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(dividend: Any, divisor: Any) -> Any:
    """Triton's % of floats multiplies a rounded quotient back, and so loses the digits that count."""
    if not (dtype := torch.result_type(dividend, divisor)).is_floating_point:
        return NotImplemented
    dividend, divisor = map(widened, _promoted(dividend, divisor))
    rest = torch.fmod(dividend, divisor)
    return torch.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest).to(dtype)


@decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _rounded_quotient(dividend: Any, divisor: Any, *, rounding_mode: str | None) -> Any:
    """1 // 0.1 is 9, and the floor of 1 / 0.1 is 10."""
    if rounding_mode != "floor":
        return NotImplemented
    return _floor_quotient(dividend, divisor)


@decomposes(aten.floor_divide.default, aten.floor_divide.Scalar)
def _floor_quotient(dividend: Any, divisor: Any) -> Any:
    if not (dtype := torch.result_type(dividend, divisor)).is_floating_point:
        return _floor_of_integers(dividend, divisor)
    is_number = not torch.is_tensor(divisor) or not divisor.dim()  # torch does not round that to a half
    wide = torch.promote_types(dtype, torch.float32)
    dividend = _promoted(dividend, divisor)[0].to(wide)
    divisor = divisor if torch.is_tensor(divisor) else torch.full((), divisor, dtype=wide)
    divisor = (divisor if is_number else divisor.to(dtype)).to(wide)
    rest, plain = torch.fmod(dividend, divisor), dividend / divisor
    whole = (dividend - rest) / divisor - ((rest != 0) & ((rest < 0) != (divisor < 0))).to(wide)
    nearest = whole.floor() + (whole - whole.floor() > 0.5)
    return torch.where(divisor == 0, plain, nearest.copysign(plain)).to(dtype)


def _floor_of_integers(dividend: Any, divisor: Any) -> Any:
    """Inductor negates both for a negative divisor, and the least integer has no negative."""
    if not torch.is_tensor(divisor) and _private.statically_known_true(divisor >= 0):
        return NotImplemented
    dividend, divisor = _promoted(dividend, divisor)
    quotient = torch.div(dividend, divisor, rounding_mode="trunc")
    is_above = (quotient * divisor != dividend) & ((dividend < 0) != (divisor < 0))
    return quotient - is_above.to(quotient.dtype)


@functools.partial(kernel, enable_fp_fusion=False)
@triton.jit  # type: ignore[untyped-decorator]
def _square_and_multiply(out, bases, exponents, count, base_stride, exponent_stride, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    base = tl.load(bases + index * base_stride, index < count)
    exponent = tl.load(exponents + index * exponent_stride, index < count)
    result = tl.where((exponent < 0) & (base != 1) & (base + 1 != 0), 0, 1).to(base.dtype)
    for _ in range(base.dtype.primitive_bitwidth):
        result = tl.where(exponent & 1 != 0, result * base, result)
        base, exponent = base * base, exponent >> 1
    tl.store(out + index, result, index < count)


@operator("(Tensor base, Tensor exponent) -> Tensor", lambda base, _: base.new_empty(base.shape))
def integer_power(_memory: Resident, base: Tensor, exponent: Tensor) -> Tensor:
    """Of two vectors."""
    out, count = base.new_empty(base.shape), base.numel()
    launch = _square_and_multiply[(count + _BLOCK - 1) // _BLOCK]
    launch(out.pointer, base.pointer, exponent.pointer, count, *base.strides, *exponent.strides, _BLOCK)
    return out


@decomposes(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def _power(base: Any, exponent: torch.Tensor) -> Any:
    dtype = torch.result_type(base, exponent)
    if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        return NotImplemented
    base, exponent = torch.broadcast_tensors(*_promoted(base, exponent))
    return integer_power(base.reshape(-1), exponent.reshape(-1)).reshape(base.shape)


@decomposes(aten.signbit.default)
def _sign_bit(tensor: torch.Tensor) -> Any:
    """For a double Inductor compares with 0, which misses -0.0."""
    return tensor.view(torch.int64) < 0 if tensor.dtype is torch.float64 else NotImplemented


@decomposes(aten.full.default)
def _full(shape: Any, value: Any, *, dtype: torch.dtype | None = None, **keywords: Any) -> Any:
    """Inductor would go on computing with the number as it was given."""
    if dtype not in _HALVES or type(value) not in (int, float) or not abs(value) <= torch.finfo(dtype).max:
        return NotImplemented
    rounded = float(np.float32(value).astype(numpy_dtype(dtype)))
    return NotImplemented if rounded == value else torch.full(shape, rounded, dtype=dtype, **keywords)


@decomposes(aten.scalar_tensor.default)
def _scalar(value: Any, *, dtype: torch.dtype | None = None, **keywords: Any) -> Any:
    return _full((), value, dtype=dtype, **keywords)


@decomposes(torch.ops.prims.iota.default)
def _count(length: Any, *, start: Any, step: Any, dtype: torch.dtype, **keywords: Any) -> Any:
    """Inductor would compute it as it does an address, with 32 bits."""
    if _private.statically_known_true(start == 0) and _private.statically_known_true(step == 1):
        return NotImplemented
    return (torch.ops.prims.iota(length, start=0, step=1, dtype=torch.int64, **keywords) * step + start).to(dtype)


def _shift_everything_out(side: str) -> None:
    """A GPU's shift by the width or more is undefined, and PyTorch's is not."""
    name, symbol = f"bitwise_{side}_shift", f"{side[0]}shift__"
    packet, shift = getattr(aten, name), getattr(aten, f"__{symbol}")
    # ATen has each shift under two names. This keeps one for the GPU's own.
    redirects(getattr(torch.Tensor, f"__{symbol}"))(getattr(torch.Tensor, name))
    redirects(getattr(torch.Tensor, f"__i{symbol}"))(getattr(torch.Tensor, f"{name}_"))

    @decomposes(packet.Tensor, packet.Tensor_Scalar, packet.Scalar_Tensor)
    def decompose(value: Any, count: Any) -> torch.Tensor:
        value, count = _promoted(value, count)
        bits = torch.iinfo(value.dtype).bits
        return torch.where((count >= 0) & (count < bits), shift(value, count), shift(shift(value, bits - 1), 1))


_shift_everything_out("left")
_shift_everything_out("right")
