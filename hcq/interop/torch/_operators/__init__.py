"""The operators that Inductor would leave to the CPU's libraries, or would get wrong there."""

import importlib
import pkgutil

from hcq.interop.torch._operators.registry import DECOMPOSITIONS, IMPLEMENTATIONS, REDIRECTS

__all__ = ["DECOMPOSITIONS", "IMPLEMENTATIONS", "REDIRECTS"]

for _module in pkgutil.iter_modules(__path__):  # each registers its own
    importlib.import_module(f"{__name__}.{_module.name}")
