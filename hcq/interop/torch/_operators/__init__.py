"""The operators that Inductor would leave to the CPU's libraries, or would get wrong there."""

from hcq.interop.torch._operators import attention, convolution, products, scalars, views
from hcq.interop.torch._operators.registry import DECOMPOSITIONS, IMPLEMENTATIONS, REDIRECTS

__all__ = ["DECOMPOSITIONS", "IMPLEMENTATIONS", "REDIRECTS", "attention", "convolution", "products", "scalars", "views"]
