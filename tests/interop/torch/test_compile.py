"""torch.compile(backend="hcq")"""

import copy
import gc
import os
import subprocess
import sys
import tomllib
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hcq
from hcq.interop.torch import _backend, _backend_program, _checksum

amd, nvidia = (pytest.mark.parametrize("arch", [arch]) for arch in ("gfx1100", "sm_90"))


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield
    torch.compiler.reset()


@pytest.fixture
def gpus(arch):
    with hcq.open(f"mock:{arch}") as opened:
        yield opened


@pytest.fixture
def compiled(gpus):
    return lambda function, **keywords: torch.compile(function, backend="hcq", options={"devices": gpus}, **keywords)


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each lowering, capture and upload."""
    seen = {}

    def spy(owner, name):
        original, seen[name] = getattr(owner, name), []
        monkeypatch.setattr(owner, name, lambda *args: seen[name].append(args) or original(*args))

    spy(_backend_program, "lower")
    spy(_backend_program, "capture_program")
    spy(hcq.Buffer, "write")
    return seen


def sharing(tensors):
    storages = [each.untyped_storage() for each in tensors]
    return [[one is other for one in storages] for other in storages]


@amd
def test_results_have_the_strides_and_aliases_of_eager(compiled):
    def function(turned, gaps, windows, spread, empty, scalar, first, second):
        made = turned * 2
        views = made[1:], made.t(), made.view(torch.int32), made.split(2)[1], turned[1], (scalar + 1).expand(2, 3)
        sums = gaps + windows, spread * scalar, empty + 1, empty.sum(), first > second - 1
        absolute = gaps.as_strided((3,), (2,), 1)
        return made, *views, *sums, first, gaps[1], absolute, absolute + 1, torch.tensor([1, 2])

    fast = compiled(function, fullgraph=True)
    for start in (0, 3):
        line, twice = torch.randn(40), torch.arange(3)
        others = line[start : start + 24].view(4, 6)[:, ::2], line[:6].unfold(0, 3, 1), line[:3].expand(5, 3)
        args = torch.randn(3, 4).t(), *others, torch.empty(0, 3), torch.tensor(2.0), twice, twice
        got, wanted = fast(*args), function(*args)
        assert_close(got, wanted, check_stride=True)
        assert sharing([*got, *args]) == sharing([*wanted, *args])
    got[0].resize_(100), line.resize_(100)


@nvidia
def test_writes_reach_inputs_however_those_overlap(compiled):
    def function(written, read):
        written.mul_(2)
        return written + read

    fast = compiled(function, dynamic=False)
    for first, second in [(0, 10), (2, 0), (0, 4), (12, 1)]:
        ours, theirs = torch.arange(20.0), torch.arange(20.0)
        got = fast(ours[first:][:8:2], ours[second:][:8:2])
        assert_close((got, ours), (function(theirs[first:][:8:2], theirs[second:][:8:2]), theirs))
    shared = np.ones(8, np.float32)
    with pytest.raises(hcq.UsageError, match="shares memory with another, but is no view of it"):
        fast(torch.from_numpy(shared)[::2], torch.from_numpy(shared)[::2])


@amd
def test_lengths_and_numbers_change_without_lowering_again(compiled, calls):
    def function(x, count, factor):
        return torch.cat([x, x]).sum(0) * factor + count, x[1:] / (x.shape[0] / 2), x.shape[0] * count

    fast = compiled(function, dynamic=True)
    for rows, count, factor in [(5, 5, 0.5), (6, 7, 1.5), (8, 6, -2.25), (7, 8, 1e-3), (300, 2**40, 3.0)]:
        x = torch.randn(rows, 3)
        assert_close(fast(x, count, factor), function(x, count, factor))
    assert (len(calls["lower"]), len(calls["capture_program"])) == (1, 2)
    for count in (-3, -4, 0):
        assert_close(fast(x, count, 2.0), function(x, count, 2.0))
    assert len(calls["lower"]) == 3


@nvidia
def test_lengths_that_a_graph_cannot_compute(compiled, calls, caplog):
    for function, lowerings in [(lambda x: x[: int(len(x) * 0.7)] + 1, 1), (lambda x: x[: len(x) & 6] + 1, 3)]:
        calls["lower"].clear()
        for x in (torch.randn(11), torch.randn(12)):
            assert_close(compiled(function, dynamic=True)(x), function(x))
        assert len(calls["lower"]) == lowerings
    assert caplog.text.count("lowered anew for each shape") == 1


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(2, 5, 3))
        self.total = torch.zeros(3)

    def forward(self, key, position):
        self.keys[:, position] = key
        self.keys[1, position - 1, position % 3] = 7
        self.total = self.total + key
        return self.keys.sum(1), self.keys[0]


@amd
def test_state_is_right_on_the_cpu_after_each_call(compiled):
    ours, theirs = Cache(), Cache()
    for position in torch.tensor([1, 3, -1]):
        key = torch.randn(3)
        got = compiled(ours)(key, position)
        assert_close((got, ours.keys, ours.total), (theirs(key, position), theirs.keys, theirs.total))
        assert got[1].data_ptr() == ours.keys.data_ptr()


@nvidia
def test_random_numbers_follow_the_seed(compiled):
    fast, drawn = compiled(lambda: torch.rand(8)), []
    for _ in range(2):
        torch.manual_seed(1)
        drawn += [fast(), fast()]
    assert drawn[0].equal(drawn[2]) and drawn[1].equal(drawn[3]) and not drawn[0].equal(drawn[1])


@nvidia
def test_a_bound_that_exceeds_memory_gives_way_to_the_length(compiled):
    fast = compiled(lambda start, stop: torch.arange(start, stop) * 2, dynamic=True)
    assert fast(2**40 + 5, 2**40 + 7).tolist() == [2**41 + 10, 2**41 + 12]


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 1)

    def forward(self, x):
        hidden = self.norm(self.first(x))
        return self.last(hidden.relu_()) if x[0, 0] > 0 else hidden


@nvidia
def test_training_across_a_graph_break(compiled):
    ours = Broken()
    theirs = copy.deepcopy(ours)
    models = compiled(ours), theirs
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in models]
    for _ in range(3):
        x, seen = torch.rand(5, 4), []
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            loss = model(given := x.clone().requires_grad_()).square().mean()
            loss.backward(retain_graph=True)
            loss.backward()
            optimizer.step()
            seen.append((loss, given.grad))
        assert_close(*seen, atol=1e-4, rtol=1e-4)
        assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-4)
    loss = models[0](x).sum()
    optimizers[0].step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@amd
def test_backward_with_changing_lengths(compiled, calls):
    def function(x, y):
        return (x[1:] * y).sin().flatten(), x.t()

    fast = compiled(function, dynamic=True)
    for rows, columns in [(4, 3), (9, 5)]:
        args = torch.randn(rows, columns, requires_grad=True), torch.randn(columns, requires_grad=True)
        results = fast(*args), function(*args)
        assert_close(*(torch.autograd.grad(flat.sum() + turned[0].sum(), args) for flat, turned in results))
    assert len(calls["lower"]) == 2


class Scale(nn.Module):
    def __init__(self, length=5000):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(length))
        self.register_buffer("shift", torch.randn(length))

    def forward(self, x):
        return x * self.weight + self.shift


@amd
@torch.no_grad()
def test_weights_stay_until_they_change(compiled, calls):
    model, other, x = Scale(), Scale(), torch.tensor(3.0)
    fast, array = compiled(model), model.weight.detach().numpy()

    def uploads():
        calls["write"].clear()
        assert_close(fast(x), model(x))
        return sum(buffer.size > 1 for buffer, _ in calls["write"])

    assert (uploads(), uploads()) == (2, 0)
    changes = [
        (lambda: model.weight.mul_(2), 1),
        (lambda: model.weight.data.neg_(), 1),
        (lambda: array.put([0, 2], array[[2, 0]]), 1),
        (lambda: array.put(-1, 7), 1),
        (lambda: model.shift.data.add_(1), 1),
        (lambda: model.load_state_dict(Scale().state_dict()), 2),
        (lambda: setattr(model.weight, "data", torch.randn(5000)), 1),
        (lambda: setattr(model, "weight", nn.Parameter(torch.randn(5000))), 1),
        (lambda: assert_close(compiled(other)(x), other(x)), 0),
    ]
    for change, count in changes:
        change()
        assert (uploads(), uploads()) == (count, 0)
    assert len(calls["lower"]) == 1
    twin = copy.deepcopy(fast)
    assert_close(twin(x), model(x))


def test_the_checksum_sees_every_bit_and_every_pair_of_signs():
    numbers = np.random.default_rng(0).random(2500)
    content = numbers.view(np.uint8)
    sums = {_checksum.checksum(content)}
    for bit in (bits := range(0, content.size * 8, 97)):
        content[bit // 8] ^= 1 << bit % 8
        sums.add(_checksum.checksum(content))
    for start in (starts := range(0, numbers.size, 50)):
        numbers[start : start + 2] *= -1
        sums.add(_checksum.checksum(content))
    assert len(sums) == 1 + len(bits) + len(starts)


@nvidia
@torch.inference_mode()
def test_a_dropped_model_gives_its_memory_back(compiled, gpus):
    held = []
    for _ in range(3):
        model = nn.Embedding(1 << 18, 16)
        assert_close(compiled(model)(torch.tensor([5])), model.weight[5:6])
        held.append(gpus[0].memory_info().held)
        graphs = [weakref.ref(each) for each in gc.get_objects() if type(each) is hcq.Graph]
        del model
        gc.collect()
        assert any(each() is None for each in graphs)
        gpus.synchronize()
    assert held[0] == held[-1] >= 16 << 20


def test_other_devices_are_never_served_by_an_old_entry(monkeypatch, calls):
    def function(x):
        return x + 1

    def used(**keywords):
        assert torch.compile(function, backend="hcq", **keywords)(torch.ones(2)).tolist() == [2, 2]
        return calls["write"][-1][0].device

    with hcq.open("mock:sm_90") as first, hcq.open("mock:sm_90") as second:
        options = {"devices": first}
        assert used(options=options) is first[0]
        assert used(options={"devices": second[0]}) is second[0]
        options["devices"] = second
        assert used(options=options) is second[0]
    with pytest.raises(hcq.UsageError, match="closed"):
        used(options=options)

    monkeypatch.setattr(_backend, "_opened", {})
    monkeypatch.setenv("HCQ_DEVICES", "mock:sm_90")
    device = used()
    assert used(dynamic=False) is device
    device._devices.close()
    reopened = used()
    assert reopened is not device
    reopened._devices.close()


@torch.library.custom_op("hcq_tests::on_the_host", mutates_args=["x"])
def on_the_host(x: torch.Tensor) -> None:
    x.numpy()[:] = 0


@amd
def test_what_cannot_run_is_named(compiled, gpus, monkeypatch):
    x = torch.eye(3)
    for function, problem in [
        (lambda x: torch.linalg.matrix_exp(x), "no GPU kernel for aten.linalg_matrix_exp"),
        (lambda x: on_the_host(x), "no GPU kernel for hcq_tests.on_the_host"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "no GPU kernel for cond"),
        (lambda x: x.nonzero(), "depends on a tensor's values"),
    ]:
        with pytest.raises(hcq.UsageError, match=problem):
            compiled(function, fullgraph=True)(x)
    with pytest.raises(hcq.UsageError, match=r"cannot trace aten\._local_scalar_dense"):
        compiled(lambda x, row, columns: x.__setitem__((row, columns), 1))(x, torch.tensor(1), torch.tensor([0, 2]))
    for keywords, problem in [
        ({"options": {"device": gpus}}, "no option 'device'"),
        ({"options": {"devices": "mock:sm_90"}}, "takes what hcq.open returns"),
        ({"mode": "reduce-overhead"}, "no mode 'reduce-overhead'"),
    ]:
        with pytest.raises(hcq.UsageError, match=problem):
            torch.compile(lambda x: x + 1, backend="hcq", **keywords)(x)
    monkeypatch.delenv("HCQ_DEVICES", raising=False)
    monkeypatch.setattr("hcq.api.open.survey", lambda *_, **__: ([], []))
    with pytest.raises(hcq.DriverError, match="no usable GPU"):
        torch.compile(lambda x: x + 1, backend="hcq")(x)


def test_an_import_stands_in_for_old_metadata(monkeypatch):
    monkeypatch.setattr("importlib.metadata.entry_points", lambda **_: ())
    for table in ("_BACKENDS", "_COMPILER_FNS"):
        monkeypatch.setattr(f"torch._dynamo.backends.registry.{table}", {})
    _backend.register()
    assert torch._dynamo.lookup_backend("hcq") is _backend.compile_graph


def test_the_entry_point_needs_no_import(tmp_path):
    root = Path(hcq.__file__).parent.parent
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    (metadata := tmp_path / "hcq-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: hcq\nVersion: 0\n")
    place = project["entry-points"]["torch_dynamo_backends"]["hcq"]
    (metadata / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nhcq = {place}\n")
    script = "import torch; print(torch.compile(lambda x: x[1:], backend='hcq')(torch.arange(3)).tolist())"
    paths = os.pathsep.join([str(tmp_path), str(root), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "HCQ_DEVICES": "mock:sm_90"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "[1, 2]\n"
