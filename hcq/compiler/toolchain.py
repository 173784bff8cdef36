"""What a vendor's compiler offers, and the parts of the source dialect that are the same for both."""

import os
import sys
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Protocol

from hcq.errors import CompileError

INCLUDE = Path(__file__).parent / "include"
SOURCE_NAME = "kernel.cu"  # in the compiler's messages
NO_HEADERS: Mapping[str, str] = MappingProxyType({})

# The prelude already holds what device code uses of these, so including one does nothing.
_IN_PRELUDE = """
    float.h limits.h math.h stdbool.h stddef.h stdint.h stdio.h stdlib.h string.h
    cfloat climits cmath cstddef cstdint cstdio cstdlib cstring
    chrono cinttypes ctime inttypes.h iostream new string time.h vector
    cuda.h cuda_runtime.h cuda_runtime_api.h device_launch_parameters.h
"""
STANDARD_HEADERS = dict.fromkeys(_IN_PRELUDE.split(), "") | dict.fromkeys(
    ("algorithm", "limits", "type_traits", "utility"), "#include <hcq_std.h>\n"
)


class CompilerMissingError(CompileError):
    """The vendor's compiler is not installed."""


class RejectedError(CompileError):
    """The compiler ran, and found fault with the source."""


class Toolchain(Hashable, Protocol):
    """The module `hcq.<vendor>.compiler`. A kernel expression is C++ that names one, like `sum<float>`.

    `headers` and `options` are the user's, whose folders and macros are in the source by now.
    """

    OPTIONS: Sequence[str]
    HEADERS: Mapping[str, str]  # by name, besides those in the folders
    FOLDERS: Sequence[Path]

    def version(self) -> str:
        """Changes when the compiler does, and does not start it."""

    def describe(self) -> str:
        """For `hcq doctor`."""

    def compile(
        self,
        source: str,
        arch: str,
        kernels: Sequence[str],
        headers: Mapping[str, str] = NO_HEADERS,
        options: Sequence[str] = (),
    ) -> bytes:
        """A binary of the source, in which the kernel expressions are instantiated."""

    def symbols(
        self,
        source: str,
        arch: str,
        kernels: Sequence[str],
        headers: Mapping[str, str] = NO_HEADERS,
        options: Sequence[str] = (),
    ) -> list[str]:
        """The symbol of each kernel expression, with `hcq_probe.h` in scope. Generates no code, so it is cheap."""


def cuda_roots() -> list[Path]:
    """Where NVIDIA's wheels, or a toolkit that the environment names, would have `bin`, `include` and `lib`."""
    import shutil  # slow to import, with all its compressors

    roots = [Path(entry, "nvidia", "cu13") for entry in sys.path if entry]
    roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    if nvcc := shutil.which("nvcc"):
        roots.append(Path(nvcc).resolve().parent.parent)
    return roots


def cccl() -> Path | None:
    """The folder of NVIDIA's `cuda/std`, `cub` and `thrust`."""
    return next(filter(Path.is_dir, (root / "include" / "cccl" for root in cuda_roots())), None)


def file_version(path: Path) -> str:
    status = path.stat()
    return f"{path.name} {status.st_size} {status.st_mtime_ns}"


def not_installed(what: str, extra: str) -> CompilerMissingError:
    return CompilerMissingError(
        f'compiling this source needs {what}, which is not installed; run `pip install ".[{extra}]"` in hcq\'s checkout'
    )


def failed(arch: str, log: str) -> RejectedError:
    return RejectedError(f"the source does not compile for {arch}:\n{log.strip()}")
