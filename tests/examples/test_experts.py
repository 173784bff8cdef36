import runpy
import sys
from pathlib import Path


def test_each_expert_is_launched_for_its_own_tokens(arch, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["experts.py", "--devices", f"mock:{arch}"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "experts.py"), run_name="__main__")
    assert capsys.readouterr().out.count("the outputs equal numpy's") == 3
