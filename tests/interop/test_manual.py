import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "interop.md"
EXAMPLES = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(EXAMPLES)))
def test_example_runs_as_it_stands(index, tmp_path):
    for library in re.findall(r"hcq\.interop\.(\w+)", EXAMPLES[index]):
        pytest.importorskip(library)
    (tmp_path / "example.py").write_text(EXAMPLES[index])
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True, timeout=120)
