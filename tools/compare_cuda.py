"""Measure hcq and CUDA on the same work on one real NVIDIA GPU. CUDA is called through `pip install cuda-bindings`.

    python tools/compare_cuda.py
    HCQ_NV=mirror=0 python tools/compare_cuda.py --rows gap,latency
    python tools/compare_cuda.py --variants all
    python tools/compare_cuda.py --without-cuda --devices mock:sm_90 --kernels 50 --megabytes 1

With `--without-cuda` only hcq's half runs: on a mock, to try the tool, or on a GPU whose clocks CUDA has not raised.
The tests run the CUDA half on a stand-in for libcuda.

`--variants` runs the experiments of cuda_variants.py, each in a process of its own, so that one which faults or hangs
costs only its own rows. The clocks are read after each row, and never set.

With several GPUs, choose one by its UUID in CUDA_VISIBLE_DEVICES, which both sides obey. They have the same cubin,
and take turns at each row, since the bus and the clocks wander by more than the two differ. CUDA's parameter blocks
are prepared outside the timing. At the end of a row, each buffer is compared with numpy's.
"""

import argparse
import ctypes
import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from cuda_probes import Probes
from cuda_variants import VARIANTS, Trial

import hcq
from hcq.cli.bench import add_selection, loops, workloads
from hcq.cli.bench.pinning import open_pinned
from hcq.cli.bench.timing import CallLoop, Sampler, print_row, show_host, show_time, show_verdict
from hcq.cli.bench.workloads import THREADS, CallArguments, Operands, Platform, Scenario, Uint32Array, Workload, chain

SHORT_CHAIN = 10
TURNS = 5
BATCHES = 9  # in each turn
KERNELS = 1000
MEGABYTES = 256
WIDTHS = (12, 12, 8)
WARM_UP_SECONDS = 1.0  # before each row on a real GPU: the clocks and the bus rise under load
VARIANT_SECONDS = 300


class Side(Protocol):
    platform: Platform

    def replay(self, work: Scenario) -> CallLoop: ...

    def eager(self, work: Scenario) -> CallLoop: ...

    def signalled(self, work: Scenario) -> CallLoop:
        """Each call also waits for its launch, by the quickest way that there is."""

    def synchronize(self) -> None: ...

    def upload_pinned(self, array: Uint32Array) -> Any: ...


Sample = Callable[[], float]  # does a row's work once, and returns its microseconds


class Row(NamedTuple):
    title: str
    sampling: Callable[[Side], AbstractContextManager[Sample]]  # checks the results at its end
    target: int = 1  # how many times faster hcq is to be
    nbytes: int = 0  # makes it a bandwidth

    def show(self, microseconds: float) -> str:
        return f"{self.nbytes / microseconds / 1000:.1f} GB/s" if self.nbytes else show_time(microseconds)


class Hcq(loops.Testbed):
    def replay(self, work: Scenario) -> CallLoop:
        return loops.replay(self, work).issue

    def eager(self, work: Scenario) -> CallLoop:
        return loops.launch(self, work).issue

    def signalled(self, work: Scenario) -> CallLoop:
        done, values = self.gpus[0].signal(), itertools.count(1)
        queue = self.gpus[0].compute_queue().exec(self.kernel, work.calls[-1], 1, THREADS).signal(done, 0).bind()

        def issue(calls: Sequence[CallArguments]) -> None:
            for args, value in zip(calls, values, strict=False):
                queue.update_exec(0, args=args).update_signal(1, value=value).submit()
                done.wait(value)

        return issue

    def synchronize(self) -> None:
        self.gpus[0].synchronize()

    def upload_pinned(self, array: Uint32Array) -> hcq.Buffer:
        return self.gpus[0].array(array, host=True)


class CudaBuffer(NamedTuple):
    address: int
    count: int


class Cuda:
    """Its memory lasts as long as the process."""

    def __init__(self, arch: str) -> None:
        from cuda.bindings import driver

        self.driver = driver
        check(driver.cuInit(0))
        device = check(driver.cuDeviceGet(0))
        self.name = check(driver.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        check(driver.cuCtxSetCurrent(check(driver.cuDevicePrimaryCtxRetain(device))))
        module = check(driver.cuModuleLoadData(hcq.compile(workloads.source(), arch)))
        self.function = check(driver.cuModuleGetFunction(module, b"mix"))
        self.stream = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self.launches: list[CallArguments] = []
        self.blocks: dict[CallArguments, Any] = {}
        self.platform = Platform(self._upload, self._download, lambda *args: self.launches.append(args), self._copy)

    def replay(self, work: Scenario) -> CallLoop:
        """A call sets the parameters of the nodes that differ from call to call, and launches."""
        driver, stream = self.driver, self.stream
        traces = [self._trace(work, call) for call in work.calls]
        graph, nodes = check(driver.cuGraphCreate(0)), []
        for args in traces[-1]:
            after = nodes[-1:]
            nodes.append(check(driver.cuGraphAddKernelNode(graph, after, len(after), self._node_parameters(args))))
        executable = check(driver.cuGraphInstantiate(graph, 0))
        changing = [index for index, variants in enumerate(zip(*traces, strict=True)) if len(set(variants)) > 1]
        work.calls[:] = [tuple((nodes[at], self._node_parameters(trace[at])) for at in changing) for trace in traces]
        update, launch = driver.cuGraphExecKernelNodeSetParams, driver.cuGraphLaunch

        def issue(calls: Sequence[CallArguments]) -> None:
            for changes in calls:  # a failed call shows as a wrong result
                for node, parameters in changes:
                    update(executable, node, parameters)
                launch(executable, stream)

        return issue

    def eager(self, work: Scenario) -> CallLoop:
        launch, function, stream = self.driver.cuLaunchKernel, self.function, self.stream
        work.calls[:] = [(self._block(call),) for call in work.calls]

        def issue(calls: Sequence[CallArguments]) -> None:
            for (block,) in calls:
                launch(function, 1, 1, 1, THREADS, 1, 1, 0, stream, block, 0)

        return issue

    def signalled(self, work: Scenario) -> CallLoop:
        launch = self.eager(work)

        def issue(calls: Sequence[CallArguments]) -> None:
            for call in calls:
                launch((call,))
                self.synchronize()

        return issue

    def synchronize(self) -> None:
        check(self.driver.cuStreamSynchronize(self.stream))

    def upload_pinned(self, array: Uint32Array) -> CudaBuffer:
        address = int(check(self.driver.cuMemHostAlloc(array.nbytes, 0)))
        ctypes.memmove(address, array.ctypes.data, array.nbytes)
        return CudaBuffer(address, len(array))

    def _upload(self, _rank: int, array: Uint32Array) -> CudaBuffer:
        buffer = CudaBuffer(int(check(self.driver.cuMemAlloc(array.nbytes))), len(array))
        self._copy(buffer, CudaBuffer(array.ctypes.data, len(array)))
        self.synchronize()
        return buffer

    def _download(self, buffer: CudaBuffer) -> Uint32Array:
        array = np.empty(buffer.count, np.uint32)
        self._copy(CudaBuffer(array.ctypes.data, len(array)), buffer)
        self.synchronize()
        return array

    def _copy(self, dest: CudaBuffer, src: CudaBuffer) -> None:
        check(self.driver.cuMemcpyAsync(dest.address, src.address, 4 * dest.count, self.stream))

    def _trace(self, work: Scenario, call: CallArguments) -> list[CallArguments]:
        self.launches = []
        work.step(*call)
        return self.launches

    def _block(self, args: CallArguments) -> int:
        """The address of a `void *[]` that points to each argument."""
        if args not in self.blocks:
            values = np.array([buffer.address for buffer in args], np.uint64)
            self.blocks[args] = values, values.ctypes.data + 8 * np.arange(len(args), dtype=np.uint64)
        return self.blocks[args][1].ctypes.data

    def _node_parameters(self, args: CallArguments) -> Any:
        parameters = self.driver.CUDA_KERNEL_NODE_PARAMS()
        parameters.func = self.function
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = 1, 1, 1
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = THREADS, 1, 1
        parameters.kernelParams = self._block(args)
        return parameters


def check(returned: tuple[Any, ...]) -> Any:
    """cuda-bindings returns a status, and then any result."""
    status, *results = returned
    if status.value:
        raise hcq.DriverError(f"CUDA failed with {status.name}")
    return results[0] if results else None


def unchanging(workload: Workload, platform: Platform, operands: Operands) -> Scenario:
    step, calls = workload(platform, operands)
    return Scenario(step, calls[:1])


@contextmanager
def calls(mode: str, workload: Workload, batch: int, side: Side, *, to_the_end: bool = False) -> Iterator[Sample]:
    """A batch of calls; `to_the_end` includes a wait after each one."""
    operands = Operands(side.platform)
    work = workload(side.platform, operands)
    issue = getattr(side, mode)(work)
    side.synchronize()

    def issue_and_wait(calls: Sequence[CallArguments]) -> None:
        for call in calls:
            issue((call,))
            side.synchronize()

    sampler = Sampler(issue_and_wait if to_the_end else issue, work.calls, side.synchronize)
    yield partial(sampler.sample, batch)
    found = [side.platform.download(buffer) for buffer in operands.buffers]
    workloads.verify(f"the launches of {type(side).__name__}", workload, sampler.issued, found)


@contextmanager
def gaps(kernels: int, side: Side) -> Iterator[Sample]:
    """What each further kernel adds to a chain."""
    long, short = (
        calls("replay", partial(unchanging, partial(chain, length)), 1, side, to_the_end=True)
        for length in (kernels, SHORT_CHAIN)
    )
    with long as longer, short as shorter:
        yield lambda: (longer() - shorter()) / (kernels - SHORT_CHAIN)


@contextmanager
def copies(nbytes: int, side: Side, *, from_host: bool = False, to_host: bool = False) -> Iterator[Sample]:
    data = np.arange(nbytes // 4, dtype=np.uint32)
    src, dest = (
        side.upload_pinned(content) if host else side.platform.upload(0, content)
        for host, content in ((from_host, data), (to_host, np.zeros_like(data)))
    )
    side.synchronize()

    def sample() -> float:
        started = time.perf_counter()
        side.platform.copy(dest, src)
        side.synchronize()
        return (time.perf_counter() - started) * 1e6

    yield sample
    workloads.require_equal(f"the copies of {type(side).__name__}", side.platform.download(dest), data)


def rows(kernels: int, nbytes: int) -> dict[str, Row]:
    two, every = partial(chain, kernels), partial(workloads.chain_of_inputs, kernels)
    launches = partial(calls, "eager", workloads.one_launch, 100)
    return {
        "graph": Row(f"graph launch, {kernels:,} kernels", partial(calls, "replay", partial(unchanging, two), 8)),
        "two-changed": Row("the same with 2 nodes changed", partial(calls, "replay", two, 8)),
        "all-changed": Row("the same with all nodes changed", partial(calls, "replay", every, 8), target=10),
        "eager": Row("eager launch, 3 buffers", launches),
        "gap": Row("device: from one tiny kernel to the next", partial(gaps, kernels)),
        "latency": Row("from a launch to its completion", partial(launches, to_the_end=True)),
        "signal": Row(
            "the same, seen by a signal of its queue", partial(calls, "signalled", workloads.one_launch, 100)
        ),
        "upload": Row("copy, host to device", partial(copies, nbytes, from_host=True), nbytes=nbytes),
        "download": Row("copy, to the host", partial(copies, nbytes, to_host=True), nbytes=nbytes),
        "vram": Row("copy, on the device", partial(copies, nbytes), nbytes=nbytes),
    }


def measure(row: Row, sides: Sequence[Side], batches: int, warm_up: float = 0) -> list[float]:
    """Each side's median. The first sample of a turn is left out: it builds images, or switches the GPU's context."""
    with ExitStack() as checks:
        samplers = [checks.enter_context(row.sampling(side)) for side in sides]
        deadline = time.monotonic() + warm_up
        while time.monotonic() < deadline:
            for sample in samplers:
                sample()
        turns = [[[sample() for _ in range(1 + batches)][1:] for sample in samplers] for _ in range(TURNS)]
    return np.median(turns, axis=(0, 2)).tolist()


def compare(arguments: argparse.Namespace, trial: Trial) -> None:
    without_cuda = arguments.without_cuda or trial.without_cuda
    with trial.in_force(), open_pinned(arguments.devices) as devices:
        gpu = devices[0]
        if (not without_cuda and devices.machine) or (gpu.vendor != "nv" and (arguments.variant or not without_cuda)):
            raise hcq.UsageError("CUDA needs a real NVIDIA GPU; --without-cuda runs hcq's half on any, or on its mock")
        where = f"a mock, whose device times mean nothing: {gpu.name}" if devices.machine else gpu.name
        print(f"# hcq on {where}; {show_host()}")
        if problem := trial.problem_with(gpu):
            print(f"# skipped: {problem}")
            return
        bed, probes = Hcq(devices, gpu.arch), Probes(gpu, is_mock=devices.machine is not None)
        trial.install(gpu, [bed.kernel, *probes.kernels])
        sides: list[Side] = [bed]
        if not without_cuda:
            sides.append(cuda := Cuda(gpu.arch))
            print(f"# CUDA on {cuda.name}")
            print_row("", ("hcq", "CUDA", "ratio"), WIDTHS)
        for title, row in chosen_rows(arguments, trial):
            times = measure(row, sides, arguments.batches or BATCHES, 0 if devices.machine else WARM_UP_SECONDS)
            cells, verdict = [row.show(each) for each in times], ""
            if not without_cuda:
                ratio = times[1] / times[0]
                cells.append(f"{ratio:.2f}")
                verdict = show_verdict(f"target {row.target}", ratio >= row.target)
            print_row(title, cells, WIDTHS, verdict)
            print(f"#   {probes.clocks()}", flush=True)
        probes.check_coherence()
        print(f"# kernels saw the writes of other SMs; {probes.host_memory()}", flush=True)


def chosen_rows(arguments: argparse.Namespace, trial: Trial) -> Iterator[tuple[str, Row]]:
    most = arguments.megabytes << 20
    for nbytes in [each for each in trial.sizes if each <= most] or [most]:
        for name, row in rows(arguments.kernels, nbytes).items():
            if name in (trial.rows or [name]) and name in (arguments.rows or [name]):
                yield f"{row.title}, {nbytes >> 10:,} KiB" if trial.sizes else row.title, row


def run_apart(names: Sequence[str]) -> list[str]:
    """Returns the variants that failed."""
    failed = []
    for name in names:
        try:
            command = [sys.executable, *sys.argv, "--variant", name]
            subprocess.run(command, check=True, timeout=VARIANT_SECONDS)
        except subprocess.SubprocessError as error:
            print(
                f"# {name} FAILED{': out of time' if isinstance(error, subprocess.TimeoutExpired) else ''}", flush=True
            )
            failed.append(name)
    return failed


def run(arguments: argparse.Namespace) -> None:
    if arguments.variant:
        for trial in VARIANTS[arguments.variant]():
            print(f"\n## {arguments.variant}: {trial.title}", flush=True)
            compare(arguments, trial)
    elif not arguments.variants:
        compare(arguments, Trial("the defaults"))
    elif failed := run_apart(list(VARIANTS) if "all" in arguments.variants else arguments.variants):
        sys.exit(f"compare_cuda: these variants failed: {', '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", metavar="SPEC", default="nv:0", help="of hcq's half (default: %(default)s)")
    parser.add_argument("--without-cuda", action="store_true")
    parser.add_argument("--kernels", type=int, default=KERNELS, help="in a graph (default: %(default)s)")
    parser.add_argument("--megabytes", type=int, default=MEGABYTES, help="in a copy (default: %(default)s)")
    parser.add_argument("--variants", nargs="+", choices=["all", *VARIANTS], metavar="NAME", help="of: %(choices)s")
    parser.add_argument("--variant", choices=VARIANTS, help=argparse.SUPPRESS)  # one, in this process
    add_selection(parser, list(rows(KERNELS, MEGABYTES << 20)))
    arguments = parser.parse_args()
    if arguments.kernels <= SHORT_CHAIN or arguments.megabytes < 1:
        parser.error(f"--kernels must be above {SHORT_CHAIN}, and --megabytes at least 1")
    try:
        run(arguments)
    except hcq.Error as error:
        sys.exit(f"compare_cuda: {error}")


if __name__ == "__main__":
    main()
