import subprocess
import sys

import pytest

import hcq
from hcq.cli import COMMANDS, main
from hcq.mock import Machine


def test_the_demo_checks_its_results_and_reports_a_time(hcq_spec, capsys):
    assert main(["demo", "--devices", hcq_spec]) == 0
    output = capsys.readouterr().out
    assert ("mock GPU" if hcq_spec.startswith("mock") else "real GPU") in output
    assert "every result matches numpy" in output
    assert "Host time of a replay" in output


def test_the_demo_says_when_it_falls_back_to_mocks(monkeypatch, capsys):
    monkeypatch.delenv("HCQ_DEVICES", raising=False)
    monkeypatch.setattr("hcq.cli.options.survey", lambda system, awake: ([], []))
    assert main(["demo"]) == 0
    captured = capsys.readouterr()
    assert "No usable GPU" in captured.err
    assert "4 mock GPUs" in captured.out


def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(hcq, "allreduce", lambda buffers: None)
    assert main(["demo", "--devices", "mock:gfx1100*2"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_an_error_is_one_line(capsys):
    assert main(["demo", "--devices", "mock:gfx906"]) == 1
    assert main(["demo", "--devices", "cuda"]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert "gfx906" in first
    assert "cannot read the spec" in second


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: hcq {command}" in capsys.readouterr().out


def test_the_package_runs_as_a_module():
    result = subprocess.run([sys.executable, "-m", "hcq", "--version"], capture_output=True, text=True, check=True)
    assert result.stdout == f"hcq {hcq.__version__}\n"


@pytest.mark.parametrize("command", ["demo", "doctor"])
def test_a_command_that_surveys_and_then_opens_boots_a_gpu_once(monkeypatch, command):
    machine = Machine("sm_90")
    monkeypatch.delenv("HCQ_DEVICES", raising=False)
    for module in ("api.open", "cli.options", "cli.inventory"):
        monkeypatch.setattr(f"hcq.{module}.linux", lambda: machine.system)
    assert main([command]) == 0
    assert [gpu.boots for gpu in machine.system.gpus] == [1]
