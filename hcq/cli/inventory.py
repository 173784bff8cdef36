"""The GPUs that a spec names, usable or not."""

import os
import re
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

from hcq import mock
from hcq.api import open as opening
from hcq.errors import UsageError
from hcq.hal.backend import Candidate
from hcq.hal.system import System, linux
from hcq.hal.vendor import VENDORS, vendor_of
from hcq.mock.options import parse_gpus


@dataclass(frozen=True)
class Selection:
    """A spec that has been read. Making one calls no driver."""

    spec: str | None
    vendors: tuple[str, ...] = tuple(VENDORS)
    indices: tuple[int, ...] = ()

    @classmethod
    def parse(cls, spec: str | None) -> "Selection":
        spec = (spec or "").strip() or os.environ.get("HCQ_DEVICES", "").strip() or None
        if spec is None:
            return cls(None)
        text = re.sub(r"\s*([:,*])\s*", r"\1", spec.lower())
        if text.startswith("mock:"):
            return cls(text, tuple(dict.fromkeys(vendor_of(arch).name for arch in parse_gpus(text))))
        if not (match := opening._SPEC.fullmatch(text)):
            raise UsageError(f'cannot read the spec {spec!r}; write "amd", "nv", "nv:0,2" or "mock:gfx1100*2,sm_90"')
        vendor, indices = match[1].removesuffix("idia"), [int(index) for index in re.findall(r"\d+", text)]
        if len(set(indices)) < len(indices):
            raise UsageError(f"the spec names a GPU twice: {indices}")
        return cls(text, (vendor,), tuple(indices))

    @property
    def is_mock(self) -> bool:
        return self.spec is not None and self.spec.startswith("mock:")

    @cached_property
    def machine(self) -> mock.Machine | None:
        """Made on first use, since it belongs to one process."""
        return mock.Machine(self.spec) if self.spec and self.is_mock else None

    @property
    def system(self) -> System:
        return linux() if self.machine is None else self.machine.system

    def survey(self, system: System | None = None, awake: ExitStack | None = None) -> "Inventory":
        found, problems = opening.survey(system or self.system, self.vendors, self.indices, awake)
        if self.indices and found:
            by_index = {candidate.index: candidate for candidate in found}
            found = [by_index[index] for index in self.indices if index in by_index]
            (vendor,) = self.vendors
            problems += [
                f"{vendor}: there is no {vendor}:{index}; the visible GPUs are {sorted(by_index)}"
                for index in self.indices
                if index not in by_index
            ]
        return Inventory(found, problems)


@dataclass(frozen=True)
class Inventory:
    gpus: list[Candidate]
    problems: list[str]  # each begins with its vendor and a colon

    @property
    def usable(self) -> list[Candidate]:
        return [gpu for gpu in self.gpus if not gpu.problem]


def label(gpu: Candidate) -> str:
    return f"{gpu.vendor}:{gpu.index}"


def size(nbytes: object) -> str:
    if not isinstance(nbytes, int):
        return "-"
    return f"{nbytes / (1 << 30):.1f} GiB" if nbytes >= 1 << 30 else f"{nbytes >> 20} MiB"
