import pytest

import hcq


@pytest.fixture(scope="module")
def _shared():
    with hcq.open("mock:gfx1100") as gpus:
        yield gpus[0]


@pytest.fixture
def any_gpu(_shared):
    """For what does not depend on the vendor. Tests share it, since opening costs more than most of them."""
    yield _shared
    _shared.synchronize()


@pytest.fixture
def through_python(monkeypatch):
    """One entry for each replay that the native core has left to Python."""
    calls, call = [], hcq.Graph._call
    monkeypatch.setattr(hcq.Graph, "_call", lambda graph, *rest: calls.append(repr(graph)) or call(graph, *rest))
    return calls
