"""Telling GPU binaries from the other files that compilers write, and what to do about each of those."""

import re
from typing import NoReturn

from hcq.errors import UsageError

ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
BITCODE_MAGIC = b"BC\xc0\xde"

_FATBIN = "`nvcc -fatbin -arch=sm_XX`"
_BUNDLE = "`hipcc --genco --offload-arch=gfxXXXX`"
_EITHER = f"compile the source with {_FATBIN} or {_BUNDLE}, or give it to hcq.Kernel"

# A pattern for the start of the file, what that makes it, and the remedy.
_OTHERS = (
    (rb"\A\Z", "empty", _EITHER),
    (rb"\A\x10\xff\x10\xad", "an LLVM offload binary", "compile with --offload-device-only --no-gpu-bundle-output"),
    (rb"\ABC\xc0\xde", "LLVM bitcode", "compile without -emit-llvm, -flto and -fgpu-rdc"),
    (rb"\A\x03\x02\x23\x07", "SPIR-V", _EITHER),
    (rb"\A!<arch>\n", "a static library", _EITHER),
    (rb"\.amdgcn_target", "AMD assembly", "assemble it with `clang -target amdgcn-amd-amdhsa -mcpu=gfxXXXX FILE`"),
    (rb"__global__", "source code", "give it to hcq.Kernel(source, name)"),
)


def elf_machine(binary: bytes) -> int | None:
    return int.from_bytes(binary[18:20], "little") if binary.startswith(ELF64_LITTLE_ENDIAN) else None


def refuse(binary: bytes) -> NoReturn:
    what, remedy = _identify(binary)
    raise UsageError(f"this binary is {what}, not GPU code that hcq can load; {remedy}")


def _identify(binary: bytes) -> tuple[str, str]:
    if binary.startswith(b"\x7fELF"):
        return "an ELF file for a CPU alone, or one cut short", _EITHER
    start = binary[: 1 << 16]
    matches = ((what, remedy) for pattern, what, remedy in _OTHERS if re.search(pattern, start))
    return next(matches, (f"of no known format (it starts with {binary[:8]!r})", _EITHER))
