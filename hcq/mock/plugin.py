"""The pytest plugin: the fixtures `gpu` and `gpus`. It does nothing until a test asks for one."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from hcq import Device, Devices

DEFAULT_SPECS = {
    "gpu": ("mock:gfx1100", "mock:sm_90"),
    "gpus": ("mock:gfx1100*2", "mock:sm_90*2", "mock:gfx1100,sm_90"),
}
_SPEC = pytest.StashKey[str]()
_FAILED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("hcq")
    group.addoption(
        "--hcq-devices",
        action="append",
        metavar="SPEC",
        help="what the fixtures gpu and gpus open, as in hcq.open: 'nv', 'mock:gfx1200*2'. Repeat it to run on several",
    )
    group.addoption("--hcq-seed", type=int, default=0, help="how the queues of mock GPUs interleave (default: 0)")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "mock: the test needs mock GPUs, and is skipped where hcq's fixtures are real ones"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Only hcq's fixtures lead to `hcq_spec`, so a project's own `gpu` is left alone."""
    if "hcq_spec" not in metafunc.fixturenames:
        return
    for marker in metafunc.definition.iter_markers("parametrize"):
        names = marker.args[0] if marker.args else marker.kwargs["argnames"]
        if "hcq_spec" in (names.replace(" ", "").split(",") if isinstance(names, str) else names):
            return
    defaults = DEFAULT_SPECS["gpus" if "gpus" in metafunc.fixturenames else "gpu"]
    metafunc.parametrize("hcq_spec", metafunc.config.getoption("hcq_devices") or defaults)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if _SPEC in item.stash and report.failed:
        item.stash[_FAILED] = True
        options = f"--hcq-devices '{item.stash[_SPEC]}' --hcq-seed {item.config.getoption('hcq_seed')}"
        report.sections.append(("hcq", f"To repeat this run: {options}"))
    return report


@pytest.fixture
def hcq_spec() -> str:
    """What `gpu` and `gpus` open. Parametrize it to choose a test's GPUs yourself."""
    return DEFAULT_SPECS["gpus"][-1]


@pytest.fixture
def hcq_devices(request: pytest.FixtureRequest, hcq_spec: str) -> Iterator[Devices]:
    """The `Devices` behind `gpu` and `gpus`, opened for this test alone."""
    import hcq
    from hcq.mock import Machine

    is_mock = "".join(hcq_spec.split()).lower().startswith("mock:")
    if not is_mock and request.node.get_closest_marker("mock"):
        pytest.skip("it needs mock GPUs")
    request.node.stash[_SPEC] = hcq_spec
    devices = hcq.open(Machine(hcq_spec, seed=request.config.getoption("hcq_seed")) if is_mock else hcq_spec)
    yield devices
    # As when an exception leaves a `with` block, the work of a failed test is not waited for.
    devices.__exit__(AssertionError if request.node.stash.get(_FAILED, False) else None, None, None)


@pytest.fixture
def gpu(hcq_devices: Devices) -> Device:
    """One GPU: a mock gfx1100 and then a mock sm_90, unless --hcq-devices says otherwise."""
    return hcq_devices[0]


@pytest.fixture
def gpus(hcq_devices: Devices) -> Devices:
    """At least two GPUs: mock pairs of each vendor and a mixed one, unless --hcq-devices says otherwise."""
    if len(hcq_devices) < 2:
        pytest.skip("it needs at least two GPUs")
    return hcq_devices
