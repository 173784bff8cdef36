"""Triton kernels that gain nothing from knowing about their arguments, and so are compiled once for all of them."""

from collections.abc import Callable

import triton

from hcq.interop.triton import TritonKernel, kernel


def general_kernel(function: Callable[..., None]) -> TritonKernel:
    """Its assertions are on."""
    variables = [each.name for each in triton.jit(function).params if not each.is_constexpr]
    jitted = triton.jit(function, do_not_specialize=variables)
    return kernel(jitted, debug=True, sanitize_overflow=False, enable_fp_fusion=False)
