"""Complex numbers, numpy records and bytes as arguments of a graph: each is rebound as a few plain numbers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hcq.api.scalars import to_bytes
from hcq.api.symbol import StructSymbol, is_a, is_complex


class StructType(NamedTuple):
    kind: type
    dtype: np.dtype[Any] | None
    shape: tuple[int, ...]
    nbytes: int

    @classmethod
    def of(cls, value: Any) -> "StructType | None":
        """None for what is no struct."""
        value = value._sample if is_a(value, StructSymbol) else value
        if type(value) is complex:
            return cls(complex, None, (), 16)
        if type(value) is bytes or type(value) is bytearray:
            return cls(type(value), None, (), len(value))
        if not isinstance(value, np.generic | np.ndarray) or value.size != 1 or value.dtype.hasobject:
            return None
        is_struct = value.dtype.names or (not value.ndim and value.dtype.kind in "cVMm")
        return cls(type(value), value.dtype, value.shape, value.nbytes) if is_struct else None

    @property
    def is_complex(self) -> bool:
        return issubclass(self.kind, complex | np.complex64)

    @property
    def count(self) -> int:  # type: ignore[override]
        """Of its items."""
        return 2 if self.is_complex else -(-self.nbytes // 8)

    def join(self, items: Sequence[Any]) -> Any:
        if self.is_complex:
            return self.kind(complex(*items))
        content = b"".join(int(item).to_bytes(8, "little") for item in items)[: self.nbytes]
        if self.dtype is None:
            return self.kind(content)
        array = np.frombuffer(content, self.dtype.newbyteorder("=")).astype(self.dtype).reshape(self.shape)
        return array if self.kind is np.ndarray else array[()]


def split(value: Any) -> dict[str, Any]:
    """A struct's items, by what follows its name in theirs."""
    if is_a(value, StructSymbol):
        items: Sequence[Any] = value._items
        value = value._sample
    elif is_complex(value):
        items = float(value.real), float(value.imag)
    else:
        content = to_bytes(value)
        items = [int.from_bytes(content[start : start + 8], "little") for start in range(0, len(content), 8)]
    names = [".real", ".imag"] if is_complex(value) else [f".word{index}" for index in range(len(items))]
    return dict(zip(names, items, strict=True))
