"""Turns one section of an allow-list into table entries, following each vendor's way of naming its macros."""

import re
from collections.abc import Iterator

from autogen.allowlist import Section
from autogen.headers import Headers
from autogen.model import Array, BitField, ByNumber, CType, GeneratorError, Register, Struct, Table

# From gfx10 on, register headers count from dword 0x1260, and SET_SH_REG counts from 0x2c00.
SH_REGISTER_BIAS = 0x2C00 - 0x1260


def extract(section: Section, headers: Headers) -> Table:
    table: Table = {}
    if section.arguments["methods"]:
        table |= methods(section, headers)
        table["METHODS"] = ByNumber()
    if section.arguments["registers"]:
        table |= registers(section, headers)
        table["REGISTERS"] = ByNumber()
    if section.arguments["opcodes"]:
        table["OPCODE_NAMES"] = opcode_names(section, headers)
    table |= headers.integers(section.select(section.patterns, headers.constants))
    for name, patterns in section.dicts.items():
        table[name] = first_names(headers.integers(section.select(patterns, headers.constants)))
    table |= shifts(section, headers)
    table |= layouts(section, headers)
    table |= packets(section, headers)
    for name in section.select(section.patterns, headers.structs):
        table |= {struct.name: struct for struct in innermost_first(headers.struct(name))}
    return table


def innermost_first(ctype: CType) -> Iterator[Struct]:
    if isinstance(ctype, Array):
        yield from innermost_first(ctype.element)
    elif isinstance(ctype, Struct):
        for _, member in ctype.fields.values():
            yield from innermost_first(member)
        if not ctype.anonymous:
            yield ctype


def first_names(values: dict[str, int]) -> dict[int, str]:
    return dict(sorted({value: name for name, value in reversed(values.items())}.items()))


def opcode_names(section: Section, headers: Headers) -> dict[int, str]:
    """PM4 opcodes share their prefix with flags and register ranges; only they are bare 8-bit literals."""
    names = section.select(section.arguments["opcodes"], headers.constants)
    literals = headers.integers(name for name in names if len(headers.body(name)) == 1)
    return first_names({name: value for name, value in literals.items() if value <= 0xFF})


def shifts(section: Section, headers: Headers) -> dict[str, BitField]:
    if not section.arguments["shift"]:
        return {}
    words = {word.partition(":")[0]: word for word in section.arguments["shift"]}
    ones = headers.evaluate(f"{name}(1ull)" for name in words)
    fields = {}
    for name, word in words.items():
        if (one := ones.get(f"{name}(1ull)")) and (width := word.partition(":")[2]).isdigit():
            section.matched.add(word)
            low = one.bit_length() - 1
            fields[name] = BitField(low + int(width) - 1, low)
    headers.use(fields)
    return fields


def registers(section: Section, headers: Headers) -> dict[str, Register]:
    """Registers are spelt regNAME, and their fields NAME__FIELD_MASK."""
    known = [name[3:] for name in headers.constants if name.startswith("reg") and not name.endswith("_BASE_IDX")]
    names = section.select(section.arguments["registers"], known)
    values = headers.integers(f"reg{name}{suffix}" for name in names for suffix in ("", "_BASE_IDX"))
    if strays := [name for name in names if values[f"reg{name}_BASE_IDX"] != 0]:
        raise GeneratorError(f"SET_SH_REG cannot reach {', '.join(strays)}")
    found = {name: Register(name, values[f"reg{name}"] - SH_REGISTER_BIAS) for name in names}
    masks = [name for name in headers.constants if name.endswith("_MASK") and name.partition("__")[0] in found]
    for macro, mask in headers.integers(masks).items():
        register, _, field = macro.removesuffix("_MASK").partition("__")
        found[register].fields[field] = BitField(mask.bit_length() - 1, (mask & -mask).bit_length() - 1)
    return found


def packets(section: Section, headers: Headers) -> dict[str, Register]:
    """An SDMA field is three macros, PACKET_WORD_field_{offset,mask,shift}, and each packet starts with `op`."""
    if not section.arguments["packets"]:
        return {}
    values = headers.integers(name for name in headers.constants if name.endswith(("_offset", "_mask", "_shift")))
    found: dict[str, Register] = {}
    packet = None
    for macro in values:
        if macro.endswith("_HEADER_op_offset"):
            name = macro.removesuffix("_HEADER_op_offset")
            packet = found[name] = Register(name)
        if packet and (match := re.fullmatch(rf"({packet.name}_[A-Z0-9_]+?_([a-z]\w*))_offset", macro)):
            stem, field = match.groups()
            low = 32 * values[macro] + values[f"{stem}_shift"]
            if field in packet.fields:
                raise GeneratorError(f"{packet.name} has two fields named {field}")
            packet.fields[field] = BitField(low + values[f"{stem}_mask"].bit_length() - 1, low)
    return {name: found[name] for name in section.select(section.arguments["packets"], found)}


def ranges_and_numbers(headers: Headers, names: list[str]) -> dict[str, BitField | tuple[int, int]]:
    """NVIDIA macros as `high:low` ranges, or as (number, stride). Either may take an index."""
    headers.use(names)
    bodies = {name: headers.body(name) for name in names}
    probes: dict[str, list[str]] = {}
    for name, body in bodies.items():
        indexed = body[:3] in (["(", "i", ")"], ["(", "j", ")"])
        first, second = (f"{name}(0)", f"{name}(1)") if indexed else (name, name)
        is_range = ":" in body and "?" not in body
        probes[name] = [f"1 ? {first}", f"0 ? {first}", f"0 ? {second}"] if is_range else [first, second]
    values = headers.evaluate({probe: None for group in probes.values() for probe in group})
    found: dict[str, BitField | tuple[int, int]] = {}
    for name, group in probes.items():
        match [values.get(probe) for probe in group]:
            case [int(high), int(low), int(next_low)]:
                found[name] = BitField(high, low, next_low - low)
            case [int(number), int(next_number)]:
                found[name] = number, next_number - number
    return found


def add_value(layout: Register, name: str, value: int) -> bool:
    """Give a value to the latest field whose name begins its own, if there is one and the value fits."""
    for field, bits in reversed(layout.fields.items()):
        if name.startswith(f"{field}_") and 0 <= value < 2 << (bits.high - bits.low):
            bits.values[name.removeprefix(f"{field}_")] = value
            return True
    return False


def without_class(name: str) -> str:
    """NVC6C0_SET_OBJECT becomes SET_OBJECT, so that one encoder serves every generation of a class."""
    return re.sub(r"^NVC[0-9A-F]{3}_", "", name)


def methods(section: Section, headers: Headers) -> dict[str, Register]:
    """Class headers list a method, then each of its fields, each followed by its values."""
    names = section.select(section.arguments["methods"], headers.constants)
    grouped = tuple(f"{prefix}_" for prefix in section.arguments["layout"])
    found: dict[str, Register] = {}
    method = Register("")
    for macro, meaning in ranges_and_numbers(headers, [name for name in names if not name.startswith(grouped)]).items():
        name = without_class(macro)
        member = name.removeprefix(f"{method.name}_")
        if isinstance(meaning, BitField):
            if member == name:
                raise GeneratorError(f"the field {macro} does not follow its method")
            method.fields[member] = meaning
        elif member == name or not add_value(method, member, meaning[0]):
            method = found[name] = Register(name, *meaning)
    if len({method.number for method in found.values()}) != len(found):
        raise GeneratorError(f"[{section.name}]: two methods share an address; exclude the macro that is no method")
    return found


def layouts(section: Section, headers: Headers) -> dict[str, Register]:
    prefixes = section.arguments["layout"]
    if not prefixes:
        return {}
    macros = ranges_and_numbers(headers, section.select([f"{prefix}_*" for prefix in prefixes], headers.constants))
    found = {}
    for prefix in prefixes:
        layout = Register(without_class(prefix))
        for macro, meaning in macros.items():
            if (member := macro.removeprefix(f"{prefix}_")) == macro:
                continue
            if isinstance(meaning, BitField):
                layout.fields[member] = meaning
            else:
                add_value(layout, member, meaning[0])
        if layout.fields:
            section.matched.add(prefix)
            found[layout.name] = layout
    return found
