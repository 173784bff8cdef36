"""DLPack's capsules. numpy knows neither bfloat16 nor the 8-bit floats, so hcq reads and labels them itself."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np

from hcq.errors import UsageError

CPU = 1
_HOST_DEVICES = (CPU, 3, 11)  # also what CUDA and ROCm have pinned
_VERSION = (1, 0)
_READ_ONLY, _COPIED = 1, 2
_KINDS = {0: "int", 1: "uint", 2: "float", 5: "complex"}
_NUMPY_TYPES = {(code, 8 << power): f"{kind}{8 << power}" for code, kind in _KINDS.items() for power in range(5)}
_NUMPY_TYPES[6, 8] = "bool"
_ML_TYPES = {
    (4, 16): "bfloat16",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
    (14, 8): "float8_e8m0fnu",
}
_ML_CODES = {name: code for (code, _), name in _ML_TYPES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))


class Foreign(NamedTuple):
    """Another library's memory. It lasts as long as `capsule`, whose destructor gives it back."""

    capsule: object
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def export(array: Any, options: dict[str, Any]) -> Any:
    """What `__dlpack__` returns."""
    if not isinstance(array, np.ndarray) or array.dtype.name not in _ML_CODES:
        return array.__dlpack__(**options)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**options)
    _open(capsule)[0].code = _ML_CODES[array.dtype.name]
    return capsule


def borrow(source: Any) -> Foreign:
    """Refuses all that cannot be a host buffer without a copy."""
    kind = type(source).__name__
    if not hasattr(source, "__dlpack__"):
        raise UsageError(f"from_dlpack takes an array or tensor with __dlpack__, not {kind}; use device.array()")
    try:
        if source.__dlpack_device__()[0] not in _HOST_DEVICES:
            raise BufferError("it is not in host memory")
        if getattr(source, "is_neg", bool)():  # PyTorch would export it, and lose the sign
            raise BufferError("it is a negated view; use resolve_neg()")
        try:
            capsule = export(source, {"max_version": _VERSION})
        except TypeError:  # before DLPack 1.0
            capsule = export(source, {})
        tensor, flags = _open(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"this {kind} cannot be shared: {error}") from None
    if flags & (_READ_ONLY | _COPIED):
        problem = "is read-only, and a GPU may write to any buffer" if flags & _READ_ONLY else "gives only copies"
        raise UsageError(f"this {kind} {problem}; use device.array()")
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides and math.prod(shape) and not _is_contiguous(shape, tensor.strides[: tensor.ndim]):
        raise UsageError(f"this {kind} is not contiguous in row-major order; make it so, or use device.array()")
    return Foreign(capsule, tensor.data + tensor.byte_offset, shape, _dtype(tensor))


def extended_dtype(name: str) -> np.dtype[Any]:
    try:
        import ml_dtypes
    except ModuleNotFoundError:
        raise UsageError(f"numpy has no {name}; `pip install ml_dtypes`, or use the bits as integers") from None
    scalar_type: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar_type)


def _open(capsule: object) -> tuple[_Tensor, int]:
    """The tensor, valid for as long as the capsule, and its flags."""
    if _capsule_name(capsule) != b"dltensor_versioned":
        return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), 0
    managed = _Versioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    if managed.version[0] != _VERSION[0]:
        raise BufferError(f"it is of DLPack {managed.version[0]}, and hcq knows only {_VERSION[0]}")
    return managed.tensor, managed.flags


def _is_contiguous(shape: tuple[int, ...], strides: list[int]) -> bool:
    return all(length == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, length in enumerate(shape))


def _dtype(tensor: _Tensor) -> np.dtype[Any]:
    key = tensor.code, tensor.bits
    if tensor.lanes == 1 and key in _ML_TYPES:
        return extended_dtype(_ML_TYPES[key])
    if tensor.lanes != 1 or _NUMPY_TYPES.get(key) not in np.sctypeDict:
        raise UsageError(f"numpy has no DLPack type {tensor.code} of {tensor.bits} bits; pass an integer view")
    return np.dtype(_NUMPY_TYPES[key])
