"""`hcq replay`"""

import zipfile

import numpy as np
import pytest

import hcq
from hcq.cli import main
from tests.graph.kernels import mix, plus, scale, words


@pytest.fixture
def replay(any_gpu, tmp_path, monkeypatch, capsys):
    def step(y, state, *, n):
        mix[1, 4](y, state["x"], 2, n)
        return plus(y, 1), n / 2

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hcq, "open", lambda spec: KeptOpen([any_gpu]) if spec is None else OPEN(spec))
    hcq.capture(step, words(any_gpu, 0, 0, 0, 0), {"x": words(any_gpu, 0, 0, 0, 0)}, n=1).save("step.hcq")
    np.save("y.npy", np.uint32([1, 1, 1, 1]))
    np.save("x.npy", np.uint32([1, 2, 3, 4]))

    def run(line, file="step.hcq"):
        code = main(["replay", file, *line.split(" ")])
        out, err = capsys.readouterr()
        return code, out + err

    return run


OPEN = hcq.open


class KeptOpen(list):
    """Saves opening the same devices for each command."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.synchronize()

    def synchronize(self):
        self[0].synchronize()


EXPECTED = {"y": [5, 7, 9, 1], "result[0]": [6, 8, 10, 2], "result[1]": 1.5}


@pytest.mark.parametrize(
    "line",
    [
        "y.npy x.npy 3 --devices mock:gfx1100",
        "n=3 state[x]=x.npy y=y.npy",
        "state['x']=x.npy y.npy 3.0",
        "all.npz",
        "some.NPZ 0x3",
        "y=swapped.npy table.npy n=three.npy",
    ],
)
def test_inputs_come_by_name_in_order_or_from_an_archive(replay, line):
    arrays = {"y": np.load("y.npy"), "state['x']": np.load("x.npy")}
    np.savez("all.npz", n=3, **arrays)
    with open("some.NPZ", "wb") as file:
        np.savez_compressed(file, **arrays)
    np.save("swapped.npy", np.ones(4, ">f8"))
    np.save("table.npy", np.asfortranarray([[1, 2], [3, 4]]))
    np.save("three.npy", [3])
    assert replay(f"-o out.npz {line}") == (0, "")
    with np.load("out.npz") as outputs:
        assert {name: outputs[name].tolist() for name in outputs} == EXPECTED


def test_outputs_are_printed_unless_they_are_saved(replay):
    printed = "y = [2, 0, 0, 0]  # uint32[4]\nresult[0] = [3, 1, 1, 1]  # uint32[4]\nresult[1] = 0.5  # float64[]\n"
    assert replay("zeros x.npy 1") == (0, printed)


def test_one_output_may_go_to_a_npy_file(replay, any_gpu):
    hcq.capture(lambda file, a: scale[1, 2](file, a), any_gpu.empty(2, np.float32), 1.0).save("scale.hcq")
    np.save("two.npy", [1, 2])
    for name in ("out.npy", "out.npz"):
        assert replay(f"two.npy -2.5 -o {name}", "scale.hcq") == (0, "")
    with np.load("out.npz") as outputs:
        assert np.load("out.npy").tolist() == outputs["file"].tolist() == [-2.5, -5]


def test_a_graph_describes_itself(replay):
    assert replay("--describe")[1].splitlines() == [
        "step: 2 nodes",
        "  takes y: uint32[4], written",
        "  takes state['x']: uint32[4]",
        "  takes n: an integer",
        "  gives result[0]: uint32[4]",
        "  gives result[1]: a float",
    ]


def test_wrong_inputs_get_one_line_and_leave_no_output(replay, tmp_path):
    np.save("long.npy", np.zeros(5, np.uint32))
    np.save("fractions.npy", np.full(4, 0.5))
    np.save("objects.npy", np.array([None] * 4), allow_pickle=True)
    np.savez("unknown.npz", z=1)
    np.savez("objects.npz", y=np.array([None] * 4))
    with zipfile.ZipFile("huge.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("y.npy", bytes(1 << 20))
    (tmp_path / "table.csv").write_text("1,2,3,4\n")
    (tmp_path / "short.npy").write_bytes((tmp_path / "y.npy").read_bytes()[:-1])
    (tmp_path / "text.npz").write_text("1")
    before = set(tmp_path.iterdir())
    for line, message in [
        ("y.npy", "no input for state['x'] (uint32[4]), n (an integer)"),
        ("y.npy x.npy 1 2", "2 is one input too many"),
        ("z=1", "no argument 'z'"),
        ("n=1 n=2", "n is given twice"),
        ("y.npy x.npy 1,5", "'1,5' is not a number"),
        ("y.npy x.npy 1.5", "not a whole number"),
        ("y.npy x.npy x.npy", "not one number"),
        ("y.npy x.npy 4000000000", "argument 3 of mix"),
        ("long.npy x.npy 1", "y takes uint32[4]: an array of shape (5,)"),
        ("fractions.npy x.npy 1", "do not all fit"),
        ("objects.npy x.npy 1", "cannot read objects.npy"),
        ("table.csv x.npy 1", "cannot read table.csv"),
        ("short.npy x.npy 1", "cannot read short.npy"),
        ("absent.npy x.npy 1", "No such file"),
        ("unknown.npz", "has an array 'z'"),
        ("objects.npz", "cannot read objects.npz"),
        ("text.npz", "cannot read text.npz"),
        ("huge.npz", "too many"),
        ("y.npy x.npy 1 -o out.npy", "the graph gives 2"),
        ("y.npy x.npy 1 -o out.txt", "out.npz or out.npy"),
        ("y.npy x.npy 1 --devices mock:sm_90", "compiled for gfx1100"),
    ]:
        code, text = replay(f"-o out.npz {line}")
        assert code == 2 and message in text and text.count("\n") == 1, (line, text)
    assert set(tmp_path.iterdir()) == before


def save_copy(gpu, dtype):
    def duplicate(x):
        hcq.copy(result := gpu.empty(2, dtype), x)
        return result

    hcq.capture(duplicate, gpu.zeros(2, dtype)).save("copy.hcq")


@pytest.mark.parametrize("dtype", [np.float16, np.int16, np.float32])
def test_a_file_of_bfloat16_does_not_pass_for_another_type(replay, any_gpu, dtype):
    np.save("x.npy", np.ones(2, pytest.importorskip("ml_dtypes").bfloat16))
    save_copy(any_gpu, dtype)
    code, text = replay("x.npy", "copy.hcq")
    assert code == 2 and "bare bytes" in text


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_an_output_of_a_type_that_numpy_lacks_serves_as_the_next_input(replay, any_gpu, name):
    dtype = getattr(pytest.importorskip("ml_dtypes"), name)
    np.save("x.npy", np.float32([1.5, -2]))
    save_copy(any_gpu, dtype)
    assert replay("x.npy -o once.npy", "copy.hcq") == replay("once.npy -o twice.npz", "copy.hcq") == (0, "")
    with np.load("twice.npz") as archive:
        assert archive["result"].view(dtype).tolist() == [1.5, -2]


@pytest.mark.parametrize(("word", "value"), [("-1e-3", -0.001), ("-.5", -0.5), ("-2.", -2), ("-0x10", -16)])
def test_a_negative_number_is_no_option(replay, word, value):
    hcq.capture(lambda a: a, 1.0).save("number.hcq")
    assert replay(f"{word} -o out.npy", "number.hcq") == (0, "") and np.load("out.npy") == value


def test_a_file_of_several_graphs_and_buffers(replay, any_gpu):
    total, ones = words(any_gpu, 1, 2), words(any_gpu, 1, 1)
    add, peek = hcq.capture(lambda x: mix[1, 2](total, x, 1, 2), ones), hcq.capture(lambda: plus(total, 1))
    hcq.save("all.hcq", {"add": add, "peek": peek, "total": total, "ones": ones})
    hcq.save("one.hcq", {"peek": peek, "total": total})
    hcq.save("none.hcq", {"total": total})
    assert replay("--describe", "all.hcq")[1].splitlines() == [
        "add: 1 nodes",
        "  takes x: uint32[2]",
        "peek: 1 nodes",
        "  gives result: uint32[2]",
        "@total: uint32[2]",
        "@ones: uint32[2]",
    ]
    assert replay("--graph add @ones", "all.hcq") == (0, "@total = [4, 7]  # uint32[2]\n")
    assert replay("-o out.npy", "one.hcq") == (0, "") and np.load("out.npy").tolist() == [2, 3]
    for line, file, message in [
        ("zeros", "all.hcq", "several graphs; give --graph with one of 'add', 'peek'"),
        ("--graph total", "all.hcq", "no graph 'total'"),
        ("--graph add x=@twos", "all.hcq", "no buffer @twos; it has @total, @ones"),
        ("zeros", "none.hcq", "holds no graph"),
        ("--graph step", "step.hcq", "leave out --graph"),
    ]:
        code, text = replay(line, file)
        assert code and message in text


def test_an_array_gives_the_lengths_of_dynamic_axes(replay, any_gpu):
    hcq.capture(lambda x: x[1:], words(any_gpu, 0), dynamic={"x": {0: 5}}).save("tail.hcq")
    np.save("long.npy", np.zeros(6, np.uint32))
    np.save("table.npy", np.zeros((2, 2), np.uint32))
    np.savez("x.npz", x=np.uint32([7, 8]))
    assert "takes x: uint32[up to 5]" in replay("--describe", "tail.hcq")[1]
    for line, text in [
        ("x.npy", "result = [2, 3, 4]"),
        ("x.npz", "result = [8]"),
        ("zeros", "result = [0, 0, 0, 0]"),
        ("long.npy", "is 6, but must be from 0 to 5"),
        ("table.npy", "another number of axes"),
    ]:
        assert text in replay(line, "tail.hcq")[1]
