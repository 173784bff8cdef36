"""Launching the one kernel that all reductions share."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hcq.api.device import Device
from hcq.api.kernel import Kernel
from hcq.api.view import View

# reduce.cu has these three as well.
MAX_RANKS = 8
VECTOR_BYTES = 16
OPS = {"sum": 0, "prod": 1, "min": 2, "max": 3, "mean": 0}
DTYPES = (
    "float16",
    "bfloat16",
    "float32",
    "float64",
    *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)),
)
_BLOCK = 256


class Reduction(NamedTuple):
    """Computes `(weight * first input, op the other inputs) / divisor`."""

    dtype: np.dtype[Any]
    op: str
    divisor: int = 1
    weight: int = 1
    widens: bool = False  # 16-bit floats are written as the float32 that they accumulate in

    @classmethod
    def over(cls, ranks: int, dtype: np.dtype[Any], op: str) -> "Reduction":
        return cls(dtype, op, ranks if op == "mean" else 1)

    def launch(self, device: Device, outputs: Sequence[View], inputs: Sequence[View]) -> None:
        nbytes = inputs[0].nbytes
        kernel = _kernel(f"reduce_{self.dtype.name}{'_to_float32' if self.widens else ''}")
        kernel.on(device)[-(-nbytes // (_BLOCK * VECTOR_BYTES)), _BLOCK](
            *_padded(outputs),
            *_padded(inputs),
            len(outputs),
            len(inputs),
            nbytes // self.dtype.itemsize,
            OPS[self.op],
            self.weight,
            self.divisor,
        )


def _padded(buffers: Sequence[View]) -> list[View | None]:
    return [*buffers, *[None] * (MAX_RANKS - len(buffers))]


@cache
def _kernel(name: str) -> Kernel:
    return Kernel(Path(__file__).with_name("reduce.cu").read_text("utf-8"), name)
