"""Encoding runs of launches at the speed of copying.

A launch's packets follow from its dispatch, from whether a barrier comes first, and from a little state that earlier
launches have left. So an encoder works out each such *step* once, and the native core stamps it wherever it comes.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from hcq.encoding.expression import Operand
from hcq.encoding.image import Recording, Section
from hcq.hal.backend import Dispatch, Launches

_MOST_KEPT = 2048
_MOST_GIVEN = 256  # by one recording. To keep all steps of a huge one would only push out those that come again
_State = TypeVar("_State", bound=Hashable)


class Step(NamedTuple, Generic[_State]):
    segment: Section
    alignment: int
    commands: Section  # its addresses count from the segment; its blanks are for the launch's number and the gate
    following: _State
    is_constant: bool  # neither it nor the state before has a symbolic size, so that other recordings may use it


StepFunction: TypeAlias = Callable[[_State, Dispatch, bool], Step[_State]]
KeptSteps: TypeAlias = dict[Hashable, Step[Any]]  # shared by the encoders of one ring and one target


class Steps(Generic[_State]):
    """Those of one recording."""

    def __init__(self, kept: KeptSteps) -> None:
        self._kept, self._given = kept, 0
        self._states: list[_State] = []
        self._numbers: dict[_State, int] = {}
        self._tables: list[dict[Dispatch, object]] = []  # two for each state: without a barrier, and with one

    def stamp(
        self,
        out: Recording,
        launches: Launches,
        run: range,
        find_step: StepFunction[_State],
        state: _State,
        first_number: int,
        gate: Operand | None = None,
    ) -> _State:
        """Returns the state after the last."""
        known = self._tables, self._number(state), partial(self._learn, find_step)
        return self._states[out.stamp_run(out.data, *launches[:3], run.start, run.stop, *known, first_number, gate)]

    def _learn(self, find_step: StepFunction[_State], state: int, launch: Dispatch, barrier: int) -> object:
        key = self._states[state], launch, bool(barrier)
        step = self._kept.get(key) or self._keep(key, find_step(*key))
        learned = self._tables[2 * state + barrier][launch] = *step[:3], self._number(step.following)
        return learned

    def _keep(self, key: Hashable, step: Step[_State]) -> Step[_State]:
        if step.is_constant and self._given < _MOST_GIVEN:
            self._given += 1
            if len(self._kept) >= _MOST_KEPT:
                self._kept.clear()
            segment, alignment, commands, following, _ = step
            self._kept[key] = Step(segment.detached(), alignment, commands.detached(), following, True)
        return step

    def _number(self, state: _State) -> int:
        if (number := self._numbers.get(state)) is None:
            number = self._numbers[state] = len(self._states)
            self._states.append(state)
            self._tables += {}, {}
        return number
