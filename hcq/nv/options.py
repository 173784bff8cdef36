"""The choices that only hardware can settle, as switches in the variable HCQ_NV, such as "chain=0,ring=vram"."""

import os
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, TypeVar

from hcq.errors import UsageError

VARIABLE = "HCQ_NV"
T = TypeVar("T")


def _choice(default: T, *others: T) -> T:
    return field(default=default, metadata={"choices": (default, *others)})


@dataclass(frozen=True)
class Options:
    """docs/nvidia.md says what each one does, and when to try it."""

    uvm_flags: int = _choice(1, 0)
    page_faults: int = _choice(1, 0)
    va_limits: int = _choice(0, 1)
    pages: str = _choice("huge", "small")
    ring: str = _choice("host", "vram")
    doorbell: str = _choice("bar1", "bar0")
    copy: str = _choice("async", "graphics")
    vram_copy: str = _choice("kernel", "engine")
    launch_action: int = _choice(10, 3, 9)
    qmd: str = _choice("full", "minimal")
    qmd_group: int = _choice(63, 0)
    carveout: str = _choice("fit", "max")
    local_count: str = _choice("unlimited", "tpcs")
    mirror: int = _choice(1, 0)
    chain: int = _choice(1, 0)
    chain_action: int = _choice(1, 3)

    @classmethod
    def from_environment(cls) -> "Options":
        return cls().changed(os.environ.get(VARIABLE, ""))

    def __str__(self) -> str:
        """Those that differ from their defaults, as the variable takes them."""
        return ",".join(f"{name}={value}" for name, value in asdict(self).items() if value != CHOICES[name][0])

    def changed(self, settings: str) -> "Options":
        chosen: dict[str, Any] = {}
        for setting in settings.lower().split(","):
            if not setting.strip():
                continue
            name, _, text = (part.strip() for part in setting.partition("="))
            if name not in CHOICES:
                raise UsageError(f"{VARIABLE} has no option {name!r}; it has {', '.join(CHOICES)}")
            values = {str(value): value for value in CHOICES[name]}
            if text not in values:
                raise UsageError(f"{VARIABLE} sets {name} to {text!r}, but it takes {' or '.join(values)}")
            if chosen.setdefault(name, values[text]) != values[text]:
                raise UsageError(f"{VARIABLE} gives {name} two values; keep one")
        return replace(self, **chosen)


# The values of each option, its default first.
CHOICES: dict[str, tuple[int | str, ...]] = {option.name: option.metadata["choices"] for option in fields(Options)}
