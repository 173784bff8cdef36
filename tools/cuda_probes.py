"""What compare_cuda.py reads beside its rows: the clocks, the host's memory, and whether results can be trusted."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np

import hcq
from hcq.cli.bench import workloads

BLOCKS, STEPS = 256, 200  # more blocks than a GPU has SMs

SOURCE = """
extern "C" __global__ void reverse(unsigned *out, const unsigned *in, unsigned value) {
  out[blockIdx.x] = in[gridDim.x - 1 - blockIdx.x] * 31 + value;
}

#ifndef __AMDGCN__
extern "C" __global__ void tick(unsigned long long *out, unsigned rounds) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  long long first = clock64();
  for (unsigned i = 0; i < rounds; i++) asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  out[0] = clock64() - first;
  out[1] = now - start;
}
#endif
"""


def source() -> str:
    return SOURCE


class Probes:
    def __init__(self, gpu: hcq.Device, *, is_mock: bool) -> None:
        self._gpu = gpu
        self._is_mock = is_mock
        self._address = str(gpu._agent.gpu.device.card.pci_address) if gpu.vendor == "nv" else None
        self.kernels = [hcq.Kernel(source(), name) for name in (("reverse", "tick") if self._address else ("reverse",))]

    def clocks(self) -> str:
        """By a kernel at once, since they fall soon after the load ends; then as nvidia-smi reports them."""
        if not self._address:
            return "clocks: not read on this vendor"
        counts = self._gpu.zeros(2, np.uint64)
        self.kernels[1][1, 1](counts, 10 if self._is_mock else 20_000)
        cycles, nanoseconds = counts.numpy().tolist()
        return f"clocks: SM {1000 * cycles / max(nanoseconds, 1):,.0f} MHz by a kernel{self._ask_nvidia_smi()}"

    def check_coherence(self) -> None:
        """In a chain of kernels each of which reads what other SMs have just written."""
        reverse, steps = self.kernels[0], 4 if self._is_mock else STEPS

        def chain(first: hcq.Buffer, second: hcq.Buffer) -> None:
            for step in range(steps):
                reverse[BLOCKS, 1](second, first, step)
                first, second = second, first

        wanted = np.arange(BLOCKS, dtype=np.uint32)
        buffers = self._gpu.array(wanted), self._gpu.array(wanted)
        graph = hcq.capture(chain, *buffers)
        for _ in range(3):
            graph(*buffers)
            for step in range(steps):
                wanted = wanted[::-1] * np.uint32(31) + np.uint32(step)
        workloads.require_equal("a chain across SMs", buffers[0].numpy(), wanted)

    def host_memory(self) -> str:
        huge = re.search(r"AnonHugePages:\s*(\d+)", _read("/proc/self/smaps_rollup"))
        node = "" if self._is_mock else _read(f"/sys/bus/pci/devices/{self._address}/numa_node").strip()
        pages = f"{int(huge[1]) >> 10} MiB" if huge else "unknown"
        return f"huge pages: {pages}; the GPU's NUMA node: {node or 'unknown'}"

    def _ask_nvidia_smi(self) -> str:
        if self._is_mock or not (program := shutil.which("nvidia-smi")):
            return ""
        query = "--query-gpu=clocks.sm,clocks.mem,pstate,pcie.link.gen.current"
        command = [program, f"--id={self._address}", query, "--format=csv,noheader"]
        reply = subprocess.run(command, capture_output=True, text=True, check=False)
        return f"; SM, memory, state and PCIe generation by nvidia-smi: {reply.stdout.strip() or 'no answer'}"


def _read(path: str) -> str:
    try:
        return Path(path).read_text("utf-8")
    except OSError:
        return ""
