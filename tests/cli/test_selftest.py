import json
import os
import signal
import tempfile
import time

import pytest

import hcq.mock
from hcq.cli import dumps, main
from hcq.cli.selftest import rig, stages
from hcq.hal.vendor import architectures
from hcq.nv.chain import Links
from hcq.nv.options import Options

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
NAMES = [stage.name for stage in stages.LADDER]


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("HCQ_NV", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def selftest(tmp_path, capsys):
    """The exit code, the output, the summary and the details. Stages are forks, so they see a test's patches."""

    def run(gpus, *words):
        code = main(["selftest", "--devices", f"mock:{gpus}", "--report", str(tmp_path / "report"), *words])
        summary = json.loads((tmp_path / "report" / "selftest.json").read_text())
        return code, capsys.readouterr().out, summary, (tmp_path / "report" / "selftest.txt").read_text()

    return run


@pytest.fixture
def only(monkeypatch):
    def keep(*chosen):
        by_name = dict(zip(NAMES, stages.LADDER, strict=True))
        monkeypatch.setattr(stages, "LADDER", [by_name.get(stage, stage) for stage in chosen])

    return keep


@pytest.fixture
def damage(monkeypatch):
    def apply(harm):
        def make(spec, real=hcq.mock.Machine):
            harm(machine := real(spec))
            return machine

        monkeypatch.setattr(hcq.mock, "Machine", make)

    return apply


def history(summary):
    return [(each["stage"], each["options"], each["error"] is None) for each in summary["attempts"][1:]]


def test_both_vendors_climb_the_ladder_and_leave_a_report(selftest):
    with hcq.open("mock:gfx1100,sm_90") as gpus:  # the children then find all of this loaded
        for gpu in gpus:
            rig.kernel("store")[1, 1](gpu.empty(4), 1)
    code, output, summary, details = selftest("gfx1100,sm_90*2")
    assert (code, summary["passed"], summary["mock"]) == (0, True, True), output
    assert history(summary) == [(name, "", True) for name in (*NAMES, *NAMES, "all together")]
    for part in ("AMDKFD_IOC_CREATE_QUEUE", "DISPATCH_DIRECT", "NV_ESC_RM_ALLOC class 0xcbc0", "UVM_REGISTER_CHANNEL"):
        assert part in details
    for part in ("  < parameters", "error notifier", "SEND_PCAS_A", "QMD at", "indirect buffer at"):
        assert part in details
    first_entry = details.partition("\nentry 0 ")[2].splitlines()[1]
    assert dumps.read(first_entry.encode())[0][:4] == [0x20018000, 0xC8B5, 0x20012000, 0xCBC0]


@pytest.mark.slow
@pytest.mark.parametrize("arch", list(architectures()))
def test_every_chip_passes(selftest, arch):
    code, output, summary, _ = selftest(arch)
    assert code == 0, output
    assert history(summary) == [(name, "", True) for name in NAMES]


@pytest.mark.slow
@pytest.mark.parametrize("stage", [stage for stage in stages.LADDER if stage.fallbacks], ids=lambda stage: stage.name)
def test_every_fallback_passes_its_stage(selftest, only, monkeypatch, stage):
    only(stage)
    for fallback in stage.fallbacks:
        monkeypatch.setenv("HCQ_NV", fallback)
        code, output, summary, _ = selftest("sm_90")
        assert (code, summary["options"]) == (0, str(Options().changed(fallback))), output


def test_a_dead_queue_fails_its_stage_with_every_fallback_and_ends_the_climb(selftest, only, damage):
    only("queues", "signal", "one thread")
    damage(lambda machine: machine.inject_dead_queues())
    code, output, summary, details = selftest("sm_90")
    assert (code, summary["passed"]) == (1, False)
    tried = ("", "doorbell=bar0", "ring=vram", "ring=vram,doorbell=bar0")
    assert history(summary) == [("queues", "", True), *(("signal", options, False) for options in tried)]
    assert "gave up waiting for the signal" in output and "Attach the report" in output
    assert "0 of 1 finished" in details and "payload=0x12345678" in details


def test_a_fault_leaves_its_notifier_in_the_report(selftest, only, damage):
    only("variables")
    damage(lambda machine: machine.inject_fault())
    code, output, _, details = selftest("sm_90")
    assert code == 1
    assert "Xid 31" in output and "info32=31" in details


def test_a_fallback_that_cures_wrong_results_is_kept_and_recommended(selftest, only, monkeypatch):
    only("graph replay", "memory")
    monkeypatch.setattr(Links, "write", lambda *arguments: None)  # a chain now ends at its first launch
    code, output, summary, _ = selftest("sm_90")
    assert history(summary) == [
        ("graph replay", "", False),
        ("graph replay", "mirror=0", False),
        ("graph replay", "chain_action=3", False),
        ("graph replay", "chain=0", True),
        ("memory", "chain=0", True),
    ]
    assert (code, summary["passed"], summary["options"]) == (1, True, "chain=0")
    assert "32 of 32 values are wrong" in output and "export HCQ_NV=chain=0" in output


def test_a_stage_that_hangs_is_ended_and_shows_where(selftest, only):
    def stuck_in_a_driver(rig):
        time.sleep(60)

    only(stages.Stage("stuck", stuck_in_a_driver, ("ring=vram",)))
    code, output, summary, details = selftest("sm_90", "--limit", "1.5")
    assert (code, history(summary)) == (1, [("stuck", "", False)])
    assert "did not end within 1.5 s" in output and "in stuck_in_a_driver" in details


def test_a_stage_that_crashes_is_reported(selftest, only):
    only(stages.Stage("crash", lambda rig: os.kill(os.getpid(), signal.SIGKILL), ("ring=vram",)))
    code, output, summary, _ = selftest("gfx1100")
    assert (code, history(summary)) == (1, [("crash", "", False)])
    assert "its process died: Killed" in output


def test_without_a_usable_gpu_nothing_passes(selftest):
    code, output, summary, _ = selftest("sm_70")
    assert (code, summary["passed"], history(summary)) == (1, False, [])
    assert "sm_70 is not supported" in output


@pytest.mark.parametrize(("gpus", "folders"), [("sm_90", 0), ("sm_70", 1)])
def test_a_report_that_was_not_asked_for_is_kept_only_after_a_failure(only, monkeypatch, tmp_path, gpus, folders):
    only("memory")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert main(["selftest", "--devices", f"mock:{gpus}"]) == folders
    assert len(list(tmp_path.iterdir())) == folders
