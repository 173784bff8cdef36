"""Tensors that several graphs use, or a graph and the CPU."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import hcq
from hcq.interop.torch import Bridge

pytestmark = pytest.mark.parametrize("arch", ["gfx1100"])
X = torch.arange(6.0).view(2, 3)


def call(bridge, graph, *tensors):
    return bridge.download(graph(*map(bridge.upload, tensors)))


def normalized():
    return nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))


def take_a_fused_step(model):
    model(X).sum().backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(normalized().state_dict()),
        lambda model: model[0].weight.data.mul_(2),
        lambda model: model.train()(X),
        take_a_fused_step,
    ],
)
def test_a_later_capture_uploads_what_has_changed_on_the_cpu(bridge, change):
    model = normalized()
    bridge.capture(model, X)  # which would write the running statistics, but never runs
    change(model.eval())
    assert_close(call(bridge, bridge.capture(model.eval(), X), X), model(X))


def test_a_later_capture_uploads_a_shard_that_has_changed(arch):
    weight = torch.arange(4.0)

    def own_part():
        return weight.chunk(2)[dist.get_rank()] + 1

    with hcq.open(f"mock:{arch}*2") as gpus:
        bridge = Bridge(gpus)
        bridge.capture(own_part)
        weight.numpy()[3] = 10
        assert [each.numpy().tolist() for each in bridge.capture(own_part)()] == [[1, 2], [3, 11]]


def test_state_that_both_sides_have_changed_stays_the_gpus_with_a_warning(bridge, caplog):
    total = torch.zeros(1)
    count = bridge.capture(lambda: total.add_(1))
    total.copy_(call(bridge, count))
    assert call(bridge, bridge.capture(lambda: total * 2)) == 2 and "has changed" not in caplog.text
    count()
    total.fill_(7)
    assert call(bridge, bridge.capture(lambda: total * 2)) == 4
    assert "total has changed on both the CPU and the GPU" in caplog.text


def training_in_two_parts(model, **zeroing):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def backward():
        optimizer.zero_grad(**zeroing)
        loss = model(X).square().mean()
        loss.backward()
        return loss.detach()

    backward()
    return backward, lambda: optimizer.step()


def test_gradients_go_from_one_graph_to_another_if_they_stay_in_place(bridge):
    model = nn.Linear(3, 2)
    eager_backward, eager_update = training_in_two_parts(copy.deepcopy(model))
    backward, update = map(bridge.capture, training_in_two_parts(model, set_to_none=False))
    for _ in range(3):
        assert_close(call(bridge, backward), eager_backward())
        update()
        eager_update()


class Memory:
    def __init__(self):
        self.rows = torch.zeros(2, 3)

    def encode(self):
        self.rows = X[:1] * 2

    def overwrite(self):
        self.rows = X * 2

    def forget(self):
        self.rows = None

    def decode(self):
        return self.rows.sum(0)


@pytest.mark.parametrize("order", [list, reversed])
def test_graphs_that_would_miss_a_replaced_tensor_are_refused(bridge, order):
    grown, reset = Memory(), Memory()
    for pair, problem in [
        (training_in_two_parts(nn.Linear(3, 2)), r"replaces .*\.grad, .*set_to_none=False"),
        ((grown.encode, grown.decode), "replaces rows, .*keep its shape"),
        ((reset.forget, reset.decode), "replaces rows, .*keep its shape"),
    ]:
        first, second = order(pair)
        bridge.capture(first)
        with pytest.raises(hcq.UsageError, match=problem):
            bridge.capture(second)


def test_a_tensor_that_no_graph_reads_may_be_replaced(bridge):
    memory = Memory()
    bridge.capture(memory.encode)
    bridge.capture(memory.overwrite)()
    assert_close(bridge.download(bridge.buffer(memory.rows)), X * 2)


@pytest.mark.parametrize("order", [list, reversed])
def test_a_write_on_one_gpu_that_another_would_miss_is_refused(arch, order):
    total = torch.zeros(1)

    def count():
        total.add_(1)

    def gather():
        dist.all_reduce(result := total.clone())
        return result

    with hcq.open(f"mock:{arch}*2") as gpus:
        bridge, (first, second) = Bridge(gpus), order([count, gather])
        bridge.capture(first)
        with pytest.raises(hcq.UsageError, match="writes total on rank 0, and another reads the copy on rank 1"):
            bridge.capture(second)

        bridge = Bridge(gpus)
        bridge.capture([count, count])()
        assert [each.numpy().item() for each in bridge.capture(gather)()] == [2, 2]
