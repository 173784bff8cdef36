import pytest

from hcq.amd import compiler as clang
from hcq.api import compiler
from hcq.compiler import cache, source
from hcq.nv import compiler as nvrtc


@pytest.fixture(params=["gfx1100", "sm_90"])
def arch(request):
    return request.param


@pytest.fixture
def restart():
    """Forgets what a new process would not know."""

    def forget():
        compiler._recent_source.cache_clear()
        source._recipe.cache_clear()

    yield forget
    forget()


@pytest.fixture
def compiles(tmp_path, monkeypatch, restart):
    """Starts from empty caches, and lists the runs of either compiler."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "PREBUILT", tmp_path / "prebuilt")
    restart()
    runs = []

    def counted(function):
        def run(*arguments):
            runs.append(function.__name__)
            return function(*arguments)

        return run

    for toolchain in (clang, nvrtc):
        monkeypatch.setattr(toolchain, "compile", counted(toolchain.compile))
        monkeypatch.setattr(toolchain, "symbols", counted(toolchain.symbols))
    return runs
