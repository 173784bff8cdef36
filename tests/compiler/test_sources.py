import os

import numpy as np
import pytest

import hcq
from hcq.compiler import cache, unit

STORE = "__global__ void store(int *out) { *out = VALUE; }\n"

on_both = pytest.mark.parametrize("hcq_spec", ["mock:gfx1100", "mock:sm_90"])


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def stored(gpu, kernel):
    out = gpu.zeros(1, np.int32)
    kernel[1, 1](out)
    return out.numpy().item()


@on_both
def test_headers_are_found_as_a_compiler_finds_them(gpu, tmp_path, monkeypatch):
    source = """#include "common.h"
    #include <lib/outer.h>
    #include CHOSEN
    #include "../up.h"
    #if __has_include("absent.h") || !__has_include(<lib/inner.h>)
    #error
    #endif
    #define VALUE common + outer + inner + chosen + up + forced + SCALE(2)
    """
    files = {
        "my kernels/größe.cu": b"\xef\xbb\xbf// gr\xf6\xdfe\r\n" + (source + STORE).replace("\n", "\r\n").encode(),
        "my kernels/common.h": "#pragma once\nconstexpr int common = 1;".encode("utf-16"),
        "my kernels/chosen.h": b'constexpr int chosen = sizeof("\xe9e") + 5;',
        "first/lib/outer.h": '#include "inner.h"\n#include "../../my kernels/common.h"\n#include_next <lib/outer.h>',
        "first/lib/inner.h": "constexpr int inner = 4;",
        "first/common.h": "#error",
        "second/lib/outer.h": "constexpr int outer = 2;",
        "up.h": "constexpr int up = 16;",
        "forced.h": "constexpr int forced = 32;",
        "absent.h": "",
        "toolkit/driver_types.h": "",
        "toolkit/lib/outer.h": "#error",
    }
    write(tmp_path, files)
    monkeypatch.chdir(tmp_path)
    kernel = hcq.Kernel.from_file(
        "my kernels/größe.cu",
        "store",
        include_dirs=["toolkit", "first"],
        defines={"CHOSEN": '"chosen.h"', "SCALE(x)": "x * N", "T": "float"},
        options=["-I", "second", "-DN=32", "-include", "forced.h", "-O3", "-std=c++17", "--use_fast_math"],
    )
    assert stored(gpu, kernel) == 127


@on_both
def test_a_changed_or_newly_shadowing_header_is_noticed(gpu, tmp_path):
    write(tmp_path, {"first/other.h": "", "second/outer.h": "#include <value.h>", "second/value.h": "#define VALUE 1"})

    def make():
        return hcq.Kernel(
            f"#include <outer.h>\n{STORE}", "store", include_dirs=[tmp_path / "first", tmp_path / "second"]
        )

    kernels, status = [make()], (tmp_path / "second/value.h").stat()
    write(tmp_path, {"second/value.h": "#define VALUE 2"})
    os.utime(tmp_path / "second/value.h", ns=(status.st_atime_ns, status.st_mtime_ns))
    kernels.append(make())
    write(tmp_path, {"first/value.h": "#define VALUE 3"})
    assert [stored(gpu, kernel) for kernel in (*kernels, make())] == [1, 2, 3]


@on_both
def test_other_defines_have_other_variables(gpu):
    source = "__device__ int count; __global__ void bump(int *out) { *out = ++count; }"
    defines = {"A": 1, "B": 2}, {"B": 2, "A": 1}, {"A": 2}
    assert [stored(gpu, hcq.Kernel(source, "bump", defines=each)) for each in defines] == [1, 2, 1]


def test_values_of_defines_are_spelt_as_in_c():
    defines = {"A": True, "B": None, "C": np.int64(-3), "D": np.float32(0.5), "E": "unsigned int", "F": np.False_}
    lines = [line for line in unit.from_text("", defines=defines).text.splitlines() if line.startswith("#define")]
    assert [line.split(maxsplit=2)[2] for line in lines] == ["1", "1", "-3", "0.5", "unsigned int", "0"]


def test_options_reach_the_compiler(arch):
    source = "__global__ void k(float *p) { *p = p[0] * p[1] + p[2]; }"
    assert hcq.compile(source, arch, options=["--fmad=false"]) != hcq.compile(source, arch)
    with pytest.raises(hcq.CompileError, match="--frobnicate"):
        hcq.compile(source, arch, options=["--frobnicate"])


def test_short_macros_do_not_reach_the_librarys_headers(gpu):
    source = """#define U 2 // and a comment
    #ifndef T
    #define T double
    #endif
    #define Q 7
    #include <cuda_fp16.h>
    #undef Q
    #define Q 1
    #include "cuda_bf16.h"
    #include <array>
    __global__ void k(T *out) { std::array<int, N> all{}; *out = __int2half_rn(sizeof all * U + Q); }"""
    out = gpu.zeros(1, np.float16)
    hcq.Kernel(source, "k", defines={"T": "half", "N": 3})[1, 1](out)
    assert out.numpy()[0] == 25


def test_errors_name_the_users_file_and_line(arch, tmp_path):
    write(tmp_path, {"broken.h": "\n\n__device__ int f() { return typo; }"})
    with pytest.raises(hcq.CompileError, match=r"broken\.h[:(]3[:)].*typo"):
        hcq.compile('#include "broken.h"', arch, include_dirs=[tmp_path], defines={"A": 1})
    with pytest.raises(hcq.CompileError, match=r"(?s)broken\.h.*include_dirs"):
        hcq.compile('#include "broken.h"', arch)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"include_dirs": "folder"}, "list of paths"),
        ({"include_dirs": ["/no/such/folder"]}, "not a folder"),
        ({"defines": ["A=1"]}, "dict"),
        ({"defines": {"A B": 1}}, "not the name of a macro"),
        ({"defines": {"A": "1\n#error"}}, "one line"),
        ({"defines": {"A": float("nan")}}, "finite"),
        ({"options": "-O3"}, "list of strings"),
        ({"options": ["-D"]}, "lacks its value"),
        ({"options": ["@more"]}, "each option by itself"),
    ],
)
def test_bad_keywords_are_refused(keywords, message):
    with pytest.raises(hcq.UsageError, match=message):
        hcq.Kernel(STORE, "store", **keywords)


@pytest.mark.parametrize(
    ("path", "message"), [("/no/such.cu", "cannot read"), ("/", "cannot read"), ("/dev/zero", "limit"), (STORE, "text")]
)
def test_what_is_no_source_file_is_refused(path, message):
    with pytest.raises(hcq.UsageError, match=message):
        hcq.Kernel.from_file(path, "store")


def test_the_cache_evicts_what_was_used_longest_ago(compiles, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    made = []

    def fetch(key):
        cache.Cache().fetch(key, lambda: "", lambda: made.append(key) or bytes(1000))

    for age, key in enumerate("abc"):
        fetch(key)
        os.utime(cache.user_folder() / cache.digest(key, ""), (age, age))
    for key in "adacdb":
        fetch(key)
    assert made == list("abcdb")
