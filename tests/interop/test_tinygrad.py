"""tinygrad's models as hcq graphs, against tinygrad's own results on the CPU."""

import pickle
import shlex
import subprocess
import sys

import numpy as np
import pytest

import hcq
from hcq.amd.compiler import locate
from hcq.mock import Machine

pytest.importorskip("tinygrad")

from tinygrad import Context, Tensor, TinyJit, UOp, Variable, dtypes, nn

from hcq.interop.tinygrad import Bridge

pytestmark = pytest.mark.slow
PAIR = ("CPU", "CPU:1")


@pytest.fixture(scope="module", autouse=True)
def clang(tmp_path_factory):
    """tinygrad's CPU device needs one, and the compiler for AMD will do."""
    script = tmp_path_factory.mktemp("compiler") / "clang"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(locate()[0])} "$@"\n')
    script.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", str(script))
        yield


@pytest.fixture(autouse=True)
def on_the_cpu():
    with Context(DEV="CPU", PARALLEL=0):
        Tensor.manual_seed(0)
        yield


def floats(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(buffer, tensor):
    np.testing.assert_allclose(buffer.numpy(), tensor.numpy(), rtol=1e-4, atol=1e-5, strict=True)


class Classifier:
    def __init__(self):
        self.first, self.second, self.norm = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 8, 3), nn.BatchNorm(8)
        self.head = nn.Linear(8 * 4 * 4, 10)

    @TinyJit
    def __call__(self, image):
        features = self.norm(self.second(self.first(image).relu().max_pool2d())).relu()
        return self.head(features.flatten(1)).softmax()


def classifier():
    vars(Classifier)["__call__"].reset()  # all objects share it
    return Classifier().__call__


@pytest.mark.parametrize("hcq_spec", ["mock:gfx1100", "mock:gfx1200", "mock:sm_80", "mock:sm_90"])
def test_convolutional_network(gpu):
    model = classifier()
    for seed in range(3):
        model(Tensor(floats(seed, 2, 1, 12, 12)))
    graph = Bridge(gpu).capture(model, Tensor.zeros(2, 1, 12, 12))
    images = [floats(seed, 2, 1, 12, 12) for seed in range(3, 7)]
    results = [graph(gpu.array(image)) for image in images]
    for image, result in zip(images, results, strict=True):
        assert_close(result, model(Tensor(image)))


def test_saved_model_replays_without_tinygrad(gpu, hcq_spec, tmp_path):
    model, images = classifier(), floats(0, 3, 2, 1, 12, 12)
    Bridge(gpu).capture(model, Tensor(images[0])).save(tmp_path / "model.hcq")
    np.save(tmp_path / "images.npy", images)
    program = """
import sys
sys.modules["tinygrad"] = None
import numpy as np, hcq
with hcq.open(sys.argv[1]) as gpus:
    graph = hcq.load(sys.argv[2] + "/model.hcq", gpus[0])
    results = [graph(gpus[0].array(image)).numpy() for image in np.load(sys.argv[2] + "/images.npy")]
np.save(sys.argv[2] + "/results.npy", results)
"""
    subprocess.run([sys.executable, "-c", program, hcq_spec, tmp_path], check=True, timeout=120)
    expected = [model(Tensor(image)).numpy() for image in images]
    np.testing.assert_allclose(np.load(tmp_path / "results.npy"), expected, rtol=1e-4)


class Block:
    WIDTH, HEADS, CONTEXT = 32, 4, 12

    def __init__(self):
        self.before_attention, self.before_mlp = nn.RMSNorm(self.WIDTH), nn.LayerNorm(self.WIDTH)
        self.qkv, self.out = nn.Linear(self.WIDTH, 3 * self.WIDTH), nn.Linear(self.WIDTH, self.WIDTH)
        self.up, self.down = nn.Linear(self.WIDTH, 64), nn.Linear(64, self.WIDTH)
        self.positions = Tensor.randn(self.CONTEXT, self.WIDTH).realize()

    def step(self, x, position):
        if not hasattr(self, "cache"):
            self.cache = Tensor.zeros(2, self.HEADS, self.CONTEXT, self.WIDTH // self.HEADS).contiguous().realize()
        x = x + self.positions[position : position + 1]
        query, key, value = self.qkv(self.before_attention(x)).reshape(3, self.HEADS, 1, -1)
        self.cache[:, :, position : position + 1].assign(Tensor.stack(key, value)).realize()
        keys, values = (self.cache[index, :, : position + 1] for index in range(2))
        x = x + self.out(query.scaled_dot_product_attention(keys, values).reshape(1, self.WIDTH))
        return x + self.down(self.up(self.before_mlp(x)).gelu())


def test_transformer_block_with_a_symbolic_position(gpu, tmp_path):
    block, position, bridge = Block(), Variable("position", 0, Block.CONTEXT - 1), Bridge(gpu)
    graph = bridge.capture(TinyJit(block.step), Tensor.ones(1, Block.WIDTH), position.bind(3))
    graph.save(tmp_path / "block.hcq")
    loaded = hcq.load(tmp_path / "block.hcq", gpu)
    reference = TinyJit(block.step)
    for index in range(Block.CONTEXT):
        token = floats(index, 1, Block.WIDTH)
        expected = reference(Tensor(token), position.bind(index))
        assert_close(graph(gpu.array(token), index), expected)
        assert_close(loaded(gpu.array(token), position=index), expected)
    assert_close(bridge.buffer(block.cache), block.cache)
    for run in (graph, loaded):
        with pytest.raises(hcq.UsageError, match="position is 12, but must be from 0 to 11"):
            run(gpu.array(token), 12)


def test_sharded_sum(gpus):
    weight = Tensor(floats(9, 16, 8)).shard(PAIR).realize()

    @TinyJit
    def total(rows, whole):
        parts = (rows @ weight).relu() + whole.shard(PAIR, axis=0)
        return parts, parts.sum(0), parts.sum().to("CPU:1")

    graph = Bridge(gpus).capture(total, Tensor(floats(0, 32, 16)).shard(PAIR, axis=0), Tensor.ones(32, 8))
    for seed in range(1, 5):
        rows, whole = floats(seed, 32, 16), floats(seed + 10, 32, 8)
        shards = [gpu.array(half) for gpu, half in zip(gpus, np.split(rows, 2), strict=False)]
        parts, columns, number = graph(shards, gpus[0].array(whole))
        expected = total(Tensor(rows).shard(PAIR, axis=0), Tensor(whole))
        np.testing.assert_allclose(np.concatenate([each.numpy() for each in parts]), expected[0].numpy(), 1e-4, 1e-5)
        assert [each.device for each in (*columns, number)] == [gpus[0], gpus[1], gpus[1]]
        for replica in columns:
            assert_close(replica, expected[1])
        assert_close(number, expected[2])
    with pytest.raises(hcq.UsageError, match="on CPU:1, so the bridge needs 2 GPUs"):
        Bridge(gpus[0]).capture(total, Tensor(rows).shard(PAIR, axis=0), Tensor(whole))


def test_training_goes_on_from_tinygrads_state_with_the_same_random_numbers(gpu):
    layer, bridge = nn.Linear(6, 3), Bridge(gpu)
    optimizer = nn.optim.Adam(nn.state.get_parameters(layer), lr=0.1)

    @TinyJit
    @Context(TRAINING=1)
    def train(x, labels):
        optimizer.zero_grad()
        loss = layer(x.dropout(0.25)).sparse_categorical_crossentropy(labels).backward()
        return loss.realize(*optimizer.schedule_step())

    labels = np.int32([0, 2, 1, 1])
    graph = bridge.capture(train, Tensor(floats(0, 4, 6)), Tensor(labels))
    for seed in range(1, 5):
        x = floats(seed, 4, 6)
        assert_close(graph(gpu.array(x), gpu.array(labels)), train(Tensor(x), Tensor(labels)))
    assert_close(bridge.buffer(layer.weight), layer.weight)


def test_graphs_of_one_bridge_share_state_and_compose(gpu):
    total, bridge = Tensor.zeros(4).contiguous().realize(), Bridge(gpu)
    add = bridge.capture(lambda x: total.assign(total + x), Tensor.zeros(4))
    scaled = bridge.capture(lambda x: total * x, Tensor.zeros(4))
    both = hcq.jit(lambda x: (add(x), scaled(x))[1])
    assert [both(gpu.array(np.float32([1, 2, 3, 4]))).numpy()[3] for _ in range(2)] == [16, 32]
    hcq.fill(bridge.buffer(total), 1)
    assert scaled(gpu.array(np.float32([1, 2, 3, 4]))).numpy().tolist() == [1, 2, 3, 4]
    with pytest.raises(hcq.UsageError, match="own state is written, so it must not overlap x"):
        add(bridge.buffer(total))


def test_views_constants_and_inputs_as_results(gpu):
    def views(pair, *, scale):
        x, y = pair
        product = (x * y * scale).realize()
        return {
            "t": product.T,
            "row": product[1],
            "same": x,
            "ones": Tensor.ones(2),
            "list": Tensor([1.0, 2.0]) + x[0, :2],
        }

    example = Tensor(floats(0, 8, 3)).realize().T
    graph = Bridge(gpu).capture(views, [example, example], scale=2.0)
    x, y = floats(1, 2, 3, 8)
    results = graph([gpu.array(x), gpu.array(y)], scale=2.0)
    for name, expected in views([Tensor(x), Tensor(y)], scale=2.0).items():
        assert_close(results[name], expected)
    with pytest.raises(hcq.UsageError, match=r"scale is 3\.0"):
        graph([gpu.array(x), gpu.array(y)], scale=3.0)
    with pytest.raises(hcq.UsageError, match="multiple of 16 in its address"):
        graph([gpu.empty(25, np.float32)[1:].reshape(3, 8), gpu.array(y)], scale=2.0)


def test_variable_sets_the_grid_and_the_length_of_a_result(gpu):
    count, x = Variable("count", 1, 50), floats(0, 100, 6)
    graph = Bridge(gpu).capture(lambda x, n: (x[: 2 * n] * n, x[: (n + 2) // 3].exp()), Tensor(x), count.bind(7))
    for n in (1, 2, 31, 50):
        scaled, powers = graph(gpu.array(x), n)
        assert_close(scaled, Tensor(x[: 2 * n] * n))
        assert_close(powers, Tensor(np.exp(x[: (n + 2) // 3])))


def test_variable_keeps_its_multiple_and_its_arithmetic(gpu):
    count, x = Variable("count", 4, 48, multiple_of=4), np.arange(64, dtype=np.int32)

    def length(n, larger):
        return larger(n % 7 + (n - 30) // 7 * 2 + 9, 6)

    graph = Bridge(gpu).capture(lambda x, n: x[: length(n, UOp.maximum)] + 1, Tensor(x), count.bind(8))
    for n in range(4, 49, 4):
        assert graph(gpu.array(x), n).numpy().tolist() == (x[: length(n, max)] + 1).tolist()
    with pytest.raises(hcq.UsageError, match="n must be a multiple of 4"):
        graph(gpu.array(x), 6)


def test_each_shard_knows_its_place_without_peer_access():
    names, x = tuple(f"CPU:{index}" for index in range(4)), floats(0, 8, 4)

    def number(x):
        return (x.shard(names, axis=0) + Tensor.arange(32).reshape(8, 4)).to("CPU")

    with hcq.open(Machine("sm_86,gfx1201,sm_120,gfx1100", p2p="off")) as gpus:
        assert_close(Bridge(gpus).capture(number, Tensor.ones(8, 4))(gpus[0].array(x)), number(Tensor(x)))


def test_an_input_that_is_assigned_to_is_written_in_place(gpu):
    graph = Bridge(gpu).capture(lambda x, y: x.assign(x + y.flip(0)), Tensor.zeros(4), Tensor.zeros(4))
    x = gpu.array(np.float32([1, 2, 3, 4]))
    graph(x, gpu.array(np.float32([0, 0, 0, 10])))
    assert x.numpy().tolist() == [11, 2, 3, 4]
    with pytest.raises(hcq.UsageError, match="x is written, so it must not overlap y"):
        graph(x, x)


def test_pruned_work_is_not_repeated(gpu):
    weight = Tensor(floats(0, 8)).realize()

    def forward(x):
        return x * weight.exp().contiguous()

    whole, pruned = (Bridge(gpu).capture(TinyJit(forward, prune=prune), Tensor.ones(8)) for prune in (False, True))
    assert (len(whole), len(pruned)) == (2, 1)
    assert_close(pruned(gpu.array(floats(1, 8))), forward(Tensor(floats(1, 8))))


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float64", "int8", "uint8", "int64", "uint64", "bool"])
@pytest.mark.rotate("hcq_spec")
def test_types(gpu, name):
    dtype = getattr(dtypes, name)

    def mixed(x):
        y = x.cast(dtype).contiguous()
        if dtypes.is_float(dtype):
            return y.T @ y, (y.sqrt() + y.sin()).maximum(0.5), (y + 1).log2().exp2().reciprocal().trunc()
        return y.T @ y, y.max(1), (y.cast(dtypes.int32) // 3 % 2).cast(dtype)

    graph = Bridge(gpu).capture(mixed, Tensor.ones(8, 16))
    x = np.abs(floats(0, 8, 16) * 4).round()
    for result, expected in zip(graph(gpu.array(x)), mixed(Tensor(x)), strict=True):
        assert (result.dtype.name, result.shape) == (name, expected.shape)
        np.testing.assert_allclose(result.numpy().astype(float), expected.float().numpy(), rtol=2e-2)


def test_what_cannot_be_carried_over_is_named(gpu, tmp_path):
    bridge, x, n = Bridge(gpu), Tensor.ones(4, 4).contiguous().realize(), Variable("n", 1, 4)
    (tmp_path / "data").write_bytes(bytes(16))
    on_disk = Tensor.empty(4, device=f"disk:{tmp_path / 'data'}")
    done = TinyJit(lambda x: x + 1)
    done(x), done(x)
    for function, args, message in [
        (lambda x: x + x.sum().item(), [x], "tinygrad cannot capture"),
        (lambda x: x + on_disk.to("CPU"), [x], "cannot use the file"),
        (lambda x, n: x[:, :n] + 1, [x, n.bind(2)], "only the first dimension"),
        (lambda x: x.sum(), [x[: n.bind(2)]], "shape is empty or symbolic"),
        (lambda x: x[: n.bind(2)].sum(), [x], "variable n is no argument"),
        (lambda x, n: x + n, [x, n.bind(2) + 1], "one bound variable"),
        (lambda pair: pair[0] * pair[1], [(x, 2)], r"pair\[1\] is a plain number"),
        (lambda x: x, [np.ones(3)], "examples are tinygrad's tensors"),
        (lambda x: x, [], "missing a required argument"),
        (pickle.loads(pickle.dumps(done)), [x], "unpickled"),
    ]:
        with pytest.raises(hcq.UsageError, match=message):
            bridge.capture(function, *args)
    with pytest.raises(hcq.UsageError, match="no function that this bridge has captured"):
        bridge.buffer(x)


@pytest.mark.parametrize("device", ["CPU", "PYTHON"])
def test_a_tensor_made_from_data_in_the_function_starts_afresh_at_each_call(gpu, device):
    def shifted(x):
        total = Tensor([1.0, 2.0, 3.0], device=device)
        total.assign(total + x).realize()
        return total.assign(total * 2).realize()

    graph = Bridge(gpu).capture(shifted, Tensor.ones(3, device=device))
    results = [graph(gpu.array(np.full(3, value, np.float32))) for value in (10, 20)]
    assert [each.numpy().tolist() for each in results] == [[22, 24, 26], [42, 44, 46]]
