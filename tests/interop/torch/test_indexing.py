import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import hcq
from hcq.interop.torch import Bridge

aten = torch.ops.aten
on_amd, on_nvidia = (pytest.mark.parametrize("arch", [each]) for each in ("gfx1100", "sm_90"))


def assign(tensor, index, values):
    tensor = tensor.clone()
    tensor[index] = values
    return tensor


def unused(x, index):
    x.index_select(0, index)
    return x


# Each takes a 4x4 tensor and four indices. The number is the least index that eager PyTorch allows.
USES = {
    "gfx1100": [
        ("embedding", 0, lambda x, index: F.embedding(index, x)),
        ("index_copy", 0, lambda x, index: x.index_copy(0, index, x)),
        ("scatter", 0, lambda x, index: x.scatter(0, index.expand(4, 4).t(), 2)),
        ("tensor[indices]", -4, lambda x, index: assign(x, index, 2)),
        ("index_add", 0, lambda x, index: x.index_add(0, index, x)),
        ("one_hot", 0, lambda x, index: F.one_hot(index, 4)),
        ("index_select", 0, unused),
        ("take", -4, lambda x, index: x[0].take(index)[:2]),
    ],
    "sm_90": [
        ("index_select", 0, lambda x, index: torch.index_select(x, 0, index, out=torch.empty(4, 4))),
        ("gather", 0, lambda x, index: x.gather(1, index.expand(4, 4))),
        ("tensor[indices]", -4, lambda x, index: x[:, index]),
        ("index_fill", -4, lambda x, index: x.index_fill(0, index, 2)),
        ("scatter_add", 0, lambda x, index: x.scatter_add(0, index.expand(4, 4), x)),
        ("the target of a loss", 0, lambda x, index: F.nll_loss(x, index, reduction="none")),
        ("embedding", 0, lambda x, index: aten.embedding_dense_backward(x, index, 4, -1, False)),
        ("embedding", 0, lambda x, index: F.embedding(index, x[:, :0])),
    ],
}


@pytest.mark.parametrize("arch", USES)
def test_an_index_out_of_range_is_an_error_and_is_never_used(arch, tmp_path):
    """The mock would report a stray access as another error."""

    def use_all(x, indices):
        return [use(x, index) for (_, _, use), index in zip(USES[arch], indices, strict=True)]

    x, good = torch.randn(4, 4), torch.tensor([[1, 3, 2, least] for _, least, _ in USES[arch]])
    with hcq.open(f"mock:{arch}") as gpus:
        bridge = Bridge(gpus)
        graph = bridge.capture(use_all, x, good)
        results = graph(bridge.upload(x), bridge.upload(good))
        torch.testing.assert_close([*map(bridge.download, results)], use_all(x, good))
        graph.save(tmp_path / "graph")
    for row, (name, least, _) in enumerate(USES[arch]):
        for wrong in (least - 1, 4, 1 << 32):
            with hcq.open(f"mock:{arch}") as (gpu,):
                hcq.load(tmp_path / "graph", [gpu])(
                    gpu.array(x.numpy()), gpu.array(assign(good, (row, 3), wrong).numpy())
                )
                with pytest.raises(hcq.DeviceAssertionError) as caught:
                    gpu.synchronize()
            assert caught.value.expression == f"an index is out of range in {name}: it must be from {least} to 3"


@on_nvidia
def test_the_range_follows_a_dynamic_length(bridge, check):
    x, index = torch.randn(5), torch.tensor([0, -3, 2])
    lengths = {0: Dim("rows", max=8)}, {0: Dim("count", max=8)}
    others = [(x[:3], index), (x[:1], index[:1]), (x[:0], index[:0])]
    graph = check(lambda x, index: x[index], x, index, others=others, dynamic_shapes=lengths)
    with pytest.raises(hcq.UsageError, match=r"out of range .* the axis is empty"):
        graph(bridge.upload(x[:0]), bridge.upload(index))
    with pytest.raises(hcq.DeviceAssertionError, match="an index is out of range"):
        bridge.download(graph(bridge.upload(x[:2]), bridge.upload(index)))


@on_nvidia
def test_indices_that_the_function_computes_from_nothing(bridge):
    graph = bridge.capture(lambda x: x[torch.arange(3) * 2], torch.ones(4))
    with pytest.raises(hcq.DeviceAssertionError, match="from -4 to 3"):
        bridge.download(graph(bridge.upload(torch.ones(4))))


@on_amd
def test_the_functions_own_assertion(bridge, check):
    graph = check(lambda x: torch._assert_async(x.sum(), "it's zero"), torch.ones(3))
    graph(bridge.upload(torch.zeros(3)))
    with pytest.raises(hcq.DeviceAssertionError, match="it's zero"):
        bridge.download(bridge.upload(torch.zeros(1)))


@on_nvidia
def test_a_cache_is_written_in_place(check):
    def append(keys, values, position, new):
        keys.index_copy_(1, position, new)
        values[:, position] = new

    caches = torch.zeros(2, 2, 512, 8, dtype=torch.bfloat16)
    graph = check(append, *caches, torch.tensor([511]), torch.randn(2, 1, 8).bfloat16())
    assert graph.stats.temporary_bytes < caches[0].nbytes // 8
    assert graph.stats.nodes <= 4  # two of them check all indices


@on_nvidia
def test_masks(bridge, check):
    def write(x, mask):
        columns = assign(x, (slice(None), mask), x[0, :3])
        return assign(x, x > 0, 2), assign(x, mask, x[0]), columns, x.masked_scatter(mask, x)

    x = torch.randn(4, 4)
    graph = check(write, x, torch.tensor([True, False, True, True]))
    with pytest.raises(hcq.UsageError, match="a mask beside other indices"):
        bridge.capture(lambda x, index: assign(x, (x[0] > 0, index), 2), x, torch.tensor([0]))
    with pytest.raises(hcq.DeviceAssertionError, match="a value for each place of the mask"):
        bridge.download(graph(bridge.upload(x), bridge.upload(torch.ones(4, dtype=torch.bool)))[0])


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(
    ("arch", "dtype", "with_own", "without_own"),
    [("gfx1100", torch.int64, "mean", "amin"), ("sm_90", torch.bfloat16, "amax", "prod")],
)
def test_values_that_meet_in_one_place(check, dtype, with_own, without_own):
    def reduce(x, index, values):
        return (
            x[0].index_put((index,), values[0], accumulate=True),
            x.index_reduce(1, index, values, with_own),
            x.scatter_reduce(1, index.expand(2, -1), values, without_own, include_self=False),
        )

    values = torch.randint(2, (2, 150)).mul(2).sub(1).to(dtype)
    values[0, :4] = torch.tensor([2, -4, 8, torch.nan if dtype.is_floating_point else 1 << 40])
    check(reduce, torch.arange(-7, 7).reshape(2, 7).to(dtype), torch.randint(6, (150,)), values)
