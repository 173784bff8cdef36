"""The tracer of libcuda, on ordinary files that have the names of NVIDIA's nodes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hcq.cli import dumps

TOOLS = Path(__file__).parents[2] / "tools"
PROGRAM = """
import ctypes, errno, mmap, os, struct
libc = ctypes.CDLL(None, use_errno=True)
control, other = (os.open(name, os.O_RDWR | os.O_CREAT) for name in ("nvidiactl", "other"))
parameters = ctypes.create_string_buffer(struct.pack("<4I", 7, 0, 0, 9))
for fd in (control, other):
    for pointer in (ctypes.addressof(parameters), 8):
        argument = struct.pack("<4IQII", 1, 2, 0x20800110, 0, pointer, 16, 0)
        assert libc.ioctl(fd, ctypes.c_ulong(0xC020462A), argument) == -1 and ctypes.get_errno() == errno.ENOTTY
os.ftruncate(control, 8192)
pool = mmap.mmap(control, 8192)
for label, start, words in ((b"first", 0, (0x20012000, 0xCBC0)), (b"second", 8184, (0x200120AD, 5))):
    pool[start : start + 8] = struct.pack("<2I", *words)
    libc.trace_cuda_mark(label)
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
def test_it_logs_calls_with_their_parameters_and_what_changed_between_marks(tmp_path):
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    subprocess.run(
        ["cc", *flags, TOOLS / "trace_cuda.c", "-o", tmp_path / "tracer.so", "-ldl", "-lpthread"], check=True
    )
    environment = os.environ | {"LD_PRELOAD": "./tracer.so", "TRACE_CUDA": "log"}
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, check=True)
    calls, first, second = (tmp_path / "log").read_text().split("---- ")
    assert (
        calls.count("nvidiactl 0xc020462a NV_ESC_RM_CONTROL command 0x20800110 failed") == calls.count("ioctl /") == 2
    )
    assert [line for line in calls.splitlines() if "> parameters" in line] == ["  > parameters 7 0*2 9"]
    assert " 0x2000 protection 3 flags 0x1 " in calls
    assert dumps.read(first.encode())[0] == [0x20012000, 0xCBC0, *[0] * 8]
    assert dumps.read(second.encode())[0] == [0x200120AD, 5]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="it needs a CUDA toolkit")
def test_its_program_builds_and_leaves_the_mark_to_the_tracer(tmp_path):
    subprocess.run(["nvcc", "-arch=sm_90", TOOLS / "trace_cuda_program.cu", "-o", tmp_path / "program"], check=True)
    assert " w trace_cuda_mark" in subprocess.check_output(["nm", "-D", tmp_path / "program"], text=True)
