"""`hcq mock`, with programs that need no ROCm."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from hcq.cli import main

# It needs only the standard library, so that it starts quickly and any Python can run it.
PRELUDE = """
import ctypes, fcntl, mmap, os, struct, sys
libc = ctypes.PyDLL("libc.so.6")  # by libc's own handle, and keeping the GIL
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_uint64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
gpu = int(open("/sys/class/kfd/kfd/topology/nodes/1/gpu_id").read())
places = iter(range(1 << 40, 1 << 41, 4096))  # so that no address is used twice

def call(number, layout, *values):
    argument = bytearray(struct.pack(layout, *values))
    fcntl.ioctl(kfd, 0xC0004B00 | len(argument) << 16 | number, argument)
    return struct.unpack(layout, argument)

def allocate(kind=2):
    address = libc.mmap(next(places), 4096, 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    _, _, handle, offset, _, _ = call(0x16, "4Q2I", address, 4096, 0, address, gpu, 0xC0000000 | kind)
    if kind != 4:
        libc.mmap(address, 4096, 3, mmap.MAP_SHARED | 0x10, render, offset)
    gpus = ctypes.c_uint32(gpu)
    call(0x18, "2Q2I", handle, ctypes.addressof(gpus), 1, 0)
    return address

def words(address, count=1):
    return (ctypes.c_uint32 * count).from_address(address)

def submit(*packets, misalign=0):
    ring, pointers = allocate(), allocate()
    offset = call(2, "4Q6I24x8x", ring + misalign, pointers, pointers + 8, 0, 4096, gpu, 1, 100, 7, 0)[3]
    doorbells = libc.mmap(0, 8192, 3, mmap.MAP_SHARED, kfd, offset & ~8191)
    words(ring, len(packets))[:] = packets
    words(pointers)[0] = ctypes.c_uint64.from_address(doorbells + offset % 8192).value = 4 * len(packets)

def fill(address, value):
    return 0x8000000B, address % 2**32, address >> 32, value, 0

def connect():
    global kfd, render
    kfd, first = os.open("/dev/kfd", os.O_RDWR), os.open("/dev/dri/renderD128", os.O_RDWR)
    render = os.dup(first)
    os.close(first)
    call(0x15, "2I", render, gpu)

def round_trip(value, kind=2):
    address = allocate(kind)
    submit(*fill(address, value))
    while words(address)[0] != value:
        pass
    print("read", value, flush=True)
    return address

connect()
"""


@pytest.fixture
def mock(capfd):
    def run(*command, options=("--devices", "gfx1100")):
        status = main(["mock", *options, "--", *map(str, command)])
        return status, *capfd.readouterr()

    return run


def python(code, interpreter=sys.executable):
    return interpreter, "-I", "-S", "-c", PRELUDE + code


def test_a_program_sees_the_devices_and_their_sysfs(mock):
    script = "ls /dev/dri; test -c /dev/kfd && stat -c %t:%T /dev/dri/renderD129; "
    script += "cat /sys/class/kfd/kfd/topology/nodes/*/properties | grep gfx_target"
    status, out, err = mock("sh", "-c", script, options=("--devices", "mock:gfx1100,gfx1201"))
    assert (status, err) == (0, "")
    assert out.replace("gfx_target_version", "").split() == [
        "renderD128",
        "renderD129",
        "e2:81",
        "0",
        "110000",
        "120001",
    ]


@pytest.mark.parametrize(("script", "expected"), [("exit 0", 0), ("exit 7", 7), ("kill -KILL $$", 137)])
def test_it_exits_with_the_status_of_the_program(mock, script, expected):
    assert mock("sh", "-c", script) == (expected, "", "")


def test_arguments_and_other_preloads_are_passed_on_and_nothing_is_left_behind(mock, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("LD_PRELOAD", "libm.so.6")
    status, out, _ = mock("sh", "-c", 'echo "$@" ${LD_PRELOAD%%:*}', "sh", "--", "--devices", "-v")
    assert (status, out) == (0, "-- --devices -v libm.so.6\n")
    assert not list(tmp_path.iterdir())


def test_hcq_itself_runs_as_on_real_gpus_and_is_traced(mock, tmp_path, kernels):
    program = f"""
import hcq, numpy as np
with hcq.open("amd") as gpus:
    y = gpus[0].array(np.arange(4, dtype=np.int32))
    hcq.Kernel({kernels.source!r}, "add")[1, 32](y, 5, 4)
    print(gpus.machine, y.numpy())
"""
    options = ("--devices", "gfx1100", "--trace", str(tmp_path / "trace"))
    assert mock(sys.executable, "-c", program, options=options) == (0, "None [5 6 7 8]\n", "")
    trace = (tmp_path / "trace").read_text()
    for line in (
        r"call: open path=/dev/kfd -> fd=",
        r"ioctl: GET_VERSION .* -> ok major_version=1 ",
        r"GPU 0 \(gfx1100\), compute queue \d: DISPATCH_DIRECT dim_x=1 ",
        r"GPU 0 \(gfx1100\), compute queue \d: registers .*COMPUTE_NUM_THREAD_X=0x20 ",
        r"GPU 0 \(gfx1100\), copy queue \d: COPY_LINEAR .* count=0xf ",
    ):
        assert re.search(rf"^\d+ {line}", trace, re.MULTILINE), line


def test_children_get_gpus_of_their_own_even_with_an_empty_environment(mock):
    code = """
round_trip(1, kind=1)
if os.fork() == 0:
    try:
        call(1, "2I", 0, 0)
    except OSError as error:
        print(error.strerror)
    connect()
    round_trip(2, kind=4)
    os.execve("/usr/bin/env", ["env", "-i", "/bin/ls", "/dev/dri"], {})
os.wait()
round_trip(3)
"""
    assert mock(*python(code)) == (0, "read 1\nBad file descriptor\nread 2\nrenderD128\nread 3\n", "")


@pytest.mark.skipif(not Path("/usr/bin/python3").exists(), reason="the system has no Python of its own")
def test_another_python_keeps_its_signals_and_gives_the_mock_none_of_its_settings(mock, monkeypatch):
    monkeypatch.setenv("PYTHONHOME", "/nonexistent")
    code = """
import signal, time
round_trip(1)
signal.signal(signal.SIGINT, lambda *_: sys.exit(9))
os.kill(os.getpid(), signal.SIGINT)
time.sleep(60)
"""
    assert mock(*python(code, "/usr/bin/python3")) == (9, "read 1\n", "")


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
@pytest.mark.parametrize("option", ["-O2", pytest.param("-fsanitize=address", marks=pytest.mark.slow)])
def test_a_c_program_keeps_its_default_signals_and_its_own_lookups(mock, tmp_path, option, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    source = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>
int main(void) {
  int version[2], (*next_open)(const char *, int, ...) = dlsym(RTLD_NEXT, "open");
  if (ioctl(next_open("/dev/kfd", O_RDWR), 0x80084B01, version)) return 1;
  dprintf(1, "%d %d", version[0], signal(SIGPIPE, SIG_DFL) == SIG_DFL);
  return raise(SIGINT);
}"""
    compiled = subprocess.run(["cc", option, "-xc", "-", "-o", tmp_path / "program", "-ldl"], input=source.encode())
    if compiled.returncode and option != "-O2":
        pytest.skip("the C compiler has no AddressSanitizer")
    assert mock(tmp_path / "program") == (128 + signal.SIGINT, "1 1", "")


FAILURES = {
    "race": (
        "shared = allocate(); submit(*fill(shared, 1)); submit(*fill(shared, 2))",
        r"race: CONSTANT_FILL .* nothing orders the two",
    ),
    "fault": (
        "gone = round_trip(1, kind=4); libc.munmap(gone, 4096); submit(*fill(gone, 1))",
        r"fault: GPU 0 \(gfx1100\), copy queue 1: write of unmapped address",
    ),
    "refused queue": (
        "try: submit(0, misalign=8)\nexcept OSError: pass",
        r"broken rule: .* the ring and the EOP buffer must be aligned",
    ),
    "bad packet, and a wait for ever": (
        "submit(0xFF); import time; time.sleep(600)",
        r"broken rule: .* cannot run the SDMA packet",
    ),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_in_a_silenced_child_is_printed_and_fails_the_run(mock, name):
    code, message = FAILURES[name]
    status, _, err = mock("sh", "-c", '"$@" 2>/dev/null; true', "sh", *python(code))
    assert status == 1
    assert re.match(rf"hcq mock: process \d+: {message}", err)


def test_a_signal_that_comes_as_the_program_starts_reaches_it(mock, monkeypatch):
    start = subprocess.Popen

    def start_and_terminate(command, **options):
        process = start(command, **options)
        if command[0] == "sleep":
            signal.raise_signal(signal.SIGTERM)
        return process

    monkeypatch.setattr(subprocess, "Popen", start_and_terminate)
    assert mock("sleep", "60")[0] == 128 + signal.SIGTERM


def test_a_signal_to_the_command_reaches_the_program():
    script = 'trap "exit 5" TERM; echo ready; while :; do sleep 0.05; done'
    command = [sys.executable, "-m", "hcq", "mock", "--devices", "gfx1100", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.terminate()
        assert process.wait(60) == 5


@pytest.mark.parametrize(
    ("options", "command", "expected", "message"),
    [
        (["--devices", "gfx1100"], [], 2, "name a program to run"),
        (["--devices", "gfx1100,sm_90"], ["true"], 2, "only on AMD's mock GPUs, and sm_90 is not one"),
        (["--devices", "amd"], ["true"], 2, "there is no mock GPU 'amd'"),
        (["--devices", "gfx1100", "--trace", "/nonexistent/trace"], ["true"], 1, "/nonexistent/trace"),
        (["--devices", "gfx1100"], ["/nonexistent"], 127, "cannot run /nonexistent: No such file"),
        (["--devices", "gfx1100"], [os.devnull], 126, "cannot run /dev/null: Permission denied"),
    ],
)
def test_what_cannot_start_says_why(mock, options, command, expected, message):
    status, out, err = mock(*command, options=options)
    assert (status, out) == (expected, "")
    assert err.startswith("hcq mock: ") and message in err


def test_a_python_without_its_library_says_what_to_install(mock, monkeypatch):
    monkeypatch.setitem(sysconfig.get_config_vars(), "LDVERSION", "3.99")
    status, _, err = mock("true")
    assert status == 1
    assert "has no libpython3.99.so.1.0" in err and "the package libpython3.99" in err
