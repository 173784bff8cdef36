"""Tensor descriptors as arguments: tensor maps on the GPUs that have TMA, and pointers with sizes on the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from triton.tools import tensor_descriptor

from hcq.api.buffer import Buffer, _dimensions, check_buffer
from hcq.api.symbol import is_a, wrap
from hcq.api.tensor_map import TensorMap, _check_array
from hcq.compiler.signature import ParameterType
from hcq.encoding import tensor_map as tma
from hcq.encoding.expression import Operand
from hcq.errors import UsageError
from hcq.interop.triton._signature import Typed

_SWIZZLES = (None, 32, 64, 128)  # by Triton's number
_CAN_ROUND = hasattr(tensor_descriptor.TensorDescriptor, "round_f32_to_tf32")  # from Triton 3.7 on
_FLAGS = 2 if _CAN_ROUND else 1


@dataclass
class TensorDescriptor:
    """Triton's class of this name, for a buffer in place of a torch tensor. Strides count elements."""

    base: Buffer
    shape: Sequence[Any]
    strides: Sequence[Any]
    block_shape: Sequence[int]
    padding: str = "zero"
    round_f32_to_tf32: bool = False

    @classmethod
    def from_tensor(
        cls, tensor: Buffer, block_shape: Sequence[int], padding: str = "zero", round_f32_to_tf32: bool = False
    ) -> "TensorDescriptor":
        shape, strides = check_buffer(tensor, "the base of a descriptor").shape, [1]
        for length in shape[:0:-1]:
            strides.insert(0, strides[0] * length)
        return cls(tensor, list(tensor.shape), strides, block_shape, padding, round_f32_to_tf32)


def as_descriptor(value: object) -> TensorDescriptor | None:
    if type(value) is TensorMap:  # Triton chooses the swizzle
        return TensorDescriptor.from_tensor(value.buffer, value.box)
    if not is_a(value, TensorDescriptor):
        return None
    check_buffer(value.base, "the base of a descriptor")
    return value


def descriptor_parameters(spelling: str, has_tma: bool) -> list[tuple[ParameterType, int]]:
    """What Triton makes of one descriptor: types, each with what its value must be a multiple of."""
    rank = spelling.count(",") + 1
    sizes = [(Typed(each).type, 1) for each in ["i32"] * rank + ["i64"] * rank]
    if has_tma:
        return [(ParameterType("bytes", tma.NBYTES), 1), *sizes]
    rest = [(Typed(each).type, 1) for each in ["i64"] * 2 * rank + ["u1"] * _FLAGS]
    return [(Typed("*u8").type, tma.GRANULE), *rest, *sizes]


def descriptor_arguments(descriptor: TensorDescriptor, layout: Mapping[str, Any] | None) -> list[Any]:
    """For `descriptor_parameters`. `layout` is what the compiler chose for TMA."""
    shape, strides = _dimensions(descriptor.shape), _dimensions(descriptor.strides)
    _check(descriptor, shape, strides)
    sizes, fills_nan = [*map(wrap, shape + strides)], descriptor.padding == "nan"
    if layout is None:
        flags = [fills_nan, descriptor.round_f32_to_tf32][:_FLAGS]
        return [descriptor.base, *sizes, *flags, *sizes]
    if layout["fp4_padded"]:
        raise UsageError("hcq cannot pass a tensor descriptor of padded 4-bit floats")
    box, swizzle = layout["block_size"], _SWIZZLES[layout["swizzle"]]
    modes = {"nan_fill": fills_nan, "tf32": descriptor.round_f32_to_tf32}
    return [TensorMap._strided(descriptor.base, box, swizzle, shape, strides, **modes), *sizes]


def _check(descriptor: TensorDescriptor, shape: list[Operand], strides: list[Operand]) -> None:
    """At the launch, since a configuration's hook may change a descriptor. TMA's rules hold on every GPU."""
    view, rank = descriptor.base._view, len(descriptor.block_shape)
    if not 1 <= rank <= tma.MAX_RANK or len(shape) != rank or len(strides) != rank:
        raise UsageError(f"a descriptor's shape, strides and block have one number of axes, from 1 to {tma.MAX_RANK}")
    if descriptor.padding not in ("zero", "nan") or (descriptor.padding == "nan" and view.dtype.kind in "biu"):
        raise UsageError(f'a descriptor\'s padding is "zero", or "nan" for floats, not {descriptor.padding!r}')
    if descriptor.round_f32_to_tf32 and not (_CAN_ROUND and view.dtype.name == "float32"):
        raise UsageError("round_f32_to_tf32 needs a buffer of float32, and Triton 3.7 or later")
    _check_array(view, shape, strides)
