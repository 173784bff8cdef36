"""The commands around the bodies of a condition or a loop. docs/control.md shows them for each vendor.

A small kernel on the leader turns the user's flag into a *gate* for each body: a word of host memory, which every
GPU can read. A gate is shut except while its body runs, so a test that is skipped skips its bodies.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import assert_never

from hcq.api.kernel import Kernel
from hcq.api.nodes import Cond, WhileLoop
from hcq.encoding.expression import Operand
from hcq.encoding.image import column
from hcq.graph.edges import Baton
from hcq.graph.passes.plan import Plan
from hcq.graph.passes.regions import Region
from hcq.graph.positions import LaunchNames
from hcq.hal.backend import BranchingEncoder, LaunchConfig, UnrollingEncoder
from hcq.runtime.executable import CommandBuffer, Linker

_ONE_THREAD = LaunchConfig((1, 1, 1), (1, 1, 1), 0)


class Gates:
    """The gates and signals of one region. It leaves them all zero, so every replay can use the same."""

    def __init__(self, linker: Linker, region: Region) -> None:
        self.linker, self.region = linker, region
        self.gates = [linker.add_lasting_signal() for _ in region.plans]
        self.tested = {ring: Baton(linker) for ring in region.followers}  # from the leader: the gates are set
        self.left = {ring: Baton(linker) for ring in region.followers}  # to it: its part of the body has ended
        # A ring that can branch, beside one that cannot, goes through all rounds too. It counts them by itself.
        counts = isinstance(region.node, WhileLoop) and not region.branches
        self.counters = {ring: linker.add_lasting_signal() for ring in region.rings if counts and ring.gpu.can_branch}


class RegionEncoder:
    """Encodes one ring's part in a region."""

    def __init__(
        self,
        gates: Gates,
        commands: CommandBuffer,
        outer: Operand | None,
        encode_body: Callable[[Plan, Operand | None], None],
    ) -> None:
        """`outer` is the gate that is in force around it. `encode_body` is told the one that is inside."""
        self._gates, self._region = gates, gates.region
        self._commands, self._encoder, self._ring = commands, commands.compute, commands.ring
        self._outer = outer
        self._encode_body = encode_body
        self._leads = commands.ring is gates.region.ring

    def encode(self) -> None:
        """The launches of its bodies have ended when the leader goes on."""
        match node := self._region.node:
            case Cond():
                self._cond(node)
            case WhileLoop():
                self._while_loop(node)
            case _:
                assert_never(node)

    def _cond(self, node: Cond) -> None:
        encoder, gates = self._encoder, self._gates.gates
        self._test(*gates, node.flag)
        for gate, plan in zip(gates, self._region.plans, strict=True):
            if self._ring in plan.rings:
                with self._only_if(gate) as inner:
                    self._encode_body(plan, inner)
                    encoder.flush()
        self._leave()
        if self._leads:
            for gate in gates:
                encoder.clear(gate)

    def _while_loop(self, node: WhileLoop) -> None:
        (gate,), (plan,) = self._gates.gates, self._region.plans
        self._test(gate, node.flag, node.at_most)
        with self._rounds(gate, node.at_most) as inner:
            self._encode_body(plan, inner)
            self._leave()
            self._test(gate, node.flag, node.at_most)
        self._leave()  # the followers have seen the last test, so the next replay may overwrite it

    @contextlib.contextmanager
    def _only_if(self, gate: Operand) -> Iterator[Operand | None]:
        """Gives the gate that is in force inside."""
        encoder = self._encoder
        if self._region.branches:
            assert isinstance(encoder, BranchingEncoder)
            with encoder.only_if(gate):
                yield self._outer
        else:
            encoder.gate(gate)
            yield gate
            encoder.gate(self._outer)

    @contextlib.contextmanager
    def _rounds(self, gate: Operand, at_most: int) -> Iterator[Operand | None]:
        """Gives the gate that is in force inside."""
        encoder = self._encoder
        if self._region.branches:
            assert isinstance(encoder, BranchingEncoder)
            with encoder.while_open(gate):
                yield self._outer
        else:
            with self._repeat(at_most):
                encoder.gate(gate)
                yield gate
            encoder.gate(self._outer)

    @contextlib.contextmanager
    def _repeat(self, rounds: int) -> Iterator[None]:
        encoder = self._encoder
        if isinstance(encoder, UnrollingEncoder):
            with encoder.repeat(rounds):
                yield
            return
        assert isinstance(encoder, BranchingEncoder)
        counter = self._gates.counters[self._ring]

        def count() -> None:
            encoder.gate(None)
            self._launch_test(counter, 0, rounds)
            encoder.flush()

        count()
        with encoder.while_open(counter):
            yield
            count()

    def _test(self, *arguments: object) -> None:
        encoder, tested = self._encoder, self._gates.tested
        if self._leads:
            self._launch_test(*arguments)
            for baton in tested.values():
                baton.give(encoder)
        else:
            tested[self._ring].take(encoder)
        encoder.flush()

    def _leave(self) -> None:
        encoder, left = self._encoder, self._gates.left
        if not self._leads:
            left[self._ring].give(encoder)
        elif left:
            for baton in left.values():
                baton.take(encoder)
            encoder.acquire()

    def _launch_test(self, *arguments: object) -> None:
        launch_helper(self._gates.linker, self._commands, self._region, f"{self._region.name}_test", arguments)


def launch_helper(
    linker: Linker, commands: CommandBuffer, region: Region, name: str, arguments: tuple[object, ...]
) -> None:
    """One thread of a kernel in gates.cu, after all earlier launches of the ring."""
    program = _kernel(name)._program(region.devices[commands.ring])
    linker.kept.add(program)
    commands.compute.barrier()
    program.encode(commands, _ONE_THREAD, arguments)
    assert isinstance(commands.launches, LaunchNames)
    commands.launches.extend(column([region.origin]), [name], [1])


@cache
def _kernel(name: str) -> Kernel:
    return Kernel(Path(__file__).with_suffix(".cu").read_text("utf-8"), name)
