"""The experiments of tools/compare_cuda.py, on the mock: it judges their commands, and numpy their results."""

import argparse
import importlib
import itertools
import subprocess
import sys
from pathlib import Path

import pytest

import hcq.mock
from hcq.mock.nv.descriptors import Format
from hcq.mock.nv.inline import InlineToMemory
from hcq.nv.qmd import TABLES

TOOLS = Path(__file__).parents[2] / "tools"
NAMES = [
    "alone",
    "defaults",
    "engines",
    "numa",
    "pages",
    "vram-sweep",
    "ring-vram",
    "no-first-wait",
    "keep-code",
    "own-release",
]
NAMES += ["light-link", "inline", "latch", "counted-link"]
# A field that only this variant sets, with its value in some QMD that the mock runs.
FIELDS = {
    "light-link": ("CWD_MEMBAR_TASK_CHASING_ENABLE", 1),
    "latch": ("WAIT_ON_LATCH_VALID", 1),
    "counted-link": ("DEPENDENCE_COUNTER", 1),
    "own-release": ("RELEASE_MEMBAR_TYPE", 1),
}


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    monkeypatch.delenv("HCQ_NV", raising=False)
    module = importlib.import_module("compare_cuda")
    monkeypatch.setattr(module, "TURNS", 1)
    return module


def run(tool, name, arch="sm_90"):
    settings = {"without_cuda": True, "kernels": 12, "megabytes": 1, "batches": 1, "rows": None}
    tool.run(argparse.Namespace(devices=f"mock:{arch}", variant=name, **settings))


@pytest.mark.parametrize("name", NAMES)
def test_a_variant_passes_the_mock_and_reads_the_clocks(tool, name, capsys, monkeypatch):
    assert list(tool.VARIANTS) == NAMES
    descriptors, shape = set(), Format.shape
    monkeypatch.setattr(Format, "shape", lambda form, each: descriptors.add(each) or shape(form, each))
    run(tool, name)
    output = capsys.readouterr().out
    assert output.count("clocks: SM") >= output.count("saw the writes of other SMs") == output.count(f"## {name}:") > 0
    for owner, (field, value) in FIELDS.items():
        assert any(TABLES[4][field].decode(each) == value for each in descriptors) == (owner == name)


def test_an_inline_launch_brings_its_bank_and_the_mock_misses_a_word_of_it(tool, monkeypatch):
    load, count = InlineToMemory.load, itertools.count()
    monkeypatch.setattr(InlineToMemory, "load", lambda engine, word: load(engine, word) if next(count) else None)
    with pytest.raises(hcq.mock.RuleError, match="lacks its last 1 words"):
        run(tool, "inline")


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
@pytest.mark.parametrize("name", NAMES[7:])
def test_the_streams_pass_with_the_other_versions_of_the_qmd(tool, name, arch, capsys):
    run(tool, name, arch)
    assert ("skipped" if (name, arch) == ("latch", "sm_80") else "saw the writes") in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "field", "message"),
    [
        ("counted-link", "DEPENDENCE_COUNTER", "dependence counter of 0, which loses 1"),
        ("counted-link", "DEPENDENT_QMD_ACTION", "dependence counter of 1, which loses 0"),
        ("latch", "ARRIVE_AT_LATCH_VALID", "waits on latch 1"),
    ],
)
def test_the_mock_refuses_a_link_that_would_leave_a_qmd_waiting(tool, monkeypatch, name, field, message):
    stream = importlib.import_module("cuda_streams").Stream
    put = stream._set

    def without_field(self, offset, **fields):
        put(self, offset, **{each: value for each, value in fields.items() if each != field})

    monkeypatch.setattr(stream, "_set", without_field)
    with pytest.raises(hcq.mock.RuleError, match=message):
        run(tool, name)


@pytest.mark.slow
def test_variants_run_apart_and_a_failure_stops_no_other():
    command = [sys.executable, TOOLS / "compare_cuda.py", "--devices", "mock:sm_90", "--kernels", "12", "--rows", "gap"]
    done = subprocess.run([*command, "--variants", "defaults", "alone"], capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "these variants failed: defaults\n" in done.stderr  # CUDA needs a real GPU
    assert "saw the writes" in done.stdout.partition("## alone")[2]
