"""Random numbers. Inductor's kernels make them with Philox, from a key for each operator that is new at each call."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from hcq.errors import UsageError
from hcq.interop.torch import _tensors
from hcq.interop.torch._memory import Resident
from hcq.interop.torch._operators.assertions import Checks, deliver, rewrites
from hcq.interop.torch._operators.general_kernels import general_kernel
from hcq.interop.torch._operators.registry import decomposes, implements
from hcq.interop.torch._operators.sorting import order

aten = torch.ops.aten

NEW_KEYS = "aten.randint.low_out"  # as Inductor's code asks for them
_BITS = 62  # of a draw
_WEIGHT_BITS = 36  # so that a sum over torch's limit of 2**24 categories fits
_BLOCK = 32


def reseed(memories: Sequence[Resident]) -> None:
    """From torch's default generator. All the GPUs get one seed, as the processes of a job do."""
    state = np.array([int(torch.randint(1 << _BITS, ())), 0], np.int64)
    for memory in memories:
        memory.generator.write(state)


@implements(NEW_KEYS)
def _new_keys(memory: Resident, _low: int, _high: int, shape: Sequence[int], *, out: _tensors.Tensor) -> None:
    _advance[1](out.pointer, memory.generator, *shape, _BLOCK, num_warps=1)


@general_kernel
def _advance(keys: tl.tensor, generator: tl.tensor, count: tl.tensor, block: tl.constexpr) -> None:
    seed, counter = tl.load(generator), tl.load(generator + 1)
    for first in range(0, count, block):
        index = first + tl.arange(0, block)
        low, high, _, _ = tl.randint4x(seed, counter + index)
        tl.store(keys + index, (high.to(tl.uint64) << 32 | low.to(tl.uint64)).to(tl.int64), mask=index < count)
    tl.debug_barrier()
    tl.store(generator + 1, counter + count)


def _digits(dtype: torch.dtype) -> int:
    """Of a float's significand."""
    return int(1 / torch.finfo(dtype).eps).bit_length()


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _uniform(shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """Never 0 or 1, and as fine near 0 as the dtype is: rare events depend on that."""
    uniform = (torch.randint(1 << _BITS, shape).to(dtype) + 0.5) * 2.0**-_BITS
    return uniform.clamp(max=1 - 2.0 ** -_digits(dtype))


def _exponential(shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
    return -torch.log1p(-_uniform(shape, dtype))


@decomposes(aten.rand.default, aten.rand.generator)
def _rand(shape: Sequence[Any], *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """Inductor would round a float32 to the dtype, which can give 1."""
    digits = _digits(dtype := _real(dtype))
    return (torch.randint(1 << digits, shape).to(_wide(dtype)) * 2.0**-digits).to(dtype)


@decomposes(aten.randn.default, aten.randn.generator)
def _randn(shape: Sequence[Any], *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    wide = _wide(dtype := _real(dtype))
    return ((-2 * _uniform(shape, wide).log()).sqrt() * (2 * torch.pi * _uniform(shape, wide)).cos()).to(dtype)


def _real(dtype: torch.dtype | None) -> torch.dtype:
    if not (dtype := dtype or torch.get_default_dtype()).is_floating_point:
        raise UsageError(f"hcq has no GPU kernel that draws {dtype} from this distribution")
    return dtype


@decomposes(aten.uniform.default)
def _between(like: Tensor, low: float = 0, high: float = 1, **_: Any) -> Tensor:
    if not low <= high:
        raise UsageError(f"uniform_ needs from <= to, not {low} and {high}")
    drawn = (low + torch.rand(like.shape, dtype=_wide(_real(like.dtype))) * (high - low)).to(like.dtype)
    # Rounding may reach the upper end, which is left out. A comparison of floats would not see that rounding.
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[like.dtype.itemsize]
    is_high = drawn.view(bits) == like.new_full((), high).view(bits)
    return aten.copy(like, drawn.masked_fill(is_high, low))


@rewrites(aten.normal_functional.default, aten.normal_.default)
def _normal_like(checks: Checks, overload: Any, like: Tensor, mean: float = 0, std: float = 1, **_: Any) -> Tensor:
    return deliver(overload, like, _normal(checks, overload, mean, std, like.shape, dtype=like.dtype))


@rewrites(aten.normal.float_float, aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def _normal(
    checks: Checks, _overload: Any, mean: Any, std: Any = 1, shape: Any = (), *, dtype: Any = None, **_: Any
) -> Any:
    if isinstance(std, Tensor):
        checks.require(std >= 0, "the std of normal must not be negative")
    elif not std >= 0:
        raise UsageError(f"the std of normal must not be negative, and is {std}")
    if tensors := [each for each in (mean, std) if isinstance(each, Tensor)]:
        shape, dtype = torch.broadcast_tensors(*tensors)[0].shape, tensors[0].dtype
    return (mean + std * torch.randn(shape, dtype=_wide(_real(dtype)))).to(_real(dtype))


@rewrites(aten.exponential.default, aten.exponential_.default)
def _exponential_like(_checks: Checks, overload: Any, like: Tensor, rate: float = 1, **_: Any) -> Tensor:
    drawn = _exponential(like.shape, _wide(_real(like.dtype))) / rate
    limits = torch.finfo(like.dtype)
    return deliver(overload, like, drawn.clamp(min=limits.tiny * limits.eps))  # samplers divide by it


@rewrites(aten.bernoulli.p, aten.bernoulli.Tensor, aten.bernoulli_.float, aten.bernoulli_.Tensor)
def _bernoulli_like(checks: Checks, overload: Any, like: Tensor, p: Any = 0.5, **_: Any) -> Tensor:
    if isinstance(p, Tensor):
        checks.require((p >= 0) & (p <= 1), "a probability of bernoulli must be from 0 to 1")
    elif not 0 <= p <= 1:
        raise UsageError(f"the probability of bernoulli must be from 0 to 1, and is {p}")
    return deliver(overload, like, _uniform(like.shape, torch.float32) < p)


@rewrites(aten.bernoulli.default)
def _bernoulli(checks: Checks, overload: Any, p: Tensor, **_: Any) -> Tensor:
    return _bernoulli_like(checks, overload, p, p)


def _integers(low: Any, high: Any, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """From `low` on and below `high`. None stands for the end of the integers that the dtype has."""
    most = 1
    if dtype is not torch.bool:
        most = 1 << _digits(dtype) if dtype.is_floating_point else torch.iinfo(dtype).max
    high = min(most + 1, torch.iinfo(torch.int64).max) if high is None else high
    if not low < high:
        raise UsageError(f"random integers need low < high, not {low} and {high}")
    if not dtype.is_floating_point and not (-most - 1 if dtype.is_signed else 0) <= low < high <= most + 1:
        raise UsageError(f"the integers from {low} to below {high} do not fit in {dtype}")
    return torch.randint(low, high, shape).to(dtype)


@rewrites(aten.randint.low, aten.randint.low_generator)
def _randint(
    _checks: Checks, _overload: Any, low: Any, high: Any, shape: Any, *, dtype: Any = None, **_: Any
) -> Tensor:
    return _integers(low, high, shape, dtype or torch.int64)


@rewrites(aten.randint_like.low_dtype)
def _randint_like(_checks: Checks, _overload: Any, like: Tensor, low: Any, high: Any, **keywords: Any) -> Tensor:
    result = torch.empty_like(like, **keywords)
    return result.copy_(_integers(low, high, like.shape, result.dtype))


@rewrites(getattr(aten.random, "from"), aten.random.default, getattr(aten.random_, "from"), aten.random_.default)
def _random(_checks: Checks, overload: Any, like: Tensor, low: Any = 0, high: Any = None, **_: Any) -> Tensor:
    return deliver(overload, like, _integers(low, high, like.shape, like.dtype))


def _from_zero(rewrite: Callable[..., Tensor], place: int) -> Callable[..., Tensor]:
    return lambda checks, overload, *args, **more: rewrite(checks, overload, *args[:place], 0, *args[place:], **more)


rewrites(aten.randint.default, aten.randint.generator)(_from_zero(_randint, 0))
rewrites(aten.randint_like.default)(_from_zero(_randint_like, 1))
rewrites(aten.random.to, aten.random_.to)(_from_zero(_random, 1))


@decomposes(aten.randperm.default, aten.randperm.generator)
def _randperm(length: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return order(torch.randint(1 << _BITS, (length,)), length).to(dtype or torch.int64)


@rewrites(aten.multinomial.default)
def _multinomial(
    checks: Checks, _overload: Any, weights: Tensor, count: Any, replacement: bool = False, **_: Any
) -> Tensor:
    categories = weights.shape[-1]
    if not weights.is_floating_point() or not (count > 0) & (categories >= (1 if replacement else count)):
        raise UsageError(f"multinomial cannot draw {count} from {categories} weights of {weights.dtype}")
    weights = weights.to(_wide(weights.dtype))
    largest = torch.where(weights >= 0, weights, torch.inf).amax(-1, keepdim=True)
    problem = "the weights of multinomial must be finite and not negative, and not all zero"
    checks.require((largest > 0) & (largest < torch.inf), problem)
    is_single = type(count) is int and count == 1
    if replacement and not is_single:
        # A parallel sum of floats may step up at a weight of zero, and one of integers is exact.
        ends = (weights / largest * 2.0**_WEIGHT_BITS).long().cumsum(-1)
        points = (_uniform((*weights.shape[:-1], count), torch.float64) * ends[..., -1:]).long()
        return torch.searchsorted(ends, points, right=True).clamp(max=categories - 1)
    # Each category arrives after a time with its weight as the rate, and the first ones win.
    speeds = weights.log() - _exponential(weights.shape, weights.dtype).log()
    return speeds.argmax(-1, keepdim=True) if is_single else order(speeds, count, descending=True)
