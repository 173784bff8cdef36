"""With a new release of torch, the failures here name what has moved."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hcq
from hcq.interop.torch import _private


@pytest.mark.parametrize("place", [*_private.NAMES.values(), *_private.PATCHED, *_private.PATCHED_TO_LOWER])
def test_torch_has_this_private_name(place):
    _private.find(place)  # which raises if it has not


@pytest.mark.parametrize("setting", _private.SETTINGS)
def test_inductor_has_this_setting(setting):
    _private.find(f"torch._inductor.config:{setting}")


def test_a_name_that_has_moved_is_named():
    with pytest.raises(hcq.CompileError, match=r"needs torch._inductor.graph.Gone, which torch 2\.\d+.* does not have"):
        _private.find("torch._inductor.graph:Gone")


def test_private_attributes_mean_what_they_did():
    tensor = torch.zeros(3)
    view = tensor[1:].add_(1)
    assert _private.version(tensor) == 1 and _private.base_of(view) is tensor
    assert _private.written_arguments(torch.ops.aten.add_.Tensor, (1, 2), {}) == [1]

    fake_mode = _private.new_fake_mode(lambda *_: None)
    length = _private.new_symbol(fake_mode, "length", 3, 0, 8)
    assert length > 2 and _private.guards(fake_mode) == [_private.expression(length) > 2]
    assert not _private.is_fixed(length) and int(length) == 3 and _private.is_fixed(length)


def test_no_other_module_names_a_private_part_of_torch():
    found = []
    for path in set(Path(_private.__file__).parent.rglob("*.py")) - {Path(_private.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                names = [ast.unparse(node)]
            elif isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in node.names]
            else:
                continue
            private = (name for name in names if any(p[:1] == "_" != p[1:2] for p in name.split(".")))
            found += [(path.name, name) for name in private if name.startswith("torch.") and ".ops." not in name]
    assert not found


def test_importing_hcq_imports_no_torch():
    subprocess.run([sys.executable, "-c", "import sys, hcq; assert 'torch' not in sys.modules"], check=True)
