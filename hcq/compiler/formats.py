"""Telling GPU binaries from the other files that compilers write, and what to do about each of those."""

import re
from typing import NoReturn

from hcq.errors import UsageError

ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"

_CUBIN = "`nvcc -cubin -arch=sm_XX`"
_CODE_OBJECT = "`hipcc --genco --no-gpu-bundle-output --offload-arch=gfxXXXX`"
_EITHER = f"compile the source with {_CUBIN} or {_CODE_OBJECT}, or give it to hcq.Kernel"
_EXTRACT = "take the cubin out with `cuobjdump -xelf all FILE`"
_UNBUNDLE = (
    "take the code object out with `clang-offload-bundler --unbundle --type=o --input=FILE --output=kernel.co "
    f"--targets=hipv4-amdgcn-amd-amdhsa--gfxXXXX`, or compile with {_CODE_OBJECT}"
)

# A pattern for the start of the file, what that makes it, and the remedy.
_OTHERS = (
    (rb"\A\Z", "empty", _EITHER),
    (rb"\A\x50\xed\x55\xba", "a CUDA fat binary", f"{_EXTRACT}, or compile with {_CUBIN}"),
    (rb"\A(__CLANG_OFFLOAD_BUNDLE__|CCOB)", "a clang offload bundle", _UNBUNDLE),
    (rb"\A\x10\xff\x10\xad", "an LLVM offload binary", "compile with --offload-device-only --no-gpu-bundle-output"),
    (rb"\ABC\xc0\xde", "LLVM bitcode", "compile without -emit-llvm, -flto and -fgpu-rdc"),
    (rb"\A\x03\x02\x23\x07", "SPIR-V", _EITHER),
    (rb"\A!<arch>\n", "a static library", _EITHER),
    (rb"(?m)^\s?\.target\s+(sm|compute)_", "PTX", "assemble it with `ptxas -arch=sm_XX FILE -o kernel.cubin`"),
    (rb"\.amdgcn_target", "AMD assembly", "assemble it with `clang -target amdgcn-amd-amdhsa -mcpu=gfxXXXX FILE`"),
    (rb"__global__", "source code", "give it to hcq.Kernel(source, name)"),
)


def elf_machine(binary: bytes) -> int | None:
    return int.from_bytes(binary[18:20], "little") if binary.startswith(ELF64_LITTLE_ENDIAN) else None


def refuse(binary: bytes) -> NoReturn:
    what, remedy = _identify(binary)
    raise UsageError(f"this binary is {what}, not a cubin or an AMD code object; {remedy}")


def _identify(binary: bytes) -> tuple[str, str]:
    if binary.startswith(b"\x7fELF"):
        if b".nv_fatbin\0" in binary:
            return "a host object with CUDA code inside", f"{_EXTRACT}, or compile with {_CUBIN}"
        return "an ELF file for a CPU, or one cut short", _EITHER
    start = binary[: 1 << 16]
    matches = ((what, remedy) for pattern, what, remedy in _OTHERS if re.search(pattern, start))
    return next(matches, (f"of no known format (it starts with {binary[:8]!r})", _EITHER))
