"""Functions that use torch.distributed, as one graph over GPUs of both vendors."""

import functools
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.export import Dim
from torch.testing import assert_close

import hcq
from hcq.interop.torch import Bridge, _private

Op = dist.ReduceOp


@pytest.fixture
def gpus():
    with hcq.open("mock:gfx1100*2,sm_90") as gpus:
        yield gpus


@pytest.fixture
def bridge(gpus):
    return Bridge(gpus)


@pytest.fixture
def lowered(monkeypatch, tmp_path):
    """Grows each time that Inductor runs."""
    calls, generate = [], _private.generate_code
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(_private, "generate_code", lambda *args: calls.append(args) or generate(*args))
    return calls


def download(bridge, buffers):
    return [bridge.download(buffer) for buffer in buffers]


def summed(x, op=Op.SUM, **options):
    dist.all_reduce(x := x.clone(), op, **options)
    return x


def test_every_collective(bridge, gpus):
    def exchange(x):
        size, world = dist.get_world_size(), dist.group.WORLD
        out = {op.name: summed(x, op) for op in (Op.SUM, Op.AVG, Op.MAX, Op.MIN, Op.PRODUCT)}
        out |= {name: torch.empty(shape) for name, shape in shapes.items()}
        dist.all_gather_single(out["gathered"], x)
        dist.reduce_scatter_single(out["scattered"], x, Op.MAX)
        dist.reduce_scatter(out["from_list"], [*x.chunk(size)])
        dist.all_to_all_single(out["swapped"], x, async_op=True).wait()
        dist.all_gather(parts := [torch.empty(6) for _ in range(size)], x[:, 1])
        dist.barrier()
        out |= {"second": parts[1], "any": summed(x > 1), "one": summed(x[0, 0]), "none": summed(x[:0])}
        out["columns"] = functional.all_gather_single(functional.all_reduce(x.t(), "avg", world), 1, world)
        out["count"] = summed(torch.tensor(2))
        dist.broadcast(x[1:], 2)
        return out

    shapes = {"gathered": (3, 6, 2), "scattered": (2, 2), "from_list": (2, 2), "swapped": (6, 2)}
    xs = torch.randn(3, 6, 2)
    buffers = bridge.upload([*xs])
    got = bridge.capture(exchange, xs[0])(buffers)
    for rank, gpu in enumerate(gpus):
        own = slice(2 * rank, 2 * rank + 2)
        expected = {"SUM": xs.sum(0), "AVG": xs.mean(0), "MAX": xs.amax(0), "MIN": xs.amin(0), "PRODUCT": xs.prod(0)}
        expected |= {"gathered": xs, "scattered": xs.amax(0)[own], "from_list": xs.sum(0)[own]}
        expected |= {"swapped": xs[:, own].reshape(6, 2), "second": xs[1, :, 1], "any": (xs > 1).any(0)}
        expected |= {"one": xs.sum(0)[0, 0], "none": xs[0, :0], "columns": xs.mean(0).t().repeat(1, 3)}
        expected["count"] = torch.tensor(6)
        assert_close({name: bridge.download(each[rank]) for name, each in got.items()}, expected)
        assert_close(bridge.download(buffers[rank]), torch.cat([xs[rank, :1], xs[2, 1:]]))
        assert got["SUM"][rank].device is gpu
    assert not dist.is_initialized()


def test_tensor_parallel_layers_upload_only_shards_and_are_lowered_once(bridge, gpus, lowered, tmp_path):
    up, down, bias = torch.randn(12, 5), torch.randn(5, 12), torch.randn(5)

    @torch.inference_mode()
    def layers(x):
        rank, size = dist.get_rank(), dist.get_world_size()
        hidden = (x @ up.chunk(size)[rank].t()).relu()
        return summed(hidden @ down[:, 4 * rank : 4 * rank + 4].t()) + bias, x.shape[0]

    graph = bridge.capture(layers, torch.randn(4, 5), dynamic_shapes=({0: Dim("batch", min=2, max=8)},))
    assert len(lowered) == 1
    assert_close(download(bridge, bridge.buffer(up)), [*up.chunk(3)])
    assert_close(download(bridge, bridge.buffer(down)), [*down.chunk(3, 1)])
    assert_close(download(bridge, bridge.buffer(bias)), [bias] * 3)
    assert bridge.buffer(up[4:8]).device is gpus[1]
    graph.save(tmp_path / "layers.hcq")
    for batch, run in ((2, graph), (8, graph), (5, hcq.load(tmp_path / "layers.hcq", gpus))):
        x = torch.randn(batch, 5)
        ys, rows = run(bridge.upload([x] * 3))
        assert_close((download(bridge, ys), rows), ([(x @ up.t()).relu() @ down.t() + bias] * 3, batch))
    with pytest.raises(hcq.UsageError, match=r"axis 0 of x\[2\]"):
        graph(bridge.upload([x, x, x[:3]]))

    down.mul_(2)
    bridge.capture(layers, torch.randn(4, 5), dynamic_shapes=({0: Dim("batch", min=2, max=8)},))
    assert_close(bridge.download(graph(bridge.upload([x] * 3))[0][2]), (x @ up.t()).relu() @ down.t() + bias)
    with pytest.raises(hcq.UsageError, match="reads a shard"):
        bridge.capture(lambda: up.zero_())


def test_a_list_of_functions_keeps_the_order_of_collectives_and_those_that_a_rank_ignores(bridge, gpus):
    totals = [torch.zeros(4) for _ in gpus]

    def step(rank, x):
        first, second = summed(x), summed(2 * x, Op.MAX)
        totals[rank] += (second, first, x)[rank]
        return x[: rank + 1]

    xs = torch.randn(3, 4)
    graph = bridge.capture([functools.partial(step, rank) for rank in range(3)], xs[0])
    for _ in range(2):
        assert_close(download(bridge, graph(bridge.upload([*xs]))), [xs[0, :1], xs[1, :2], xs[2, :3]])
    buffers = [bridge.buffer(total) for total in totals]
    assert [each.device for each in buffers] == [*gpus]
    assert_close(download(bridge, buffers), [4 * xs.amax(0), 2 * xs.sum(0), 2 * xs[2]])


def test_gradients_are_averaged_and_the_replicas_stay_equal(bridge):
    weight = torch.randn(4, requires_grad=True)

    def step(x):
        weight.grad = None
        summed(weight * x).square().sum().backward()  # autograd sees no collective there
        dist.all_reduce(weight.grad, Op.AVG)
        weight.data.sub_(weight.grad, alpha=0.1)
        weight.grad = None

    xs = torch.randn(3, 4)
    bridge.capture(step, xs[0])(bridge.upload([*xs]))
    expected = weight - 0.1 * 2 * weight * xs.sum(0) * xs.mean(0)
    assert_close(download(bridge, bridge.buffer(weight)), [expected.detach()] * 3)


def test_a_collective_that_only_one_length_reaches(bridge):
    graph = bridge.capture(
        lambda x: summed(x) if x.shape[0] == 1 else -x, torch.randn(3), dynamic_shapes=({0: Dim("n", max=4)},)
    )
    for xs in (torch.randn(3, 1), torch.randn(3, 4)):
        expected = [xs.sum(0)] * 3 if xs.shape[1] == 1 else [*-xs]
        assert_close(download(bridge, graph(bridge.upload([*xs]))), expected)


def test_when_a_graph_has_lists(bridge, gpus, caplog):
    x = torch.randn(4)
    with caplog.at_level("INFO", "torch.fx.experimental.symbolic_shapes"):  # whose records have the rank
        graph = bridge.capture(lambda x: -x if x.shape[0] < 9 else x, x, dynamic_shapes=({0: Dim("n", min=2, max=4)},))
    assert graph(bridge.upload(x)).device is gpus[0]
    alone = Bridge(gpus[2])
    assert_close(download(alone, alone.capture([summed], x)(alone.upload([x]))), [x])
    assert alone.capture(lambda: dist.is_initialized())() is False
    with pytest.raises(hcq.UsageError, match="one for each of 3 GPUs, not 2"):
        bridge.capture([summed, summed], x)
    with pytest.raises(hcq.UsageError, match="each of 3 GPUs, not 2"):
        bridge.upload([x, x])


REFUSED = {
    r"collective 0: rank 0 has all_reduce \(sum\).*rank 1 no more": lambda x: x if dist.get_rank() else summed(x),
    r"\(sum\) of 6 .*rank 1 all_reduce \(max\)": lambda x: summed(x, Op.MAX if dist.get_rank() else Op.SUM),
    "6 elements.*rank 1 .* 3 elements": lambda x: summed(x[:3] if dist.get_rank() else x),
    "ranks 0 and 1 disagree on the result": lambda x: dist.get_rank(),
    "reduce with bor": lambda x: summed(x.int(), Op.BOR),
    "equal parts": lambda x: dist.all_to_all_single(x.clone(), x, [1, 2, 3], [1, 2, 3]),
    "18 elements.*output has 6": lambda x: dist.all_gather_single(x.clone(), x),
    "2 tensors, but there are 3 ranks": lambda x: dist.all_gather([x.clone(), x.clone()], x),
    "from rank 3": lambda x: dist.broadcast(x, 3),
    "send and recv": lambda x: dist.send(x, 1),
    "reads a tensor's value": lambda x: summed(torch.tensor(1)).item(),
    "subgroups": lambda x: dist.new_group([0, 1]),
    "all_reduce_coalesced": lambda x: functional.all_reduce_coalesced([x], "sum", dist.group.WORLD),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(bridge, message):
    with pytest.raises(hcq.UsageError, match=message):
        bridge.capture(REFUSED[message], torch.randn(6))
    assert not dist.is_initialized()


@pytest.mark.parametrize("size", [1, 3, 4])
def test_a_default_group_of_the_callers(bridge, size, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which torch replaces
    dist.init_process_group("fake", rank=0, world_size=size)
    try:
        theirs, xs = dist.group.WORLD, torch.randn(3, 6)
        refused = [lambda x: summed(x, group=theirs), lambda x: functional.all_reduce(x, "sum", theirs)]
        if size == 4:
            refused.append(summed)
        else:
            assert_close(download(bridge, bridge.capture(summed, xs[0])(bridge.upload([*xs]))), [xs.sum(0)] * 3)
        for function in refused:
            with pytest.raises(hcq.UsageError, match="not the bridge's"):
                bridge.capture(function, xs[0])
        assert dist.group.WORLD is theirs and dist.get_world_size() == size
    finally:
        dist.destroy_process_group()
