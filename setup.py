"""Builds the native parts as abi3, and compiles the built-in kernels into the package."""

import os
import subprocess
import sys
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# No contraction: the evaluator and the shader interpreter must round each operation by itself.
FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno"]


def extension(name: str, pattern: str, *flags: str, libraries: tuple[str, ...] = ()) -> Extension:
    return Extension(
        name,
        sorted(glob(f"{pattern}.c")),
        depends=glob("hcq/native/*.h") + glob("hcq/mock/shader/interpreter/*.[ch]") + glob("hcq/mock/preload/*.h"),
        extra_compile_args=[*FLAGS, *flags],
        extra_link_args=[*FLAGS, *flags],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        libraries=["m", *libraries],
        py_limited_api=True,
    )


class BuildWithKernels(build_ext):
    def run(self) -> None:
        super().run()
        if os.environ.get("HCQ_PREBUILD") == "0":  # for the Makefile, which does it only where it pays
            return
        root = os.path.abspath("." if self.inplace else self.build_lib)
        if subprocess.run([sys.executable, "-B", "-m", "hcq.cli.prebuild"], cwd=root, check=False).returncode:
            self.warn("the built-in kernels were not compiled: collectives and `hcq demo` will need a compiler")


setup(
    ext_modules=[
        # A launch passes through many of these files, so they are optimized together.
        extension("hcq.native.core", "hcq/native/*", "-fvisibility=hidden", "-fno-plt", "-flto"),
        # These are plain libraries, loaded through cffi or preloaded.
        extension("hcq.mock._atomics", "hcq/mock/atomics"),
        extension("hcq.mock._doorbell", "hcq/mock/doorbell"),
        extension(
            "hcq.mock.preload._preload", "hcq/mock/preload/*", "-fvisibility=hidden", libraries=("dl", "pthread")
        ),
        extension("hcq.mock.shader._interpreter", "hcq/mock/shader/interpreter/*"),
        extension("hcq.mock.shader._interpreter64", "hcq/mock/shader/interpreter/wave64/*"),
    ],
    cmdclass={"build_ext": BuildWithKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}, "build_ext": {"parallel": True}},
)
