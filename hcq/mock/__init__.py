"""GPUs in software, below the kernel's interface: the real drivers run on them unchanged."""

from hcq.mock.errors import RaceError, RuleError
from hcq.mock.machine import Machine

__all__ = ["Machine", "RaceError", "RuleError"]
