"""The work that is measured, written once for hcq, for its peers, and for numpy, which checks them all."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

import hcq

THREADS = 32  # in the one block of each launch, and so the elements of each buffer
VARIANTS = 23  # of a graph's arguments: a prime, so that no image meets the same ones in every batch

Call = tuple[Any, ...]
Array = npt.NDArray[np.uint32]


class MismatchError(hcq.Error):
    """A benchmark's result is not numpy's."""


class Platform(NamedTuple):
    """What a workload needs. A buffer is whatever `upload` returns."""

    upload: Callable[[int, Array], Any]  # to the GPU of that rank
    download: Callable[[Any], Array]
    mix: Callable[[Any, Any, Any], object]  # the kernel of that name: out = 3 * a + b
    copy: Callable[[Any, Any], object]


class Memory:
    """A workload's buffers. Each starts with the same contents on every platform."""

    def __init__(self, platform: Platform) -> None:
        self.buffers: list[Any] = []
        self._upload = platform.upload
        self._random = np.random.default_rng(0)

    def take(self, count: int, rank: int = 0) -> list[Any]:
        arrays = self._random.integers(1 << 32, size=(count, THREADS), dtype=np.uint32)
        self.buffers += [self._upload(rank, array) for array in arrays]
        return self.buffers[-count:]


class Work(NamedTuple):
    step: Callable[..., object]
    calls: list[Call]  # the arguments of successive steps, cyclically; each differs from the one before


Workload = Callable[[Platform, Memory], Work]


def chain(kernels: int, platform: Platform, memory: Memory) -> Work:
    """Each kernel waits for the one before. The first reads one argument, and the last writes the other."""
    mix, (state, weights) = platform.mix, memory.take(2)

    def step(out: Any, x: Any) -> None:
        mix(state, state, x)
        for _ in range(kernels - 2):
            mix(state, state, weights)
        mix(out, state, weights)

    return Work(step, list(zip(memory.take(VARIANTS), memory.take(VARIANTS), strict=True)))


def chain_on_arguments(kernels: int, platform: Platform, memory: Memory) -> Work:
    """Every kernel uses both arguments."""
    mix = platform.mix

    def step(state: Any, x: Any) -> None:
        for _ in range(kernels):
            mix(state, state, x)

    return Work(step, list(zip(memory.take(VARIANTS), memory.take(VARIANTS), strict=True)))


def chain_of_inputs(kernels: int, platform: Platform, memory: Memory) -> Work:
    """Each kernel reads an argument of its own."""
    mix, (state,), pool = platform.mix, memory.take(1), memory.take(kernels + VARIANTS)

    def step(xs: Sequence[Any]) -> None:
        for x in xs:
            mix(state, state, x)

    return Work(step, [(pool[first : first + kernels],) for first in range(VARIANTS)])


def layers(kernels: int, platform: Platform, memory: Memory) -> Work:
    """Each kernel has weights and an output of its own, and reads the output of the one before."""
    mix, weights, outputs = platform.mix, memory.take(kernels), memory.take(kernels - 1)

    def step(out: Any, x: Any) -> None:
        for y, own in zip([*outputs, out], weights, strict=True):
            mix(y, x, own)
            x = y

    return Work(step, list(zip(memory.take(VARIANTS), memory.take(VARIANTS), strict=True)))


def relay(gpus: int, kernels: int, platform: Platform, memory: Memory) -> Work:
    """After each kernel, its result is copied to the next GPU, whose kernel waits for it."""
    states, inboxes = zip(*(memory.take(2, rank) for rank in range(gpus)), strict=True)

    def step(out: Any, x: Any) -> None:
        for index in range(kernels):
            rank = index % gpus
            platform.mix(states[rank], states[rank], inboxes[rank] if index else x)
            platform.copy(inboxes[(rank + 1) % gpus] if index < kernels - 1 else out, states[rank])

    return Work(step, list(zip(memory.take(VARIANTS), memory.take(VARIANTS), strict=True)))


def one_launch(platform: Platform, memory: Memory) -> Work:
    """Each launch reads the result of the one before, and has three other buffers."""
    states, xs = memory.take(3), memory.take(VARIANTS)
    return Work(platform.mix, [(states[i % 3], states[(i - 1) % 3], xs[i % VARIANTS]) for i in range(3 * VARIANTS)])


def one_copy(platform: Platform, memory: Memory) -> Work:
    dests, sources = memory.take(128), memory.take(VARIANTS)
    return Work(platform.copy, [(dests[i % 128], sources[i % VARIANTS]) for i in range(128 * VARIANTS)])


def verify(what: str, workload: Workload, issued: Iterable[int], found: Sequence[Array]) -> None:
    """`found` is every buffer of the workload, after those of its calls that `issued` lists."""
    numpy = Platform(lambda _, array: array, np.asarray, lambda out, a, b: np.add(3 * a, b, out), np.copyto)
    expected = Memory(numpy)
    step, calls = workload(numpy, expected)
    for index in issued:
        step(*calls[index])
    require_equal(what, np.array(found), np.array(expected.buffers))


def require_equal(what: str, found: npt.NDArray[Any], expected: npt.NDArray[Any]) -> None:
    if wrong := np.count_nonzero(found != expected):
        raise MismatchError(f"MISMATCH in {what}: {wrong:,} of {expected.size:,} values differ from numpy's")


def source() -> str:
    return Path(__file__).with_name("kernels.cu").read_text("utf-8")
