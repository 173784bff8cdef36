"""What the SASS emulator refuses, and the faults that it reports."""

import numpy as np
import pytest

import hcq
from hcq.mock.shader import PageTable, ShaderFaultError, UnknownInstructionError, sass

ARCHITECTURES = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]
CODE, DATA = 0x10000, 0x20000
ALWAYS, NEVER = 7 << 12, 15 << 12
EXIT = 0x94D | ALWAYS | 7 << 87
FADD = 0x221 | ALWAYS
LDTM = 0x9EE | ALWAYS


def move(register, value):
    return 0x802 | ALWAYS | register << 16 | value << 32 | 0xF << 72


def store(address_register, value_register):
    return 0x386 | ALWAYS | address_register << 24 | value_register << 32 | 1 << 72 | 4 << 73


def run(arch, *words, register_count=8):
    """Run one warp, and return the word at DATA."""
    code = np.frombuffer(b"".join(word.to_bytes(16, "little") for word in words), np.uint8)
    pages, data = PageTable(), np.zeros(2, np.uint32)
    pages.map(CODE, code.nbytes, code.ctypes.data)
    pages.map(DATA, data.nbytes, data.ctypes.data)
    sizes = {"register_count": register_count, "barrier_count": 0, "shared_bytes": 0, "local_bytes": 0}
    places = {"constant_banks": [], "shared_window": 1 << 40, "local_window": 1 << 41, "local_backing": (0, 0)}
    assert sass.dispatch(pages, arch, entry=CODE, grid=(1, 1, 1), block=(32, 1, 1), **sizes, **places).run()
    return data[0]


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(
    ("word", "reason"),
    [
        (0x1FF | ALWAYS, "opcode 0x1ff is unknown"),
        (LDTM, "opcode 0x9ee is a tensor memory instruction"),
        (FADD | 1 << 100, "FADD with modifier bit 100"),
        (0x919 | ALWAYS | 100 << 72, "S2R with 0x64 in bits 72 to 79"),
    ],
)
def test_what_is_not_understood_is_refused_with_offset_and_encoding(arch, word, reason):
    with pytest.raises(UnknownInstructionError, match=f"{arch} instruction at offset 0x10 .*{reason}") as caught:
        run(arch, move(0, 1), word, EXIT)
    assert caught.value.encoding == word.to_bytes(16, "little")


def test_an_instruction_of_another_generation_is_refused():
    add_elements = 0x236 | ALWAYS | 4 << 16 | 4 << 24 | 4 << 32
    program = [move(2, DATA), move(3, 0), move(4, 21), add_elements, store(2, 4), EXIT]
    assert run("sm_90", *program) == 42
    with pytest.raises(UnknownInstructionError, match="opcode 0x236"):
        run("sm_80", *program)


def test_an_unknown_instruction_that_is_jumped_over_does_no_harm():
    skip_one = 0x947 | ALWAYS | 4 << 34 | 7 << 87
    assert run("sm_80", move(2, DATA), move(3, 0), move(4, 7), skip_one, LDTM, store(2, 4), EXIT) == 7


def test_a_register_that_the_launch_did_not_ask_for_is_refused():
    program = [move(2, DATA), move(3, 0), move(16, 5), store(2, 16), EXIT]
    assert run("sm_90", *program, register_count=17) == 5
    with pytest.raises(UnknownInstructionError, match="R16, in a launch of only 16 registers"):
        run("sm_90", *program, register_count=16)


def test_a_misaligned_store_faults():
    with pytest.raises(ShaderFaultError, match="0x20002, which is misaligned, at code offset 0x20"):
        run("sm_90", move(2, DATA + 2), move(3, 0), store(2, 2), EXIT)


def test_running_off_the_end_of_the_code_faults():
    with pytest.raises(ShaderFaultError, match="execute"):
        run("sm_90", EXIT | NEVER)


MISBEHAVING = """
__global__ void trap(int *x) { if (x[0] == 0) __trap(); }
__global__ void past_shared(int *x) { __shared__ volatile int cells[4]; cells[x[0] + 9999] = 1; }
__constant__ int table[4] = {1, 2, 3, 4};
__global__ void past_constants(int *x) { x[0] = table[x[0] + 999]; }
__device__ __noinline__ int deep(volatile int *x) { return *x ? 0 : deep(x) ^ *x; }
__global__ void past_stack(int *x) { x[1] = deep(x); }
__global__ void split_barrier(int *x) {
  if (threadIdx.x < 32) asm volatile("bar.sync 1, 64;");
  else asm volatile("bar.sync 2, 64;");
}
"""


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("trap", "a trap"),
        ("past_shared", "out of range"),
        ("past_constants", "out of range"),
        ("past_stack", "out of range"),
        ("split_barrier", "split_barrier"),
    ],
)
def test_a_misbehaving_kernel_is_reported(arch, name, message):
    with pytest.raises(hcq.Error, match=message), hcq.open(f"mock:{arch}") as (gpu,):
        hcq.Kernel(MISBEHAVING, name)[1, 64](gpu.zeros(2, np.int32))
