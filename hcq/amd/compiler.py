"""CUDA C++ to AMD code objects, with clang and lld from the ziglang wheel or from the system. It needs no ROCm."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from hcq.amd import flags, statics
from hcq.compiler import toolchain
from hcq.errors import CompileError

# For clang's front end, which unlike its driver looks for no ROCm. Its defaults keep subnormals and round / and sqrt
# correctly.
OPTIONS = (
    "-cc1",
    "-triple", "amdgcn-amd-amdhsa",
    "-x", "hip",
    "-fcuda-is-device",
    "-mcode-object-version=5",
    "-target-feature", "-real-true16",  # with 16-bit registers, clang 22 can drop a load into half of one
    "-std=c++20",
    "-fgnuc-version=4.2.1",
    "-fdeclspec",
    "-fvisibility=hidden",
    "-fno-threadsafe-statics",
    "-nostdsysteminc",
    "-nobuiltininc",
    "-ferror-limit", "20",
    "-w",
    # What NVIDIA's compilers let pass, and CUDA code therefore does.
    "-relaxed-aliasing",
    "-no-enable-noundef-analysis",  # lanes that only receive from a shuffle may pass a variable that was never set
    "-Wno-c++11-narrowing",
    "-Wno-register",
    "-include", "hcq_prelude.h",
)  # fmt: skip
BACK_END_OPTIONS = ("-O3", "-mllvm", "-amdgpu-internalize-symbols", "-emit-obj")
HEADERS = toolchain.STANDARD_HEADERS | dict.fromkeys(("vector_types.h", "vector_functions.h", "device_functions.h"), "")
FOLDERS = (Path(__file__).parent / "include", toolchain.INCLUDE)

NO_HEADERS: Mapping[str, str] = MappingProxyType({})
CLANG_SUFFIXES = ("", *(f"-{major}" for major in range(30, 18, -1)))
REFERENCE = re.compile(r'^@__hcq_kernel_(\d+) = .*?@"?([\w$.]+)', re.MULTILINE)


class Commands(NamedTuple):
    clang: tuple[str, ...]
    linker: tuple[str, ...]


def version() -> str:
    return toolchain.file_version(Path(locate().clang[0]))


def describe() -> str:
    return " ".join(locate().clang)


def compile(
    source: str, arch: str, kernels: Sequence[str], headers: Mapping[str, str] = NO_HEADERS, options: Sequence[str] = ()
) -> bytes:
    with _workspace(source, kernels, headers) as folder:
        front_end = "-O3", *statics.FRONT_END_OPTIONS, *flags.translate(options)
        module = _clang(folder, arch, *front_end, "-o", "-", toolchain.SOURCE_NAME)
        (folder / "kernel.ll").write_text(statics.expose(module), encoding="utf-8")
        _clang(folder, arch, *BACK_END_OPTIONS, "-o", "kernel.o", "-x", "ir", "kernel.ll")
        _run(folder, arch, *locate().linker, "-shared", "--no-undefined", "--threads=1", "kernel.o", "-o", "kernel.co")
        return (folder / "kernel.co").read_bytes()


def symbols(
    source: str, arch: str, kernels: Sequence[str], headers: Mapping[str, str] = NO_HEADERS, options: Sequence[str] = ()
) -> list[str]:
    with _workspace(source, kernels, headers) as folder:
        front_end = "-include", "hcq_probe.h", "-disable-llvm-passes", "-emit-llvm", *flags.translate(options)
        module = _clang(folder, arch, *front_end, "-o", "-", toolchain.SOURCE_NAME)
    found = dict(REFERENCE.findall(module))
    return [found[str(index)] for index in range(len(kernels))]


def locate() -> Commands:
    for entry in sys.path:
        if entry and (zig := Path(entry, "ziglang", "zig").absolute()).is_file():
            return Commands((str(zig), "clang"), (str(zig), "ld.lld"))
    rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "llvm", "bin")
    for path in (str(rocm), None):
        for suffix in CLANG_SUFFIXES:
            clang, linker = (shutil.which(name + suffix, path=path) for name in ("clang", "ld.lld"))
            if clang and linker:
                return Commands((clang,), (linker,))
    raise toolchain.not_installed("clang with lld", "amd")


@contextmanager
def _workspace(source: str, kernels: Sequence[str], headers: Mapping[str, str]) -> Iterator[Path]:
    """A folder with the source, which takes the address of each kernel expression so as to instantiate it."""
    references = "".join(
        f'extern "C" __device__ constexpr auto __hcq_kernel_{index} __attribute__((used)) = &{kernel};\n'
        for index, kernel in enumerate(kernels)
    )
    if references:
        source += f'\n\n#line 1 "kernel name"\n{references}'
    try:
        with tempfile.TemporaryDirectory(prefix="hcq-") as name:
            for file, text in {**HEADERS, **headers, toolchain.SOURCE_NAME: source}.items():
                Path(name, file).parent.mkdir(parents=True, exist_ok=True)
                Path(name, file).write_text(text, encoding="utf-8")
            yield Path(name)
    except OSError as error:
        raise CompileError(
            f"clang could not be run ({error}); check its installation, and that TMPDIR has room"
        ) from error


def _clang(folder: Path, arch: str, *options: str) -> str:
    includes = [f"-I{path}" for path in (".", *FOLDERS)]
    return _run(folder, arch, *locate().clang, *OPTIONS, "-target-cpu", arch, *includes, *options)


def _run(folder: Path, arch: str, *command: str) -> str:
    result = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
    )
    if result.returncode:
        raise toolchain.failed(arch, result.stderr or f"{command[0]} ended with status {result.returncode}")
    return result.stdout
