"""What a channel's three units share: registers that methods set, and the errors that they raise."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from hcq.encoding.structs import Register
from hcq.mock.errors import RuleError
from hcq.mock.queue import Steps

Registers: TypeAlias = defaultdict[int, int]  # by method
Action: TypeAlias = Callable[[int], Steps | None]  # takes the method's data

# Each takes the semaphore's value and the payload.
REDUCTIONS: dict[str, Callable[[int, int], int]] = {
    "MIN": min,
    "MAX": max,
    "XOR": operator.xor,
    "AND": operator.and_,
    "OR": operator.or_,
    "ADD": operator.add,
    "INC": lambda value, payload: 0 if value >= payload else value + 1,
    "DEC": lambda value, payload: payload if value == 0 or value > payload else value - 1,
}


class ChannelError(Exception):
    """What the hardware itself detects. It kills the channel's group, and the notifiers get the Xid."""

    def __init__(self, xid: int, reason: str) -> None:
        super().__init__(f"{reason} (Xid {xid})")
        self.xid = xid


class Unit:
    """The host, the compute engine or a copy engine. A method without an action only sets its register."""

    def __init__(
        self,
        name: str,
        methods: Mapping[int, Register],
        actions: Mapping[Register, Action],
        registers: Registers,
        illegal_method_xid: int,
    ) -> None:
        self.name = name
        self.registers = registers
        self._methods = methods
        self._actions = {method.number: action for method, action in actions.items()}
        self._illegal_method_xid = illegal_method_xid

    def action(self, method: int) -> Action | None:
        if method not in self._methods:
            raise ChannelError(self._illegal_method_xid, f"{self.name} has no method {method:#x} that the mock knows")
        return self._actions.get(method)


def named(layout: Register, word: int) -> dict[str, str]:
    """Each field by the name of its value, or else its hexadecimal digits."""
    return {field: bits.describe(bits.decode(word)) for field, bits in layout.fields.items()}


def reduction_name(name: str) -> str:
    """The classes spell the same operation IADD or RED_ADD."""
    plain = name.removeprefix("RED_") if name.removeprefix("RED_") in REDUCTIONS else name.removeprefix("I")
    if plain not in REDUCTIONS:
        raise RuleError(f"the mock cannot run the semaphore reduction {name}")
    return plain


def unsupported(method: Register) -> Action:
    def refuse(data: int) -> None:
        raise RuleError(f"the mock cannot run {method.name}")

    return refuse


class Release(NamedTuple):
    """With a timestamp it takes 16 bytes: the payload, extended with zeros to 8, and then the time."""

    nbytes: int  # of the payload
    timestamp: bool
    reduction: str | None = None
    signed: bool = False

    @property
    def alignment(self) -> int:
        return 16 if self.timestamp else self.nbytes
