"""Show how much of a call's time on the mock is due to the mock having run on the same core.

    python tools/compare_warm.py sm_90

This makes the calls of `hcq bench`, but between batches it marks their work as done instead of running it. So the
CPU's caches stay as a real GPU would leave them, and no result can be checked: it explains figures and replaces none.
"""

import argparse
import os

import hcq
from hcq.cli.bench import add_selection
from hcq.cli.bench_host import ROWS, Bench
from hcq.cli.bench_timing import Sampler, Spread, print_row, show_host, show_spread, show_time
from hcq.cli.bench_work import Memory
from hcq.native import core

NAMES = [name for name, row in ROWS.items() if row.mode != "build"]
WIDTHS = (10, 21)


def mark_done(devices: hcq.Devices) -> None:
    runtime = devices._runtime
    for channel, timeline in zip(runtime.channels, runtime._fixed, strict=True):
        core.view(timeline.address, 4).cast("I")[0] = channel.ring.submitted
        if read_pointer := getattr(channel.layout, "read_pointer", None):
            core.view(read_pointer, 8)[:] = core.view(channel.layout.write_pointer, 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arch", type=str.lower, help="such as gfx1100 or sm_90")
    add_selection(parser, NAMES)
    arguments = parser.parse_args()
    devices = hcq.open(f"mock:{arguments.arch}*4")
    bench, samplers = Bench(devices, arguments.arch), {}
    for name in arguments.rows or NAMES:
        row = ROWS[name]
        work = row.workload(bench.platform, Memory(bench.platform))
        samplers[name] = Sampler(getattr(bench, row.mode)(work), work.calls, devices.synchronize)
        samplers[name].time(1 + row.batch)  # builds the images, while the mock still works
        devices.synchronize()
    print(f"# Host time on 4 mock {arguments.arch} that run nothing; {show_host()}")
    print_row("", ("median", "quartiles"), WIDTHS)
    for name, sampler in samplers.items():
        samples = []
        for _ in range(arguments.batches or 1000):
            sampler.time(1)
            samples.append(sampler.time(ROWS[name].batch))
            mark_done(devices)
        spread = Spread.of(samples)
        print_row(ROWS[name].title, (show_time(spread.median), show_spread(spread.low, spread.high)), WIDTHS)
    os._exit(0)  # closing would have the mock read rings that have long been overwritten


if __name__ == "__main__":
    main()
