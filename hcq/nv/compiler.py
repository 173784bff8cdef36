"""CUDA C++ to cubins, with NVRTC from its wheel or from a toolkit. It needs no driver."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hcq.compiler import toolchain
from hcq.compiler.mends import mended
from hcq.compiler.toolchain import NO_HEADERS, RejectedError
from hcq.errors import CompileError
from hcq.nv import flags

# NVRTC's defaults keep subnormals, and round / and sqrt correctly.
OPTIONS = (
    "--std=c++20",
    "--device-as-default-execution-space",
    "--disable-warnings",
    "--device-int128",
    "--pre-include=hcq_prelude.h",
)
HEADERS = toolchain.STANDARD_HEADERS
FOLDERS = (Path(__file__).parent / "include", toolchain.INCLUDE)
DEFAULT_TOOLKIT = Path("/usr/local/cuda")

# NVRTC looks for a quoted header beside the source, which must not be the working directory.
PROGRAM_NAME = f"hcq.source/{toolchain.SOURCE_NAME}"
STANDARD_LIBRARY = """
    algorithm array atomic bit bitset complex concepts functional initializer_list iterator limits mdspan numbers
    numeric optional ranges ratio span string_view tuple type_traits utility variant
""".split()  # noqa: SIM905
_INCLUDES_STANDARD = re.compile(rf"include\s*<({'|'.join(STANDARD_LIBRARY)})>")
_INCLUDES_PORTABLE = re.compile(r'include\s*["<](cooperative_groups|cuda/|cuda_pipeline|cuda\.h)')
_TESTS_FOR_ONE_CHIP = re.compile(r"__CUDA_ARCH_(FEAT|SPECIFIC|FAMILY)")
_NEEDS_ONE_CHIP = re.compile(r"not supported on \.target|_is_(not_supported_before|only_supported_on)_SM_")
_NEEDS_MORE_OF_STD = re.compile(r'error: .*(?<!cuda::)\bstd\b(?!::__)|cannot open source file "\w+"')
_NEEDS_PACKAGE = re.compile(r'cannot open source file "(cuda/|cub/|thrust/|crt/|nv/)')

Answer = TypeVar("Answer")

DECLARATIONS = """
typedef struct program *program;
const char *nvrtcGetErrorString(int);
int nvrtcCreateProgram(program *, const char *, const char *, int, const char **, const char **);
int nvrtcDestroyProgram(program *);
int nvrtcAddNameExpression(program, const char *);
int nvrtcCompileProgram(program, int, const char **);
int nvrtcGetLoweredName(program, const char *, const char **);
int nvrtcGetProgramLogSize(program, size_t *);
int nvrtcGetProgramLog(program, char *);
int nvrtcGetCUBINSize(program, size_t *);
int nvrtcGetCUBIN(program, char *);
"""


class Library(NamedTuple):
    """One choice of the headers that a source finds."""

    folders: Sequence[Path]
    headers: Mapping[str, str]
    options: Sequence[str] = ()


def version() -> str:
    library, headers = locate()
    files = [library, *headers.glob("cuda_*16.h"), *headers.glob("crt/mma.h"), *headers.glob("cccl/cuda/version")]
    return ", ".join(sorted(map(toolchain.file_version, files)))


def describe() -> str:
    return f"NVRTC at {locate()[0]}"


def compile(
    source: str, arch: str, kernels: Sequence[str], headers: Mapping[str, str] = NO_HEADERS, options: Sequence[str] = ()
) -> bytes:
    return _run(source, arch, kernels, headers, options, lambda nvrtc, program: nvrtc.output(program, "CUBIN"))


def symbols(
    source: str, arch: str, kernels: Sequence[str], headers: Mapping[str, str] = NO_HEADERS, options: Sequence[str] = ()
) -> list[str]:
    def read(nvrtc: _Nvrtc, program: Any) -> list[str]:
        return [nvrtc.symbol(program, kernel) for kernel in kernels]

    # Preparing for link-time optimisation stops after the front end.
    return _run(source, arch, kernels, headers, options, read, "--dlink-time-opt", "--pre-include=hcq_probe.h")


def _run(
    source: str,
    arch: str,
    kernels: Sequence[str],
    headers: Mapping[str, str],
    options: Sequence[str],
    read: Callable[["_Nvrtc", Any], Answer],
    *extra: str,
) -> Answer:
    """With the first library that compiles the source; for one chip, as in sm_90a, if the source needs that."""
    source, headers = mended(source), {name: mended(text) for name, text in headers.items()}
    nvrtc, texts = _nvrtc(), [source, *headers.values()]

    def run(library: Library, target: str) -> Answer:
        folders = [f"--include-path={folder}" for folder in library.folders]
        given = [f"-arch={target}", *OPTIONS, *library.options, *folders, *flags.for_nvrtc(options), *extra]
        try:
            with nvrtc.compiled(source, arch, kernels, {**library.headers, **headers}, given) as program:
                return read(nvrtc, program)
        except RejectedError as error:
            if target != one_chip and _NEEDS_ONE_CHIP.search(str(error)):
                return run(library, one_chip)
            raise

    one_chip = f"{arch}a" if arch.removeprefix("sm_").isdecimal() and int(arch.removeprefix("sm_")) >= 90 else arch
    is_asked = flags.ask_for_one_chip(options, arch) or any(map(_TESTS_FOR_ONE_CHIP.search, texts))
    target = one_chip if is_asked else arch
    try:
        return run(_nvidia_library(nvrtc.headers), target)
    except RejectedError as error:
        rejection = error
    if _NEEDS_MORE_OF_STD.search(str(rejection)) and any(map(_INCLUDES_STANDARD.search, texts)):
        try:
            return run(_whole_library(nvrtc.headers), target)
        except RejectedError as error:
            rejection = error
    if any(map(_INCLUDES_PORTABLE.search, texts)):
        with suppress(RejectedError):
            return run(_portable_library(nvrtc.headers), target)
    if _NEEDS_PACKAGE.search(str(rejection)) and not (nvrtc.headers / "cccl").is_dir():
        raise toolchain.not_installed("NVIDIA's CCCL", "nv") from rejection
    raise rejection


def _nvidia_library(nvidia: Path) -> Library:
    """NVIDIA's own headers. Plain `std` is hcq's small one, since any part of CCCL takes a second to compile."""
    prelude, *portable = FOLDERS
    headers = {name: text for name, text in HEADERS.items() if name != "cuda.h"}
    adapters = [folder / "adapters" for folder in FOLDERS]
    return Library((prelude, *adapters, nvidia / "cccl", nvidia, *portable), headers, ["-D__HCQ_CCCL"])


def _whole_library(nvidia: Path) -> Library:
    """With CCCL for plain `std` too."""
    library, alias = _nvidia_library(nvidia), "namespace std { using namespace ::cuda::std; }\n"
    standard = {name: f"#include <cuda/std/{name}>\n{alias}" for name in STANDARD_LIBRARY}
    return library._replace(headers={**library.headers, **standard})


def _portable_library(nvidia: Path) -> Library:
    """hcq's own groups, atomics and `cuda::std`, which let pass some things that NVIDIA's do not."""
    return Library((*FOLDERS, nvidia), HEADERS)


def locate() -> tuple[Path, Path]:
    """The library, and the folder of NVIDIA's headers that goes with it."""
    for root in (*toolchain.cuda_roots(), DEFAULT_TOOLKIT):
        for pattern in ("lib*/libnvrtc.so.1[23]", "lib/*-linux-gnu/libnvrtc.so.1[23]"):
            if libraries := sorted(root.glob(pattern)):
                return libraries[-1], root / "include"
    raise toolchain.not_installed("NVRTC", "nv")


class _Nvrtc:
    def __init__(self) -> None:
        import cffi  # a cache hit does without it

        path, self.headers = locate()
        self._ffi = cffi.FFI()
        self._ffi.cdef(DECLARATIONS)
        try:
            # NVRTC opens its builtins by bare name, which finds them only if they are loaded already.
            self._builtins = [self._ffi.dlopen(str(file)) for file in path.parent.glob("libnvrtc-builtins.so.*")]
            self._library: Any = self._ffi.dlopen(str(path))
        except OSError as error:
            raise CompileError(f"NVRTC does not load ({error}); install it again") from error

    @contextmanager
    def compiled(
        self, source: str, arch: str, kernels: Sequence[str], headers: Mapping[str, str], given: Sequence[str]
    ) -> Iterator[Any]:
        options, names = self._strings(given), self._strings(list(headers))
        texts = [self._ffi.new("char[]", text.encode()) for text in headers.values()]
        handle = self._ffi.new("program *")
        self._call("CreateProgram", handle, source.encode(), PROGRAM_NAME.encode(), len(names), texts, names)
        try:
            for kernel in kernels:
                self._call("AddNameExpression", handle[0], kernel.encode())
            if status := self._library.nvrtcCompileProgram(handle[0], len(options), options):
                log = self.output(handle[0], "ProgramLog").rstrip(b"\0").decode(errors="replace")
                log = log.replace(PROGRAM_NAME, toolchain.SOURCE_NAME)
                raise toolchain.failed(arch, log or self._text(self._library.nvrtcGetErrorString(status)))
            yield handle[0]
        finally:
            self._call("DestroyProgram", handle)

    def output(self, program: Any, what: str) -> bytes:
        size = self._ffi.new("size_t *")
        self._call(f"Get{what}Size", program, size)
        contents = bytearray(size[0])
        self._call(f"Get{what}", program, self._ffi.from_buffer(contents))
        return bytes(contents)

    def symbol(self, program: Any, kernel: str) -> str:
        name = self._ffi.new("const char **")
        self._call("GetLoweredName", program, kernel.encode(), name)
        return self._text(name[0])

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"nvrtc{function}")(*arguments):
            raise CompileError(f"nvrtc{function} failed: {self._text(self._library.nvrtcGetErrorString(status))}")

    def _strings(self, texts: Sequence[str]) -> list[Any]:
        return [self._ffi.new("char[]", os.fsencode(text)) for text in texts]

    def _text(self, pointer: Any) -> str:
        return os.fsdecode(self._ffi.string(pointer))


@cache
def _nvrtc() -> _Nvrtc:
    return _Nvrtc()
