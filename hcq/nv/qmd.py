"""The three versions of the QMD, the descriptor of a launch, under one set of field names.

A field takes the plain value: an address is whole, and a size is in bytes, whatever a version shifts away.
"""

from hcq.encoding import structs
from hcq.encoding.layout import PacketFormat, Piece
from hcq.nv.abi import qmd

BANKS = 8
TABLES = {3: qmd.QMDV03_00, 4: qmd.QMDV04_00, 5: qmd.QMDV05_00}

# What version 3 calls a field, where later ones have another name for it.
_OLD_NAMES = {
    "GRID_WIDTH": "CTA_RASTER_WIDTH",
    "GRID_HEIGHT": "CTA_RASTER_HEIGHT",
    "GRID_DEPTH": "CTA_RASTER_DEPTH",
    "REGISTER_COUNT": "REGISTER_COUNT_V",
    "DEPENDENT_QMD_ENABLE": "DEPENDENT_QMD0_ENABLE",
    "DEPENDENT_QMD_ACTION": "DEPENDENT_QMD0_ACTION",
    "DEPENDENT_QMD_PREFETCH": "DEPENDENT_QMD0_PREFETCH",
    "RELEASE_ENABLE": "RELEASE0_ENABLE",
    "RELEASE_STRUCTURE_SIZE": "RELEASE0_STRUCTURE_SIZE",
    "RELEASE_SEMAPHORE0_ADDR_LOWER": "RELEASE0_ADDRESS_LOWER",
    "RELEASE_SEMAPHORE0_ADDR_UPPER": "RELEASE0_ADDRESS_UPPER",
    "RELEASE_SEMAPHORE0_PAYLOAD_LOWER": "RELEASE0_PAYLOAD_LOWER",
}


def _layout(version: int) -> PacketFormat:
    table = TABLES[version]
    fields: dict[str, Piece] = {}
    for name, bits in table.fields.items():
        stem, _, shift = name.partition("_SHIFTED")
        fields[stem] = _bits(bits, int(shift or 0))
        if stem.startswith("CONSTANT_BUFFER") and bits.stride:
            fields |= {f"{stem}({bank})": _bits(bits[bank], int(shift or 0)) for bank in range(BANKS)}
    fields |= {name: fields[old] for name, old in _OLD_NAMES.items() if name not in fields}
    fields["DEPENDENT_QMD0_POINTER"] = fields["DEPENDENT_QMD0_POINTER"]._replace(shift=8)
    for name, lower in list(fields.items()):
        upper = fields.get(name.replace("_LOWER", "_UPPER"))
        if upper and upper.position == lower.position + lower.width:
            fields[name.replace("_LOWER", "")] = lower._replace(width=lower.width + upper.width)
    return PacketFormat(table.name, table.dwords, fields, QMD_MAJOR_VERSION=version)


def _bits(bits: structs.BitField, shift: int) -> Piece:
    return Piece(bits.low, bits.width, shift)


LAYOUTS = {version: _layout(version) for version in TABLES}
