"""Measure examples/llama.py beside PyTorch, at batch 1, each side in a process of its own.

    python tools/compare_torch.py                                 # a real GPU, and a torch that drives the same one
    python tools/compare_torch.py --host --devices mock:sm_90     # what hcq costs the host; mocks will do
    python tools/compare_torch.py --model FOLDER --random-weights # offline, with only a configuration and a tokenizer

All sides run the example's `Decoder` over the same static cache, and go on past the end token. hcq streams each token
to the host; PyTorch is spared that. "reduce-overhead" compiles the step and reads the prompt eagerly, as transformers
does, so its compile time shows in the second token. Starts use what is cached on disk: run twice for warm figures.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import hcq
from hcq.cli.bench.pinning import open_pinned
from hcq.cli.bench.timing import mark_missed, print_markdown, show_host

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for the example, which only the workers import

SIDES = "hcq", "eager", "reduce-overhead"
SPEED_TARGET = 1.2  # times the faster of PyTorch's two
MIB = 1 << 20

Record = dict[str, Any]
now = time.monotonic  # one clock for all processes


def time_rounds(arguments: argparse.Namespace, decode: Callable[[], tuple[list[int], list[float]]]) -> Record:
    """`decode` gives the tokens, and when the first, the second and the last arrived."""
    tokens, (first, second, _) = decode()
    decode()  # CUDA graphs are recorded only after a run that warms them up
    rounds = [decode() for _ in range(arguments.rounds)]
    return {
        "first": first - arguments.started,
        "second": second - arguments.started,
        "rate": statistics.median((len(tokens) - 2) / (last - second) for _, (_, second, last) in rounds),
        "tokens": tokens,
        "repeats": all(again == tokens for again, _ in rounds),
    }


def run_hcq(arguments: argparse.Namespace) -> Record:
    from examples import llama

    with hcq.open(arguments.devices) as devices:
        gpus, (_, prompt, model) = [devices[0]], llama.load(arguments)
        graphs = llama.capture(gpus, model, arguments.context, min(len(prompt), 2))

        def decode() -> tuple[list[int], list[float]]:
            arrivals = [(token, now()) for token in llama.generate(gpus, graphs, prompt, arguments.tokens)]
            return [token for token, _ in arrivals], [arrivals[index][1] for index in (0, 1, -1)]

        record = time_rounds(arguments, decode) | {"device": gpus[0].name, "is_gpu": devices.machine is None}
    return record | {"is_greedy": llama.check(model, prompt, record["tokens"])}


def run_torch(arguments: argparse.Namespace) -> Record:
    import torch

    from examples import llama

    device = torch.device(arguments.torch_device)
    is_gpu = device.type == "cuda"  # as ROCm's builds call theirs, too
    if is_gpu and not torch.cuda.is_available():
        raise ValueError(f"torch {torch.__version__} finds no GPU; install a build for CUDA or ROCm")
    _, prompt, model = llama.load(arguments)
    decoder = llama.Decoder(model.to(device), arguments.context)
    step = decoder.step
    if arguments.worker != "eager":
        step = torch.compile(step, mode=arguments.worker, fullgraph=True)
    tokens = torch.empty(arguments.tokens, 1, 1, dtype=torch.int64, device=device)

    @torch.no_grad()
    def decode() -> tuple[list[int], list[float]]:
        times = []
        for index, slot in enumerate(tokens):
            if arguments.worker != "eager":
                torch.compiler.cudagraph_mark_step_begin()
            slot.copy_(step() if index else decoder.prefill(torch.tensor([prompt], device=device)))
            if index in (0, 1, arguments.tokens - 1):
                slot.item()  # which waits
                times.append(now())
        return tokens.flatten().tolist(), times

    record = time_rounds(arguments, decode)
    record |= {"device": torch.cuda.get_device_name(device) if is_gpu else str(device), "is_gpu": is_gpu}
    return record | {"is_greedy": llama.check(model, prompt, record["tokens"])}


@contextlib.contextmanager
def memory_samples(devices: hcq.Devices) -> Iterator[list[tuple[int, int]]]:
    """Every 5 ms: the process's memory without mapped files, and the VRAM that a mock has given out."""
    samples, ended = [], threading.Event()

    def sample() -> None:
        status = Path("/proc/self/status").read_text("utf-8")
        resident = sum(int(kib) << 10 for kib in re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))
        samples.append((resident, devices.machine.stats.vram_bytes if devices.machine else 0))

    def watch() -> None:
        while not ended.wait(0.005):
            sample()

    sample()
    (thread := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        ended.set()
        thread.join()
        sample()


def run_memory(arguments: argparse.Namespace) -> Record:
    """Apart from the timed start, which the sampling would slow."""
    from examples import llama

    with open_pinned(arguments.devices) as devices:
        gpu, (_, prompt, model) = devices[0], llama.load(arguments)
        with memory_samples(devices) as samples:
            graphs = llama.capture([gpu], model, arguments.context, min(len(prompt), 2))
            graphs.prefill([gpu.array(np.int64([prompt]))])

    # Only the VRAM that is written takes host memory, so no more of it than the model's size is taken off.
    size = sum(each.nbytes for each in model.parameters())
    growth, vram = (np.array(samples) - samples[0]).T
    vram = vram.clip(0, size)
    return {"peak": int((growth - vram).max()), "vram": int(vram[-1]), "model": size}


def run_start(arguments: argparse.Namespace) -> Record:
    from examples import llama

    stamps = {"imports": now()}
    with open_pinned(arguments.devices) as devices:
        gpu, (_, prompt, model) = devices[0], llama.load(arguments)
        stamps["GPU and weights"] = now()
        graphs = llama.capture([gpu], model, arguments.context, min(len(prompt), 2))
        (token,) = graphs.prefill([gpu.array(np.int64([prompt]))])
        stamps["two captures with the upload"] = now()
        tokens = [token.numpy().item()]
        hcq.save(arguments.file, graphs._asdict())

        # A mock runs only while the host waits. The first batch builds an image for each call that is queued.
        lead_in, *slots = (llama.new_slot(gpu) for _ in range(1 + arguments.batch))
        step, seconds = graphs.step, []
        for _ in range(1 + arguments.rounds):
            step(lead_in)
            started = time.perf_counter()
            for slot in slots:
                step(slot)
            seconds.append((time.perf_counter() - started) / arguments.batch)
            tokens += [slot.numpy().item() for slot in (lead_in, *slots)]
            devices.synchronize()  # or the next round could find an image busy, and build another

    return {
        "call": statistics.median(seconds[1:]),
        "nodes": len(step),
        "start": dict(zip(stamps, np.diff([arguments.started, *stamps.values()]).tolist(), strict=True)),
        "tokens": tokens,
        "is_greedy": llama.check(model, prompt, tokens),
    }


def run_load(arguments: argparse.Namespace) -> Record:
    sys.modules.update(dict.fromkeys(("torch", "triton")))  # so that importing them fails
    with hcq.open(arguments.devices) as devices, open(arguments.file, "rb") as file:
        slot = devices[0].empty((1, 1), np.int64, host=True)
        started = now()
        while file.read(16 * MIB):
            pass
        read = now()
        hcq.load(arguments.file, devices[0])["step"](slot)
        return {"read": read - started, "load": now() - read, "token": slot.numpy().item()}


WORKERS = {"hcq": run_hcq, "eager": run_torch, "reduce-overhead": run_torch}
WORKERS |= {"memory": run_memory, "start": run_start, "load": run_load}


def in_new_process(worker: str, arguments: argparse.Namespace) -> Record:
    settings = vars(arguments) | {"worker": worker, "started": now()}
    # Without this, PyTorch would quietly do without CUDA graphs where it cannot have them.
    environment = os.environ | {"TORCHINDUCTOR_CUDAGRAPH_OR_ERROR": "1"}
    command = [sys.executable, __file__, "--work", json.dumps(settings)]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise ValueError(f"the process for {worker} has failed with status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])


def compare_speed(arguments: argparse.Namespace) -> bool:
    records = {side: in_new_process(side, arguments) for side in arguments.sides}
    reference = "eager" if "eager" in records else arguments.sides[0]
    lines = []
    for side, record in records.items():
        # After a tie that rounding decides, two right answers go apart for good.
        equal = int(np.equal(record["tokens"], records[reference]["tokens"]).cumprod().sum())
        record["is_right"] = record["repeats"] and record["is_greedy"]
        record["is_right"] &= equal == arguments.tokens or arguments.dtype != "float32"
        times = [f"{record[name]:.2f} s" for name in ("first", "second")]
        agreement = f"{equal} of {arguments.tokens}" + ("" if record["is_right"] else ", wrong")
        lines.append([side, record["device"], f"{record['rate']:.1f}", *times, agreement])
    titles = ["side", "on", "tokens a second", "start to first token", "to second", f"tokens equal to {reference}'s"]
    print_markdown(titles, lines)

    is_right = all(record["is_right"] for record in records.values())
    if is_right and len(records) == len(SIDES) and all(record["is_gpu"] for record in records.values()):
        ratio = records["hcq"]["rate"] / max(records[side]["rate"] for side in SIDES[1:])
        print(f"\nhcq has {ratio:.2f} times the speed of the faster one; the target is {SPEED_TARGET}")
    else:
        print("\nNo verdict: that needs right tokens from all three sides, on a real GPU")
    return is_right


def measure_host(arguments: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        arguments.file = str(Path(folder, "llama.hcq"))
        in_new_process("memory", arguments)  # which fills the caches
        memory, start, load = (in_new_process(worker, arguments) for worker in ("memory", "start", "load"))
    parts = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in start["start"].items())
    peak, model, vram = (memory[name] / MIB for name in ("peak", "model", "vram"))
    sizes = f"the model has {model:.0f} MiB; without {vram:.0f} MiB for its copy in a mock"
    rows = [
        ("one decode step through its graph", start["call"] * 1e6, 5, "µs", f"{start['nodes']} nodes"),
        ("a second start, to the first call", sum(start["start"].values()), 10, "s", parts),
        ("hcq.load to the first call", load["load"] - load["read"], 2, "s", f"beyond {load['read']:.2f} s of reading"),
        ("peak memory while uploading, beyond the model", peak, 256, "MiB", sizes),
    ]
    lines = [
        [title, mark_missed(f"{value:.2f} {unit}", value <= target), f"{target} {unit}", note]
        for title, value, target, unit, note in rows
    ]
    print_markdown(["host", "measured", "target", "notes"], lines)
    is_right = start["is_greedy"] and load["token"] == start["tokens"][1]
    print(f"\nThe {len(start['tokens'])} tokens, and that of the loaded graph, are {'right' if is_right else 'WRONG'}")
    return is_right


def with_random_weights(name: str, dtype: str, folder: str) -> str:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=dtype).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument(
        "--random-weights", action="store_true", help="in place of the model's, which need not be there"
    )
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=128, help="in each round (default: %(default)s)")
    parser.add_argument("--context", type=int, default=256, help="the cache's length (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3, help="that are timed (default: %(default)s)")
    parser.add_argument("--devices", help="hcq takes the first of these (default: $HCQ_DEVICES, else all GPUs)")
    parser.add_argument("--torch-device", default="cuda", help="the same GPU for PyTorch (default: %(default)s)")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--host", action="store_true", help="measure hcq's host time and memory instead")
    parser.add_argument("--batch", type=int, default=8, help="calls in a round of --host (default: %(default)s)")
    parser.add_argument("--work", type=json.loads, help=argparse.SUPPRESS)
    parser.set_defaults(chat=False)
    arguments = parser.parse_args(argv)
    if arguments.host:
        arguments.tokens = 1 + (1 + arguments.rounds) * (1 + arguments.batch)
    if arguments.tokens < 3 or min(arguments.rounds, arguments.batch) < 1:
        parser.error("--tokens is 3 at least, and --rounds and --batch are 1 at least")
    try:
        if arguments.work:
            print(json.dumps(WORKERS[arguments.work["worker"]](argparse.Namespace(**arguments.work))))
            return 0
        weights = ", with random weights" if arguments.random_weights else ""
        print(f"# {arguments.model} in {arguments.dtype}{weights}; {show_host()}\n", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            if arguments.random_weights:
                arguments.model = with_random_weights(arguments.model, arguments.dtype, folder)
            return int(not (measure_host if arguments.host else compare_speed)(arguments))
    except (hcq.Error, OSError, ValueError) as error:
        print(f"compare_torch: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
