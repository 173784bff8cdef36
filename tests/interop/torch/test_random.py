import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

import hcq
from hcq.interop.torch import Bridge

COUNT = 20_000
on_amd, on_nvidia = (pytest.mark.parametrize("arch", [each]) for each in ("gfx1100", "sm_90"))


def draw(bridge, function, *examples):
    results = bridge.capture(function, *examples)(*map(bridge.upload, examples))
    return [bridge.download(each) for each in results]


def difference():
    return torch.randint(1 << 60, (4,)) - torch.randint(1 << 60, (4,))


def assert_follows(sample, cdf):
    """Kolmogorov and Smirnov's test, at a level of 0.001."""
    expected = cdf(sample.double().flatten().sort().values)
    distance = (expected - (torch.arange(len(expected)) + 0.5) / len(expected)).abs().max()
    assert distance < 1.95 / math.sqrt(len(expected))


def assert_frequencies(sample, weights):
    """Pearson's test, at a level of 0.001. What has no weight never occurs."""
    counts, weights = sample.long().flatten().bincount(minlength=len(weights)), torch.as_tensor(weights).double()
    assert not counts[weights == 0].any()
    counts, expected = counts[weights > 0], weights[weights > 0] / weights.sum() * sample.numel()
    statistic = ((counts - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2), statistic / 2) > 0.001


@on_amd
def test_distributions(bridge):
    def sample(x):
        continuous = torch.rand_like(x), x.clone().uniform_(-3, 5), torch.randn(COUNT), x.clone().normal_(2, 3)
        discrete = torch.randint(-2, 5, (COUNT,)), torch.bernoulli(x), x.clone().bernoulli_(0.9)
        return *continuous, x.clone().exponential_(4), *discrete

    unit, wide, standard, normal, exponential, integers, rare, common = draw(bridge, sample, torch.full((COUNT,), 0.2))
    assert_follows(unit, lambda x: x)
    assert_follows(wide, lambda x: (x + 3) / 8)
    assert_follows(standard, torch.special.ndtr)
    assert_follows(normal, lambda x: torch.special.ndtr((x - 2) / 3))
    assert_follows(exponential, lambda x: 1 - (-4 * x).exp())
    assert_frequencies(integers + 2, [1] * 7)
    assert_frequencies(rare, [0.8, 0.2])
    assert_frequencies(common, [0.1, 0.9])
    # Neither operators nor neighbours have anything in common.
    series = torch.stack([unit, wide, standard, normal, exponential, unit.roll(1), standard.roll(1)])
    assert (series.corrcoef() - torch.eye(len(series))).abs().max() < 4 / math.sqrt(COUNT)


@on_nvidia
def test_each_dtype_has_its_own_digits_and_never_reaches_the_upper_end(bridge):
    def sample(x):
        return torch.rand_like(x), x.clone().uniform_(1, 2), torch.rand(COUNT, dtype=torch.float64)

    unit, shifted, fine = draw(bridge, sample, torch.empty(COUNT, dtype=torch.bfloat16))
    assert_frequencies(unit.float() * 256, [1] * 256)
    assert (shifted.min(), shifted.max()) == (1, 2 - 2**-7)
    assert_frequencies(fine * 2**53 % 16, [1] * 16)


def test_replays_and_a_loaded_graph_go_on_and_a_seed_repeats_them(tmp_path):
    def run(gpu, seed):
        torch.manual_seed(seed)
        graph = Bridge(gpu).capture(difference)
        return graph, [number for _ in range(3) for number in graph().numpy().tolist()]

    with hcq.open("mock:gfx1100,sm_90") as (amd, nvidia):
        graph, numbers = run(amd, 1)
        assert run(nvidia, 1)[1] == numbers
        numbers += run(amd, 2)[1]
        graph.save(tmp_path / "graph")
        loaded = hcq.load(tmp_path / "graph", [amd])
        numbers += [number for _ in range(2) for number in loaded().numpy().tolist()]
    assert len({0, *numbers}) == 1 + 32


@on_nvidia
def test_a_function_without_random_numbers_leaves_torchs_generator_alone(bridge):
    before = torch.get_rng_state()
    bridge.capture(lambda x: F.dropout(x, training=False), torch.ones(4))
    assert torch.equal(torch.get_rng_state(), before)


def test_all_gpus_of_a_bridge_draw_the_same_numbers():
    with hcq.open("mock:gfx1100,sm_90") as gpus:
        graph = Bridge(gpus).capture([difference, difference])
        first, second = ([each.numpy().tolist() for each in graph()] for _ in range(2))
    assert first[0] == first[1] != second[0] == second[1]


def test_a_compiled_function_follows_manual_seed_at_each_call():
    with hcq.open("mock:sm_90") as gpus:
        compiled = torch.compile(lambda x: x + difference(), backend="hcq", options={"devices": gpus})
        compiled(zeros := torch.zeros(4, dtype=torch.int64))
        torch.manual_seed(1)
        first, second = compiled(zeros).tolist(), compiled(zeros).tolist()
        torch.manual_seed(1)
        assert compiled(zeros).tolist() == first != second


@on_amd
def test_dropout_has_one_mask_for_both_directions(bridge):
    def step(x):
        y = F.dropout(x, 0.75)
        return y.detach(), *torch.autograd.grad(y.sum(), x)

    x = torch.rand(COUNT).add(1).requires_grad_()
    graph = bridge.capture(step, x[:7].detach().requires_grad_(), dynamic_shapes=({0: Dim("n", max=COUNT)},))
    y, gradient = map(bridge.download, graph(bridge.upload(x)))
    assert torch.equal(y, x * gradient)
    assert_frequencies(gradient, [0.75, 0, 0, 0, 0.25])


@on_nvidia
def test_multinomial(bridge):
    def sample(rows):
        return rows.multinomial(1), rows.multinomial(2), rows[:2].multinomial(COUNT // 4, replacement=True)

    weights = torch.tensor([0, 4, 1, 0, 2, 3, 0.0])
    one, two, many = draw(bridge, sample, weights.repeat(COUNT // 4, 1))
    assert_frequencies(one, weights)
    assert_frequencies(many, weights)
    assert not torch.equal(*many)
    pairs = (weights / (weights.sum() - weights))[:, None] * weights * (1 - torch.eye(7))
    assert_frequencies(two[:, 0] * 7 + two[:, 1], pairs.flatten())


@on_amd
def test_randperm(bridge):
    graph = bridge.capture(lambda: torch.randperm(3))
    drawn = torch.stack([bridge.download(graph()) for _ in range(120)])
    assert torch.equal(drawn.sort().values, torch.arange(3).expand(120, 3))
    assert_frequencies(drawn[:, 0] * 3 + drawn[:, 1], (1 - torch.eye(3)).flatten())


@pytest.mark.parametrize("row", [[1, -1], [1, torch.nan], [1, torch.inf], [0, 0]])
@on_amd
def test_bad_weights_are_an_error(bridge, row):
    with pytest.raises(hcq.DeviceAssertionError, match="weights of multinomial"):
        draw(bridge, lambda weights: [weights.multinomial(1)], torch.tensor([[1.0, 2], row]))


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x: x.multinomial(5), "cannot draw 5 from 4"),
        (lambda x: x.bernoulli_(1.5), "from 0 to 1"),
        (lambda x: torch.randint(300, x.shape, dtype=torch.uint8), "do not fit"),
        (lambda x: (torch.manual_seed(0), torch.rand(2))[1], "seeds or rewinds"),
        (lambda x: checkpoint(F.dropout, x.clone().requires_grad_(), use_reentrant=False).sum().backward(), "rewinds"),
        (lambda x: torch.poisson(x), "no GPU kernel for aten.poisson"),
    ],
)
@on_nvidia
def test_what_cannot_be_drawn_is_refused_at_the_capture(bridge, function, problem):
    with pytest.raises(hcq.UsageError, match=problem):
        bridge.capture(function, torch.ones(4))
