"""Measure hcq and tinygrad on the same work in the same run, both on hcq's mock GPUs.

    python tools/compare_tinygrad.py gfx1100 sm_89      # tinygrad has no Hopper

tinygrad is called at its driver layer (`HCQGraph`, `HCQProgram`, `HWQueue`), below `Tensor` and `TinyJit`, which only
add time; so its build leaves the tracing out, while hcq's includes the capture. Its graphs and bound queues cannot be
patched while they run, so a batch goes round as many copies of one as it has calls, just as hcq's goes round its
images. The two take turns, batch by batch, and both sides' results are checked against numpy.

All rows take minutes for each chip, and a table comes only at their end, so progress goes to stderr.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
from tinygrad_on_mock import install

from hcq.cli.bench import add_selection, loops
from hcq.cli.bench.host import measure_import
from hcq.cli.bench.pinning import open_pinned
from hcq.cli.bench.rows import ROWS, BenchRow
from hcq.cli.bench.timing import (
    CallLoop,
    Sampler,
    Spread,
    in_turns,
    mark_missed,
    print_markdown,
    print_row,
    show_host,
    show_spread,
    show_time,
    show_verdict,
)
from hcq.cli.bench.trial import Trial
from hcq.cli.bench.workloads import (
    KIB,
    THREADS,
    CallArguments,
    MismatchError,
    Operands,
    Platform,
    Scenario,
    Uint32Array,
    verify,
)

# How many times faster hcq is to be.
TARGETS = {
    "replay-10": None,
    "replay-1000": 100,
    "replay-10000": None,
    "replay-shared": None,
    "replay-inputs": None,
    "replay-4-gpus": 15,
    "eager": 30,
    "update-exec": 3,
    "update-copy": 3,
    "build": 15,
    "build-layers": 15,
    "build-4-gpus": 15,
    "import": None,
}
WIDTHS = (10, 21, 10, 21, 8)


class Tinygrad:
    """A buffer is a `UOp` here."""

    def __init__(self, arch: str) -> None:
        self.machine, self.name = install(f"{arch}*4")
        from tinygrad import Device, Tensor
        from tinygrad.engine.realize import compile_linear

        self.gpus = [Device[f"{self.name}:{rank}"] for rank in range(4)]
        a, b = (Tensor(np.zeros(THREADS, np.uint32)).realize() for _ in range(2))
        (launch,) = compile_linear((a * 3 + b).schedule_linear()).src
        self.program = launch.src[0]
        self.copied = self.gpus[0].new_signal()
        self.nodes: list[Any] = []
        self.platform = Platform(
            self._upload,
            lambda buffer: buffer.buffer.numpy(),
            lambda *buffers: self.nodes.append(self.program.call(*buffers)),
            lambda dest, src: self.nodes.append(src.copy_to_device(dest.device).call(dest, src)),
        )
        self.machine.pause()

    @contextlib.contextmanager
    def sampling(self, row: BenchRow) -> Iterator[Sampler]:
        """The results are checked at its end."""
        with self._running():
            operands = Operands(self.platform)
            work = row.workload(self.platform, operands)
            if row.per_node:
                sampler = self._building(work)
            else:
                loop = {
                    loops.replay: self.replay,
                    loops.launch: self.eager,
                    loops.update_exec: self.update_exec,
                    loops.update_copy: self.update_copy,
                }[row.loop]
                issue = loop(work, 1 + row.batch)
                sampler = Sampler(issue, [_flatten(call) for call in work.calls], self.machine.run)
        yield sampler
        with self._running():
            found = [self.platform.download(buffer) for buffer in operands.buffers]
        verify(f"tinygrad's {row.title}", row.workload, sampler.issued, found)

    def _building(self, work: Scenario) -> Sampler:
        """Each graph is run once, after its build has been timed."""
        linear, built = self._trace(work), []
        self._build(linear, work)  # the first loads the program, which waits for the GPUs

        def run() -> None:
            for graph, call in built:
                graph(_flatten(call), {})
            self.machine.run()
            with self._running():  # a graph waits for the GPUs as it is dropped
                built.clear()

        def issue(calls: Sequence[CallArguments]) -> None:
            built.extend((self._build(linear, work), call) for call in calls)

        return Sampler(issue, work.calls, run, units=len(self.nodes), lead_in=0)

    def replay(self, work: Scenario, copies: int) -> CallLoop:
        linear = self._trace(work)
        graphs = itertools.cycle([self._build(linear, work) for _ in range(copies)])

        def issue(calls: Sequence[CallArguments]) -> None:
            for inputs, graph in zip(calls, graphs, strict=False):
                graph(inputs, {})

        return issue

    def eager(self, work: Scenario, _copies: int) -> CallLoop:
        runtime, (grid, block) = self._runtime(), self.program.arg.launch_dims({})
        work.calls[:] = [tuple(each.buffer._buf for each in call) for call in work.calls]

        def issue(calls: Sequence[CallArguments]) -> None:
            for out, a, b in calls:
                runtime(out, a, b, global_size=grid, local_size=block)

        return issue

    def update_exec(self, work: Scenario, copies: int) -> CallLoop:
        """Each launch reads the result of the last, so it goes between two values of the device's timeline."""
        gpu, runtime, dimensions = self.gpus[0], self._runtime(), self.program.arg.launch_dims({})
        before, after = _variable("before", 32), _variable("after", 32)

        def record() -> Any:
            queue = gpu.hw_compute_queue_t().wait(gpu.timeline_signal, before).memory_barrier()
            queue.exec(runtime, runtime.fill_kernargs(_placeholders("out", "a", "b")), *dimensions)
            queue.signal(gpu.timeline_signal, after).bind(gpu)
            return queue

        queues = itertools.cycle([record() for _ in range(copies)])
        _use_addresses(work)

        def issue(calls: Sequence[CallArguments]) -> None:
            for (out, a, b), queue in zip(calls, queues, strict=False):
                ticket = gpu.next_timeline()
                queue.submit(gpu, {"out": out, "a": a, "b": b, "before": ticket - 1, "after": ticket})

        return issue

    def update_copy(self, work: Scenario, _copies: int) -> CallLoop:
        """One queue does, since it is copied out at each submission. Its signal keeps the copies in order."""
        gpu = self.gpus[0]
        queue = gpu.hw_copy_queue_t().copy(*_placeholders("dest", "src"), 4 * KIB).signal(self.copied, 1)
        _use_addresses(work)

        def issue(calls: Sequence[CallArguments]) -> None:
            for dest, src in calls:
                queue.submit(gpu, {"dest": dest, "src": src})

        return issue

    def _trace(self, work: Scenario) -> Any:
        """The step as tinygrad's JIT hands it to a graph: a list of calls, with parameters for the inputs."""
        from tinygrad.engine.jit import create_graph_call
        from tinygrad.uop.ops import UOp

        slots = itertools.count()

        def parameter(each: Any) -> Any:
            if isinstance(each, list):
                return [parameter(item) for item in each]
            return UOp.param(next(slots), each.dtype, each.shape, each.device)

        self.nodes.clear()
        work.step(*map(parameter, work.calls[0]))
        return create_graph_call(self.nodes).src[0]

    def _build(self, linear: Any, work: Scenario) -> Any:
        return self.gpus[0].graph(linear, input_uops=_flatten(work.calls[0]))

    def _runtime(self) -> Any:
        from tinygrad.engine.realize import get_runtime

        return get_runtime(self.name, self.program)

    def _upload(self, rank: int, array: Uint32Array) -> Any:
        from tinygrad import UOp, dtypes

        buffer = UOp.new_buffer(self.gpus[rank].device, len(array), dtypes.uint32)
        self.gpus[rank].allocator._copyin(buffer.buffer.ensure_allocated()._buf, array.data.cast("B"))
        return buffer

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """At all other times the GPUs stand still, and take no time from either side."""
        self.machine.resume()
        yield
        for gpu in self.gpus:
            gpu.synchronize()
        self.machine.pause()
        self.machine.run()


def _variable(name: str, bits: int) -> Any:
    from tinygrad import UOp, dtypes

    return UOp.variable(name, 0, 2**bits - 1, dtype=getattr(dtypes, f"uint{bits}"))


def _placeholders(*names: str) -> list[Any]:
    from tinygrad.runtime.support.hcq import HCQBuffer

    return [HCQBuffer(_variable(name, 64), 4 * KIB) for name in names]


def _use_addresses(work: Scenario) -> None:
    work.calls[:] = [tuple(each.buffer._buf.va_addr for each in call) for call in work.calls]


def _flatten(call: CallArguments) -> CallArguments:
    return tuple(item for each in call for item in (each if isinstance(each, list) else [each]))


class Contest(NamedTuple):
    name: str
    own: Spread
    theirs: Spread

    @property
    def title(self) -> str:
        return ROWS[self.name].title if self.name in ROWS else "import, beyond numpy"

    @property
    def ratio(self) -> float:
        return self.theirs.median / self.own.median

    @property
    def met(self) -> bool | None:
        return (target := TARGETS[self.name]) and self.ratio >= target


def compare(arch: str, names: Sequence[str], batches: int | None) -> list[Contest]:
    peer, contests = Tinygrad(arch), []
    with open_pinned(f"mock:{arch}*4") as devices:
        bed = loops.Testbed(devices, arch)
        for done, name in enumerate(names):
            print(f"{arch}: measuring {name} ({done + 1} of {len(names)})", file=sys.stderr, flush=True)
            if name == "import":
                modules = "hcq", f"tinygrad.runtime.ops_{peer.name.lower()}"
                timings = [measure_import(module, batches or 9) for module in modules]
            else:
                trial = Trial(bed, row := ROWS[name])
                with peer.sampling(row) as theirs:
                    timings = in_turns([trial.sampler, theirs], row.batch, batches or row.batches)
                if not trial.verify():
                    raise MismatchError(f"MISMATCH in hcq's {row.title}: the results are not numpy's")
            contests.append(Contest(name, *(timing.time for timing in timings)))
    return contests


def print_table(arch: str, contests: Sequence[Contest]) -> None:
    print_row(f"4 mock {arch}", ("hcq", "quartiles", "tinygrad", "quartiles", "ratio"), WIDTHS)
    for each in contests:
        sides = each.own, each.theirs
        cells = [cell for side in sides for cell in (show_time(side.median), show_spread(side.low, side.high))]
        verdict = "" if each.met is None else show_verdict(f"target {TARGETS[each.name]}", each.met)
        print_row(each.title, (*cells, f"{each.ratio:.1f}"), WIDTHS, verdict)


def print_for_manual(by_arch: dict[str, list[Contest]]) -> None:
    """Without hcq's own times, which the manual has in another table."""
    lines = []
    for contests in zip(*by_arch.values(), strict=True):
        cells = (mark_missed(f"{each.ratio:,.1f} ({show_time(each.theirs.median)})", each.met) for each in contests)
        lines.append([f"`{contests[0].name}`", str(TARGETS[contests[0].name] or ""), *cells])
    print_markdown(["row", "target", *by_arch], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archs", type=str.lower, nargs="+", metavar="arch", help="such as gfx1100 or sm_89")
    parser.add_argument("--markdown", action="store_true", help="print the manual's table")
    add_selection(parser, list(TARGETS))
    arguments = parser.parse_args()
    names, by_arch = [name for name in TARGETS if name in (arguments.rows or TARGETS)], {}
    print(f"# Host time; tinygrad {version('tinygrad')}, {show_host()}")
    for arch in arguments.archs:
        # tinygrad keeps its devices for as long as its process lives.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                by_arch[arch] = process.submit(compare, arch, names, arguments.batches).result()
            except MismatchError as error:
                sys.exit(f"compare_tinygrad: {error}")
        if not arguments.markdown:
            print_table(arch, by_arch[arch])
    if arguments.markdown:
        print_for_manual(by_arch)


if __name__ == "__main__":
    main()
