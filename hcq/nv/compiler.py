"""CUDA C++ to cubins, with NVRTC from its wheel or from a toolkit. It needs no driver."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from hcq.compiler import toolchain
from hcq.errors import CompileError

OPTIONS = (
    "--std=c++20",
    "--device-as-default-execution-space",
    "--no-source-include",
    "--disable-warnings",
    "--device-int128",
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
    "--pre-include=hcq_prelude.h",
)
HEADERS = toolchain.STANDARD_HEADERS
FOLDERS = (Path(__file__).parent / "include", toolchain.INCLUDE)
DEFAULT_TOOLKIT = Path("/usr/local/cuda")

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


def version() -> str:
    library, headers = locate()
    files = [library, *headers.glob("cuda_*16.h")]
    return ", ".join(sorted(map(toolchain.file_version, files)))


def describe() -> str:
    return f"NVRTC at {locate()[0]}"


def compile(source: str, arch: str, kernels: Sequence[str]) -> bytes:
    nvrtc = _nvrtc()
    with nvrtc.compiled(source, arch, kernels) as program:
        return nvrtc.output(program, "CUBIN")


def symbols(source: str, arch: str, kernels: Sequence[str]) -> list[str]:
    nvrtc = _nvrtc()
    # Preparing for link-time optimisation stops after the front end.
    with nvrtc.compiled(source, arch, kernels, "--dlink-time-opt", "--pre-include=hcq_probe.h") as program:
        return [nvrtc.symbol(program, kernel) for kernel in kernels]


def locate() -> tuple[Path, Path]:
    """The library, and the folder of NVIDIA's headers that goes with it."""
    roots = [Path(entry, "nvidia", "cu13") for entry in sys.path if entry]
    roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    if nvcc := shutil.which("nvcc"):
        roots.append(Path(nvcc).resolve().parent.parent)
    for root in (*roots, DEFAULT_TOOLKIT):
        for pattern in ("lib*/libnvrtc.so.1[23]", "lib/*-linux-gnu/libnvrtc.so.1[23]"):
            if libraries := sorted(root.glob(pattern)):
                return libraries[-1], root / "include"
    raise toolchain.not_installed("NVRTC", "nv")


class _Nvrtc:
    def __init__(self) -> None:
        import cffi  # a cache hit does without it

        path, self._headers = locate()
        self._ffi = cffi.FFI()
        self._ffi.cdef(DECLARATIONS)
        try:
            # NVRTC opens its builtins by bare name, which finds them only if they are loaded already.
            self._builtins = [self._ffi.dlopen(str(file)) for file in path.parent.glob("libnvrtc-builtins.so.*")]
            self._library: Any = self._ffi.dlopen(str(path))
        except OSError as error:
            raise CompileError(f"NVRTC does not load ({error}); install it again") from error

    @contextmanager
    def compiled(self, source: str, arch: str, kernels: Sequence[str], *extra: str) -> Iterator[Any]:
        folders = [f"--include-path={folder}" for folder in (*FOLDERS, self._headers)]
        options = self._strings([f"--gpu-architecture={arch}", *OPTIONS, *folders, *extra])
        names, texts = self._strings(list(HEADERS)), self._strings(list(HEADERS.values()))
        handle = self._ffi.new("program *")
        self._call("CreateProgram", handle, source.encode(), toolchain.SOURCE_NAME.encode(), len(names), texts, names)
        try:
            for kernel in kernels:
                self._call("AddNameExpression", handle[0], kernel.encode())
            if status := self._library.nvrtcCompileProgram(handle[0], len(options), options):
                log = self.output(handle[0], "ProgramLog").rstrip(b"\0").decode(errors="replace")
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
