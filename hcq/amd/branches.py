"""Conditions and loops in PM4, laid out as PAL does: blocks of commands, each of which ends in a jump."""

from dataclasses import dataclass, field

from hcq.amd import packets
from hcq.amd.abi import pm4
from hcq.amd.packets import COND_INDIRECT_BUFFER, INDIRECT_BUFFER
from hcq.encoding.expression import Operand
from hcq.encoding.image import Recording
from hcq.encoding.layout import PacketFormat
from hcq.errors import UsageError

BLOCK_WORDS = 8  # a block's length is a multiple of this
IF_THEN_ELSE = 2  # mode

_JUMP = INDIRECT_BUFFER.with_preset(chain=1, valid=1, cache_policy=packets.BYPASS_CACHE)
_BRANCH = COND_INDIRECT_BUFFER.with_preset(
    mode=IF_THEN_ELSE,
    function=packets.NOT_EQUAL,
    mask=0xFFFFFFFF,
    cache_policy1=packets.BYPASS_CACHE,
    cache_policy2=packets.BYPASS_CACHE,
)


@dataclass(eq=False)
class Block:
    start: int = 0  # in words
    # The packets that lead here: where each is, and its fields for this block's address and size.
    jumps: list[tuple[Recording, int, PacketFormat, str, str]] = field(default_factory=list)


class Branches:
    """The blocks of one outermost condition or loop. They lie in the image's data.

    A jump must be the last packet of its indirect buffer. So the first one ends a piece of the main recording, and the
    last block has none: the engine returns to the ring, which calls the next piece.
    """

    def __init__(self, main: Recording) -> None:
        self.main = self.out = main
        self._aside = Recording(main.data)
        self._blocks: list[Block] = []

    def jump(self, target: Block) -> None:
        target.jumps.append((self.out, self._end_with(_JUMP), _JUMP, "addr", "ib_size"))

    def branch(self, gate: Operand, if_open: Block, if_shut: Block) -> None:
        at = self._end_with(_BRANCH, compare_addr=gate)
        if_open.jumps.append((self.out, at, _BRANCH, "ib_base1", "ib_size1"))
        if_shut.jumps.append((self.out, at, _BRANCH, "ib_base2", "ib_size2"))

    def begin(self, block: Block) -> None:
        """After a jump or a branch. `out` then takes this block's commands."""
        if self.out is self.main:
            self.main.end_piece()
        self.out, block.start = self._aside, len(self._aside)
        self._blocks.append(block)

    def close(self) -> None:
        self._pad(1)
        self.out.emit(packets.PM4_PADDING)
        data, aside = self.main.data, self._aside
        ends = [block.start for block in self._blocks[1:]] + [len(aside)]
        origin = data.allocate(0, 4 * BLOCK_WORDS)
        for block, end in zip(self._blocks, ends, strict=True):
            if (nwords := end - block.start) > packets.MAX_INDIRECT_WORDS:
                raise UsageError(
                    f"a body of cond or while_loop has {4 * nwords:,} bytes of commands, and an AMD GPU can jump to "
                    f"at most {4 * packets.MAX_INDIRECT_WORDS:,}"
                )
            for out, at, layout, address, size in block.jumps:
                fields: dict[str, Operand] = {address: data.address(origin + 4 * block.start), size: nwords}
                out.put(at, layout, **fields)
        data.extend(aside)

    def _end_with(self, layout: PacketFormat, **fields: Operand) -> int:
        self._pad(layout.nwords)
        self.out.packet(layout, **fields)
        return len(self.out.content) - 4 * layout.nwords

    def _pad(self, last_words: int) -> None:
        nwords = -(len(self.out) + last_words) % BLOCK_WORDS
        if nwords == 1:
            self.out.emit(packets.PM4_PADDING)
        elif nwords:
            self.out.emit(packets.pm4_header(pm4.PACKET3_NOP, nwords - 2), *[0] * (nwords - 1))
