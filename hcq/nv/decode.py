"""Pushbuffers in readable form: a packet for each method, under NVIDIA's names.

A header belongs to the first method that it sends. Fields in upper case are the method's own bits. Those in lower
case are what the method acts on, gathered from the methods before it; None is a value that they did not set.
"""

import functools
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, TypeAlias

from hcq.encoding import structs
from hcq.encoding.layout import Packet
from hcq.errors import UsageError
from hcq.nv import qmd
from hcq.nv.abi import clc6b5, clc6c0, clc8b5, clc56f, clc86f, clcbc0, rm
from hcq.nv.chips import CHIPS, Chip
from hcq.nv.methods import COMPUTE, COPY

Reader: TypeAlias = Callable[[int, int], bytes | None]
Fields: TypeAlias = dict[str, object]

FIRST_ENGINE_METHOD = 0x100
ENGINES = {0xC0: "compute", 0xB5: "copy"}  # by the low byte of a class
MAX_ARRAY_LENGTH = 256  # of an array of methods, whose length no header gives
MAX_CHAINED = 1 << 17  # QMDs followed in one stream
QMD_FIELD_COPIES = {"CONSTANT_BUFFER": qmd.BANKS, "RELEASE": 3, "DEPENDENT_QMD": 2, "TPC_DISABLE_MASK": 8}


class Write(NamedTuple):
    """One word of data, on its way to the method at byte address `number`."""

    number: int
    value: int


def decode(words: Sequence[int], engine: str, arch: str, read: Reader | None = None) -> list[Packet]:
    """`read(address, nbytes)` gives memory, or None where it cannot, so that a launch can show its QMDs."""
    if engine != "nv" or arch not in CHIPS:
        raise UsageError(f"cannot decode {engine!r} for {arch!r}; the engine 'nv' is known for {', '.join(CHIPS)}")
    return list(_Decoder(CHIPS[arch], read).packets([int(word) for word in words]))


class _Decoder:
    def __init__(self, chip: Chip, read: Reader | None) -> None:
        self._chip = chip
        self._read = read
        self._methods = _methods(chip.arch)
        self._engines = {COMPUTE: "compute", COPY: "copy"}  # by subchannel
        self._state: dict[str, dict[str, int]] = defaultdict(dict)  # each engine's last value of each method
        self._uploads: dict[int, bytes] = {}  # what the stream itself has put in memory, by address
        self._last_copy = range(0), 0  # where it went and where it came from, since QMDs may be launched from a copy
        self._chained = 0

    def packets(self, words: list[int]) -> Iterator[Packet]:
        position = 0
        while position < len(words):
            header = words[position]
            bits = clc56f.DMA.decode(header)
            operation = clc56f.DMA["SEC_OP"].describe(bits["SEC_OP"])
            subchannel, number, count = bits["METHOD_SUBCHANNEL"], bits["METHOD_ADDRESS"] << 2, bits["METHOD_COUNT"]
            if operation.endswith("USE_TERT") and not bits["TERT_OP"]:  # the format from before Fermi
                operation = "INC_METHOD" if operation == "GRP0_USE_TERT" else "NON_INC_METHOD"
                number, count = header & 0x1FFC, count >> 2
            position += 1
            if operation == "IMMD_DATA_METHOD":
                yield self._packet(subchannel, [Write(number, bits["IMMD_DATA"])], (header,))
            elif operation in ("INC_METHOD", "NON_INC_METHOD", "ONE_INC"):
                data = words[position : position + count]
                position += count
                yield from self._run(header, operation, subchannel, number, count, data)
            elif operation == "GRP0_USE_TERT":
                name = clc56f.DMA["TERT_OP"].describe(bits["TERT_OP"]).removeprefix("GRP0_")
                yield Packet(name, {"SUBDEVICE_MASK": header >> 4 & 0xFFF}, (header,))
            else:
                yield Packet(operation if operation == "END_PB_SEGMENT" else "UNKNOWN", {}, (header,))

    def _run(
        self, header: int, operation: str, subchannel: int, number: int, count: int, data: list[int]
    ) -> Iterator[Packet]:
        if not count:
            yield Packet("NOP", {}, (header,))
            return
        if len(data) < count:
            method = self._method(subchannel, number)
            fields: Fields = {"packet": method.name if method else number, "missing_words": count - len(data)}
            yield Packet("TRUNCATED", fields, (header, *data))
            return
        steps = {"INC_METHOD": count, "ONE_INC": 1, "NON_INC_METHOD": 0}[operation]
        writes = [Write(number + 4 * min(index, steps), value) for index, value in enumerate(data)]
        leading: tuple[int, ...] = (header,)
        for _, group in groupby(enumerate(writes), lambda item: self._bulk_name(subchannel, item[1]) or item[0]):
            together = [write for _, write in group]
            yield self._packet(subchannel, together, (*leading, *(write.value for write in together)))
            leading = ()

    def _bulk_name(self, subchannel: int, write: Write) -> str | None:
        """The words that go to such a method are one block of data, and so one packet."""
        method = self._method(subchannel, write.number)
        is_bulk = method and method.name.endswith(("INLINE_DATA", "QMD_DATA", "MME_DATA", "INSTRUCTION_RAM"))
        return method.name if method and is_bulk else None

    def _engine(self, subchannel: int, number: int) -> str:
        return "host" if number < FIRST_ENGINE_METHOD else self._engines.get(subchannel, "unknown")

    def _method(self, subchannel: int, number: int) -> structs.Register | None:
        return self._methods.get(self._engine(subchannel, number), {}).get(number)

    def _packet(self, subchannel: int, writes: list[Write], words: tuple[int, ...]) -> Packet:
        number, value = writes[0]
        engine, method = self._engine(subchannel, number), self._method(subchannel, number)
        if method is None:
            return Packet("UNKNOWN", {"subchannel": subchannel, "method": number, "data": value}, words)
        self._state[engine][method.name] = value
        fields: Fields = {"index": (number - method.number) // method.stride} if method.stride else {}
        if self._bulk_name(subchannel, writes[0]):
            content = array("I", [write.value for write in writes]).tobytes()
            return Packet(method.name, fields | self._block(method.name, content, number == method.number), words)
        fields |= {name: _value(bits, value) for name, bits in method.fields.items()} or {"data": value}
        return Packet(method.name, fields | self._effect(engine, subchannel, method.name, value), words)

    def _block(self, name: str, content: bytes, from_start: bool) -> Fields:
        fields: Fields = {"nbytes": len(content)}
        if name == "LOAD_INLINE_DATA":
            fields["dest"] = dest = self._joined("compute", "OFFSET_OUT_UPPER", "OFFSET_OUT")
            if dest is not None:
                self._uploads[dest] = content
        elif name == "LOAD_INLINE_QMD_DATA" and from_start:
            shifted = self._joined("compute", "SET_INLINE_QMD_ADDRESS_A", "SET_INLINE_QMD_ADDRESS_B")
            address = None if shifted is None else (shifted & (1 << 41) - 1) << 8  # higher bits hold the size
            fields |= self._launch(address, content)
        return fields

    def _effect(self, engine: str, subchannel: int, name: str, value: int) -> Fields:
        state = self._state[engine]
        match engine, name:
            case "host", "SET_OBJECT":
                self._engines[subchannel] = ENGINES.get(value & 0xFF, "unknown")
                return {"subchannel": subchannel}
            case "host", "SEM_EXECUTE":
                is_wide = clc56f.SEM_EXECUTE["PAYLOAD_SIZE"].decode(value)
                wide_payload = self._joined(engine, "SEM_PAYLOAD_HI", "SEM_PAYLOAD_LO")
                return {
                    "address": self._joined(engine, "SEM_ADDR_HI", "SEM_ADDR_LO"),
                    "payload": wide_payload if is_wide else state.get("SEM_PAYLOAD_LO"),
                }
            case "host", "SEMAPHORED":
                address = self._joined(engine, "SEMAPHOREA", "SEMAPHOREB")
                return {"address": address, "payload": state.get("SEMAPHOREC")}
            case "compute", "SET_REPORT_SEMAPHORE_D":
                address = self._joined(engine, "SET_REPORT_SEMAPHORE_A", "SET_REPORT_SEMAPHORE_B")
                return {"address": address, "payload": state.get("SET_REPORT_SEMAPHORE_C")}
            case "compute", "SET_RENDER_ENABLE_C":
                return {"address": self._joined(engine, "SET_RENDER_ENABLE_A", "SET_RENDER_ENABLE_B")}
            case "compute", "LAUNCH_DMA":
                dest = self._joined(engine, "OFFSET_OUT_UPPER", "OFFSET_OUT")
                return {"dest": dest, "nbytes": state.get("LINE_LENGTH_IN")}
            case "compute", "SEND_SIGNALING_PCAS2_B" | "SEND_SIGNALING_PCAS_B" if "SEND_PCAS_A" in state:
                address = state["SEND_PCAS_A"] << 8
                return self._launch(address, self._read_qmd(address))
            case "copy", "LAUNCH_DMA":
                fields = self._transfer(clc8b5.LAUNCH_DMA.decode(value))
                match fields:
                    case {"src": int(src), "dest": int(dest), "nbytes": int(nbytes)}:
                        self._last_copy = range(dest, dest + nbytes), src
                return fields
        return {}

    def _transfer(self, launch: dict[str, int]) -> Fields:
        state = self._state["copy"]
        fields: Fields = {}
        if launch["DATA_TRANSFER_TYPE"]:
            itemsize, has_source = 1, True
            if launch["REMAP_ENABLE"]:
                remap = clc6b5.SET_REMAP_COMPONENTS.decode(state.get("SET_REMAP_COMPONENTS", 0))
                size = remap["COMPONENT_SIZE"] + 1
                names = clc6b5.SET_REMAP_COMPONENTS["DST_X"].describe
                sources = [names(remap[f"DST_{axis}"]) for axis in "XYZW"[: remap["NUM_DST_COMPONENTS"] + 1]]
                itemsize, has_source = size * len(sources), any(source.startswith("SRC") for source in sources)
                if all(f"SET_REMAP_{source}" in state for source in sources):
                    parts = [state[f"SET_REMAP_{source}"] & (1 << 8 * size) - 1 for source in sources]
                    fields["pattern"] = sum(part << 8 * size * index for index, part in enumerate(parts))
                fields["itemsize"] = itemsize
            if has_source:
                fields["src"] = self._joined("copy", "OFFSET_IN_UPPER", "OFFSET_IN_LOWER")
            fields["dest"] = self._joined("copy", "OFFSET_OUT_UPPER", "OFFSET_OUT_LOWER")
            length, lines = state.get("LINE_LENGTH_IN"), state.get("LINE_COUNT") if launch["MULTI_LINE_ENABLE"] else 1
            fields["nbytes"] = None if length is None or lines is None else length * lines * itemsize
            if launch["MULTI_LINE_ENABLE"]:
                fields["lines"], fields["dest_pitch"] = lines, state.get("PITCH_OUT")
                if has_source:
                    fields["src_pitch"] = state.get("PITCH_IN")
        if launch["SEMAPHORE_TYPE"]:
            fields["address"] = self._joined("copy", "SET_SEMAPHORE_A", "SET_SEMAPHORE_B")
            wide_payload = self._joined("copy", "SET_SEMAPHORE_PAYLOAD_UPPER", "SET_SEMAPHORE_PAYLOAD")
            fields["payload"] = wide_payload if launch["SEMAPHORE_PAYLOAD_SIZE"] else state.get("SET_SEMAPHORE_PAYLOAD")
        return fields

    def _launch(self, address: int | None, content: bytes | None) -> Fields:
        fields: Fields = {"qmd_address": address}
        if content is None:
            return fields
        first = int.from_bytes(content, "little")
        fields["qmd"] = _describe_qmd(self._chip.qmd_version, first)
        chained, seen, pending = [], {address}, self._dependents(first)
        while pending and self._chained < MAX_CHAINED:
            address = pending.pop(0)
            content = None if address in seen else self._read_qmd(address)
            seen.add(address)
            self._chained += 1
            described: Fields = {"qmd_address": address}
            if content is not None:
                bits = int.from_bytes(content, "little")
                described |= _describe_qmd(self._chip.qmd_version, bits)
                pending += self._dependents(bits)
            chained.append(described)
        return fields | {"chained": chained} if chained else fields

    def _dependents(self, bits: int) -> list[int]:
        table = qmd.TABLES[self._chip.qmd_version]
        if self._chip.qmd_version == 3:  # NVIDIA's header gives no pointer for a second dependent QMD
            slots = [(table["DEPENDENT_QMD0_ENABLE"], table["DEPENDENT_QMD0_POINTER"])]
        else:
            slots = [(table["DEPENDENT_QMD_ENABLE"][slot], table[f"DEPENDENT_QMD{slot}_POINTER"]) for slot in (0, 1)]
        return [pointer.decode(bits) << 8 for enable, pointer in slots if enable.decode(bits)]

    def _read_qmd(self, address: int) -> bytes | None:
        nbytes = 4 * qmd.TABLES[self._chip.qmd_version].dwords
        if len(self._uploads.get(address, b"")) >= nbytes:
            return self._uploads[address][:nbytes]
        copied, source = self._last_copy
        if address in copied:
            address += source - copied.start
        return self._read(address, nbytes) if self._read else None

    def _joined(self, engine: str, upper: str, lower: str) -> int | None:
        state = self._state[engine]
        return state[upper] << 32 | state[lower] if upper in state and lower in state else None


def _value(bits: structs.BitField, packed: int) -> int | str:
    value = bits.decode(packed)
    return bits.describe(value) if value in bits.values.values() else value


def _describe_qmd(version: int, packed: int) -> Fields:
    """A summary, then every field that is not zero."""
    layout = qmd.LAYOUTS[version]

    def plain(field: str) -> int:
        ((position, width, shift),) = layout.fields[field]
        return (packed >> position & (1 << width) - 1) << shift

    summary: Fields = {
        "grid": (plain("GRID_WIDTH"), plain("GRID_HEIGHT"), plain("GRID_DEPTH")),
        "block": tuple(plain(f"CTA_THREAD_DIMENSION{axis}") for axis in range(3)),
        "shared_bytes": plain("SHARED_MEMORY_SIZE"),
        "program": plain("PROGRAM_ADDRESS"),
    }
    return summary | {name: _value(bits, packed) for name, bits in _qmd_fields(version).items() if bits.decode(packed)}


@functools.cache
def _qmd_fields(version: int) -> dict[str, structs.BitField]:
    fields: dict[str, structs.BitField] = {}
    for name, bits in qmd.TABLES[version].fields.items():
        if bits.stride:
            copies = next(count for prefix, count in QMD_FIELD_COPIES.items() if name.startswith(prefix))
            fields |= {f"{name}({index})": bits[index] for index in range(copies)}
        else:
            fields[name] = bits
    return fields


@functools.cache
def _methods(arch: str) -> dict[str, dict[int, structs.Register]]:
    """Each engine's methods by address. A class without a table of its own is read with its neighbours'."""
    chip = CHIPS[arch]
    if chip.compute_class == rm.AMPERE_COMPUTE_A:
        host, compute, copy = clc56f.METHODS, clc6c0.METHODS, clc6b5.METHODS
    elif chip.compute_class < rm.HOPPER_COMPUTE_A:
        host, compute, copy = clc56f.METHODS, clcbc0.METHODS | clc6c0.METHODS, clc8b5.METHODS
    else:
        # Hopper's header leaves out most values of the host's methods, so only the ones that it widens come from it.
        widened = (clc86f.SEM_ADDR_HI, clc86f.MEM_OP_A, clc86f.MEM_OP_D)
        host = clc56f.METHODS | {method.number: method for method in widened}
        compute, copy = clc6c0.METHODS | clcbc0.METHODS, clc8b5.METHODS
    return {"host": host, "compute": _with_arrays(compute), "copy": copy}


def _with_arrays(methods: Mapping[int, structs.Register]) -> dict[int, structs.Register]:
    """An array of methods is taken to reach up to the next method."""
    expanded = dict(methods)
    for method in methods.values():
        for index in range(1, MAX_ARRAY_LENGTH if method.stride else 0):
            if (number := method.number + index * method.stride) in methods:
                break
            expanded[number] = method
    return expanded
