"""`hcq bench` measures what it says and notices wrong results. No test here looks at how long anything took."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import hcq
from hcq.cli import bench, main
from hcq.cli.bench import host as bench_host
from hcq.cli.bench import mock as bench_mock
from hcq.cli.bench import timing as bench_timing
from hcq.cli.bench import workloads

BOTH = "mock:gfx1100,sm_90"


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """The same rows with less work in them."""
    for name, row in bench_host.ROWS.items():
        workload = row.workload
        if isinstance(workload, partial):
            workload = partial(workload.func, *(min(size, 10) for size in workload.args))
        monkeypatch.setitem(bench_host.ROWS, name, row._replace(workload=workload, batch=3, batches=1))
    monkeypatch.setattr(bench_timing, "_EVICTED_BYTES", 1 << 10)
    monkeypatch.setattr(bench_mock, "ADD_ELEMENTS", 1000)
    monkeypatch.setattr(bench_mock, "MATMUL_SIDE", 20)
    monkeypatch.setattr(bench_mock, "COPY_BYTES", 1 << 20)
    monkeypatch.setattr(bench_mock, "TIMES", 1)


def report(capsys, *words):
    assert main(["bench", *words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("arch", ["gfx1100", "sm_90"])
def test_every_row_is_verified_and_replays_ring_each_queue_once_without_an_ioctl(capsys, arch):
    printed = report(capsys, "--devices", f"mock:{arch}*4", "--rows", ",".join(bench_host.ROWS))
    rows = {row["row"]: row for row in printed["rows"]}
    assert printed["mock"] and list(rows) == list(bench_host.ROWS)
    assert all(row["verified"] and row["low"] <= row["median"] <= row["high"] for row in rows.values())
    assert {name: (row["ioctls"], row["doorbells"]) for name, row in rows.items()} == {
        **dict.fromkeys(rows, (0, 1)),
        "replay-4-gpus": (0, 8),
        "build": (None, None),
        "build-layers": (None, None),
        "build-4-gpus": (None, None),
    }
    assert rows["replay-10"]["per_node"]["barriers"] == 9 / 10
    assert rows["replay-4-gpus"]["per_node"]["waits"] == 19 / 20


@pytest.mark.parametrize("arch", ["gfx1100", "sm_90"])
def test_every_timed_batch_runs(arch):
    row = bench_host.ROWS["replay-10"]
    kernels = []
    with hcq.open(f"mock:{arch}") as devices:
        for batches in (4, 5):
            before = devices.machine.stats.kernels
            timing = bench_host.Bench(devices, arch).measure(row, batches).timing
            kernels.append(devices.machine.stats.kernels - before)
            assert timing.time.samples == batches
    assert kernels[1] - kernels[0] == 10 * (1 + row.batch)


@pytest.mark.parametrize("row", ["replay-10000", "eager"])
def test_the_method_for_real_gpus_runs_every_batch(monkeypatch, row):
    with hcq.open("mock:sm_90") as devices:
        monkeypatch.setattr(devices, "machine", None)
        result = bench_host.Bench(devices, "sm_90").measure(bench_host.ROWS[row], 2)
    assert (result.timing.time.samples, result.timing.evicted, result.ioctls) == (2, None, None)
    assert bool(result.in_turns) == (row == "replay-10000")


def test_a_relative_target_brings_its_own_control(capsys):
    (row,) = report(capsys, "--devices", "mock:sm_90", "--rows", "replay-10000")["rows"]
    assert row["target"].endswith(f"{row['in_turns']['own'] / row['in_turns']['control']:.2f} times, target 1.3")


def test_a_repeated_kernel_takes_24_pm4_words(capsys, monkeypatch):
    words = []
    for kernels in (10, 20):
        row = bench_host.ROWS["replay-10"]._replace(workload=partial(workloads.chain, kernels))
        monkeypatch.setitem(bench_host.ROWS, "replay-10", row)
        (measured,) = report(capsys, "--devices", "mock:gfx1100", "--rows", "replay-10")["rows"]
        words.append(round(measured["per_node"]["words"] * kernels))
    assert 0 < words[1] - words[0] <= 24 * 10


def test_the_table_labels_mocks_and_says_what_it_skips(capsys):
    assert main(["bench", "--devices", BOTH, "--rows", "Replay_10, replay-4-gpus;", "--rows", "jit"]) == 0
    table = capsys.readouterr().out
    assert "mock gfx1100" in table and "mock sm_90" in table
    assert table.count("skipped: it takes 4 GPUs") == table.count("target 0.5 us more") == 2
    assert "eager" not in table


def test_import_is_measured_in_fresh_interpreters(capsys):
    (row,) = report(capsys, "--devices", "mock:gfx1100", "--rows", "import", "--batches", "1")["rows"]
    assert (row["row"], row["samples"], row["target"]) == ("import", 1, "target 50.0 ms")


@pytest.mark.parametrize("row", ["replay-10", "replay-inputs", "jit", "eager", "update-exec", "update-copy"])
def test_one_lost_call_is_a_mismatch(capsys, monkeypatch, row):
    honest = bench_timing.Sampler.time

    def lose_the_second(sampler, count, *rest):
        if len(sampler.issued) == 1:
            sampler.issued.append(next(sampler._order))
        return honest(sampler, count, *rest)

    monkeypatch.setattr(bench_timing.Sampler, "time", lose_the_second)
    assert main(["bench", "--devices", "mock:gfx1100", "--rows", row]) == 1
    assert "MISMATCH" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "median", "control", "met"),
    [
        ("replay-1000", 0.9, None, True),
        ("replay-1000", 1.1, None, False),
        ("replay-10000", 1.2, 1.0, True),
        ("replay-10000", 1.4, 1.0, False),
        ("replay-10000", 1.0, 1.4, False),
        ("jit", 1.4, 1.0, True),
        ("jit", 1.6, 1.0, False),
    ],
)
def test_targets_are_judged(name, median, control, met):
    assert bench.judge(name, median, control and bench_timing.Pair(median, control))[1] is met


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--rows", "replay"], "the rows are replay-10,"),
        (["--rows", ""], "there is no row"),
        (["--batches", "0"], "not from 1 to 10,000"),
        (["--batches", "many"], "invalid batches value"),
    ],
)
def test_bad_options_are_refused(capsys, words, complaint):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *words])
    assert complaint in capsys.readouterr().err


def test_an_option_before_a_suite_is_not_dropped_silently(capsys):
    assert main(["bench", "--devices", BOTH, "allreduce"]) == 2
    assert "go after its name" in capsys.readouterr().err


def test_allreduce_is_mounted(capsys):
    assert main(["bench", "allreduce", "--devices", "mock:gfx1100*2", "-e", "1K", "-a", "naive", "-n", "1"]) == 0
    assert "naive" in capsys.readouterr().out


def test_the_mock_is_measured(capsys):
    rows = report(capsys, "mock", "--devices", "mock:gfx1100")["rows"]
    assert [row["row"] for row in rows] == ["open", "add", "matmul", "copy"]


def test_a_wrong_kernel_on_the_mock_is_a_mismatch(capsys, monkeypatch):
    source = workloads.source()
    monkeypatch.setattr(workloads, "source", lambda: source.replace("a[i] + b[i]", "a[i] - b[i]"))
    assert main(["bench", "mock", "--devices", "mock:gfx1100"]) == 1
    assert "MISMATCH in add on gfx1100" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "lines"),
    [
        ("compare_cuda.py --without-cuda --devices mock:sm_90 --kernels 20 --megabytes 1", 10),
        ("compare_cuda.py --without-cuda --devices mock:sm_90 --kernels 20 --megabytes 1 --rows Gap,vram", 3),
        ("compare_tinygrad.py gfx1100 --rows replay-10,eager,update-exec,update-copy,build", 7),
        ("compare_tinygrad.py sm_89 --rows replay-10,eager,update-exec,update-copy", 6),
    ],
)
def test_the_comparisons_run(command, lines):
    tool, *words = command.split()
    if "tinygrad" in tool and not importlib.util.find_spec("tinygrad"):
        pytest.skip("tinygrad is not installed")
    path = Path(__file__).parents[2] / "tools" / tool
    printed = subprocess.check_output([sys.executable, path, *words, "--batches", "1"], text=True, timeout=120)
    assert len(printed.splitlines()) == lines


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
def test_the_cuda_half_of_the_comparison_computes_what_numpy_does(tmp_path):
    pytest.importorskip("cuda.bindings")
    here = Path(__file__).parent
    library = ["-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", "-ldl"]
    subprocess.run(["cc", "-Wall", "-Werror", here / "libcuda_stand_in.c", *library], check=True)
    program = (
        "from compare_cuda import *; cuda = Cuda('sm_90');"
        "print(cuda.name, len([measure(row, [cuda], 1) for row in rows(20, 4096).values()]))"
    )
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(here.parents[1] / "tools")}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "a stand-in 9\n"
