import json
import random

import numpy as np
import pytest

import hcq
from hcq.api import packets, staging
from hcq.mock import Machine, RaceError, RuleError

RECORD = np.dtype([("a", "u1"), ("b", "u1"), ("c", "u1")])
DTYPES = [np.dtype(each) for each in ("u1", "i2", "i4", "i4", "u8", "c16", RECORD)]
ARCHS = ["gfx1100", "gfx1200", "sm_90"]


def noise(shape, dtype=np.int32, seed=0):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.random.default_rng(seed).integers(0, 100, nbytes, np.uint8).view(dtype).reshape(shape)


def window(rng, whole, shape):
    """A key that gives this shape, if it has as many axes; an axis of None is dropped."""
    key = []
    for length, wanted in zip(whole, shape, strict=True):
        if wanted is None:
            key.append(rng.randrange(-length, length))
            continue
        step = rng.choice([each for each in (1, 1, 1, 2, 3) if (wanted - 1) * each < length])
        start = rng.randrange(length - max(wanted - 1, 0) * step)
        key.append(slice(start, start + wanted * step, step))
    return (*key, ...)


def value_of(rng, dtype):
    return (
        (1, 2, rng.randrange(99)) if dtype.names else dtype.type(rng.randrange(99) + (2j if dtype.kind == "c" else 0))
    )


def rectangles(queue):
    return [each for each in queue.packets() if each.name == "COPY_LINEAR_SUBWIN" or "lines" in each.fields]


def test_views_follow_numpy():
    rng, array = random.Random(1), noise((4, 6, 1, 8), np.int16)
    bounds = [None, None, None, -9, -2, 0, 1, 3, 7]
    with hcq.open("mock:sm_90") as (gpu,):
        buffer = gpu.array(array, host=True)
        for _ in range(150):
            view, model = buffer, array
            for _ in range(2):
                choices = [slice(rng.choice(bounds), rng.choice(bounds), rng.choice([None, 1, 2, 5])) for _ in range(6)]
                key = tuple(rng.choice([*choices, slice(None), 0, -1, 3, None, ...]) for _ in range(rng.randrange(5)))
                try:
                    model = model[key if ... in key else (*key, ...)]
                except IndexError:
                    with pytest.raises(hcq.UsageError):
                        view[key]
                else:
                    view = view[key]
            assert (view.shape, view.nbytes, view.contiguous) == (model.shape, model.nbytes, model.flags.c_contiguous)
            assert np.array_equal(view.numpy(), model)
            if not model.size:
                continue
            assert all(
                own == other for own, other, n in zip(view.strides, model.strides, model.shape, strict=True) if n > 1
            )
            for shape in ((-1,), (2, -1), (-1, 1, 2), (model.shape or (1,))[::-1]):
                if model.size % 2 == 0 and np.shares_memory(model.reshape(shape), array):
                    assert np.array_equal(view.reshape(shape).numpy(), model.reshape(shape))
                elif model.size % 2 == 0:
                    with pytest.raises(hcq.UsageError, match="without a copy"):
                        view.reshape(shape)
            if model.ndim and (model.strides[-1] == 2 or model.shape[-1] == 1):
                assert np.array_equal(view.view(np.uint8).numpy(), model.view(np.uint8))
            elif model.ndim:
                with pytest.raises(hcq.UsageError, match="not contiguous"):
                    view.view(np.uint8)


def check_random_program(spec, mode, seed, steps=10):
    rng = random.Random(f"{spec} {mode} {seed}")
    dtype, rank = rng.choice(DTYPES), rng.choice([1, 2, 2, 3, 3, 5])
    whole = tuple(rng.randrange(3, 13 if rank < 4 else 5) for _ in range(rank))
    with hcq.open(Machine(spec, seed=seed)) as gpus:
        gpu = gpus[0]
        models = [noise(whole, dtype, index) for index in range(3)]
        homes = [(gpu, False), (gpu if mode == "queue" else gpus[-1], False), (gpus[-1], True)]
        buffers = [device.array(model, host=host) for model, (device, host) in zip(models, homes, strict=True)]
        program, queue = [], gpu.copy_queue()
        for _ in range(steps):
            shape = [rng.choice([None, 0, length, *[rng.randint(1, length)] * 9]) for length in whole]
            (to, dest), (source, src) = ((rng.randrange(3), window(rng, whole, shape)) for _ in range(2))
            verb = rng.choice(["copy", "copy", "fill"] + ["write"] * (mode != "queue"))
            value = value_of(rng, dtype) if verb == "fill" else models[source][src].copy()
            if mode == "queue" and verb == "copy" and np.shares_memory(models[to][dest], models[source][src]):
                continue
            models[to][dest] = value
            program.append((verb, to, dest, source, src, value))

        def run(copy, fill, *buffers):
            for verb, to, dest, source, src, value in program:
                if verb == "copy":
                    copy(buffers[to][dest], buffers[source][src])
                else:
                    (fill if verb == "fill" else hcq.Buffer.write)(buffers[to][dest], value)

        if mode == "queue":
            run(queue.copy, queue.fill, *buffers)
            queue.submit()
        elif mode == "body":
            hcq.cond(gpu.array(np.int32([1])), lambda: run(hcq.copy, hcq.fill, *buffers))
        elif mode == "graph":
            hcq.jit(lambda *given: run(hcq.copy, hcq.fill, *given, buffers[2]))(*buffers[:2])
        else:
            run(hcq.copy, hcq.fill, *buffers)
        for buffer, model in zip(buffers, models, strict=True):
            key = window(rng, whole, [max(length // 2, 1) for length in whole])
            assert np.array_equal(buffer.numpy(), model) and np.array_equal(buffer[key].numpy(), model[key])


@pytest.mark.parametrize("mode", ["eager", "graph", "queue"])
@pytest.mark.parametrize("spec", ["gfx1100*2", "sm_90*2", "gfx1100,sm_90"])
def test_random_programs_agree_with_numpy(spec, mode):
    check_random_program(spec, mode, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "graph", "queue", "body"])
@pytest.mark.parametrize("spec", ["gfx1100*2", "gfx1200*2", "sm_90*2", "sm_120,gfx1200"])
@pytest.mark.rotate("spec")
def test_more_random_programs_agree_with_numpy(spec, mode):
    for seed in range(1, 13):
        check_random_program(spec, mode, seed)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_symbolic_bounds_take_one_capture(gpu, dtype):
    captures = []

    def move(to, source, a, b, c, d, i):
        hcq.copy(to[a:b, c:d], source[: b - a, : d - c])
        hcq.copy(to[:, i], to[:, 0])
        hcq.fill(source[a:b:2, c:d], i + 20)

    graph = hcq.jit(lambda *arguments: captures.append(move(*arguments)))
    rng, models = random.Random(2), [noise((9, 12), dtype, 1), noise((10, 20), dtype, 2)]
    to, source = buffers = [gpu.array(each) for each in models]
    for _ in range(12):
        (a, b), (c, d), i = (
            sorted(rng.choices(range(10), k=2)),
            sorted(rng.choices(range(13), k=2)),
            rng.randrange(-12, 12),
        )
        graph(to, source, a, b, c, d, i)
        models[0][a:b, c:d] = models[1][: b - a, : d - c]
        models[0][:, i] = models[0][:, 0]
        models[1][a:b:2, c:d] = i + 20
    for wrong in ((0, 10, 0, 1, 0), (0, 1, 3, 2, 0), (0, 1, 0, 1, 12)):
        with pytest.raises(hcq.UsageError):
            graph(to, source, *wrong)
    assert (
        all(np.array_equal(buffer.numpy(), model) for buffer, model in zip(buffers, models, strict=True))
        and len(captures) == 1
    )


def test_strides_follow_a_dynamic_axis_also_in_a_saved_graph(gpu, tmp_path):
    def pad(x):
        padded = gpu.empty((x.shape[0], x.shape[1] + 2), np.int32)
        hcq.copy(padded[:, 1:-1], x)
        hcq.fill(padded[:, :: x.shape[1] + 1], 7)
        return padded

    graph = hcq.capture(pad, gpu.zeros((3, 4), np.int32), dynamic={"x": {0: 9, 1: 20}})
    graph.save(tmp_path / "pad.hcq")
    for each in (graph, hcq.load(tmp_path / "pad.hcq", [gpu])):
        for shape in ((1, 1), (9, 20), (0, 3), (5, 0), (4, 7)):
            expected = np.pad(model := noise(shape), ((0, 0), (1, 1)), constant_values=7)
            assert np.array_equal(each(gpu.array(model)).numpy(), expected)


def test_a_replay_refuses_unequal_shapes_of_one_size(gpu):
    graph = hcq.jit(lambda to, source, m, n: hcq.copy(to[:m, :n], source[:n, :m]))
    to, source = gpu.zeros((4, 4), np.int32), gpu.array(noise((4, 4)))
    graph(to, source, 2, 2)
    with pytest.raises(hcq.UsageError, match="equal shapes"):
        graph(to, source, 2, 3)


def test_a_graph_takes_arguments_that_start_at_any_byte_or_overlap(gpu):
    graph = hcq.jit(lambda to, source: hcq.copy(to[:, 1:], source[:, :3]))
    for first, second in ((0, 100), (1, 102), (103, 2), (4, 0), (0, 7)):
        memory = gpu.array(model := noise(200, np.uint8))
        to, source = (
            (each[at : at + 80].view(np.int32).reshape((5, 4)) for each in (memory, model)) for at in (first, second)
        )
        (to, expected), (source, given) = to, source
        graph(to, source)
        expected[:, 1:] = given[:, :3].copy()
        assert np.array_equal(memory.numpy(), model)


@pytest.mark.parametrize("arch", ARCHS)
def test_a_rectangle_is_one_packet(arch):
    with hcq.open(f"mock:{arch}") as (gpu,):
        to, source = gpu.zeros((300, 64), np.uint8), gpu.array(model := noise((400, 100), np.uint8))
        queue = gpu.copy_queue().copy(to[:, 1:40], source[7:307, 3:42]).submit()
        (fields,) = (packet.fields for packet in rectangles(queue))
        if arch == "sm_90":
            assert [fields[each] for each in ("lines", "dest_pitch", "src_pitch", "nbytes")] == [300, 64, 100, 300 * 39]
        else:  # as ROCR's structs lay it out
            low, pitch = source.address + 700, 16 if arch == "gfx1200" else 13
            assert queue.words()[:6].tolist() == [0x401, low & 0xFFFFFFFF, low >> 32, 3, 99 << pitch, 0]
            assert queue.words()[8:].tolist() == [1, 63 << pitch, 0, 38 | 299 << 16, 0]
            assert (fields["src_pitch"], fields["rect_y"]) == (99, 299)
        assert np.array_equal(to.numpy()[:, 1:40], model[7:307, 3:42])
        graph = hcq.capture(lambda to, source, n: hcq.copy(to[:n, :8], source[:n, :8]), to, source, 300)
        assert graph.stats.nodes == 1 and "copy" in graph.dot() and "move_lattice" not in graph.dot()


@pytest.mark.parametrize("arch", ["gfx1100", "sm_90", pytest.param("gfx1200", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("shape", "key"),
    [
        ((65537, 8), np.s_[:, :4]),  # too many rows for SDMA
        ((3, 65544), np.s_[:, 1:65538]),  # too wide
        ((3, 524292), np.s_[:, 1:5]),  # too long a pitch
        ((2, 70001), np.s_[:, 1:]),  # wide, with an odd pitch
        ((2049, 3, 8), np.s_[:, :2, :4]),  # too many slices
        ((3, 3, 3, 3, 3, 8), np.s_[:2, :2, :2, :2, :2, :4]),
    ],
)
def test_what_is_past_one_packet(arch, shape, key):
    with hcq.open(f"mock:{arch}") as (gpu,):
        source, expected = gpu.array(model := noise(shape, np.uint8)), np.zeros(shape, np.uint8)
        expected[key] = model[key]
        first, second = gpu.zeros(shape), gpu.zeros(shape)
        hcq.copy(first[key], source[key])
        gpu.copy_queue().copy(second[key], source[key]).submit()
        assert np.array_equal(first.numpy(), expected) and np.array_equal(second.numpy(), expected)


def test_a_pitch_of_over_four_gigabytes(gpu):
    column = gpu.empty((2, (1 << 32) + 4))[:, 1:4]
    hcq.fill(column, 9)
    column[:, ::2].write([[1, 2], [3, 4]])
    assert [row.numpy().tolist() for row in column] == column.numpy().tolist() == [[1, 9, 2], [3, 9, 4]]


def test_transfers_larger_than_a_chunk(gpu, monkeypatch):
    monkeypatch.setattr(staging, "CHUNK_BYTES", 64)
    for key in (np.s_[:, 1:, :3], np.s_[::2, :, 1:], np.s_[:, 2, :2]):
        buffer, model = gpu.zeros((11, 5, 24), np.int32), np.zeros((11, 5, 24), np.int32)
        model[key] = noise(model[key].shape)
        buffer[key].write(model[key])
        assert np.array_equal(buffer[key].numpy(), model[key]) and np.array_equal(buffer.numpy(), model)


def test_interleaved_views_are_not_refused(gpu):
    buffer = gpu.array(model := noise((6, 8)))
    queue = gpu.copy_queue().copy(buffer[:, ::2], buffer[:, 1::2]).copy(buffer[:, 1], buffer[:, 1]).submit()
    model[:, ::2] = model[:, 1::2]
    assert np.array_equal(buffer.numpy(), model)
    with pytest.raises(hcq.UsageError, match="overlap"):
        queue.update_copy(0, dest=buffer[:, :4])
    assert hcq.capture(lambda x: hcq.copy(x[:, :4], x[:, 4:]), buffer).stats.temporary_bytes == 0
    hcq.copy(buffer[:, :4], buffer[:, ::2])  # from the same first byte
    model[:, :4] = model[:, ::2].copy()
    assert np.array_equal(buffer.numpy(), model)


@pytest.mark.parametrize("spec", ["gfx1100*2", "sm_90*2"])
def test_the_race_checker_tells_interleaved_bytes_apart(spec):
    with hcq.open(Machine(spec, schedule="lazy")) as gpus:
        shared = gpus[0].zeros((8, 8), np.int32, host=True)
        sources = [gpu.array(noise((8, 4), seed=gpu.index)) for gpu in gpus]

        def write_at(*columns):
            for gpu, source, column in zip(gpus, sources, columns, strict=True):
                gpu.copy_queue().copy(shared[:, column : column + 4], source).submit()
            return shared.numpy()

        assert np.array_equal(write_at(0, 4), np.hstack([each.numpy() for each in sources]))
        with pytest.raises(RaceError, match=f"the 4 bytes from {shared.address + 12:#x}"):
            write_at(0, 3)


@pytest.mark.parametrize(
    ("word", "bits", "message"),
    [
        (0, 5 << 29, "16 bytes"),
        (1, 2, "multiples of 4"),
        (4, 2 << 13, "multiples of 4"),
        (11, 1 << 14, "too wide"),
        (12, 1 << 11, "2,048 slices"),
        (11, 16, "overlap"),
    ],
)
def test_the_mock_holds_a_sub_window_to_its_limits(word, bits, message):
    with pytest.raises(RuleError, match=message), hcq.open("mock:gfx1100") as (gpu,):
        to, source = gpu.zeros((4, 8)), gpu.zeros((4, 8))
        words = gpu.copy_queue().copy(to[:, :3], source[:, :3]).words().copy()
        words[word] ^= bits
        gpu.copy_queue().raw(words).submit()
        gpu.synchronize()


def test_update_copy_takes_any_views(gpu):
    rng, whole, gate = random.Random(3), (5, 6, 7), gpu.signal()
    models = [noise(whole, np.int16, seed) for seed in range(2)]
    to, source = (gpu.array(each) for each in models)
    queue = gpu.copy_queue().wait(gate, 1).copy(0, 0, 8).bind()
    for step in range(10):
        shape = [rng.choice([None, 0, length, length, 2, 3]) for length in whole] if step else (2, 2, 2)
        dest, src = window(rng, whole, shape), window(rng, whole, shape)
        queue.update_copy(1, dest=to[dest], src=source[src]).submit()
        models[0][dest] = models[1][src]
    gate.value = 1
    assert np.array_equal(to.numpy(), models[0])


def test_update_copy_keeps_the_other_end(gpu):
    table, flat = gpu.array(model := noise((4, 8))), gpu.zeros(8, np.int32)
    queue = gpu.copy_queue().copy(flat, table[0]).submit()
    for wrong in ({"src": table[:, :3]}, {"src": table[:, :1]}, {"src": table[:, :2], "nbytes": 4}):
        with pytest.raises(hcq.UsageError):
            queue.update_copy(0, **wrong)
    queue.update_copy(0, src=table[:, :2]).submit()
    linked = queue._linked
    for column in range(7):
        queue.update_copy(0, src=table[:, column : column + 2]).submit()
        assert np.array_equal(flat.numpy(), model[:, column : column + 2].ravel())
    assert queue._linked is linked
    with pytest.raises(hcq.UsageError, match="equal shapes"):
        queue.update_copy(0, src=table[:2, :4])
    late = gpu.copy_queue().copy(0, table[:, 6:])
    with pytest.raises(hcq.UsageError, match="placeholder"):
        late.submit()
    late.update_copy(0, dest=table[:, :2]).submit()
    assert np.array_equal(table[:, :2].numpy(), model[:, 6:])


def test_a_queue_states_its_limit():
    with hcq.open("mock:gfx1100") as (gpu,):
        to, source = (gpu.empty((packets.MAX_PACKETS + 1, 3)) for _ in range(2))
        with pytest.raises(hcq.UsageError, match=r"65,536 packets.*hcq\.copy"):
            gpu.copy_queue().copy(to[:, 0], source[:, 0])


def test_what_needs_contiguous_memory_refuses_a_view(gpu, kernels):
    buffer, dense = gpu.zeros((3, 4), np.int32), gpu.zeros(3, np.int32)
    view, queue = buffer[:, 0], gpu.compute_queue().exec(kernels.store, (dense, 0, 0), 1, 1).submit()
    graph = hcq.jit(lambda x: kernels.store[1, 1](x, 0, 0))
    graph(dense), kernels.store[1, 1](dense, 0, 0)  # so that the native paths are ready

    def twice(x):
        for each in (x[0], x[0], x[:, 0]):
            kernels.store[1, 1](each, 0, 1)

    for mistake in (
        lambda: kernels.store[1, 1](view, 0, 1),
        lambda: kernels.store[view, 1](dense, 0, 1),
        lambda: queue.exec(kernels.store, (view, 0, 1), 1, 1),
        lambda: queue.update_exec(0, args=(view, 0, 1)),
        lambda: graph(view),
        lambda: hcq.capture(lambda x: graph(x[:, 0]), buffer),
        lambda: hcq.jit(twice)(buffer),
        lambda: hcq.allreduce([view]),
        lambda: hcq.TensorMap(gpu.zeros((8, 64), np.int32)[:, :32], (8, 8)),
        lambda: np.from_dlpack(gpu.zeros((3, 4), host=True)[:, 0]),
    ):
        with pytest.raises(hcq.UsageError, match="contiguous"):
            mistake()
    assert not buffer.numpy().any()


def test_wrong_views_are_refused(gpu):
    buffer = gpu.zeros((4, 7))
    for mistake in (
        lambda: buffer[:, ::0],
        lambda: buffer[:, 7],
        lambda: buffer[..., ...],
        lambda: buffer[:, [1]],
        lambda: buffer[:, True],
        lambda: hcq.copy(buffer[:2, :3], buffer[:3, 5:]),
        lambda: hcq.copy(gpu.zeros(6), buffer[:2, :3]),
        lambda: buffer[:2, :3].write(np.zeros((3, 2), np.uint8)),
        lambda: hcq.fill(buffer[:, :4].view(np.int32), 1),
    ):
        with pytest.raises(hcq.UsageError):
            mistake()


def test_strided_work_is_profiled_and_drawn(gpu, tmp_path):
    buffer = gpu.array(model := noise((4, 8)))
    graph = hcq.capture(lambda x: hcq.copy(x[:, 2:4], x[:, :2]), buffer)
    with hcq.profile(tmp_path / "trace.json"):
        hcq.copy(buffer[:, :2], buffer[:, 6:])
        graph(buffer)
        gpu.copy_queue().copy(buffer[:, 4:6], buffer[:, 2:4]).submit()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["args"].get("bytes") for each in events if each["name"] == "copy"] == [32, 32, None]
    assert np.array_equal(buffer.numpy(), np.tile(model[:, 6:], 4))
    assert "copy 32 bytes, strided" in graph.dot()
