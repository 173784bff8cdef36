"""hcq's own versions of the functions that a cubin expects from libcuda, as code that the loader can link."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hcq.compiler import toolchain
from hcq.compiler.cache import Cache, digest
from hcq.compiler.elf import Elf, ElfSection, Relocation
from hcq.hal.vendor import NVIDIA
from hcq.nv.attributes import Attribute, by_function

FUNCTIONS = {  # by a pattern for the names of libcuda's
    re.compile("vprintf"): "__hcq_vprintf",
    re.compile("__assertfail"): "__hcq_assertfail",
    re.compile(r"__cuda_syscall_cp_async_bulk(?!\w*multicast)\w*"): "__hcq_bulk_copy",  # only some copies call it
}
FAMILIES = (80, 90, 100, 120)  # code for the first chip of each runs on the others
HEADERS = (Path(__file__).parent / "include/hcq_stand_ins.h", toolchain.INCLUDE / "hcq_console.h")
# Relocatable functions follow the calling convention, and every kernel that calls one has 24 registers.
OPTIONS = ("--relocatable-device-code=true", "--maxrregcount=24")


@dataclass(frozen=True, eq=False)
class StandIn:
    """A function that calls no other, and whose only outside address is the console's."""

    code: ElfSection
    relocations: tuple[Relocation, ...]
    registers: int
    stack: int


def find(name: str, sm: int) -> StandIn | None:
    function = next((own for pattern, own in FUNCTIONS.items() if pattern.fullmatch(name)), None)
    family = sm - sm % 10
    return _read(function, family) if function and family in FAMILIES else None


def binary(family: int, store: Cache) -> bytes:
    """It is prebuilt, so a saved graph or a cubin prints without the compiler, which is not even imported then."""
    arch, source = f"sm_{family}", f"#include <{HEADERS[0].name}>\n"
    key = digest(arch, OPTIONS, [path.read_text("utf-8") for path in HEADERS])
    return store.fetch(
        key, lambda: NVIDIA.toolchain.version(), lambda: NVIDIA.toolchain.compile(source, arch, (), options=OPTIONS)
    )


@cache
def _read(function: str, family: int) -> StandIn:
    elf = Elf(binary(family, Cache()))
    sections = {section.name: section for section in elf.sections}
    code, numbers = sections[f".text.{function}"], by_function(sections[".nv.info"])
    index = [symbol.name for symbol in elf.symbols(sections[".symtab"])].index(function)
    tables = [table for table in elf.of_type("SHT_REL", "SHT_RELA") if table.info == code.index]
    relocations = tuple(relocation for table in tables for relocation in elf.relocations(table))
    return StandIn(code, relocations, numbers[Attribute.REGCOUNT, index], numbers[Attribute.FRAME_SIZE, index])
