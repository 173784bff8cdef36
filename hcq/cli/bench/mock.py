"""`hcq bench mock`: how fast the mock GPUs run, with the race checker on as it always is."""

import argparse
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import hcq
from hcq.cli.bench import workloads
from hcq.cli.bench.timing import (
    Timing,
    describe_host,
    mark_missed,
    print_markdown,
    print_row,
    repeat,
    show_host,
    show_spread,
    show_time,
    show_verdict,
)

ADD_ELEMENTS = 1_000_000
MATMUL_SIDE = 256
COPY_BYTES = 64 << 20
TIMES = 7
# In microseconds. The first two are a tenth of what tinygrad's emulator takes.
ADD_TARGET, MATMUL_TARGET, OPEN_TARGET = 64_000, 148_000, 1_000_000
_WIDTHS = (10, 21, 10)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", metavar="SPEC", default="mock:gfx1100,sm_90", help="default: %(default)s")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON, with times in microseconds")
    form.add_argument("--markdown", action="store_true", help="print the manual's table")


def run(arguments: argparse.Namespace) -> int:
    archs = dict.fromkeys(_machine(arguments.devices).archs)
    records = (record for arch in archs for record in _measure(arch))
    if arguments.json:
        print(json.dumps(describe_host() | {"mock": True, "rows": list(records)}, indent=2))
        return 0
    print(f"# The mock's own speed, from the call to the end of the work; {show_host()}")
    if arguments.markdown:
        _print_for_manual(list(records), list(archs))
        return 0
    print_row("", ("median", "quartiles", "first"), _WIDTHS)
    for record in records:
        cells = show_time(record["median"]), show_spread(record["low"], record["high"]), show_time(record["first"])
        print_row(f"{record['arch']}: {record['title']}", cells, _WIDTHS, show_verdict(record["target"], record["met"]))
    return 0


def _print_for_manual(records: list[dict[str, Any]], archs: list[str]) -> None:
    lines: dict[str, list[str]] = {}
    for record in records:
        share, _, target = record["target"].rpartition("target ")
        line = lines.setdefault(record["row"], [record["title"], target])
        line.append(mark_missed(share.rstrip(", ") or show_time(record["median"]), record["met"]))
    print_markdown(["work", "target", *archs], lines.values())


def _machine(spec: str) -> Any:
    from hcq.mock import Machine  # the other benchmarks may run on real GPUs, without it

    return Machine(spec)


def _measure(arch: str) -> Iterator[dict[str, Any]]:
    def record(name: str, title: str, timing: Timing, limit: float, target: str = "") -> dict[str, Any]:
        verdict = {"target": target or f"target {show_time(limit)}", "met": timing.time.median <= limit}
        return {"row": name, "title": title, "arch": arch, **timing.time._asdict(), "first": timing.first, **verdict}

    opening = repeat(lambda: hcq.open(f"mock:{arch}*8").close(), 3)
    yield record("open", "open and close 8 GPUs", opening, OPEN_TARGET)
    with hcq.open(f"mock:{arch}") as (gpu,):
        add = _kernel(gpu, "add", np.add, (ADD_ELEMENTS,), -(-ADD_ELEMENTS // 256), 256)
        yield record("add", f"add, {ADD_ELEMENTS:,} elements", add, ADD_TARGET)
        blocks = -(-MATMUL_SIDE // 16)
        matmul = _kernel(gpu, "matmul", np.matmul, (MATMUL_SIDE, MATMUL_SIDE), (blocks, blocks), (16, 16))
        yield record("matmul", f"matmul, {MATMUL_SIDE} x {MATMUL_SIDE}", matmul, MATMUL_TARGET)
        copy, memcpy = _copy(gpu)
        speed = f"{memcpy.time.median / copy.time.median:.2f} of memcpy's speed, target 0.5"
        yield record("copy", f"copy, {COPY_BYTES >> 20} MiB", copy, 2 * memcpy.time.median, speed)


def _kernel(
    gpu: hcq.Device, name: str, reference: Callable[..., Any], shape: tuple[int, ...], grid: Any, block: Any
) -> Timing:
    # Small whole numbers, so that float32 is exact.
    a, b = np.random.default_rng(0).integers(-99, 100, (2, *shape)).astype(np.float32)
    kernel = hcq.Kernel(workloads.source(), name).load(gpu)
    out, *inputs = gpu.zeros(shape, np.float32), gpu.array(a), gpu.array(b)
    timing = _until_done(gpu, lambda: kernel[grid, block](out, *inputs, shape[0]))
    workloads.require_equal(f"{name} on {gpu.arch}", out.numpy(), reference(a, b))
    return timing


def _copy(gpu: hcq.Device) -> tuple[Timing, Timing]:
    """The mock's copy, and numpy's of as many bytes."""
    data = np.arange(COPY_BYTES // 4, dtype=np.uint32)
    dest, src, plain = gpu.zeros(data.shape, data.dtype), gpu.array(data), np.empty_like(data)
    timing = _until_done(gpu, lambda: hcq.copy(dest, src))
    workloads.require_equal(f"the copy on {gpu.arch}", dest.numpy(), data)
    return timing, repeat(lambda: np.copyto(plain, data), TIMES)


def _until_done(gpu: hcq.Device, submit: Callable[[], object]) -> Timing:
    def action() -> None:
        submit()
        gpu.synchronize()

    gpu.synchronize()
    return repeat(action, TIMES)
