"""`hcq bench` measures what it says and notices wrong results. No test here looks at how long anything took."""

import importlib.util
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import hcq
from hcq.cli import main
from hcq.cli.bench import host, loops, timing, workloads
from hcq.cli.bench import mock as bench_mock
from hcq.cli.bench.rows import ROWS, judge

BOTH = "mock:gfx1100,sm_90"
CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """The same rows with less work in them."""
    for name, row in ROWS.items():
        workload = row.workload
        if isinstance(workload, partial):
            workload = partial(workload.func, *(min(size, 10) for size in workload.args))
        monkeypatch.setitem(ROWS, name, row._replace(workload=workload, batch=min(row.batch, 3), batches=1))
    monkeypatch.setitem(ROWS, "replay-loop-4096", ROWS["replay-loop-4096"]._replace(loop=ROWS["replay-loop"].loop))
    monkeypatch.setattr(timing, "_BALLAST_BYTES", 1 << 10)
    monkeypatch.setattr(bench_mock, "ADD_ELEMENTS", 1000)
    monkeypatch.setattr(bench_mock, "MATMUL_SIDE", 20)
    monkeypatch.setattr(bench_mock, "COPY_BYTES", 1 << 20)
    monkeypatch.setattr(bench_mock, "TIMES", 1)


def report(capsys, *words, code=0):
    assert main(["bench", *words, "--json"]) == code
    return json.loads(capsys.readouterr().out)


def run_tool(tool, *words):
    command = [sys.executable, CHECKOUT / "tools" / tool, *words, "--batches", "1"]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)


def titles(printed):
    """Of the rows that have a time or a bandwidth."""
    return re.findall(r"^([^#\n].*?) +-?[\d.]+ (?:us|ms|GB/s)\b", printed, re.MULTILINE)


@pytest.mark.parametrize("arch", ["gfx1100", pytest.param("sm_90", marks=pytest.mark.slow)])
def test_every_row_agrees_with_numpy_and_rings_each_queue_once_without_an_ioctl(capsys, arch):
    printed = report(capsys, "--devices", f"mock:{arch}*8", "--rows", ",".join(ROWS))
    rows = {row["row"]: row for row in printed["rows"]}
    assert printed["mock"] and list(rows) == list(ROWS)
    assert [name for name, row in rows.items() if not row["verified"]] == []
    assert {name: (row["ioctls"], row["doorbells"]) for name, row in rows.items()} == {
        **dict.fromkeys(rows, (0, 1)),
        **dict.fromkeys(["replay-4-gpus", "allreduce-jit", "allreduce-eager"], (0, 8)),
        **dict.fromkeys(["slice", "view", "reshape", "empty"], (0, 0)),
        **dict.fromkeys([name for name in rows if name.startswith(("build", "load"))], (None, None)),
    }
    assert rows["replay-10"]["per_node"]["barriers"] == 9 / 10
    assert rows["replay-4-gpus"]["per_node"]["waits"] == 19 / 20


def test_a_record_keeps_its_released_keys(capsys):
    (row,) = report(capsys, "--devices", "mock:sm_90", "--rows", "replay-10000")["rows"]
    released = "row title arch median low high samples first cold evicted in_turns ioctls doorbells per_node target met"
    assert row.keys() >= {*released.split(), "verified"}
    assert row["evicted"] == row["median"] == row["in_turns"]["own"]
    assert list(row["per_node"]) == ["words", "data_bytes", "barriers", "waits"]


@pytest.mark.parametrize(("name", "kernels_in_a_call"), [("replay-10", 10), ("eager", 1), ("build", 10), ("load", 10)])
def test_the_gpu_runs_every_call_that_is_timed(monkeypatch, name, kernels_in_a_call):
    counts, honest = [], timing.Sampler.time

    def counted(sampler, count, *rest):
        counts.append(count)
        return honest(sampler, count, *rest)

    monkeypatch.setattr(timing.Sampler, "time", counted)
    with hcq.open("mock:gfx1100") as devices:
        figures = host.measure(loops.Testbed(devices, "gfx1100"), ROWS[name]._replace(control=None), 4)
        assert devices.machine.stats.kernels == kernels_in_a_call * sum(counts)
    assert figures.timing.time.samples == 4 < sum(counts)


@pytest.mark.parametrize("name", ["replay-10000", "write"])
def test_the_method_needs_nothing_of_the_mock(monkeypatch, name):
    with hcq.open("mock:sm_90") as devices:
        monkeypatch.setattr(devices, "machine", None)
        figures = host.measure(loops.Testbed(devices, "sm_90"), ROWS[name], 2)
    assert (figures.timing.time.samples, figures.verified, figures.ioctls) == (2, True, None)


def test_a_row_and_its_control_take_turns_and_give_the_ratio(capsys, monkeypatch):
    samplers, honest = [], timing.Sampler.sample

    def fixed(sampler, batch):
        honest(sampler, batch)
        samplers.append(sampler)
        return 6.0 if sampler is samplers[0] else 2.0

    monkeypatch.setattr(timing.Sampler, "sample", fixed)
    (row,) = report(capsys, "--devices", "mock:sm_90", "--rows", "slice", "--batches", "3")["rows"]
    assert [sampler is samplers[0] for sampler in samplers] == [True, False] * 3
    assert (row["control"], row["ratio"], row["target"], row["met"]) == ("replay-10", 3, "target 2 R", False)


def test_a_capture_is_open_during_the_replays_beside_it(monkeypatch):
    open_captures, seen, honest_capture, honest_time = [], [], hcq.capture, timing.Sampler.time

    def capture(*args):
        open_captures.append(None)
        try:
            return honest_capture(*args)
        finally:
            open_captures.pop()

    def time(sampler, *rest):
        seen.append((sampler, len(open_captures)))
        return honest_time(sampler, *rest)

    monkeypatch.setattr(hcq, "capture", capture)
    monkeypatch.setattr(timing.Sampler, "time", time)
    with hcq.open("mock:gfx1100") as devices:
        host.measure(loops.Testbed(devices, "gfx1100"), ROWS["replay-capturing"])
    assert {(sampler is seen[0][0], captures) for sampler, captures in seen} == {(True, 1), (False, 0)}


def test_a_repeated_kernel_takes_24_pm4_words(capsys, monkeypatch):
    words = []
    for kernels in (10, 20):
        row = ROWS["replay-10"]._replace(workload=partial(workloads.chain, kernels))
        monkeypatch.setitem(ROWS, "replay-10", row)
        (measured,) = report(capsys, "--devices", "mock:gfx1100", "--rows", "replay-10")["rows"]
        words.append(round(measured["per_node"]["words"] * kernels))
    assert 0 < words[1] - words[0] <= 24 * 10


def test_only_a_gpu_that_cannot_branch_is_sent_the_rounds_that_it_skips(capsys):
    amd, nv = (row["per_round"] for row in report(capsys, "--devices", BOTH, "--rows", "replay-loop")["rows"])
    assert amd["skipped"] == 0 and amd["run"] > 10 * 20
    assert nv["skipped"] == nv["run"] > 0
    assert main(["bench", "--devices", "mock:gfx1100", "--rows", "replay-loop", "--markdown"]) == 0
    assert f"| gfx1100 | {amd['run']}.00 | 0.00 |" in capsys.readouterr().out


def test_the_table_labels_mocks_and_says_what_it_skips(capsys):
    assert main(["bench", "--devices", BOTH, "--rows", "Replay_10, replay-4-gpus;", "--rows", "jit"]) == 0
    table = capsys.readouterr().out
    assert "mock gfx1100" in table and "mock sm_90" in table
    assert table.count("skipped: it takes 4 GPUs") == table.count("target 0.5 us more than R") == 2
    assert "eager" not in table


def test_import_is_measured_in_fresh_interpreters(capsys):
    (row,) = report(capsys, "--devices", "mock:gfx1100", "--rows", "import", "--batches", "1")["rows"]
    assert (row["row"], row["samples"], row["target"]) == ("import", 1, "target 50.0 ms")


def test_the_manuals_table_has_the_figure_of_an_import_alone(capsys):
    assert main(["bench", "--devices", "mock:gfx1100", "--rows", "import", "--batches", "1", "--markdown"]) == 0
    heading, _, row = (line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:])
    assert heading[3] == "without a GPU" and "ms" in row[3]


def test_the_manuals_table_has_a_column_for_each_gpu_and_marks_misses(capsys, monkeypatch):
    monkeypatch.setitem(ROWS, "eager", ROWS["eager"]._replace(most_us=1e-9))
    assert main(["bench", "--devices", BOTH, "--rows", "replay-10,eager", "--markdown"]) == 0
    heading, _, unit, eager = (line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:])
    assert heading[3:5] == ["gfx1100", "sm_90"]
    assert [cell.startswith("**") for cell in unit[3:5] + eager[3:5]] == [False, False, True, True]


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.slow
def test_one_lost_call_is_not_verified(capsys, monkeypatch, name):
    """It is lost early, with enough calls after it to go round all the arguments' buffers."""
    row, calls_made = ROWS[name], itertools.count()

    def losing(bed, work):
        loop = row.loop(bed, work)
        return loop._replace(issue=lambda calls: loop.issue(calls[1:] if next(calls_made) == 1 else calls))

    monkeypatch.setitem(ROWS, name, row._replace(loop=losing, control=None, batches=11 if row.overwrites else 2))
    (record,) = report(capsys, "--devices", f"mock:gfx1100*{row.gpus}", "--rows", name, code=1)["rows"]
    assert record["verified"] is False and not record["met"]


def test_a_wrong_kernel_fails_its_rows_and_no_others(capsys, monkeypatch):
    source = workloads.source()
    monkeypatch.setattr(workloads, "source", lambda: source.replace("3 * a", "5 * a"))
    monkeypatch.setitem(ROWS, "copy", ROWS["copy"]._replace(control=None))
    assert main(["bench", "--devices", "mock:gfx1100", "--rows", "eager,copy"]) == 1
    printed = capsys.readouterr()
    assert [line.endswith("WRONG RESULT") for line in printed.out.splitlines()[-2:]] == [True, False]
    assert "MISMATCH in eager on gfx1100:" in printed.err


@pytest.mark.parametrize("name", ["replay-number", "replay-slice"])
def test_a_wrong_returned_value_is_not_verified(capsys, monkeypatch, name):
    honest = hcq.capture
    monkeypatch.setitem(ROWS, name, ROWS[name]._replace(control=None))

    def off_by_one(step, *args):
        return honest(lambda out, x, n: step(out, x, n + 1), *args)

    monkeypatch.setattr(hcq, "capture", off_by_one)
    (record,) = report(capsys, "--devices", "mock:gfx1100", "--rows", name, code=1)["rows"]
    assert record["verified"] is False


@pytest.mark.parametrize(
    ("name", "median", "control", "met"),
    [
        ("replay-1000", 0.9, 0.7, True),
        ("replay-1000", 1.1, 1.0, False),
        ("replay-1000", 0.9, 0.5, False),
        ("replay-10000", 1.2, 1.0, True),
        ("replay-10000", 1.4, 1.0, False),
        ("jit", 1.4, 1.0, True),
        ("jit", 1.6, 1.0, False),
        ("write", 2.0, 0.25, True),
        ("write", 2.1, 0.25, False),
        ("load", 9.0, 8.0, False),
        ("build", 5.1, None, False),
    ],
)
def test_targets_are_judged(name, median, control, met):
    assert judge(ROWS[name], median, control and timing.TurnMedians(median, control))[1] is met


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


def test_the_manuals_table_of_the_mock(capsys):
    assert main(["bench", "mock", "--devices", "mock:gfx1100", "--markdown"]) == 0
    lines = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert [line[1] for line in lines] == ["1000 ms", "64.0 ms", "148 ms", "0.5"]


@pytest.mark.slow
def test_the_comparison_with_cuda_runs_hcqs_half_of_the_chosen_rows():
    words = "--without-cuda", "--devices", "mock:sm_90", "--kernels", "20", "--megabytes", "1"
    every, chosen = run_tool("compare_cuda.py", *words), run_tool("compare_cuda.py", *words, "--rows", "Gap,vram")
    assert every.returncode == chosen.returncode == 0, every.stderr + chosen.stderr
    assert "a mock, whose device times mean nothing" in every.stdout
    assert titles(chosen.stdout) == ["device: from one tiny kernel to the next", "copy, on the device"]
    assert set(titles(every.stdout)) > {*titles(chosen.stdout), "graph launch, 20 kernels", "copy, to the host"}


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("tinygrad"), reason="tinygrad is not installed")
@pytest.mark.parametrize("arch", ["gfx1100", "sm_89"])
def test_the_comparison_with_tinygrad_times_both_sides(arch):
    names = ["replay-10", "eager", "update-exec", "update-copy", "build"]
    done = run_tool("compare_tinygrad.py", arch, "--rows", ",".join(names))
    assert done.returncode == 0, done.stderr
    assert titles(done.stdout) == [ROWS[name].title for name in names]
    assert re.findall(r"target (\d+): (?:met|MISSED)", done.stdout) == ["30", "3", "3", "15"]


@pytest.mark.slow
def test_the_comparison_of_commits_runs_and_checks_the_other_checkout(tmp_path):
    shutil.copytree(CHECKOUT / "hcq", tmp_path / "hcq", ignore=shutil.ignore_patterns("bench"))
    words = str(tmp_path), "--arch", "gfx1100", "--pairs", "1", "--rows", "replay-10,copy"
    done = run_tool("compare_commits.py", *words)
    assert done.returncode == 0, done.stderr
    assert titles(done.stdout) == [ROWS["replay-10"].title, ROWS["copy"].title]

    with (tmp_path / "hcq/__init__.py").open("a") as package:
        package.write("copy = lambda dest, src: None\n")
    done = run_tool("compare_commits.py", *words)
    assert done.returncode == 1 and f"MISMATCH in copy of {tmp_path}" in done.stderr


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
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": f"{CHECKOUT / 'tools'}:{CHECKOUT}"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "a stand-in 10\n"
