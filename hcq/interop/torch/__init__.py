"""PyTorch's modules and functions as hcq graphs."""

from hcq.interop.torch import _backend
from hcq.interop.torch._bridge import Bridge

__all__ = ["Bridge"]

_backend.register()
