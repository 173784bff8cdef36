"""The experiments of `compare_cuda.py --variants`, for the rows in which hcq has been behind CUDA.

A variant is a series of trials, each of which opens the GPU anew. None changes a clock or any setting of the machine.
"""

import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import cuda_probes
import cuda_streams

import hcq
from hcq.api import copy_kernel
from hcq.cli.bench import workloads
from hcq.nv.chips import CHIPS
from hcq.nv.device import RmDevice

GAP, COMPLETION, BUS = ("gap",), ("latency", "signal"), ("upload", "download")
MISSED = (*GAP, *COMPLETION, *BUS, "vram")
SWEEP = tuple((256 << 10) << doublings for doublings in range(9))


@dataclass(frozen=True)
class Trial:
    title: str
    rows: Sequence[str] = ()  # all, if there are none
    stream: type[cuda_streams.Stream] | None = None
    options: str = ""  # beside those of HCQ_NV
    around: Callable[[], AbstractContextManager[object]] = nullcontext
    sizes: Sequence[int] = ()  # of its copies
    without_cuda: bool = False

    @contextmanager
    def in_force(self) -> Iterator[None]:
        names = {setting.partition("=")[0] for setting in self.options.split(",")}
        others = [
            each for each in os.environ.get("HCQ_NV", "").split(",") if each.partition("=")[0].strip() not in names
        ]
        with mock.patch.dict(os.environ, HCQ_NV=",".join([*others, self.options])), self.around():
            yield

    def problem_with(self, gpu: hcq.Device) -> str | None:
        if self.stream and CHIPS[gpu.arch].qmd_version < self.stream.least_qmd_version:
            return f"the QMDs of {gpu.arch} lack its fields"
        return None

    def install(self, gpu: hcq.Device, kernels: Iterable[hcq.Kernel]) -> None:
        """The kernels are loaded first, by hcq's own commands, which drop the instruction cache."""
        if not (stream := self.stream):
            return
        for kernel in kernels:
            kernel._program(gpu)
        gpu.compute_queue().memory_barrier().submit()
        gpu.synchronize()
        backend = gpu._agent.gpu
        backend.compute_encoder = lambda out, own: stream(out, backend._context, own.progress, backend._mirror)
        gpu._agent.compute.encode_prologue()


@contextmanager
def kernels_that_wait() -> Iterator[None]:
    """Each kernel waits for the one before it by itself. CUDA gets the same cubin, and launches it as usual."""

    def waiting(source: str) -> Callable[[], str]:
        wait = '\n#if __CUDA_ARCH__ >= 900\nasm volatile("griddepcontrol.wait;" ::: "memory");\n#endif\n'
        return lambda: re.sub(r"__global__[^{]*\{", lambda head: head[0] + wait, source)

    with (
        mock.patch.object(workloads, "source", waiting(workloads.source())),
        mock.patch.object(cuda_probes, "source", waiting(cuda_probes.source())),
    ):
        yield


def each_engine() -> Iterator[Trial]:
    """The first trial finds out how many there are."""
    ranked, engines, rank = RmDevice.asynchronous_copy_engines, [0], 0

    def rotated(device: RmDevice, **keywords: Any) -> list[int]:
        engines[:] = ranked(device, **keywords)
        return engines[rank:] + engines[:rank]

    while rank < len(engines):
        patch = partial(mock.patch.object, RmDevice, "asynchronous_copy_engines", rotated)
        yield Trial(f"hcq's choice number {rank + 1} among the copy engines", BUS, around=patch)
        rank += 1


def each_numa_node() -> Iterator[Trial]:
    """Pages come from the node of the CPU that first touches or pins them."""
    allowed = os.sched_getaffinity(0)

    @contextmanager
    def running_on(cpus: set[int]) -> Iterator[None]:
        os.sched_setaffinity(0, cpus)
        try:
            yield
        finally:
            os.sched_setaffinity(0, allowed)

    nodes = {
        node.name: {int(cpu.name.removeprefix("cpu")) for cpu in node.glob("cpu[0-9]*")} & allowed
        for node in sorted(Path("/sys/devices/system/node").glob("node[0-9]*"))
    }
    for name, cpus in (nodes or {"the only node": allowed}).items():
        if cpus:
            yield Trial(f"from the CPUs of {name}", BUS, around=partial(running_on, cpus))


def page_sizes() -> Iterator[Trial]:
    yield Trial("hcq's host memory, which asks for huge pages", BUS)
    yield Trial("small pages", BUS, around=partial(mock.patch.object, mmap, "MADV_HUGEPAGE", mmap.MADV_NOHUGEPAGE))


def vram_sweep() -> Iterator[Trial]:
    at_any_size = partial(mock.patch.object, copy_kernel, "LEAST_BYTES", SWEEP[0])
    for mover in ("kernel", "engine"):
        yield Trial(f"by the {mover}", ("vram",), options=f"vram_copy={mover}", around=at_any_size, sizes=SWEEP)


def _one(*args: Any, **keywords: Any) -> Callable[[], list[Trial]]:
    return lambda: [Trial(*args, **keywords)]


# Those that may fault or hang come last.
VARIANTS: dict[str, Callable[[], Iterable[Trial]]] = {
    "alone": _one("the defaults, at the clocks that hcq's users get", MISSED, without_cuda=True),
    "defaults": _one("hcq's own commands", MISSED),
    "engines": each_engine,
    "numa": each_numa_node,
    "pages": page_sizes,
    "vram-sweep": vram_sweep,
    "ring-vram": _one("the ring's entries and USERD in VRAM", COMPLETION, options="ring=vram"),
    "no-first-wait": _one("no wait for idle at a submission's start", COMPLETION, cuda_streams.NoFirstWait),
    "keep-code": _one("the instruction cache is kept", COMPLETION, cuda_streams.KeepsCode),
    "own-release": _one("the QMD releases the signal", ("signal",), cuda_streams.OwnRelease),
    "light-link": _one("links without a count or a system barrier", GAP, cuda_streams.LightLinks),
    "inline": _one("the QMD and the bank among the commands", COMPLETION, cuda_streams.InlineLaunch),
    "latch": _one("programmatic dependent launch", GAP, cuda_streams.LatchedLinks, around=kernels_that_wait),
    "counted-link": _one("links by dependence counters", GAP, cuda_streams.CountedLinks),
}
