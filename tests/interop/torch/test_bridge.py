import copy
import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import hcq
from hcq.interop.torch import Bridge, _private

on_amd = pytest.mark.parametrize("arch", ["gfx1100"])
on_nvidia = pytest.mark.parametrize("arch", ["sm_90"])


def call(bridge, graph, *tensors):
    return bridge.download(graph(*map(bridge.upload, tensors)))


class History(nn.Module):
    """Keeps rows, as a KV cache does."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))
        self.register_buffer("rows", torch.zeros(8, 4))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, new):
        self.rows.index_copy_(0, self.count + torch.arange(new.shape[0]), new * self.weight)
        self.count += new.shape[0]
        return self.rows.sum(0)


def test_a_small_network_equals_eager(check):
    network = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16))
    assert isinstance(check(network, torch.randn(3, 8), others=[(torch.randn(3, 8),)]), hcq.Graph)


@on_amd
def test_results_keep_their_values_and_their_containers(bridge):
    @dataclasses.dataclass
    class Pair:
        first: object
        rest: object

    def function(x):
        return {"pair": Pair(x + 1, [x, x.t(), None, "text", 3]), "largest": x.max(1)}

    x = torch.arange(6.0).view(2, 3)
    graph = bridge.capture(function, x)
    results = [graph(bridge.upload(x * factor)) for factor in (1, 2)]
    for factor, result in zip((1, 2), results, strict=True):
        assert_close(bridge.download(result["pair"].first), x * factor + 1)
        assert_close([*map(bridge.download, result["pair"].rest[:2])], [x * factor, x.t() * factor])
        assert result["pair"].rest[2:] == [None, "text", 3]
        assert bridge.download(result["largest"].indices).tolist() == [2, 2]


def test_strided_broadcast_empty_and_scalar_tensors(check):
    table = torch.randn(6, 5)
    strided, broadcast, scale = table[1::2, 1:].t(), torch.randn(3).expand(4, 3), torch.tensor(1.5)

    def function(x, empty, number):
        return x * strided + broadcast * scale, empty + 1, empty.sum(0), number * table[2, 3], torch.cat([empty, x])

    check(function, torch.randn(3, 4).t(), torch.empty(0, 3), torch.tensor(2.0))


def test_integers_and_bools(check):
    def function(small, large, flags):
        return small * small, large // 7 + (large << 3), flags ^ (large > 0), flags.sum(), small.to(torch.bfloat16)

    small = torch.tensor([-128, -3, 0, 100], dtype=torch.int8)
    check(function, small, torch.tensor([-(2**40), -15, 1, 2**59]), torch.tensor([True, False, True, False]))


def test_changes_in_place_reach_the_callers_buffers(check):
    def function(x, y):
        x[1:].mul_(2)
        y.t()[0] += x.sum()
        return x

    check(function, torch.randn(4), torch.randn(2, 3))


@on_amd
def test_inputs_are_read_before_any_is_written(check):
    def function(x, y, square):
        before = x.clone()
        x.copy_(y)
        y.copy_(before)
        square.copy_(square.t().clone())
        return before, before[1:]

    check(function, torch.randn(4), torch.randn(4), torch.randn(40, 40))


@on_nvidia
def test_an_argument_that_is_written_must_not_overlap_another(bridge):
    graph = bridge.capture(lambda x, y: x.add_(y.flip(0)), torch.ones(4), torch.ones(4))
    both = bridge.upload(torch.arange(9.0))
    with pytest.raises(hcq.UsageError, match="x is written, so it must not overlap y"):
        graph(both[:4], both[2:6])
    graph(both[1:5], both[5:])  # and views need no alignment
    assert bridge.download(both).tolist() == [0, 9, 9, 9, 9, 5, 6, 7, 8]


@on_amd
def test_tied_parameters_are_uploaded_once_for_all_graphs(bridge):
    embedding, head = nn.Embedding(512, 1024), nn.Linear(1024, 512, bias=False)
    head.weight = embedding.weight
    first_row = embedding.weight.detach()[0]
    look_up = bridge.capture(embedding, torch.tensor([1]))
    address = bridge.buffer(embedding.weight).address
    total = bridge.capture(lambda: head.weight[1] + first_row)
    assert bridge.buffer(head.weight).address == bridge.buffer(first_row).address == address

    hcq.fill(bridge.buffer(head.weight), 2.0)
    assert call(bridge, look_up, torch.tensor([7])).eq(2).all() and call(bridge, total).eq(4).all()
    assert bridge.download(bridge.buffer(head.weight[::2, 1:3])).tolist() == [[2, 2]] * 256


def test_state_stays_on_the_gpu_and_is_shared(bridge):
    module = History()
    eager, before = copy.deepcopy(module), copy.deepcopy(module.state_dict())
    prefill = bridge.capture(module, torch.ones(3, 4), dynamic_shapes=({0: Dim("rows", max=5)},))
    first = torch.randn(4, 4)
    assert_close(call(bridge, prefill, first), eager(first))
    decode = bridge.capture(module, torch.ones(1, 4))
    for row in torch.randn(2, 1, 4):
        assert_close(call(bridge, decode, row), eager(row))

    assert_close(bridge.download(bridge.buffer(module.rows)), eager.rows)
    assert_close(module.state_dict(), before)
    assert module.rows.grad_fn is None and _private.version(module.rows) == 0


@on_nvidia
def test_state_that_is_assigned_is_kept_too(bridge):
    class Fibonacci(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.next = torch.tensor(0), torch.tensor(1)

        def forward(self):
            self.last, self.next = self.next, self.last + self.next
            self.for_debugging = self.last * 2
            return self.last

    module = Fibonacci()
    graph = bridge.capture(module)
    assert [call(bridge, graph).item() for _ in range(6)] == [1, 1, 2, 3, 5, 8]
    assert module.next.item() == 1 and not hasattr(module, "for_debugging")


@on_amd
def test_state_that_a_replay_would_lose_is_refused(bridge):
    class Growing(nn.Module):
        def __init__(self, seen):
            super().__init__()
            self.seen = seen

        def forward(self, x):
            self.seen = x + 0 if self.seen is None else torch.cat([self.seen, x])
            return self.seen.sum()

    for start in (None, torch.zeros(2)):
        module = Growing(start)
        with pytest.raises(hcq.UsageError, match=r"its last call made and kept \(seen\)"):
            bridge.capture(module, torch.ones(2))
        assert module.seen is start

    step = 0

    def counting(x):
        nonlocal step
        step += 1
        return x * step

    with pytest.raises(hcq.UsageError, match="changes step, and its next call does other work"):
        bridge.capture(counting, torch.ones(2))
    assert step == 0


CALLS = 0


@on_amd
def test_a_counter_is_noticed_in_any_method_and_on_the_class(bridge, caplog):
    class Scaler:
        calls = 0

        def __call__(self, x):
            return x * self.count_globally()

        def count_globally(self):
            global CALLS
            CALLS += 1
            return CALLS

        def count(self, x):
            self.calls += 1
            return x + 1

    with pytest.raises(hcq.UsageError, match="changes CALLS, and its next call does other work"):
        bridge.capture(Scaler(), torch.ones(2))
    assert CALLS == 0
    bridge.capture(Scaler().count, torch.ones(2))
    assert "changes calls, which replays of its graph will not do" in caplog.text


@on_amd
def test_a_step_by_hand_may_go_through_data(bridge):
    weight = nn.Parameter(torch.ones(2, 2))

    def step():
        weight.data -= 0.25

    def turn():
        weight.data = weight.data.t()

    graph = bridge.capture(step)
    graph(), graph()
    assert bridge.download(bridge.buffer(weight)).eq(0.5).all() and weight.eq(1).all()
    with pytest.raises(hcq.UsageError, match="assigns to the `data` of weight"):
        bridge.capture(turn)


@on_amd
def test_autocast_may_surround_a_capture(check):
    with torch.autocast("cpu", torch.bfloat16):
        check(nn.Linear(4, 2), torch.randn(3, 4), atol=0.02, rtol=0.02)
        assert torch.is_autocast_cache_enabled()


@on_amd
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_fused_optimizer_is_refused_by_name(bridge, kind):
    (weight := nn.Parameter(torch.ones(2))).sum().backward()
    (optimizer := kind([weight], fused=True)).step()
    with pytest.raises(hcq.UsageError, match="without fused=True"):
        bridge.capture(lambda: optimizer.step())


def test_a_training_step_is_one_graph(bridge):
    def make(network):
        optimizer = torch.optim.Adam(network.parameters(), lr=0.05)

        def step(x, labels):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(network(x), labels)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    network = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    eager = copy.deepcopy(network)
    step, eager_step = make(network), make(eager)
    batches = [(torch.randn(6, 8), torch.randint(3, (6,))) for _ in range(5)]
    with pytest.raises(hcq.UsageError, match="an optimizer after its first step"):
        bridge.capture(step, *batches[0])

    assert step(*batches[0]) == eager_step(*batches[0])
    graph = bridge.capture(step, *batches[0])
    assert_close([p.grad for p in network.parameters()], [p.grad for p in eager.parameters()])
    for batch in batches[1:]:
        assert_close(call(bridge, graph, *batch), eager_step(*batch))
    assert_close([bridge.download(bridge.buffer(each)) for each in network.parameters()], [*eager.parameters()])


def test_one_graph_serves_every_length(check):
    def function(pair, scale):
        x, y = pair
        return (x.softmax(-1) + y[:, None] * scale)[:2], x.mean(0), x.reshape(-1).flip(0), x.shape[1] * 2

    rows, columns = Dim("rows", max=9), Dim("columns", max=40)
    shapes = (1, 1), (9, 40), (1, 7), (4, 1)
    others = [([torch.randn(shape), torch.randn(shape[0])], torch.randn(1)) for shape in shapes]
    check(function, *others[2], others=others, dynamic_shapes={"pair": [(rows, columns), {0: rows}]})


@on_nvidia
def test_lengths_outside_the_declared_ones_are_refused(bridge):
    half = Dim("half", min=2, max=4)
    graph = bridge.capture(
        lambda x, y: x.view(-1, 2).sum(1) + y, torch.ones(6), torch.ones(3), dynamic_shapes=({0: 2 * half}, {0: half})
    )
    assert call(bridge, graph, torch.ones(8), torch.ones(4)).tolist() == [3] * 4
    for lengths, problem in [
        ((10, 5), "axis 0 of x is 10"),
        ((2, 1), "axis 0 of x is 2, but must be from 4 to 8"),
        ((7, 3), r"is not 2 \* n"),
        ((6, 4), "axis 0 of y, which follows from half, is 4"),
    ]:
        with pytest.raises(hcq.UsageError, match=problem):
            call(bridge, graph, *map(torch.ones, lengths))


def test_a_function_that_branches_on_a_length_keeps_each_branch(check):
    def function(x):
        if x.shape[0] == 1:
            return -x
        return x[3:] * 2 if x.shape[0] > 4 else x + 1

    others = [(torch.randn(length),) for length in range(1, 9)]
    check(function, torch.randn(3), others=others, dynamic_shapes=({0: Dim("n", max=8)},))


@on_amd
@pytest.mark.parametrize("function", [lambda x: x[1] + 1, lambda x: x[-2] + 1, lambda x: x.squeeze() + 1])
def test_a_length_that_the_trace_does_not_hold_for_is_refused(bridge, function):
    graph = bridge.capture(function, torch.ones(3, 2), dynamic_shapes=({0: Dim("n", max=4)},))
    x = torch.randn(2, 2)
    assert_close(call(bridge, graph, x), function(x))
    with pytest.raises(hcq.UsageError, match="this graph serves only those with"):
        call(bridge, graph, torch.ones(1, 2))


@on_amd
def test_other_arguments_are_built_in(bridge):
    def function(inputs, power, negate):
        return inputs["x"] ** power * inputs["factor"] * (-1 if negate else 1)

    x = torch.tensor([2.0])
    graph, buffer = bridge.capture(function, {"x": x, "factor": 5}, 2, True), bridge.upload(x)
    assert graph({"x": buffer, "factor": 5}, power=2, negate=True).numpy() == -20
    for factor, power, negate in [(4, 2, True), (5, 3, True), (5, 2, False)]:
        with pytest.raises(hcq.UsageError):
            graph({"x": buffer, "factor": factor}, power, negate)


WEIGHT = torch.ones(3)


@on_amd
@pytest.mark.parametrize(
    ("function", "dynamic_shapes", "problem"),
    [
        (lambda x: x if x.sum() > 0 else -x, None, "reads a tensor's value"),
        (lambda x: x * WEIGHT[0].item(), None, "reads a tensor's value"),
        (lambda x: x * WEIGHT.tolist()[0], None, r"reads the values of WEIGHT with tolist\(\)"),
        (lambda x: x.nonzero(), None, "aten.nonzero.default gives depends on values"),
        (lambda x: torch.linalg.inv(x.diag()), None, "no GPU kernel for aten.linalg_inv_ex"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), None, "no GPU kernel for cond"),
        (lambda x: x.unsqueeze_(0), None, "changes the shape or the strides of x"),
        (lambda x, y: x, None, "examples do not fit"),
        (lambda x: x + 1, ({0: Dim("n")},), "axis 0 of x needs a bound"),
        (lambda x: x + 1, ({0: Dim("n", max=2)},), "is 3, but must be from 0 to 2"),
        (lambda x: x + 1, ({1: Dim("n", max=8)},), "names axis 1 of x"),
        (lambda x: x + 1, {"y": None}, "an entry for each of the arguments x"),
        (lambda x: x + WEIGHT, ({0: Dim("n", max=8)},), "needs the value of n"),
        (lambda x: sum(x[index] for index in range(len(x))), ({0: Dim("n", max=8)},), "needs the value of n"),
    ],
)
def test_what_a_graph_cannot_do_is_refused_at_the_capture(bridge, function, dynamic_shapes, problem):
    with pytest.raises(hcq.UsageError, match=problem):
        bridge.capture(function, torch.ones(3), dynamic_shapes=dynamic_shapes)


@on_amd
def test_uploads_and_downloads_keep_every_type(bridge):
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float64, torch.complex64, torch.bool, torch.uint16):
        table = torch.arange(12.0).view(3, 4).to(dtype)
        for tensor in (table, table.t(), table[1, 2], table[:0], table[1].expand(2, 4), table.conj()):
            back = bridge.download(bridge.upload(tensor))
            assert (back.dtype, back.shape, back.tolist()) == (dtype, tensor.shape, tensor.tolist())
    assert bridge.upload(nn.Parameter(torch.ones(2))).numpy().tolist() == [1, 1]

    for wrong in (np.ones(3), torch.ones(3, device="meta"), torch.ones(3).to_sparse()):
        for method in (bridge.upload, bridge.download, bridge.buffer, lambda each: bridge.capture(torch.neg, each)):
            with pytest.raises(hcq.UsageError):
                method(wrong)
    with pytest.raises(hcq.UsageError, match="no function that this bridge has captured uses this tensor"):
        bridge.buffer(torch.ones(3))
    with pytest.raises(hcq.UsageError, match=r"upload it with bridge.upload\(\)"):
        bridge.capture(torch.neg, WEIGHT)(WEIGHT)
    with pytest.raises(hcq.UsageError, match="Bridge takes the devices"):
        Bridge("mock:sm_90")


@on_amd
def test_what_was_lowered_is_cached_for_the_same_work_only(bridge, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    lowered, generate = [], _private.generate_code
    monkeypatch.setattr(_private, "generate_code", lambda *args: lowered.append(args) or generate(*args))
    x = torch.ones(2)
    for factor, table, count in [(2, [1, 2], 1), (2, [3, 4], 1), (3, [3, 4], 2)]:
        graph = bridge.capture(lambda x: x * factor + torch.tensor(table), x)  # noqa: B023
        assert call(bridge, graph, x).tolist() == [factor + each for each in table] and len(lowered) == count


LOADER = """
import sys
sys.modules.update(dict.fromkeys(["torch", "triton", "ziglang", "nvidia"]))
import numpy as np, hcq
with hcq.open(sys.argv[2]) as (gpu,):
    graph = hcq.load(sys.argv[1], gpu)
    print([graph(gpu.array(np.ones((rows, 4), np.float32))).numpy()[0].item() for rows in (2, 1, 3)])
"""


def test_a_saved_graph_needs_neither_torch_nor_a_compiler(bridge, arch, tmp_path):
    module = History()
    nn.init.constant_(module.weight, 2)
    bridge.capture(module, torch.ones(3, 4), dynamic_shapes=({0: Dim("rows", max=5)},)).save(tmp_path / "model.hcq")
    command = [sys.executable, "-c", LOADER, tmp_path / "model.hcq", f"mock:{arch}"]
    environment = {"PYTHONPATH": hcq.__path__[0] + "/..", "HOME": str(tmp_path)}
    assert subprocess.check_output(command, text=True, env=environment) == "[4.0, 6.0, 12.0]\n"
