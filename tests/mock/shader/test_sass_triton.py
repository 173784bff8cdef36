"""Triton's cubins, which lean on instructions that CUDA source seldom compiles to."""

import numpy as np
import pytest

import hcq
from tests.mock.shader.corpus.family import bfloat16

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

pytestmark = pytest.mark.slow

SIDE, LENGTH = 64, 1008
DTYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": bfloat16, "i32": np.int32, "i8": np.int8}


@triton.jit
def softmax(out, x, n):
    index = tl.arange(0, 1024)
    values = tl.load(x + index, mask=index < n, other=-float("inf")).to(tl.float32)
    powers = tl.exp(values - tl.max(values, 0))
    tl.store(out + index, powers / tl.sum(powers, 0), mask=index < n)


@triton.jit
def transpose(out, x, n):
    index = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + index, tl.trans(tl.load(x + index)))


@triton.jit
def extremes(out, x, n):
    index = tl.arange(0, 64)
    values = tl.load(x + index[:, None] * 64 + index[None, :])
    tl.store(out + index, tl.argmax(values, 0) + tl.min(values, 1))


@triton.jit
def sort_and_scan(out, x, n):
    index = tl.arange(0, 256)
    tl.store(out + index, tl.cumsum(tl.sort(tl.load(x + index)), 0))


@triton.jit
def pipelined_sum(out, x, n):
    index, total = tl.arange(0, 512), tl.zeros([512], tl.float32)
    for start in tl.range(0, n, 512, num_stages=3):
        total += tl.load(x + start + index, mask=start + index < n, other=0)
    tl.atomic_add(out + index, total.to(out.dtype.element_ty))


REFERENCES = {
    softmax: ("fp32 bf16", lambda x: np.exp(x[:LENGTH]) / np.exp(x[:LENGTH]).sum()),
    transpose: ("fp32 fp16 i8", lambda x: x.reshape(SIDE, SIDE).T.ravel()),
    extremes: ("fp32 fp16", lambda x: x.reshape(SIDE, SIDE).argmax(0) + x.reshape(SIDE, SIDE).min(1)),
    sort_and_scan: ("i32", lambda x: np.sort(x[:256]).cumsum()),
    pipelined_sum: ("fp32 fp16 bf16", lambda x: np.pad(x[:LENGTH], (0, 16)).reshape(2, 512).sum(0)),
}


@pytest.mark.parametrize("sm", [80, 90, 100, 120])
@pytest.mark.parametrize(
    ("function", "element"),
    [
        pytest.param(function, element, id=f"{function.__name__}-{element}")
        for function, (elements, _) in REFERENCES.items()
        for element in elements.split()
    ],
)
@pytest.mark.rotate("sm")
def test_kernel_agrees_with_numpy(sm, function, element):
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(3)}
    source = triton.compiler.ASTSource(function, {"out": f"*{element}", "x": f"*{element}", "n": "i32"}, {}, aligned)
    target = triton.backends.compiler.GPUTarget("cuda", sm, 32)
    compiled = triton.compile(source, target=target, options={"enable_fp_fusion": True})
    kernel = hcq.Kernel.from_binary(compiled.asm["cubin"], function.__name__)
    x = np.random.default_rng(1).integers(-4, 5, SIDE * SIDE).astype(DTYPES[element])
    no_scratch = np.uint64(0), np.uint64(0)
    with hcq.open(f"mock:sm_{sm}") as (gpu,):
        out = gpu.zeros(x.shape, x.dtype)
        kernel[1, 128, compiled.metadata.shared](out, gpu.array(x), np.int32(LENGTH), *no_scratch)
        expected = REFERENCES[function][1](x.astype(float))
        actual = out.numpy()[: len(expected)].astype(float)
    np.testing.assert_allclose(actual, expected, rtol=1e-2 if element == "bf16" else 1e-5)
