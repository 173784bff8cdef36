"""CUDA_VISIBLE_DEVICES, by CUDA's rules."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from hcq.errors import DriverError

VARIABLE = "CUDA_VISIBLE_DEVICES"
T = TypeVar("T")


def select(setting: str, gpus: Sequence[T], uuid_of: Callable[[T], str]) -> list[T]:
    """Each entry is an index or the start of one GPU's "GPU-..." name. The list ends at the first that is neither."""
    uuids = functools.cache(lambda: [uuid_of(gpu).lower() for gpu in gpus])
    chosen: list[int] = []
    for entry in (entry.strip().lower() for entry in setting.split(",")):
        if entry.startswith("mig-"):
            raise DriverError(f"{VARIABLE} names a MIG instance, which hcq cannot use; name a whole GPU")
        if entry.startswith("gpu-"):
            matches = [index for index, uuid in enumerate(uuids()) if uuid.startswith(entry)]
        else:
            number = re.match(r"\+?0*([0-9]{1,9})", entry)  # CUDA ignores what follows the digits
            matches = [int(number[1])] if number and int(number[1]) < len(gpus) else []
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            raise DriverError(f"{VARIABLE}={setting!r} names a GPU twice, which hides them all; name each once")
        chosen += matches
    if not chosen:
        raise DriverError(
            f"{VARIABLE}={setting!r} hides every NVIDIA GPU; unset it, or give it indices below {len(gpus)} or UUIDs"
        )
    return [gpus[index] for index in chosen]
