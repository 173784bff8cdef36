"""The layouts of PM4 and SDMA packets, for the encoders and the decoder alike. An address is one whole field."""

import re

from hcq.amd.abi import pm4, sdma
from hcq.encoding import structs
from hcq.encoding.layout import PacketFormat, Piece

PM4_HEADER = {
    "predicate": Piece(0, 1),
    "shader_type": Piece(1, 1),
    "opcode": Piece(8, 8),
    "count": Piece(16, 14),  # the packet's words, less two
    "type": Piece(30, 2),
}
HEADER_ONLY = 0x3FFF  # the count of a one-word NOP
MAX_INDIRECT_WORDS = 0xFFFFF
GREATER_OR_EQUAL, EQUAL, NOT_EQUAL = 5, 3, 4  # the functions of both engines' comparisons
BYPASS_CACHE = 2  # cache_policy, as kfdtest sets it; the pages that it is used on are uncached anyway


def pm4_header(opcode: int, count: int) -> int:
    """With the shader type that AMD's own PM4 queues set: compute."""
    return pm4.PACKET_TYPE3 << 30 | count << 16 | opcode << 8 | 1 << 1


PM4_PADDING = pm4_header(pm4.PACKET3_NOP, HEADER_ONLY)
SDMA_PADDING = sdma.SDMA_OP_NOP


def _word(index: int, field: structs.BitField | None = None) -> Piece:
    return Piece(32 * index, 32) if field is None else Piece(32 * index + field.low, field.width)


def _bits(index: int, high: int, low: int) -> Piece:
    return _word(index, structs.BitField(high, low))


def _flag(index: int, mask: int) -> Piece:
    return Piece(32 * index + mask.bit_length() - 1, 1)


def _address(index: int) -> Piece:
    return Piece(32 * index, 64)


def _pm4(name: str, nwords: int, **fields: Piece) -> PacketFormat:
    opcode = getattr(pm4, f"PACKET3_{name}")
    preset = {"type": pm4.PACKET_TYPE3, "count": nwords - 2, "opcode": opcode, "shader_type": 1}
    return PacketFormat(name, nwords, PM4_HEADER | fields, **preset)


_EVENT = {"event_type": _word(1, pm4.EVENT_TYPE), "event_index": _word(1, pm4.EVENT_INDEX)}
_CONDITION = {
    "function": _word(1, pm4.WAIT_REG_MEM_FUNCTION),
    "mem_space": _word(1, pm4.WAIT_REG_MEM_MEM_SPACE),
    "operation": _word(1, pm4.WAIT_REG_MEM_OPERATION),
    "addr": _address(2),
}
_COHERENCE = {
    "coher_size": Piece(64, 56),
    "coher_base": Piece(128, 56),
    "poll_interval": _bits(6, 15, 0),
}

SET_SH_REG = _pm4("SET_SH_REG", 2, reg_offset=_bits(1, 15, 0))  # and the values
DISPATCH_DIRECT = _pm4(
    "DISPATCH_DIRECT", 5, dim_x=_word(1), dim_y=_word(2), dim_z=_word(3), dispatch_initiator=_word(4)
)
DISPATCH_INDIRECT = _pm4("DISPATCH_INDIRECT", 4, addr=_address(1), dispatch_initiator=_word(3))
EVENT_WRITE = _pm4("EVENT_WRITE", 2, **_EVENT, offload_enable=_bits(1, 31, 31))
ACQUIRE_MEM = _pm4("ACQUIRE_MEM", 8, **_COHERENCE, gcr_cntl=_bits(7, 18, 0))
ACQUIRE_MEM_GFX9 = _pm4("ACQUIRE_MEM", 7, coher_cntl=_bits(1, 30, 0), **_COHERENCE)
RELEASE_MEM = _pm4(
    "RELEASE_MEM",
    8,
    **_EVENT,
    gcr_cntl=_bits(1, 24, 12),
    cache_policy=_word(1, pm4.PACKET3_RELEASE_MEM_CACHE_POLICY),
    glk_inv=_bits(1, 30, 30),
    dst_sel=_word(2, pm4.PACKET3_RELEASE_MEM_DST_SEL),
    int_sel=_word(2, pm4.PACKET3_RELEASE_MEM_INT_SEL),
    data_sel=_word(2, pm4.PACKET3_RELEASE_MEM_DATA_SEL),
    addr=_address(3),
    data=Piece(160, 64),
    int_ctxid=_word(7),
)
WAIT_REG_MEM = _pm4(
    "WAIT_REG_MEM",
    7,
    **_CONDITION,
    reference=_word(4),
    mask=_word(5),
    poll_interval=_bits(6, 15, 0),
    optimize_ace_offload_mode=_bits(6, 31, 31),
)
WAIT_REG_MEM64 = _pm4(
    "WAIT_REG_MEM64",
    9,
    **_CONDITION,
    reference=Piece(128, 64),
    mask=Piece(192, 64),
    poll_interval=_bits(8, 15, 0),
    optimize_ace_offload_mode=_bits(8, 31, 31),
)
WRITE_DATA = _pm4(
    "WRITE_DATA",
    5,  # with one word of data
    dst_sel=_word(1, pm4.WRITE_DATA_DST_SEL),
    addr_incr=_flag(1, pm4.WR_ONE_ADDR),
    wr_confirm=_flag(1, pm4.WR_CONFIRM),
    cache_policy=_word(1, pm4.WRITE_DATA_CACHE_POLICY),
    addr=_address(2),
    data=_word(4),
)
COPY_DATA = _pm4(
    "COPY_DATA",
    6,
    src_sel=_bits(1, 3, 0),
    dst_sel=_bits(1, 11, 8),
    count_sel=_bits(1, 16, 16),
    wr_confirm=_flag(1, pm4.WR_CONFIRM),
    src_addr=_address(2),
    dst_addr=_address(4),
)
DMA_DATA = _pm4(
    "DMA_DATA",
    7,
    dst_sel=_word(1, pm4.PACKET3_DMA_DATA_DST_SEL),
    src_sel=_word(1, pm4.PACKET3_DMA_DATA_SRC_SEL),
    cp_sync=_flag(1, pm4.PACKET3_DMA_DATA_CP_SYNC),
    src_addr=_address(2),
    dst_addr=_address(4),
    byte_count=_bits(6, 25, 0),
    raw_wait=_flag(6, pm4.PACKET3_DMA_DATA_CMD_RAW_WAIT),
    dis_wc=_bits(6, 31, 31),
)
ATOMIC_MEM = _pm4(
    "ATOMIC_MEM",
    9,
    atomic=_bits(1, 6, 0),
    command=_bits(1, 11, 8),
    cache_policy=_bits(1, 26, 25),
    addr=_address(2),
    src_data=Piece(128, 64),
    cmp_data=Piece(192, 64),
    loop_interval=_bits(8, 12, 0),
)
INDIRECT_BUFFER = _pm4(
    "INDIRECT_BUFFER",
    4,
    addr=_address(1),
    ib_size=_bits(3, 19, 0),
    chain=_bits(3, 20, 20),
    valid=_flag(3, pm4.INDIRECT_BUFFER_VALID),
    vmid=_bits(3, 27, 24),
    cache_policy=_word(3, pm4.INDIRECT_BUFFER_CACHE_POLICY),
)
COND_INDIRECT_BUFFER = _pm4(  # only its length tells it from INDIRECT_BUFFER
    "COND_INDIRECT_BUFFER",
    14,
    mode=_bits(1, 1, 0),
    function=_bits(1, 10, 8),
    compare_addr=_address(2),
    mask=Piece(128, 64),
    reference=Piece(192, 64),
    ib_base1=_address(8),
    ib_size1=_bits(10, 19, 0),
    cache_policy1=_bits(10, 29, 28),
    ib_base2=_address(11),
    ib_size2=_bits(13, 19, 0),
    cache_policy2=_bits(13, 29, 28),
)
COND_EXEC = _pm4("COND_EXEC", 5, addr=_address(1), exec_count=_bits(4, 13, 0))
HDP_FLUSH = _pm4("HDP_FLUSH", 2)
PRED_EXEC = _pm4("PRED_EXEC", 2, exec_count=_bits(1, 13, 0), virtual_xcc_id_select=_bits(1, 31, 24))


def sdma_layout(name: str, table: structs.Register, op: int, sub_op: int = 0) -> PacketFormat:
    """AMD's header splits a long field into parts such as `src_addr_31_0`; here they are joined."""
    fields: dict[str, list[Piece]] = {}
    for field, bits in table.fields.items():
        part = re.fullmatch(r"(.+)_\d+_(\d+)", field)
        whole, shift = (part[1], int(part[2])) if part else (field, 0)
        pieces = fields.setdefault(whole, [])
        last = pieces[-1] if pieces else None
        if last and (last.position + last.width, last.shift + last.width) == (bits.low, shift):
            pieces[-1] = last._replace(width=last.width + bits.width)  # one site patches both
        else:
            pieces.append(Piece(bits.low, bits.width, shift))
    return PacketFormat(name, table.dwords, fields, op=op, **({"sub_op": sub_op} if sub_op else {}))


SDMA_SUBOP_USER_GCR = 1  # sub-opcode 0 names a VMID, and is the kernel's

COPY_LINEAR = sdma_layout("COPY_LINEAR", sdma.SDMA_PKT_COPY_LINEAR, sdma.SDMA_OP_COPY)
CONSTANT_FILL = sdma_layout("CONSTANT_FILL", sdma.SDMA_PKT_CONSTANT_FILL, sdma.SDMA_OP_CONST_FILL)
COPY_LINEAR_SUBWIN = sdma_layout(
    "COPY_LINEAR_SUBWIN", sdma.SDMA_PKT_COPY_LINEAR_SUBWIN, sdma.SDMA_OP_COPY, sdma.SDMA_SUBOP_COPY_LINEAR_SUB_WIND
)
FENCE = sdma_layout("FENCE", sdma.SDMA_PKT_FENCE, sdma.SDMA_OP_FENCE)
TRAP = sdma_layout("TRAP", sdma.SDMA_PKT_TRAP, sdma.SDMA_OP_TRAP)
POLL_REGMEM = sdma_layout("POLL_REGMEM", sdma.SDMA_PKT_POLL_REGMEM, sdma.SDMA_OP_POLL_REGMEM)
USER_GCR = sdma_layout("GCR_REQ", sdma.SDMA_PKT_GCR_REQ, sdma.SDMA_OP_GCR_REQ, SDMA_SUBOP_USER_GCR)
TIMESTAMP_GET_GLOBAL = sdma_layout(
    "TIMESTAMP_GET_GLOBAL",
    sdma.SDMA_PKT_TIMESTAMP_GET_GLOBAL,
    sdma.SDMA_OP_TIMESTAMP,
    sdma.SDMA_SUBOP_TIMESTAMP_GET_GLOBAL,
)


def _window_gfx12(end: str, index: int) -> dict[str, Piece]:
    return {
        f"{end}_addr": _address(index),
        f"{end}_x": _bits(index + 2, 15, 0),
        f"{end}_y": _bits(index + 2, 31, 16),
        f"{end}_z": _bits(index + 3, 13, 0),
        f"{end}_pitch": _bits(index + 3, 31, 16),
        f"{end}_slice_pitch": _word(index + 4),
    }


# The kernel's headers lack gfx12's fields. These are those of ROCR's SDMA_PKT_COPY_LINEAR_RECT_GFX12.
COPY_LINEAR_SUBWIN_GFX12 = PacketFormat(
    COPY_LINEAR_SUBWIN.name,
    COPY_LINEAR_SUBWIN.nwords,
    {
        **{field: COPY_LINEAR_SUBWIN.fields[field] for field in ("op", "sub_op", "elementsize")},
        **_window_gfx12("src", 1),
        **_window_gfx12("dst", 6),
        "rect_x": _bits(11, 15, 0),
        "rect_y": _bits(11, 31, 16),
        "rect_z": _bits(12, 13, 0),
    },
    op=sdma.SDMA_OP_COPY,
    sub_op=sdma.SDMA_SUBOP_COPY_LINEAR_SUB_WIND,
)


def sub_window(generation: int) -> PacketFormat:
    return COPY_LINEAR_SUBWIN_GFX12 if generation >= 12 else COPY_LINEAR_SUBWIN


def prebuilt(layout: PacketFormat, **fields: int) -> bytes:
    bits = layout.preset
    for field, value in fields.items():
        bits = layout.insert(bits, field, value)
    return bits.to_bytes(4 * layout.nwords, "little")
