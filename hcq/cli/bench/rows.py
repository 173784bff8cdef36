"""The rows of `hcq bench`, and their targets."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from hcq.cli.bench import loops, workloads
from hcq.cli.bench.loops import LoopMaker
from hcq.cli.bench.timing import TurnMedians, show_time
from hcq.cli.bench.workloads import Workload, chain

UNIT = "replay-10"  # its time is R
IMPORT_TARGET = 50_000


class BenchRow(NamedTuple):
    title: str
    loop: LoopMaker
    workload: Workload
    most_us: float | None = None
    most_times: float | None = None  # the control's time
    most_extra_us: float | None = None  # beyond the control's time
    control: str | None = UNIT  # the row that is timed in turns with it
    batch: int = 32  # calls
    batches: int = 15  # on mock GPUs, whose time goes into running them
    gpus: int = 1
    overwrites: bool = False  # a later call can hide a lost one, so each batch is checked before the next
    per_node: bool = False
    has_rounds: bool = False  # the words for each are counted
    has_partner: bool = False  # a second process


_TEN, _THOUSAND, _RELAY = partial(chain, 10), partial(chain, 1000), partial(workloads.relay, 4, 500)
_SHARED, _MORE_SHARED = (partial(workloads.chain_on_arguments, kernels) for kernels in (1000, 10_000))
_short = partial(BenchRow, workload=_TEN)
_long = partial(BenchRow, loop=loops.replay, batch=8, batches=5)
_loop = partial(_short, most_times=1.5, batch=8, batches=5)
_view = partial(BenchRow, workload=workloads.windows, most_times=2)
_transfer = partial(BenchRow, overwrites=True, batches=9)
_allreduce = partial(_transfer, workload=partial(workloads.sums, 8), batch=8, gpus=8)
_build = partial(BenchRow, loop=loops.build, most_us=5, control=None, batch=1, batches=7, per_node=True)
_load = partial(_build, loop=loops.load, most_us=None, most_times=1)

ROWS = {
    UNIT: _short("replay, 10 kernels, 2 inputs changed", loops.replay, control=None),
    "replay-1000": _long("replay, 1,000 kernels, 2 inputs changed", workload=_THOUSAND, most_us=1, most_times=1.5),
    "replay-10000": _long(
        "replay, 10,000 kernels, 2 inputs changed", workload=partial(chain, 10_000), most_times=1.3, batch=4, batches=3
    ),
    "replay-shared": _long("replay, 1,000 kernels that all use those 2", workload=_SHARED),
    "replay-inputs": _long(
        "replay, 1,000 kernels, 1,000 inputs changed", workload=partial(workloads.chain_of_inputs, 1000), most_us=20
    ),
    "replay-4-gpus": _long("replay, 4 GPUs, 500 kernels and 500 copies", workload=_RELAY, most_us=10, gpus=4),
    "replay-python": _short("replay, inputs in a namespace", loops.replay_namespace, most_times=4),
    "replay-dataclass": _short("replay, inputs in a dataclass", loops.replay_dataclass, most_times=4),
    "replay-keyword": _short("replay, a keyword-only input", loops.replay_keyword_only, most_times=4),
    "replay-output": _short("replay, a new buffer returned and dropped", loops.replay_dropping_results),
    "replay-kept": _short("replay, a new buffer returned and kept", loops.replay_keeping_results, most_times=6),
    "replay-number": _short("replay, a number returned", loops.replay_returning_number, most_times=6),
    "replay-slice": _short("replay, a slice returned", loops.replay_returning_slice, most_times=6),
    "replay-capturing": _short("replay while another thread captures", loops.replay_beside_capture, most_times=2),
    "replay-loop": _loop("replay, a loop of 10 kernels, bound 16", partial(loops.replay_in_loop, 16), has_rounds=True),
    "replay-loop-4096": _loop(
        "replay, a loop of 10 kernels, bound 4,096", partial(loops.replay_in_loop, 4096), batch=4, batches=3
    ),
    "jit": _short("@hcq.jit, 10 kernels, 2 inputs changed", loops.jit, most_extra_us=0.5),
    "eager": BenchRow("eager launch, 3 buffers", loops.launch, workloads.one_launch, most_us=2),
    "eager-slices": BenchRow("eager launch on 2 fresh slices", loops.launch_slices, workloads.sliding, most_times=6),
    "update-exec": BenchRow("update_exec, then submit", loops.update_exec, workloads.one_launch, most_us=1),
    "update-copy": BenchRow("update_copy, then submit", loops.update_copy, workloads.one_copy, most_us=1),
    "slice": _view("buffer[a:b]", loops.slices),
    "view": _view("buffer.view(dtype)", loops.views),
    "reshape": _view("buffer.reshape(shape)", loops.reshapes),
    "empty": BenchRow("empty, then dropping it", loops.allocations, workloads.one_launch, most_times=4),
    "copy": BenchRow("eager copy of 1 KiB", loops.eager, workloads.one_copy, most_times=4),
    "fill": _transfer("eager fill of 1 KiB", loops.eager, workloads.one_fill, most_times=4),
    "write": _transfer("write of 1 KiB", loops.eager, workloads.one_write, most_times=8),
    "allreduce-jit": _allreduce("jitted allreduce of 1 KiB on 8 GPUs", loops.jit),
    "allreduce-eager": _allreduce(
        "eager allreduce of 1 KiB on 8 GPUs", loops.eager, most_times=1.3, control="allreduce-jit"
    ),
    "allreduce-ranks": _transfer(
        "captured allreduce of 1 KiB over 2 processes",
        loops.replay,
        workloads.sums_with_partner,
        most_us=1,
        batches=5,
        gpus=2,
        has_partner=True,
    ),
    "build": _build("capture and build, for each of 1,000 nodes", workload=_THOUSAND),
    "build-layers": _build("capture and build, other buffers in each node", workload=partial(workloads.layers, 1000)),
    "build-shared": _build("capture and build, 2 inputs in each node", workload=_SHARED),
    "build-10000": _build("capture and build, the same of 10,000 nodes", workload=_MORE_SHARED, batches=5),
    "build-4-gpus": _build("capture and build, the 1,000 nodes on 4 GPUs", workload=_RELAY, gpus=4),
    "load": _load("hcq.load, for each of 1,000 nodes", workload=_SHARED, control="build-shared"),
    "load-10000": _load("hcq.load, for each of 10,000 nodes", workload=_MORE_SHARED, control="build-10000", batches=5),
}


def show_ratio(ratio: float, control: str | None) -> str:
    return f"{ratio:.3g} R" if control == UNIT else f"{ratio:.3g} x {control}"


def judge(row: BenchRow, median: float, in_turns: TurnMedians | None) -> tuple[str, bool] | None:
    """A row's targets in words, and whether all are met."""

    def verdicts() -> Iterator[tuple[str, bool]]:
        if row.most_us:
            yield show_time(row.most_us), median <= row.most_us
        if in_turns and row.most_times:
            yield show_ratio(row.most_times, row.control), in_turns.own <= row.most_times * in_turns.control
        if in_turns and row.most_extra_us:
            yield f"{row.most_extra_us} us more than R", in_turns.own <= in_turns.control + row.most_extra_us

    judged = dict(verdicts())
    return (f"target {' and '.join(judged)}", all(judged.values())) if judged else None
