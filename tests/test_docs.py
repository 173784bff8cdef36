import re
import subprocess
import sys
from pathlib import Path

import pytest

import hcq

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These have tests of their own, since they need pytest, MPI or other projects.
RUN_ELSEWHERE = {"testing.md", "interop.md"}


def program_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


def run(program, folder):
    path = folder / "example.py"
    path.write_text(program)
    result = subprocess.run([sys.executable, path], cwd=folder, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("spec", ["mock:gfx1100*2", "mock:sm_90*2", "mock:gfx1100,sm_90"])
def test_the_readme_example_prints_what_it_says(spec, tmp_path):
    assert run(program_of(PAGES[0]).replace("mock:gfx1100,sm_90", spec), tmp_path) == "[8. 4.]\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES[1:] if program_of(page) and page.name not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_the_examples_of_the_manual_run(page, tmp_path):
    if page.name == "pytorch.md":
        pytest.importorskip("torch")
    run(program_of(page), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text()
    names = set(hcq.__all__)
    for cls in (hcq.Buffer, hcq.ComputeQueue, hcq.CopyQueue, hcq.Device, hcq.Graph, hcq.Kernel, hcq.Signal):
        names |= {name for name in dir(cls) if not name.startswith("_")}
    assert sorted(name for name in names if not re.search(rf"[`.]{name}\b", reference)) == []
