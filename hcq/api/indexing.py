"""From one view to another of the same memory, by numpy's rules: indices, other shapes and other types."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from hcq.api import work
from hcq.api.symbol import unwrap
from hcq.api.view import View, product
from hcq.encoding.expression import (
    Expr,
    Operand,
    are_integers,
    bounded,
    less,
    maximum,
    minimum,
    require,
    same,
    split_addend,
    where,
)
from hcq.encoding.limits import limits
from hcq.errors import UsageError

MAX_DIMENSIONS = 32
_PLAIN_BOUNDS = frozenset([int, type(None)])


def index(view: View, key: object) -> View:
    """`key` is an integer, a slice, None, an ellipsis, or a tuple of those."""
    if view.shape and not view.strides:  # a capture takes rows of its stand-ins all the time
        length, *rest = view.shape
        if type(key) is slice and key.step is None:
            first, count = _range(key, length)
            return view.reinterpret((count, *rest), view.dtype, first * view.row_bytes)
        if type(key) is not slice and type(key) is not tuple and key is not None and key is not ...:
            return view.reinterpret(tuple(rest), view.dtype, _element(key, length) * view.row_bytes)
    return _index_axes(view, key)


def retype(view: View, dtype: np.dtype[Any]) -> View:
    """The last dimension changes to suit."""
    shape, strides = view.shape, view.strides
    if dtype.itemsize != view.dtype.itemsize:
        if strides and not (same(strides[-1], view.dtype.itemsize) or same(shape[-1], 1)):
            raise UsageError(f"the last axis of {view!r} is not contiguous, so it has no view as {dtype}")
        last = (shape[-1] if shape else 1) * view.dtype.itemsize
        work.check(require(less(last % dtype.itemsize, 1), f"the last axis of {view!r} is no whole number of {dtype}"))
        shape, strides = (*shape[:-1], last // dtype.itemsize), strides and (*strides[:-1], dtype.itemsize)
    return view.reinterpret(shape, dtype, 0, strides)


def reshape(view: View, wanted: list[Operand]) -> View:
    """One dimension may be -1."""
    problem = f"{view!r} cannot take the shape {tuple(wanted)}"
    negative = [axis for axis, length in enumerate(wanted) if isinstance(length, int) and length < 0]
    for length in wanted:
        if isinstance(length, Expr):
            work.check(bounded(length, 0, 1 << 63, "a dimension"))
    if negative:
        known = product(length for axis, length in enumerate(wanted) if axis != negative[0])
        if len(negative) > 1 or wanted[negative[0]] != -1 or same(known, 0):
            raise UsageError(problem)
        wanted[negative[0]] = view.size // known
    work.check(require(less(abs(product(wanted) - view.size), 1), problem))
    strides = view.strides and _strides_for(view, wanted)
    if view.strides and not strides:
        raise UsageError(f"{problem} without a copy; copy it into a contiguous buffer first")
    return view.reinterpret(tuple(wanted), view.dtype, 0, strides)


def check_same_shape(first: Sequence[Operand], second: Sequence[Operand], problem: str) -> None:
    if len(first) != len(second):
        raise UsageError(problem)
    for one, other in zip(first, second, strict=True):
        if not same(one, other):
            work.check(require(less(maximum(one - other, other - one), 1), problem))


def to_index(value: Any, what: str) -> Operand:
    if type(value) is int or (isinstance(value := unwrap(value), Expr) and not value.is_float):
        return value
    if not isinstance(value, Expr):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise UsageError(f"{what} must be an integer, not {value!r}")


def _index_axes(view: View, key: object) -> View:
    axes = zip(view.shape, view.byte_strides, strict=True)
    start: Operand = 0
    kept: list[tuple[Operand, Operand]] = []
    for each in _spell_out(key, view):
        if each is None:
            kept.append((1, 0))
            continue
        length, stride = next(axes)
        if type(each) is slice:
            first, count = _range(each, length)
            step = 1 if each.step is None else _step(each.step, length)
            kept.append((count, stride) if same(step, 1) else (_count_steps(count, step), stride * step))
        else:
            first = _element(each, length)
        if not same(first, 0):
            start += first * stride
    if len(kept) > MAX_DIMENSIONS:
        raise UsageError(f"a shape has at most {MAX_DIMENSIONS} dimensions")
    shape, strides = tuple(count for count, _ in kept), tuple(stride for _, stride in kept)
    if any(same(count, 0) for count in shape):
        start = 0  # it could lie past the end
    return view.reinterpret(shape, view.dtype, start, strides)


def _spell_out(key: object, view: View) -> list[object]:
    """An entry for every axis, and a None for every new one."""
    keys = list(key) if type(key) is tuple else [key]
    if type(key) is tuple and any(type(each) is bool for each in keys):
        raise UsageError("a buffer's index must be an integer, and numpy would take a bool for a mask")
    ellipses = [position for position, each in enumerate(keys) if each is ...]
    given = sum(each is not None for each in keys) - len(ellipses)
    if given and not view.shape:
        raise UsageError("a buffer with no dimensions cannot be indexed; use reshape(1)")
    if given > len(view.shape):
        raise UsageError(f"{view!r} takes at most {len(view.shape)} indices, not {given}")
    if len(ellipses) > 1:
        raise UsageError("an index can have only one ellipsis")
    position = ellipses[0] if ellipses else len(keys)
    keys[position : position + 1] = [slice(None)] * (len(view.shape) - given)
    return keys


def _step(value: object, length: Operand) -> Operand:
    longest = int(min(max(limits(length).high, 1), 1 << 56))  # any longer step picks the first element too
    step = to_index(value, "a slice's step")
    work.check(require(less(0, step), "a slice's step must be positive"))
    return minimum(step, longest)


def _count_steps(length: Operand, step: Operand) -> Operand:
    count = (length + (step - 1)) // step
    return minimum(count, length) if isinstance(step, Expr) else count  # so that it has a bound


def _element(key: object, length: Operand) -> Operand:
    if type(key) is int and type(length) is int and 0 <= key < length:
        return key
    return _position(to_index(key, "a buffer's index"), length, length - 1, "the index")


def _position(index: Operand, length: Operand, last: Operand, what: str) -> Operand:
    index = work.check(bounded(index, -length, last, what))
    return where(less(index, 0), index + length, index)


def _range(key: slice, length: Operand) -> tuple[Operand, Operand]:
    """The first position and how many follow. As in numpy, but a symbolic bound outside the axis is refused."""
    if type(length) is int and _PLAIN_BOUNDS.issuperset((type(key.start), type(key.stop))):
        chosen = range(length)[key.start : key.stop]
        return chosen.start, max(chosen.stop - chosen.start, 0)

    def resolve(bound: object, default: Operand, what: str) -> Operand:
        if bound is None:
            return default
        index = to_index(bound, what)
        if isinstance(index, Expr):
            return length if same(index, length) else _position(index, length, length, what)
        return maximum(index + length, 0) if index < 0 else index and minimum(index, length)

    key = slice(unwrap(key.start), unwrap(key.stop))
    start, stop = resolve(key.start, 0, "the start of a slice"), resolve(key.stop, length, "the end of a slice")
    if same(start, 0) and stop is length:
        return 0, length
    if isinstance(key.start, Expr) and isinstance(key.stop, Expr):
        (first, low), (last, high) = split_addend(key.start), split_addend(key.stop)
        if same(first, last) and low <= high:  # a window such as [i : i + 4] has a known length
            work.check(bounded(stop - start, high - low, high - low, "the length of a slice"))
            return start, high - low
    if isinstance(key.start, Expr) or isinstance(key.stop, Expr):
        return start, work.check(bounded(stop - start, 0, length, "the length of a slice"))
    return start, maximum(stop - start, 0)


def _strides_for(view: View, wanted: Sequence[Any]) -> tuple[Operand, ...] | None:
    """Those that walk a strided view in the wanted shape, which has its size. None if there are none."""
    axes: list[tuple[Any, Any]] = list(zip(view.shape, view.byte_strides, strict=True))
    axes = [(length, stride) for length, stride in axes if not same(length, 1)]
    strides: list[Operand] = []
    for length in reversed(wanted):
        if same(length, 1):
            strides.append(0)
            continue
        if not axes:
            return None
        count, stride = axes.pop()
        while are_integers((count, length)) and length and count % length:
            if not axes or not same(axes[-1][1], count * stride):
                return None
            count *= axes.pop()[0]
        if not same(count, length):
            if not are_integers((count, length)) or not length:
                return None
            axes.append((count // length, stride * length))
        strides.append(stride)
    return None if axes else tuple(reversed(strides))
