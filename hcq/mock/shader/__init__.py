"""Runs GPU machine code: `rdna` and `sass` lower it to micro-ops, and a C interpreter runs those a wave at a time."""

from hcq.mock.shader.dispatch import Dispatch, Footprint
from hcq.mock.shader.faults import ShaderFaultError, UnknownInstructionError
from hcq.mock.shader.pages import Mapping, PageTable

__all__ = ["Dispatch", "Footprint", "Mapping", "PageTable", "ShaderFaultError", "UnknownInstructionError"]
