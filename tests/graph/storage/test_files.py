"""Saving a graph, and loading a file that may hold anything."""

import base64
import copy
import hashlib
import json
import math
import os
import random
import struct
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import hcq
from hcq.graph.storage import envelope
from tests.graph.kernels import SOURCE, add, count, mix, plus, read, remember, through_integer, twice, words


def split(path):
    """As docs/graphs.md describes the format."""
    content = path.read_bytes()
    magic, version, manifest_bytes, data_bytes = struct.unpack_from("<8sIIQ", content)
    assert (magic, version, len(content)) == (b"\x89hcq\r\n\x1a\n", 2, 24 + manifest_bytes + data_bytes + 32)
    assert hashlib.sha256(content[:-32]).digest() == content[-32:]
    return json.loads(content[24 : 24 + manifest_bytes], parse_constant=pytest.fail), content[24 + manifest_bytes : -32]


def join(path, manifest, data, version=2):
    text = manifest if isinstance(manifest, bytes) else json.dumps(manifest).encode()
    content = struct.pack("<8sIIQ", b"\x89hcq\r\n\x1a\n", version, len(text), len(data)) + text + data
    path.write_bytes(content + hashlib.sha256(content).digest())


def sample(gpu):
    weights = words(gpu, 1, 2, 3, 4)

    def step(y, n, *, a):
        mix[1, 4](y[:n], weights, a, n)
        hcq.fill(y[3:], a)
        hcq.copy(weights, plus(weights, 10))
        return {"head": plus(y, 0)[:n], "half": n / 2}

    return hcq.capture(step, words(gpu, 0, 0, 0, 0), 1, a=0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "graph.hcq"


@pytest.fixture
def saved(any_gpu, path):
    sample(any_gpu).save(path)
    return path


def test_a_loaded_graph_goes_on_from_the_saved_closure(gpu, hcq_devices, path):
    graph = sample(gpu)
    graph(words(gpu, 0, 0, 0, 0), 0, a=0)
    graph.save(str(path))
    loaded = hcq.load(path, hcq_devices)
    assert (len(loaded), repr(loaded), loaded.dot()) == (len(graph), repr(graph), graph.dot())
    for each in (loaded, graph):
        y = words(gpu, 1, 1, 1, 1)
        first, second = each(y, 2, a=2), each(a=1, y=y, n=1)
        assert (read(first["head"]), first["half"], read(second["head"]), read(y)) == (
            [25, 27],
            1,
            [96],
            [96, 27, 1, 1],
        )
        with pytest.raises(hcq.UsageError, match="end of a slice is 5"):
            each(y, 5, a=1)


def test_saving_what_was_loaded_settles_on_one_file(any_gpu, saved):
    contents = []
    for _ in range(3):
        hcq.load(saved, any_gpu).save(saved)
        contents.append(saved.stat().st_size)
    assert contents[1] == contents[2]


def test_variables_are_saved_and_each_load_has_its_own(gpu, path):
    out = words(gpu, 0, 0)
    graph = hcq.capture(lambda out: (count[1, 1](out), twice[1, 1](out[1:])), out)
    graph(out)
    graph.save(path)
    for each in (hcq.load(path, gpu), graph, hcq.load(path, gpu)):
        each(out)
        assert read(out) == [203, 406]


def test_addresses_cannot_be_saved(gpu, path):
    y = words(gpu, 0)
    with pytest.raises(hcq.UsageError, match="address"):
        hcq.capture(lambda: through_integer.on(gpu)[1, 1](y.address, 1)).save(path)
    remember[1, 1](y)
    with pytest.raises(hcq.UsageError, match="address"):
        hcq.capture(lambda: count[1, 1](y)).save(path)
    assert not list(path.parent.iterdir())


class Pair(NamedTuple):
    x: object
    a: object


def test_constants_containers_and_dtypes_survive(any_gpu, path):
    constants = [None, True, "é\n\ud800", b"\0", 2**100, -0.0, math.inf, np.float16(0.1), (1, [2]), {(1, "a"): {}}]
    record = np.dtype([("a", "u1"), ("b", "f4", (2,)), ("c", [("d", "i2")])], align=True)
    buffers = [
        any_gpu.zeros((2, 0, 3), dtype, host=True) for dtype in (ml_dtypes.bfloat16, record, "V3", "M8[ns]", bool)
    ]

    @hcq.jit(static="k")
    def step(pair, k, *rest, **more):
        return Pair(pair.x, pair.a * math.inf), k, rest, more

    hcq.capture(step, Pair(buffers, 1.0), constants, 1, "mode", z=2).save(path)
    loaded = hcq.load(path, any_gpu)
    pair, k, rest, more = loaded((buffers, -1), constants, 5, "mode", z=6)
    assert (pair, repr(k), rest, more) == ((buffers, -math.inf), repr(constants), (5, "mode"), {"z": 6})
    with pytest.raises(hcq.UsageError, match="'other'"):
        loaded((buffers, -1), constants, 5, "other", z=6)


def test_a_kernel_without_a_signature_is_saved(gpu, path):
    untyped, y = hcq.Kernel.from_binary(hcq.compile(SOURCE, gpu.arch), "add"), words(gpu, 1)
    hcq.capture(lambda y, a: (untyped[1, 1](y, y, a), untyped[1, 1](y, y, np.uint32(10))), y, np.uint32(0)).save(path)
    loaded = hcq.load(path, gpu)
    loaded(y, np.uint32(100))
    with pytest.raises(hcq.UsageError, match=r"numpy.uint32"):
        loaded(y, 1)
    assert read(y) == [111]


def test_a_failed_save_leaves_the_old_file(any_gpu, saved):
    before, freed = saved.read_bytes(), words(any_gpu, 1)
    graph = hcq.capture(lambda: plus(freed, 1))
    freed.free()
    for each, message in [(graph, "freed"), (hcq.capture(lambda: print), "cannot hold a builtin")]:
        with pytest.raises(hcq.UsageError, match=message):
            each.save(saved)
    with pytest.raises(hcq.UsageError, match="cannot write"):
        sample(any_gpu).save(saved / "below")
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_saving_follows_a_link_and_keeps_permissions(any_gpu, saved):
    link = saved.with_name("link")
    link.symlink_to(saved)
    saved.chmod(0o640)
    hcq.capture(lambda: 5).save(link)
    assert link.is_symlink() and saved.stat().st_mode & 0o777 == 0o640 and hcq.load(saved, [])() == 5


@pytest.mark.parametrize("hcq_spec", ["mock:gfx1100,sm_90,gfx1100"])
def test_gpus_are_taken_in_order_or_keep_their_indices(gpus, path):
    def step(x):
        there = gpus[0].empty(1, np.uint32)
        hcq.copy(there, plus(x, 1))
        return plus(there, 1)

    hcq.capture(step, words(gpus[1], 0)).save(path)
    for devices, owner in [(gpus, 0), (gpus[:2], 0), ([gpus[2], gpus[1]], 2)]:
        result = hcq.load(path, devices)(words(gpus[1], 5))
        assert (read(result), result.device) == ([7], gpus[owner])
    for devices, message in [
        (gpus[1:], "compiled for sm_90, and cannot run on GPU 2"),
        (gpus[0], r"uses GPU 0 \(gfx1100\), GPU 1 \(sm_90\), so give it 2 GPUs, not 1"),
        ("mock:sm_90", "takes the devices"),
    ]:
        with pytest.raises(hcq.UsageError, match=message):
            hcq.load(path, devices)


def test_a_damaged_file_is_refused(any_gpu, saved):
    content, (manifest, data) = saved.read_bytes(), split(saved)
    cases = [(content[:length], "cut short") for length in (3, 20, 100, len(content) - 1)]
    cases += [(b"", "empty"), (b"\x93NUMPY\1\0" * 9, "not a graph file"), (content + b"\n", "damaged")]
    cases += [(content.replace(b"\r\n", b"\n"), "as text"), (content.decode("latin-1").encode(), "as text")]
    cases += [(content[:at] + b"\xfe" + content[at + 1 :], "checksum") for at in (30, len(content) - 40)]
    cases += [(content[:12] + b"\xff" * 4 + content[16:], "at most"), (content[:16] + b"\xff" * 8, "at most")]
    for damaged, message in cases:
        saved.write_bytes(damaged)
        with pytest.raises(hcq.UsageError, match=f"graph.hcq: .*{message}"):
            hcq.load(saved, any_gpu)
    for text, version, message in [
        (manifest, 3, "newer hcq"),
        (b"[" * 100_000, 1, "manifest"),
        (b"\xff", 1, "manifest"),
    ]:
        join(saved, text, data, version)
        with pytest.raises(hcq.UsageError, match=message):
            hcq.load(saved, any_gpu)
    os.mkfifo(pipe := saved.with_name("pipe"))
    for other in (saved.parent, saved.with_name("missing"), pipe):
        with pytest.raises(hcq.UsageError, match="cannot load"):
            hcq.load(other, any_gpu)


@pytest.mark.parametrize(
    "limit", ["MAX_NODES", "MAX_BUFFER_BYTES", "MAX_MOVED_BYTES", "MAX_MANIFEST_BYTES", "MAX_DATA_BYTES"]
)
def test_limits_hold_for_saving_and_loading(any_gpu, saved, monkeypatch, limit):
    monkeypatch.setattr(envelope, limit, 3)
    for attempt in (lambda: hcq.load(saved, any_gpu), lambda: sample(any_gpu).save(saved)):
        with pytest.raises(hcq.UsageError, match="at most 3 "):
            attempt()


def test_launches_that_differ_only_in_their_views_keep_their_order_and_their_checks(gpu, path):
    def step(y, x):
        for index in (0, 2, 1, 2):
            mix[1, 1](y[index:], x, 3, 1)
            hcq.copy(x[:1], y[index : index + 1])
            mix[1, 1](y, x[index:], 5, 1)

    eager, loaded = ([words(gpu, 1, 2, 3), words(gpu, 4, 5, 6)] for _ in range(2))
    hcq.capture(step, *eager).save(path)
    step(*eager)
    hcq.load(path, gpu)(*loaded)
    assert list(map(read, loaded)) == list(map(read, eager))

    manifest, data = split(path)
    (first, places, columns), other = manifest["repeats"]
    assert (len(manifest["nodes"]), places) == (6, [3, 6, 9])
    damaged = [
        [1, places, columns],
        [first, [3, 6, 12], columns],
        [first, [3, 6, 6], columns],
        [first, [3, 6, -3], columns],
        [first, [3, 6, 9.0], columns],
        [first, places, columns[:3]],
    ]
    damaged += [[first, places, [views, *columns[1:]]] for views in ([0, 0], [0] * 4, [0, 0, -1], [0, 0, 99])]
    for row in [*damaged, [first, places, [columns[0]] * 4]]:
        join(path, manifest | {"repeats": [row, other]}, data)
        with pytest.raises(hcq.UsageError, match="manifest"):
            hcq.load(path, gpu)


def test_a_file_cannot_reach_outside_its_buffers(any_gpu, saved):
    manifest, data = split(saved)
    y = words(any_gpu, 0, 0, 0, 0, 9)
    join(saved, manifest | {"checks": []}, data)
    with pytest.raises(hcq.UsageError, match=r"slice|leaves its buffer"):
        hcq.load(saved, any_gpu)(y[:4], 5, a=1)

    _, view, *_ = manifest["nodes"][1]
    for shape, offset in [([2], 12), ([1], 16), ([1], -4), ([-1], 12), ([{"number": 0}], 12), ([1], {"number": 0})]:
        manifest["views"][view][2:4] = shape, offset
        join(saved, manifest, data)
        with pytest.raises(hcq.UsageError, match="view"):
            hcq.load(saved, any_gpu)(y[:4], 4, a=1)
    assert read(y) == [0, 0, 0, 0, 9]


def test_a_launch_in_a_file_is_checked_as_a_users_would_be(any_gpu, saved):
    manifest, data = split(saved)
    launch = manifest["nodes"][0]
    _, _, geometry, (y, x, a, n) = launch
    manifest["numbers"].append(["constant", 4096])
    for launch[2:], message in [
        ((geometry, [y, x, a]), "wrong arguments"),
        ((geometry, [y, 0, a, n]), "not a const pointer"),
        ((geometry, [y, x, y, n]), "not a uint32"),
        ((geometry, [y, x, 1 << 32, n]), "argument 2 of mix is 4,294,967,296"),
        (([*geometry[:3], len(manifest["numbers"]) - 1, *geometry[4:]], [y, x, a, n]), "block.x of mix is 4,096"),
    ]:
        join(saved, manifest, data)
        with pytest.raises(hcq.UsageError, match=message):
            hcq.load(saved, any_gpu)


def places(tree):
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(item, dict | list):
            yield from places(item)


def load_mutations(saved, gpu, count):
    """The types of what comes of loading the file, each time with one value of its manifest changed."""
    original, data = split(saved)
    odd = [
        None,
        True,
        -1,
        0,
        1,
        2,
        7,
        1 << 33,
        1 << 62,
        1 << 200,
        0.5,
        "",
        "add",
        "O",
        [],
        [0],
        {},
        {"number": 0},
        {"view": 0},
    ]
    pick, outcomes = random.Random(0), set()
    for _ in range(count):
        manifest = copy.deepcopy(original)
        parent, key = pick.choice(list(places(manifest)))
        if pick.random() < 0.1:
            del parent[key]
        else:
            parent[key] = pick.choice(odd)
        join(saved, manifest, data)
        try:
            outcomes.add(type(loaded := hcq.load(saved, gpu)))
            assert type(loaded) is dict or loaded.dot()
        except (hcq.UsageError, hcq.OutOfMemoryError) as error:
            outcomes.add(type(error))
    return outcomes


def test_any_manifest_is_loaded_or_refused(any_gpu, saved):
    assert load_mutations(saved, any_gpu, 600) >= {hcq.Graph, hcq.UsageError}


WITHOUT_COMPILERS = """
import sys, numpy as np, hcq
with hcq.open("mock:gfx1100,sm_90") as gpus:
    graph, x = hcq.load(sys.argv[1], gpus), gpus[0].array(np.uint32([1, 2, 3, 4]))
    print([(result["tail"].numpy().tolist(), result["rest"]) for result in (graph(x, 1), graph(x, start=2))])
assert not {"hcq.amd.compiler", "hcq.nv.compiler"} & set(sys.modules)
"""


@pytest.mark.parametrize("version", range(1, envelope.VERSION + 1))
def test_a_file_of_each_version_runs_without_a_compiler(path, version):
    """tools/make_graph_fixture.py has the source of its kernel, and a function with these results."""
    path.write_bytes(base64.decodebytes(Path(__file__).with_name(f"version_{version}.hcq.base64").read_bytes()))
    child = subprocess.run([sys.executable, "-c", WITHOUT_COMPILERS, path], capture_output=True, text=True, timeout=120)
    assert (child.stdout, child.stderr) == ("[([23, 34, 45], 3), ([35, 46], 2)]\n", "")


def test_a_kernel_that_uses_a_peer_needs_that_link_again(path):
    with hcq.open("mock:sm_90*2") as gpus:
        hcq.capture(lambda xs: hcq.allreduce(xs, algorithm="direct"), [gpu.zeros(8, np.int32) for gpu in gpus]).save(
            path
        )
    refusal = pytest.raises(hcq.UsageError, match=r"GPU 1 .* no peer link; .* capture and save it on these")
    with hcq.open(hcq.mock.Machine("sm_90*2", p2p="off")) as gpus, refusal:
        hcq.load(path, gpus)


def test_strided_copies_and_fills_are_saved_and_checked(gpu, path):
    def step(table, column):
        hcq.copy(table[:, column], table[:, 0])
        hcq.fill(table[1:, :2], 9)
        add[1, 1](table[0], table[0], 100)

    table = gpu.array(np.arange(12, dtype=np.uint32).reshape(3, 4))
    hcq.capture(step, table, 1).save(path)
    hcq.load(path, gpu)(table, 3)
    assert read(table) == [[100, 1, 2, 0], [9, 9, 6, 4], [9, 9, 10, 8]]

    manifest, data = split(path)
    (_, _, column), (_, block, nine, _), launch = manifest["nodes"]
    manifest["views"] += [[0, "uint32", [2, 3], 0, [0, 28], [16, 4]], [0, "uint32", [3, 2], 0, [0, 40], [16, 4]]]
    manifest["views"] += [[0, "uint32", [2], 0, [0, 10], [6]]]
    wide, tall, odd = range(len(manifest["views"]))[-3:]
    for node, message in [
        (["copy", wide, tall], "equal shapes"),
        (["fill", block, nine, 8], "within an element"),
        (["fill", odd, nine, 4], "step by multiples"),
        ([*launch[:3], [{"view": column}, *launch[3][1:]]], "strided view"),
    ]:
        join(path, manifest | {"nodes": [node]}, data)
        with pytest.raises(hcq.UsageError, match=message):
            hcq.load(path, gpu)
