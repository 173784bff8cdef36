"""Switches for the choices that only hardware can settle. Each vendor reads its own from one variable."""

import os
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, ClassVar, Self, TypeVar

from hcq.errors import UsageError

T = TypeVar("T")


def choice(default: T, *others: T) -> T:
    return field(default=default, metadata={"choices": (default, *others)})


@dataclass(frozen=True)
class VendorOptions:
    """A subclass has a `choice` for each option. The variable holds settings such as "chain=0,ring=vram"."""

    variable: ClassVar[str]

    @classmethod
    def choices(cls) -> dict[str, tuple[int | str, ...]]:
        """The values of each option, its default first."""
        return {option.name: option.metadata["choices"] for option in fields(cls)}

    @classmethod
    def from_environment(cls) -> Self:
        return cls().changed(os.environ.get(cls.variable, ""))

    def __str__(self) -> str:
        """Those that differ from their defaults, as the variable takes them."""
        choices = self.choices()
        return ",".join(f"{name}={value}" for name, value in asdict(self).items() if value != choices[name][0])

    def changed(self, settings: str) -> Self:
        choices = self.choices()
        chosen: dict[str, Any] = {}
        for setting in settings.lower().split(","):
            if not setting.strip():
                continue
            name, _, text = (part.strip() for part in setting.partition("="))
            if name not in choices:
                raise UsageError(f"{self.variable} has no option {name!r}; it has {', '.join(choices)}")
            values = {str(value): value for value in choices[name]}
            if text not in values:
                raise UsageError(f"{self.variable} sets {name} to {text!r}, but it takes {' or '.join(values)}")
            if chosen.setdefault(name, values[text]) != values[text]:
                raise UsageError(f"{self.variable} gives {name} two values; keep one")
        return replace(self, **chosen)
