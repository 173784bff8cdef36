"""Measure hcq and CUDA on the same work on one real NVIDIA GPU. CUDA is called through `pip install cuda-bindings`.

    python tools/compare_cuda.py
    python tools/compare_cuda.py --without-cuda --devices mock:sm_90 --kernels 50 --megabytes 1

The second form runs only hcq's half, to try the tool without a GPU.
The tests run the CUDA half on a stand-in for libcuda.

With several GPUs, choose one by its UUID in CUDA_VISIBLE_DEVICES, which both sides obey. They run one after the other,
with the same cubin. CUDA's parameter blocks are prepared outside the timing. All results are checked against numpy.
"""

import argparse
import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

import hcq
from hcq.cli import bench_work
from hcq.cli.bench_host import Bench
from hcq.cli.bench_timing import Issue, Sampler, print_row, repeat, show_host, show_time, show_verdict
from hcq.cli.bench_work import THREADS, Array, Call, Memory, Platform, Work, Workload, chain

SHORT_CHAIN = 10
WIDTHS = (12, 12, 8)


class Side(Protocol):
    platform: Platform

    def replay(self, work: Work) -> Issue: ...

    def eager(self, work: Work) -> Issue: ...

    def synchronize(self) -> None: ...

    def upload_pinned(self, array: Array) -> Any: ...


class Figure(NamedTuple):
    title: str
    microseconds: float
    target: int = 1  # how many times faster hcq is to be
    nbytes: int = 0  # makes it a bandwidth

    def __str__(self) -> str:
        return f"{self.nbytes / self.microseconds / 1000:.1f} GB/s" if self.nbytes else show_time(self.microseconds)


class Hcq(Bench):
    def synchronize(self) -> None:
        self.gpus[0].synchronize()

    def upload_pinned(self, array: Array) -> hcq.Buffer:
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
        module = check(driver.cuModuleLoadData(hcq.compile(bench_work.source(), arch)))
        self.function = check(driver.cuModuleGetFunction(module, b"mix"))
        self.stream = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self.launches: list[Call] = []
        self.blocks: dict[Call, Any] = {}
        self.platform = Platform(self._upload, self._download, lambda *args: self.launches.append(args), self._copy)

    def replay(self, work: Work) -> Issue:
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

        def issue(calls: Sequence[Call]) -> None:
            for changes in calls:  # a failed call shows as a wrong result
                for node, parameters in changes:
                    update(executable, node, parameters)
                launch(executable, stream)

        return issue

    def eager(self, work: Work) -> Issue:
        launch, function, stream = self.driver.cuLaunchKernel, self.function, self.stream
        work.calls[:] = [(self._block(call),) for call in work.calls]

        def issue(calls: Sequence[Call]) -> None:
            for (block,) in calls:
                launch(function, 1, 1, 1, THREADS, 1, 1, 0, stream, block, 0)

        return issue

    def synchronize(self) -> None:
        check(self.driver.cuStreamSynchronize(self.stream))

    def upload_pinned(self, array: Array) -> CudaBuffer:
        address = int(check(self.driver.cuMemHostAlloc(array.nbytes, 0)))
        ctypes.memmove(address, array.ctypes.data, array.nbytes)
        return CudaBuffer(address, len(array))

    def _upload(self, _rank: int, array: Array) -> CudaBuffer:
        buffer = CudaBuffer(int(check(self.driver.cuMemAlloc(array.nbytes))), len(array))
        self._copy(buffer, CudaBuffer(array.ctypes.data, len(array)))
        self.synchronize()
        return buffer

    def _download(self, buffer: CudaBuffer) -> Array:
        array = np.empty(buffer.count, np.uint32)
        self._copy(CudaBuffer(array.ctypes.data, len(array)), buffer)
        self.synchronize()
        return array

    def _copy(self, dest: CudaBuffer, src: CudaBuffer) -> None:
        check(self.driver.cuMemcpyAsync(dest.address, src.address, 4 * dest.count, self.stream))

    def _trace(self, work: Work, call: Call) -> list[Call]:
        self.launches = []
        work.step(*call)
        return self.launches

    def _block(self, args: Call) -> int:
        """The address of a `void *[]` that points to each argument."""
        if args not in self.blocks:
            values = np.array([buffer.address for buffer in args], np.uint64)
            self.blocks[args] = values, values.ctypes.data + 8 * np.arange(len(args), dtype=np.uint64)
        return self.blocks[args][1].ctypes.data

    def _node_parameters(self, args: Call) -> Any:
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


def unchanging(workload: Workload, platform: Platform, memory: Memory) -> Work:
    step, calls = workload(platform, memory)
    return Work(step, calls[:1])


def measure(side: Side, kernels: int, nbytes: int, batches: int) -> Iterator[Figure]:
    def median(prepare: Callable[[Work], Issue], workload: Workload, batch: int, *, to_the_end: bool = False) -> float:
        memory = Memory(side.platform)
        work = workload(side.platform, memory)
        issue = prepare(work)
        side.synchronize()
        timed = (lambda calls: (issue(calls), side.synchronize())) if to_the_end else issue
        sampler = Sampler(timed, work.calls, side.synchronize)
        timing = sampler.measure(batch, batches)
        found = [side.platform.download(buffer) for buffer in memory.buffers]
        bench_work.verify(f"the launches of {type(side).__name__}", workload, sampler.issued, found)
        return timing.time.median

    long, short = (partial(unchanging, partial(chain, length)) for length in (kernels, SHORT_CHAIN))
    yield Figure(f"graph launch, {kernels:,} kernels", median(side.replay, long, 8))
    yield Figure("the same with 2 nodes changed", median(side.replay, partial(chain, kernels), 8))
    inputs = partial(bench_work.chain_of_inputs, kernels)
    yield Figure("the same with all nodes changed", median(side.replay, inputs, 8), target=10)
    yield Figure("eager launch, 3 buffers", median(side.eager, bench_work.one_launch, 100))
    longer = median(side.replay, long, 1, to_the_end=True) - median(side.replay, short, 1, to_the_end=True)
    yield Figure("device: from one tiny kernel to the next", longer / (kernels - SHORT_CHAIN))
    yield Figure("from a launch to its completion", median(side.eager, bench_work.one_launch, 1, to_the_end=True))
    yield from measure_copies(side, nbytes, batches)


def measure_copies(side: Side, nbytes: int, times: int) -> Iterator[Figure]:
    data = np.arange(nbytes // 4, dtype=np.uint32)
    first, second = (side.platform.upload(0, np.zeros_like(data)) for _ in range(2))
    source, result = side.upload_pinned(data), side.upload_pinned(np.zeros_like(data))
    side.synchronize()

    def copy(dest: Any, src: Any) -> None:
        side.platform.copy(dest, src)
        side.synchronize()

    for title, *ends in (
        ("host to device", first, source),
        ("on the device", second, first),
        ("to the host", result, second),
    ):
        yield Figure(f"copy, {title}", repeat(partial(copy, *ends), times).time.median, nbytes=nbytes)
    bench_work.require_equal(f"the copies of {type(side).__name__}", side.platform.download(result), data)


def compare(arguments: argparse.Namespace) -> None:
    sizes = arguments.kernels, arguments.megabytes << 20, arguments.batches
    with hcq.open(arguments.devices) as devices:
        gpu = devices[0]
        if not arguments.without_cuda and (devices.machine or gpu.vendor != "nv"):
            raise hcq.UsageError("CUDA needs a real NVIDIA GPU; --without-cuda runs hcq's half on any")
        print(
            f"# hcq on {'a mock, whose device times mean nothing: ' * bool(devices.machine)}{gpu.name}; {show_host()}"
        )
        own = list(measure(Hcq(devices, gpu.arch), *sizes))
    if arguments.without_cuda:
        for figure in own:
            print_row(figure.title, [str(figure)], WIDTHS)
        return
    cuda = Cuda(gpu.arch)
    print(f"# CUDA on {cuda.name}")
    print_row("", ("hcq", "CUDA", "ratio"), WIDTHS)
    for ours, theirs in zip(own, measure(cuda, *sizes), strict=True):
        ratio = theirs.microseconds / ours.microseconds
        verdict = show_verdict(f"target {ours.target}", ratio >= ours.target)
        print_row(ours.title, (str(ours), str(theirs), f"{ratio:.2f}"), WIDTHS, verdict)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", metavar="SPEC", default="nv:0", help="of hcq's half (default: %(default)s)")
    parser.add_argument("--without-cuda", action="store_true")
    parser.add_argument("--kernels", type=int, default=1000, help="in a graph (default: %(default)s)")
    parser.add_argument("--megabytes", type=int, default=256, help="in a copy (default: %(default)s)")
    parser.add_argument("--batches", type=int, default=51, help="for each row (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.kernels <= SHORT_CHAIN or arguments.megabytes < 1 or arguments.batches < 1:
        parser.error(f"--kernels must be above {SHORT_CHAIN}, and --megabytes and --batches at least 1")
    try:
        compare(arguments)
    except hcq.Error as error:
        sys.exit(f"compare_cuda: {error}")


if __name__ == "__main__":
    main()
