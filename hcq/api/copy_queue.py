"""Queues of copies and fills."""

import numbers
from dataclasses import replace
from typing import Any, Self

from hcq.api import work
from hcq.api.boxes import box_arguments, copy_boxes, declare_boxes
from hcq.api.buffer import Buffer, check_buffer
from hcq.api.lattice import FEW_PACKETS, Lattice, share_bytes
from hcq.api.nodes import Copy
from hcq.api.packets import Packets, packets_for
from hcq.api.queue import COPY, VIEW_COPY, Command, Queue, only_on
from hcq.api.scalars import check_integer
from hcq.api.transfer import check_strided_ends, fill_nodes
from hcq.api.view import BYTE, View
from hcq.encoding.expression import Operand, bounded, less, maximum, require, where
from hcq.errors import UsageError
from hcq.hal.box import Axis, Box
from hcq.runtime.executable import CommandBuffer, Linker, slot_value

_MAX_COPY_BYTES = 1 << 40
_OVERLAP = "source and destination overlap; use hcq.copy"
_NO_BOX = Box(0, 0, 0, Axis(), Axis())
_Ends = tuple[View | None, View | None]  # None for a placeholder


class CopyQueue(Queue):
    """Get one from `Device.copy_queue`."""

    exec = update_exec = only_on("compute")

    def copy(self, dest: Buffer | int, src: Buffer | int, nbytes: int | None = None) -> Self:
        """Each end is a buffer, an address inside one, or 0 as a placeholder. They must not partly overlap."""
        to, source = self._resolve(dest, "the destination"), self._resolve(src, "the source")
        if _is_strided(to) or _is_strided(source):
            return self._append(self._view_copy(self._check_views(to, source, dest, src, nbytes)))
        if nbytes is None:
            sizes = {end.nbytes for end in (dest, src) if isinstance(end, Buffer)}
            if len(sizes) != 1:
                found = (
                    f"has {source.nbytes:,} bytes for a buffer of {to.nbytes:,}"
                    if sizes and to and source
                    else "has none"
                )
                raise UsageError(f"without nbytes a copy needs buffers of one size, but {found}")
            nbytes = sizes.pop()
        most = check_integer(nbytes, 0, _MAX_COPY_BYTES, "nbytes")
        (to_address, to_room), (source_address, source_room) = (
            (end.address, end.nbytes) if end else (0, 0) for end in (to, source)
        )
        _check_copy(to_address, to_room, source_address, source_room, most, most)

        def record(linker: Linker, commands: CommandBuffer, name: str) -> None:
            dest, dest_room, src, src_room = _declare_ends(linker, commands, name)
            nbytes = _check_copy(dest, dest_room, src, src_room, linker.integer("nbytes"), most)
            linker.slots.index(nbytes)
            commands.encoder.barrier()
            commands.copy.copy(dest, src, nbytes, most)

        return self._append(Command("copy", record, (to and to.span(), source and source.span(), most), COPY))

    def fill(self, dest: Buffer, value: Any) -> Self:
        """Set every element of the buffer."""
        view = check_buffer(dest, "the destination", strided=True)
        self._resolve(dest, "the destination")
        steps = packets_for([node for node in fill_nodes(view, value) if not node.is_empty], self.device)

        def record(linker: Linker, commands: CommandBuffer, name: str) -> None:
            linker.touch(view.allocation, commands.bit, f"the destination of {name}")
            for packets in steps:
                packets.encode(commands)

        return self._append(Command("fill", record))

    def update_copy(
        self, index: int, dest: Buffer | int | None = None, src: Buffer | int | None = None, nbytes: int | None = None
    ) -> Self:
        """`nbytes` is at most the recorded one. Once an end has been strided, the size is that of the ends."""
        if not self._linked or self._linked.update(index, COPY, dest, src, nbytes):
            command = self._command(index, "copy")
            to, source = (
                None if end is None else self._resolve(end, what, placeholder=False)
                for end, what in ((dest, "the destination"), (src, "the source"))
            )
            nbytes = None if nbytes is None else check_integer(nbytes, 0, _MAX_COPY_BYTES, "nbytes")
            if command.tag == VIEW_COPY:
                kept_to, kept_source = command.ends
                given = kept_to if dest is None else dest, kept_source if src is None else src
                self._update_views(int(index), self._check_views(to or kept_to, source or kept_source, *given, nbytes))
            elif _is_strided(to) or _is_strided(source):
                kept_to, kept_source, kept_nbytes = self._held_copy(int(index))
                nbytes = kept_nbytes if nbytes is None and not (to and source) else nbytes
                self._update_views(
                    int(index), self._check_views(to or kept_to, source or kept_source, dest, src, nbytes)
                )
            else:
                self._update(index, to and to.span(), source and source.span(), nbytes)
        return self

    def _held_copy(self, index: int) -> tuple[View | None, View | None, int]:
        """The ends of a contiguous copy, as bytes, and its size."""
        executable, binder = self._binder(index)
        values, allocations = executable.inputs(binder)
        dest, dest_room, src, src_room, nbytes = (int(slot_value(values, slot)) for slot in range(5))
        to, source = (
            allocation and View(self.device, allocation, (room,), BYTE, address - allocation.address)
            for allocation, address, room in zip(allocations, (dest, src), (dest_room, src_room), strict=True)
        )
        return to, source, nbytes

    def _check_views(
        self, dest: View | None, src: View | None, given_dest: object, given_src: object, nbytes: object
    ) -> _Ends:
        """Each view comes with what the user gave for it: only a buffer has a shape of its own."""
        has_shape = [isinstance(each, Buffer | View) for each in (given_dest, given_src)]
        like = dest if has_shape[0] or not has_shape[1] else src
        if like:
            dest = _shaped(dest, not has_shape[0], like, "the destination")
            src = _shaped(src, not has_shape[1], like, "the source")
            if nbytes is not None:
                check_integer(nbytes, like.nbytes, like.nbytes, "the size in bytes of a copy between views")
        if dest and src:
            if dest.strides or src.strides:
                check_strided_ends(dest, src)
            bounded(src.nbytes, dest.nbytes, dest.nbytes, "the size in bytes of a copy's source")
            if not Copy(self.device, dest, src).is_empty and share_bytes(dest, src, dest.address, src.address):
                raise UsageError(_OVERLAP)
        return dest, src

    def _view_copy(self, ends: _Ends, least: int = 1) -> Command:
        """Up to a few rectangles are all slots, with room for at `least` so many. Anything else is encoded outright."""
        dest, src = ends
        copy = Copy(self.device, dest, src) if dest and src else None
        boxes: list[Box] = []
        fixed: list[Packets] = []
        if copy and not copy.is_empty:
            tiling = Lattice(copy).tiling(self._agent.gpu.box_limits)
            if tiling and tiling.count <= FEW_PACKETS:
                boxes = list(tiling.boxes())
            else:
                fixed = packets_for([copy], self.device)
        if not fixed:
            boxes += [_NO_BOX] * (least - len(boxes))
        count = len(boxes)

        def record(linker: Linker, commands: CommandBuffer, name: str) -> None:
            to, _, source, _ = _declare_ends(linker, commands, name)
            slots = declare_boxes(linker, count)
            commands.encoder.barrier()
            copy_boxes(commands, slots, to, source)
            for packets in fixed:
                packets.encode(commands)

        arguments = dest and dest.span(), src and src.span(), *box_arguments(boxes)
        return Command("copy", record, arguments, VIEW_COPY, form=count or object(), ends=ends)

    def _update_views(self, index: int, ends: _Ends) -> None:
        old = self._commands[index]
        new = self._view_copy(ends, old.form if isinstance(old.form, int) else 1)
        if new.form == old.form and not any(end and end.root.freed for end in ends):
            self._update(index, *new.arguments)
            self._commands[index] = replace(new, arguments=old.arguments)
        else:
            self._replace(index, new)

    def _resolve(self, end: object, what: str, *, placeholder: bool = True) -> View | None:
        """An address stands for the bytes from there to the end of its buffer."""
        work.refuse_in_capture("recording a queue")
        if isinstance(end, numbers.Integral):
            address = int(end)
            if placeholder and not address:
                return None
            if not (found := self._runtime.find(address)):
                raise UsageError(f"{what}, {address:#x}, is in no live buffer of these devices")
            offset = address - found.address
            view = View(self.device, found, (found.nbytes - offset,), BYTE, offset)
        else:
            view = check_buffer(end, what, self._runtime, strided=True)
        self._runtime.map_for(view.allocation, self._agent, what)
        return view


def _declare_ends(linker: Linker, commands: CommandBuffer, name: str) -> tuple[Operand, Operand, Operand, Operand]:
    """The address and the length of each."""
    dest = linker.span(f"the destination of {name}", Buffer, commands)
    return *dest, *linker.span(f"the source of {name}", Buffer, commands)


def _is_strided(end: View | None) -> bool:
    return bool(end and end.strides)


def _shaped(end: View | None, is_bytes: bool, like: View, what: str) -> View | None:
    """An end that is only an address takes the other's shape."""
    if end is None or not is_bytes:
        return end
    bounded(like.nbytes, 0, end.nbytes, f"the size of the copy, which must fit {what},")
    return end.reinterpret(like.shape, like.dtype)


def _check_copy(
    dest: Operand, dest_room: Operand, src: Operand, src_room: Operand, nbytes: Operand, most: int
) -> Operand:
    """Returns the bytes to move: none from a place to itself. A placeholder has the address 0."""
    nbytes = bounded(nbytes, 0, most, "nbytes, which cannot grow beyond the recorded one,")
    nbytes = bounded(nbytes, 0, where(dest, dest_room, most), "nbytes, which must fit the destination,")
    nbytes = bounded(nbytes, 0, where(src, src_room, most), "nbytes, which must fit the source,")
    distance = where(where(dest, src, 0), maximum(dest - src, src - dest), most + 1)
    is_apart = require(where(distance, less(nbytes, distance + 1), 1), _OVERLAP)
    return where(distance * is_apart, nbytes, 0)
