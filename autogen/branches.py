"""Splits NVIDIA's tables into what all driver branches share and what each one changes."""

from autogen.model import BitField, Entry, Register, Table


def split(tables: dict[int, Table]) -> tuple[Table, dict[int, Table]]:
    """The shared entries, and for each branch, oldest first, the entries that differ from the branch before.

    A name that a branch lacks keeps the meaning it has in the others: the kernel, not the table, refuses it.
    """
    shared: Table = {}
    changes: dict[int, Table] = {branch: {} for branch in tables}
    # The newest branch goes first because its order puts every struct after those inside it.
    for name in {name: None for table in reversed(tables.values()) for name in table}:
        versions = {branch: table[name] for branch, table in tables.items() if name in table}
        if (merged := merge(list(versions.values()))) is not None:
            shared[name] = merged
            continue
        current = changes[min(tables)][name] = versions[min(versions)]
        for branch, entry in versions.items():
            if entry != current:
                current = changes[branch][name] = entry
    # Each branch defines its structs in its own order, for the same reason.
    return shared, {
        branch: {name: changed[name] for name in (*tables[branch], *changed) if name in changed}
        for branch, changed in changes.items()
    }


def merge(versions: list[Entry]) -> Entry | None:
    """One entry that is right for all of `versions`, if there is one."""
    if layouts := [entry for entry in versions if isinstance(entry, Register)]:
        return common_fields(layouts)
    if dicts := [entry for entry in versions if isinstance(entry, dict)]:
        return dict(sorted({value: name for names in dicts for value, name in names.items()}.items()))
    return versions[0] if all(entry == versions[0] for entry in versions) else None


def common_fields(layouts: list[Register]) -> Register:
    """Only the fields and values that mean the same to every branch."""
    common = Register(layouts[0].name)
    for name, bits in layouts[0].fields.items():
        versions = [layout.fields[name] for layout in layouts if name in layout.fields]
        if [(other.high, other.low) for other in versions] == [(bits.high, bits.low)] * len(layouts):
            values = {
                label: value
                for label, value in bits.values.items()
                if all(other.values.get(label) == value for other in versions)
            }
            common.fields[name] = BitField(bits.high, bits.low, bits.stride, values)
    return common
