import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

import hcq
from hcq.amd import compiler as clang
from hcq.api import compiler
from hcq.cli import prebuild
from hcq.compiler import cache
from hcq.errors import CompileError
from hcq.hal.vendor import AMD, NVIDIA
from hcq.nv import compiler as nvrtc

SOURCE = "__global__ void first(int *p) { *p = 1; }\n__global__ void second(const int *p, float x) {}\n"


@pytest.fixture
def uninstall(monkeypatch, tmp_path):
    def hide_compilers():
        monkeypatch.setattr(sys, "path", [])
        monkeypatch.setattr(nvrtc, "DEFAULT_TOOLKIT", tmp_path)
        for name in ("PATH", "ROCM_PATH", "CUDA_HOME", "CUDA_PATH"):
            monkeypatch.setenv(name, str(tmp_path))
        nvrtc._nvrtc.cache_clear()

    return hide_compilers


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.setattr(prebuild, "architectures", lambda: {"gfx1100": AMD, "sm_90": NVIDIA})
    (tmp_path / "package/inner").mkdir(parents=True)
    (tmp_path / "package/inner/kernels.cu").write_text(SOURCE)
    return tmp_path / "package"


def test_a_later_process_starts_no_compiler(arch, compiles, restart, tmp_path):
    built = compiler.build(SOURCE, "first", arch)
    assert len(list((tmp_path / "cache/hcq").iterdir())) == 2
    restart()
    compiles.clear()
    assert compiler.build(SOURCE, "first", arch) == built
    assert compiler.build(SOURCE, "second", arch).binary == built.binary
    assert not compiles


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"\xff"])
def test_a_damaged_entry_is_made_again(damage, compiles, restart, tmp_path):
    binary = compiler.compile(SOURCE, "sm_90")
    (entry,) = (tmp_path / "cache/hcq").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        restart()
        assert compiler.compile(SOURCE, "sm_90") == binary
    assert compiles == ["compile", "compile"]


def test_a_home_that_cannot_be_written_only_costs_time(compiles, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # stops root too, which permissions would not
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    assert compiler.build(SOURCE, "first", "sm_90").binary == compiler.build(SOURCE, "second", "sm_90").binary
    assert compiles == ["compile", "symbols"]


def test_readers_never_see_half_of_what_others_write(tmp_path):
    payloads = [bytes([value]) * 200_000 for value in range(4)]

    def write_and_read(payload):
        cache.write(tmp_path / "entry", payload, 0o600)
        return cache.read(tmp_path / "entry")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, payloads * 25)) <= set(payloads)
    assert [path.name for path in tmp_path.iterdir()] == ["entry"]


def test_another_compiler_or_header_misses_the_cache(compiles, restart, monkeypatch, tmp_path):
    compiler.compile(SOURCE, "gfx1100")
    monkeypatch.setattr(clang, "version", lambda: "newer")
    restart()
    compiler.compile(SOURCE, "gfx1100")
    (tmp_path / "include" / "cuda").mkdir(parents=True)
    (tmp_path / "include" / "cuda" / "added").write_text("// added")
    monkeypatch.setattr(clang, "FOLDERS", (*clang.FOLDERS, tmp_path / "include"))
    restart()
    compiler.compile(SOURCE, "gfx1100")
    assert compiles == ["compile"] * 3


@pytest.mark.parametrize(("arch", "extra"), [("gfx1100", "amd"), ("sm_90", "nv")])
def test_a_missing_compiler_names_the_command_that_installs_it(arch, extra, compiles, uninstall):
    uninstall()
    with pytest.raises(CompileError, match=re.escape(f'pip install ".[{extra}]"')):
        compiler.build(SOURCE, "first", arch)


def test_prebuilt_kernels_need_no_compiler(package, compiles, uninstall):
    prebuild.prebuild(package)
    compiles.clear()
    uninstall()
    prebuild.prebuild(package)
    for arch in ("gfx1100", "sm_90"):
        assert [str(type) for type in compiler.build(SOURCE, "second", arch).types] == ["const pointer", "float32"]
    assert not compiles


def test_prebuilding_without_compilers_warns_and_drops_stale_entries(package, compiles, uninstall, capsys):
    cache.write(cache.PREBUILT / "stale", b"old", 0o644)
    uninstall()
    prebuild.prebuild(package)
    assert sorted(re.findall(r"warning: .* not prebuilt for (\w+)", capsys.readouterr().err)) == ["amd", "nv"]
    assert not list(cache.PREBUILT.iterdir())


def test_the_compilers_name_for_the_prebuild_command_builds_the_whole_package(monkeypatch):
    packages = []
    monkeypatch.setattr(prebuild, "prebuild", packages.append)
    runpy.run_path(find_spec("hcq.compiler.prebuild").origin, run_name="__main__")
    assert packages == [Path(hcq.__file__).parent]


def test_prebuilding_stops_at_a_source_that_does_not_compile(package, compiles):
    (package / "inner/kernels.cu").write_text("not C++")
    with pytest.raises(CompileError, match=r"kernels\.cu"):
        prebuild.prebuild(package)
