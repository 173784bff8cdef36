"""Kernels that are launched as Triton launches them: no signature, keywords, heuristics and autotuning."""

from typing import NamedTuple

import numpy as np
import pytest

import hcq

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
kernel = pytest.importorskip("hcq.interop.triton").kernel
decorators = pytest.importorskip("hcq.interop.triton._decorators")

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")]
on_one = pytest.mark.parametrize("hcq_spec", ["mock:gfx1100"])


@triton.jit
def scale(out, x, bias, n, factor=2, BLOCK: tl.constexpr = 512):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + index, mask=index < n) * factor
    if bias is not None:
        values += tl.load(bias + index, mask=index < n)
    tl.store(out + index, values, mask=index < n)


def blocks(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


@pytest.fixture
def compilations(monkeypatch):
    """What Triton is asked to compile."""
    sources, original = [], triton.compile
    monkeypatch.setattr(triton, "compile", lambda source, **more: sources.append(source) or original(source, **more))
    return sources


def aligned(source):
    return [source.fn.arg_names[path[0]] for path in source.attrs]


def test_types_constants_and_options_come_from_each_call(gpu, compilations):
    scaled, x = kernel(scale), np.arange(1000, dtype=np.float32)
    out, halves = gpu.zeros(1000, np.float32), gpu.array(x.astype(np.float16))
    scaled[blocks](out, gpu.array(x), None, 1000)
    assert (out.numpy() == 2 * x).all()
    scaled[blocks](out, gpu.array(-x), None, np.int64(999), 3)
    assert (out.numpy()[:999] == -3 * x[:999]).all() and len(compilations) == 1
    scaled[blocks](n=1000, bias=out, x=halves, out=out, factor=0.5, BLOCK=64, num_warps=1, num_stages=1)
    assert (out.numpy()[:999] == -2.5 * x[:999]).all()
    assert list(compilations[1].signature.values()) == ["*fp32", "*fp16", "*fp32", "i32", "fp32", "constexpr"]


def test_a_launch_is_specialized_as_triton_does_it(gpu, compilations):
    scaled, x = kernel(scale), gpu.array(np.arange(100, dtype=np.int32))
    for start, n, factor in [(0, 64, 1), (1, 65, 32), (4, 1, 3)]:
        out = gpu.zeros(80, np.int32)
        scaled[1](out, x[start:], None, n, factor)
        assert out.numpy().tolist() == [*range(start * factor, (start + n) * factor, factor)] + [0] * (80 - n)
    assert list(map(aligned, compilations)) == [["out", "x", "n"], ["out", "factor"], ["out", "x"]]
    assert [each.signature["n"] for each in compilations] == ["i32", "i32", "constexpr"]


@triton.jit(do_not_specialize=["kept"], do_not_specialize_on_alignment=["out"])
def square(out, n, wide: tl.int64, kept, flag):
    tl.store(out, n * n)
    tl.store(out + 1, wide * wide + kept + flag)


@on_one
def test_an_integer_gets_the_narrowest_type_unless_it_is_annotated(gpu, compilations):
    squared, out = kernel(square), gpu.zeros(2, np.int64)

    def run(n):
        squared[1](out, n, 70_001, 1, True)

    jitted, graph = hcq.jit(run), hcq.capture(run, 3)
    for n, expected in [(70_001, 70_001**2 - 2**32), (2**31 + 1, (2**31 + 1) ** 2), (5, 25), (2**63 + 3, 9)]:
        for each in (run, jitted):
            hcq.fill(out, 0)
            each(n)
            assert out.numpy().tolist() == [expected, 70_001**2 + 2]
    assert not any(map(aligned, compilations)) and compilations[0].signature["kept"] == "i32"
    with pytest.raises(hcq.UsageError, match=r"n of square .* compiled as i32; annotate it as tl\.int64"):
        graph(2**31)
    with pytest.raises(hcq.UsageError, match="n of square has 65 bits"):
        run(2**64)


@pytest.mark.parametrize("how", ["capture", "jit", "check", "load"])
def test_a_graph_takes_what_its_first_call_was_not_specialized_for(gpu, how, tmp_path):
    scaled, x = kernel(scale), gpu.array(np.arange(1100, dtype=np.float32))

    def step(x, n, factor, start):
        out = gpu.zeros(1024, np.float32)
        scaled[blocks](out[start:], x, None, n, factor)
        return out

    graph = hcq.jit(step, check=how == "check") if how in ("jit", "check") else hcq.capture(step, x[:1024], 512, 1, 0)
    if how == "load":
        graph.save(tmp_path / "step.hcq")
        graph = hcq.load(tmp_path / "step.hcq", gpu)
    for first, *numbers in [(0, 512, 1, 0), (4, 999, 3, 1), (1, 1, 16, 2), (0, 1024, 1, 0)]:
        view = x[first : first + 1024]
        assert (graph(view, *numbers).numpy() == step(view, *numbers).numpy()).all()


@on_one
def test_a_graph_is_specialized_for_what_no_replay_can_change(gpu, compilations):
    scaled, bias = kernel(scale), gpu.zeros((4, 64), np.float32)

    def step(x, row, n):
        scaled[1](gpu.empty(64, np.float32), x, bias[row], 16 * n, n)

    hcq.capture(step, gpu.zeros(64, np.float32), 0, 1)
    hcq.jit(step)(gpu.zeros(64, np.float32), 0, 1)
    assert list(map(aligned, compilations)) == [["out", "bias", "n"], ["out", "x", "bias", "n"]]


class Pair(NamedTuple):
    pointer: object
    stride: object


@triton.jit
def halve(x):
    return x / 2


@triton.jit
def combine(out, pair, more, activation: tl.constexpr, SHAPE: tl.constexpr, TYPE: tl.constexpr):
    index = tl.arange(0, SHAPE[0])
    values = tl.load(pair.pointer + index * pair.stride) + more[0] + tl.load(more[1][0] + index * more[1][1])
    tl.store(out + index, activation(values).to(TYPE))


def test_tuples_functions_and_types_are_arguments_too(gpu):
    x, out = gpu.array(np.arange(16, dtype=np.float32)), gpu.zeros(4, np.float32)

    def run(stride):
        kernel(combine)[1](out, Pair(x, stride), (0.5, (x[1:], 1)), halve, (4,), tl.int32)

    for each, stride in [(run, 2), (hcq.capture(run, 1), 3)]:
        each(stride)
        assert out.numpy().tolist() == [int((i * stride + 0.5 + i + 1) / 2) for i in range(4)]


@on_one
@pytest.mark.skipif(triton.__version__[:4] in ("3.6.", "3.7."), reason="it has no *args")
def test_further_arguments_make_a_tuple(gpu):
    @triton.jit
    def add_all(out, *terms):
        tl.store(out, tl.load(terms[0]) + terms[1] + terms[2])

    out = gpu.array(np.int32([100]))
    kernel(add_all)[1](out, out, 20, 1)
    assert out.numpy()[0] == 121


@triton.jit
def store_constant(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)


@on_one
def test_a_constant_that_a_graph_would_rebind_is_guarded(gpu):
    store, out = kernel(store_constant), gpu.zeros(1, np.float32)

    def run(value):
        store[1](out, value)

    jitted = hcq.jit(run)
    for value in (1.5, -2.5, 1.5, 7):
        jitted(value)
        assert out.numpy()[0] == value
    with pytest.raises(hcq.UsageError, match=r"VALUE of store_constant .* compiled for 0\.0"):
        hcq.capture(run, 0.0)(-0.0)


def test_a_queue_takes_the_types_of_its_first_arguments(gpu):
    x, out = gpu.array(np.arange(20, dtype=np.float32)), gpu.zeros(16, np.float32)
    queue = gpu.compute_queue().exec(kernel(scale, constants={"bias": None}), (out, x, 16, 1), 1).submit()
    queue.update_exec(0, args=(out, x[1:], 3, 5)).submit()
    assert out.numpy().tolist() == [5, 10, 15, *range(3, 16)]
    with pytest.raises(hcq.UsageError, match="put the rest in `constants`"):
        queue.exec(kernel(scale), (out, x, None, 16, 1), 1)


@on_one
def test_a_kernel_with_a_signature_takes_keywords(gpu):
    scaled, x = kernel(scale, "*i32, *i32, i32, i32", {"bias": None}), gpu.array(np.arange(40, dtype=np.int32))
    scaled[1](x, x, 40)
    scaled.on(gpu)[blocks](x, x, factor=3, n=40, BLOCK=32, num_warps=1)
    assert x.numpy().tolist() == list(range(0, 240, 6))


@on_one
def test_mistakes_in_a_call_are_named(gpu):
    scaled, x = kernel(scale), gpu.zeros(4, np.float32)
    for args, keywords, message in [
        ((x, x, x), {}, "it lacks n"),
        ((x,) * 7, {}, "takes 6 arguments, not 7"),
        ((x, x, x, 4), {"n": 4}, "n both by position and by name"),
        ((x, x, x, 4), {"num_warp": 4}, "num_warp is neither an option"),
        ((x, x, x, 4), {"num_warps": 3}, "power of two"),
        ((x, x, x, 4), {"BLOCK": x}, "BLOCK of scale is constant"),
        ((x, np.zeros(4), x, 4), {}, r"x of scale is a ndarray.*device\.array"),
        ((x, x.view(np.complex64), x, 4), {}, "x of scale holds complex64"),
        ((None, None, None, 4), {}, "name the device"),
    ]:
        with pytest.raises(hcq.UsageError, match=message):
            scaled[1](*args, **keywords)
    with pytest.raises(hcq.UsageError, match="compiled for each call's arguments"):
        scaled.load(gpu)


OFFSET = tl.constexpr(1)


@triton.jit
def store_global(out):
    tl.store(out, OFFSET)


@on_one
def test_a_changed_global_is_refused(gpu, monkeypatch):
    launch, out = kernel(store_global)[1], gpu.zeros(1, np.int32)
    launch(out)
    monkeypatch.setitem(globals(), "OFFSET", tl.constexpr(2))
    with pytest.raises(hcq.UsageError, match="the global OFFSET has changed"):
        launch(out)


@triton.heuristics(
    {
        "BLOCK": lambda args: triton.next_power_of_2(args["n"]),
        "IS_WHOLE": lambda args: args["n"] == args["BLOCK"],
        "num_warps": lambda args: 1 if args["x"].size < 100 else 2,
    }
)
@triton.jit
def total(out, x, n, BLOCK: tl.constexpr, IS_WHOLE: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(out, tl.sum(tl.load(x + index) if IS_WHOLE else tl.load(x + index, mask=index < n, other=0)))


def test_heuristics_hold_at_every_replay(gpu):
    summed, x, out = kernel(total), gpu.array(np.arange(64, dtype=np.int32)), gpu.zeros(1, np.int32)

    def run(n):
        summed[1](out, x, n)

    graph = hcq.capture(run, 20)
    for each, sizes in [(run, [32, 20]), (hcq.jit(run), [32, 20, 40, 32]), (graph, [17, 31])]:
        for n in sizes:
            each(n)
            assert out.numpy()[0] == sum(range(n))
    for n in (32, 33):
        with pytest.raises(hcq.UsageError, match="compares otherwise than in the capture"):
            graph(n)


@triton.jit
def accumulate(x, count, block, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= 32)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + index, tl.load(x + index, mask=index < n) + 1, mask=index < n)
    tl.atomic_add(count, tl.sum((index < n).to(tl.int32)))
    tl.store(block, BLOCK)


def tuned(*sizes, hook=None, **more):
    configs = [triton.Config({"BLOCK": size}, num_warps=1, pre_hook=hook) for size in sizes]
    return triton.autotune(configs, key=["n"], **more)(accumulate)


def chosen(gpu, launch, n=100):
    """The block that the launch took, once it is seen to have run exactly once."""
    x, count, block = (gpu.array(np.full(size, 7, np.int32)) for size in (n, 1, 1))
    launch(x, count, block, n)
    assert (x.numpy() == 8).all() and count.numpy()[0] == 7 + n
    return block.numpy()[0]


@pytest.fixture
def trials(monkeypatch):
    """Makes a mock run the trials, and take longest for the blocks that are furthest from 64."""
    seen, run_timed = [], decorators._run_timed

    def timed(ready):
        _, count, block, _ = ready.arguments
        before = count.numpy()[0]
        assert run_timed(ready) > 0
        seen.append((block.numpy()[0], before))
        return 10**7 + abs(int(block.numpy()[0]) - 64)

    monkeypatch.setattr(decorators, "_keeps_time", lambda device: True)
    monkeypatch.setattr(decorators, "_run_timed", timed)
    return seen


def test_a_mock_takes_the_first_configuration_that_compiles(gpu):
    function = tuned(16, 128, 64)
    launch = kernel(function)[blocks]
    assert chosen(gpu, launch) == chosen(gpu, hcq.jit(lambda *args: launch(*args)), 200) == 128
    assert function.best_config.kwargs == {"BLOCK": 128}
    with pytest.raises(hcq.CompileError, match=r"(?s)no configuration of accumulate runs .* BLOCK: 8.*static_assert"):
        chosen(gpu, kernel(tuned(8, 16))[blocks])
    with pytest.raises(hcq.UsageError, match=r"BLOCK of accumulate comes from @triton\.autotune"):
        chosen(gpu, kernel(function, constants={"BLOCK": 64})[blocks])


def test_the_fastest_is_found_once_for_each_key_and_trials_change_no_data(gpu, trials):
    launch = kernel(tuned(16, 128, 64, 32))[blocks]
    assert chosen(gpu, launch) == 64
    assert trials == [(size, 7) for size in (128, 64, 32) for _ in range(4)]
    assert chosen(gpu, launch) == 64 and len(trials) == 12
    assert chosen(gpu, launch, 101) == 64 and len(trials) == 24


@on_one
def test_a_capture_times_nothing_and_takes_what_an_eager_call_has_found(gpu, trials, caplog):
    launch = kernel(tuned(128, 64))[blocks]
    assert chosen(gpu, hcq.jit(lambda *args: launch(*args))) == 128 and not trials
    assert "accumulate is captured untuned" in caplog.text
    assert chosen(gpu, launch) == 64
    assert chosen(gpu, hcq.jit(lambda *args: launch(*args))) == 64


@on_one
def test_hooks_run_around_each_trial(gpu, trials):
    assert chosen(gpu, kernel(tuned(128, 64, reset_to_zero=["count"], restore_value=["x"]))[blocks]) == 64
    assert {before for _, before in trials} == {0}
    trials.clear()
    calls = []
    function = tuned(
        128,
        64,
        hook=lambda args: calls.append(args["BLOCK"]),
        pre_hook=lambda args, reset_only=False: hcq.fill(args["count"], 3),
        post_hook=lambda args, exception: calls.append("after"),
    )
    assert chosen(gpu, kernel(function)[blocks]) == 64
    assert {before for _, before in trials} == {3}
    assert calls == [128, "after"] * 4 + [64, "after"] * 4 + [64]


@on_one
def test_configurations_are_pruned(gpu, trials):
    pruning = {
        "early_config_prune": lambda configs, args, **_: [each for each in configs if each.kwargs["BLOCK"] < args["n"]],
        "perf_model": lambda BLOCK, **_: -BLOCK,
        "top_k": 2,
    }
    launch = kernel(tuned(256, 32, 128, 64, prune_configs_by=pruning))[blocks]
    assert chosen(gpu, launch, 200) == 64 and {size for size, _ in trials} == {128, 64}
    jitted = hcq.jit(lambda *args: launch(*args))
    x, count, block = (gpu.zeros(size, np.int32) for size in (200, 1, 1))
    for n, size in [(200, 64), (50, 32)]:
        jitted(x, count, block, n)
        assert block.numpy()[0] == size
    with pytest.raises(hcq.UsageError, match="left accumulate no configuration"):
        chosen(gpu, launch, 10)
