"""The pytest plugin, in a project of a user's; and the manual's page on testing."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_pytest(folder, source, *options):
    (folder / "test_user.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-p", "hcq.mock.plugin", "-v", "--strict-markers", *options]
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(ROOT)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200).stdout


def test_the_manuals_examples_pass_on_the_default_gpus(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "testing.md").read_text(), re.DOTALL)
    output = run_pytest(tmp_path, "\n".join(blocks))
    assert re.search(r"= \d+ passed in", output), output
    for spec in ("gfx1100", "sm_90", "gfx1100*2", "sm_90*2", "gfx1100,sm_90"):
        assert f"[mock:{spec}] PASSED" in output


def test_options_choose_the_gpus_and_a_failure_says_how_to_repeat_it(tmp_path):
    source = """
import pytest

def test_chosen(gpu, hcq_devices):
    assert (gpu.arch, hcq_devices.machine.seed) == ("gfx1201", 9)

def test_needs_two(gpus):
    raise AssertionError

def test_fails_with_work_pending(gpu):
    gpu.copy_queue().wait(gpu.signal(), 1).submit()
    raise AssertionError

@pytest.mark.mock
@pytest.mark.parametrize("hcq_spec", ["nv"])
def test_needs_a_mock(gpu):
    raise AssertionError
"""
    output = run_pytest(tmp_path, source, "--hcq-devices", "Mock: gfx1201", "--hcq-seed", "9")
    assert "= 1 failed, 1 passed, 2 skipped in" in output, output
    assert "--hcq-devices 'Mock: gfx1201' --hcq-seed 9" in output


def test_it_is_inert_where_a_project_has_its_own_gpu_fixture(tmp_path):
    source = """
import sys
import pytest

@pytest.fixture
def gpu():
    return "mine"

def test_own(gpu):
    assert gpu == "mine"
    assert not {"cffi", "hcq.mock.system", "elftools"} & set(sys.modules)
"""
    assert "= 1 passed in" in run_pytest(tmp_path, source)
