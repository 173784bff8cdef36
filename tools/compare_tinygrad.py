"""Measure hcq and tinygrad on the same work in the same run, both on hcq's mock GPUs.

    python tools/compare_tinygrad.py gfx1100
    python tools/compare_tinygrad.py sm_89        # tinygrad has no Hopper

tinygrad is called at its driver layer (`HCQGraph`, `HCQProgram`, `HWQueue`), below `Tensor` and `TinyJit`, which only
add time; so its build leaves the tracing out, while hcq's includes the capture. Its graphs and bound queues cannot be
patched while they run, so a batch goes round as many copies of one as it has calls, just as hcq's goes round its
images. Both sides' results are checked against numpy. tinygrad's batches come right after the mock has computed on
this core, so hcq's figures beside them are those that `hcq bench` calls evicted. HCQ2's recorded figure is a best
median with no mock running, and is held against hcq's warm one.
"""

import argparse
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
from tinygrad_on_mock import install

import hcq
from hcq.cli.bench import add_selection
from hcq.cli.bench.host import ROWS, Bench, Row, measure_import
from hcq.cli.bench.timing import (
    Issue,
    Sampler,
    Timing,
    print_row,
    repeat_in_turns,
    show_host,
    show_spread,
    show_time,
    show_verdict,
)
from hcq.cli.bench.workloads import THREADS, Array, Call, Memory, Platform, Work, verify

# How many times faster hcq is to be. The goal for 1,000 inputs refers to tinygrad's HCQ2, and is judged apart.
TARGETS = {
    "replay-10": None,
    "replay-1000": 80,
    "replay-10000": None,
    "replay-shared": None,
    "replay-inputs": None,
    "replay-4-gpus": 15,
    "eager": 30,
    "update-exec": 3,
    "update-copy": 3,
    "build": 5,
    "build-layers": 5,
    "build-4-gpus": 5,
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

    def measure(self, row: Row, batches: int | None) -> Timing:
        with self._verified(row, row.mode) as (_, sampler):
            return sampler.measure(row.batch, batches or row.batches)

    @contextlib.contextmanager
    def building(self, row: Row) -> Iterator[Callable[[], object]]:
        with self._verified(row, "replay") as (work, sampler):
            graphs, linear = [], self._trace(work)
            yield lambda: graphs.append(self._build(linear, work))
            sampler.time(1)

    @contextlib.contextmanager
    def _verified(self, row: Row, mode: str) -> Iterator[tuple[Work, Sampler]]:
        with self._running():
            memory = Memory(self.platform)
            work = row.workload(self.platform, memory)
            issue = getattr(self, mode)(work, 1 + row.batch)
        sampler = Sampler(issue, [_flatten(call) for call in work.calls], self.machine.run)
        yield work, sampler
        with self._running():
            found = [self.platform.download(buffer) for buffer in memory.buffers]
        verify(f"tinygrad's {row.title}", row.workload, sampler.issued, found)

    def replay(self, work: Work, copies: int) -> Issue:
        linear = self._trace(work)
        graphs = itertools.cycle([self._build(linear, work) for _ in range(copies)])

        def issue(calls: Sequence[Call]) -> None:
            for inputs, graph in zip(calls, graphs, strict=False):
                graph(inputs, {})

        return issue

    def eager(self, work: Work, _copies: int) -> Issue:
        runtime, (grid, block) = self._runtime(), self.program.arg.launch_dims({})
        work.calls[:] = [tuple(each.buffer._buf for each in call) for call in work.calls]

        def issue(calls: Sequence[Call]) -> None:
            for out, a, b in calls:
                runtime(out, a, b, global_size=grid, local_size=block)

        return issue

    def update_exec(self, work: Work, copies: int) -> Issue:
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

        def issue(calls: Sequence[Call]) -> None:
            for (out, a, b), queue in zip(calls, queues, strict=False):
                ticket = gpu.next_timeline()
                queue.submit(gpu, {"out": out, "a": a, "b": b, "before": ticket - 1, "after": ticket})

        return issue

    def update_copy(self, work: Work, _copies: int) -> Issue:
        """One queue does, since it is copied out at each submission. Its signal keeps the copies in order."""
        gpu = self.gpus[0]
        queue = gpu.hw_copy_queue_t().copy(*_placeholders("dest", "src"), 4 * THREADS).signal(self.copied, 1)
        _use_addresses(work)

        def issue(calls: Sequence[Call]) -> None:
            for dest, src in calls:
                queue.submit(gpu, {"dest": dest, "src": src})

        return issue

    def _trace(self, work: Work) -> Any:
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

    def _build(self, linear: Any, work: Work) -> Any:
        return self.gpus[0].graph(linear, input_uops=_flatten(work.calls[0]))

    def _runtime(self) -> Any:
        from tinygrad.engine.realize import get_runtime

        return get_runtime(self.name, self.program)

    def _upload(self, rank: int, array: Array) -> Any:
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

    return [HCQBuffer(_variable(name, 64), 4 * THREADS) for name in names]


def _use_addresses(work: Work) -> None:
    work.calls[:] = [tuple(each.buffer._buf.va_addr for each in call) for call in work.calls]


def _flatten(call: Call) -> Call:
    return tuple(item for each in call for item in (each if isinstance(each, list) else [each]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arch", type=str.lower, help="such as gfx1100 or sm_89")
    add_selection(parser, list(TARGETS))
    arguments = parser.parse_args()
    peer, batches, own = Tinygrad(arguments.arch), arguments.batches, {}
    print(f"# Host time on 4 mock {arguments.arch}; tinygrad {version('tinygrad')}, {show_host()}")
    print_row("", ("hcq", "quartiles", "tinygrad", "quartiles", "ratio"), WIDTHS)
    with hcq.open(f"mock:{arguments.arch}*4") as devices:
        bench = Bench(devices, arguments.arch)
        for name, target in TARGETS.items():
            if name not in (arguments.rows or TARGETS):
                continue
            if name == "import":
                title, backend = "import, beyond numpy", f"tinygrad.runtime.ops_{peer.name.lower()}"
                own[name], theirs = measure_import("hcq", batches or 9), measure_import(backend, batches or 9)
            elif (row := ROWS[name]).mode == "build":
                with bench.building(row) as (ours, nodes), peer.building(row) as peers:
                    title, (own[name], theirs) = (
                        row.title,
                        repeat_in_turns([ours, peers], batches or row.batches, nodes),
                    )
            else:
                own[name] = bench.measure(row._replace(control=None), batches).timing
                title, theirs = row.title, peer.measure(row, batches)
            sides = own[name].evicted or own[name].time, theirs.time
            ratio = sides[1].median / sides[0].median
            cells = [cell for side in sides for cell in (show_time(side.median), show_spread(side.low, side.high))]
            verdict = show_verdict(f"target {target}", ratio >= target) if target else ""
            print_row(title, (*cells, f"{ratio:.1f}"), WIDTHS, verdict)


if __name__ == "__main__":
    main()
