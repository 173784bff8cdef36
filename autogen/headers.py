"""Asks libclang what a set of headers defines. Every number and offset is the compiler's own."""

import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from clang.cindex import CursorKind, Diagnostic, Index, TranslationUnit, TypeKind

from autogen.model import Array, CType, GeneratorError, Struct

FIXED_WIDTH = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# These replace the system's headers, so that the tables do not depend on the machine that makes them.
STAND_INS = {
    "stddef.h": "typedef __SIZE_TYPE__ size_t;",
    "stdarg.h": "typedef __builtin_va_list va_list;",
    "stdint.h": "".join(f"typedef __{name.upper()}_TYPE__ {name}_t;" for name in FIXED_WIDTH),
    "linux/compiler_types.h": "#define __user",
    **{f"asm/{name}.h": f"#include <asm-generic/{name}.h>" for name in ("types", "ioctl", "posix_types")},
    "asm/bitsperlong.h": "#define __BITS_PER_LONG 64",
}
FLAGS = ["--target=x86_64-linux-gnu", "-nostdinc", "-ferror-limit=0", "-w", "-D__EXPORTED_HEADERS__", "-DMW(x)=x"]
RECORDS = (CursorKind.STRUCT_DECL, CursorKind.UNION_DECL)
SIGNED = (TypeKind.SCHAR, TypeKind.SHORT, TypeKind.INT, TypeKind.LONG, TypeKind.LONGLONG)
UNSIGNED = (TypeKind.UCHAR, TypeKind.USHORT, TypeKind.UINT, TypeKind.ULONG, TypeKind.ULONGLONG)
UNSIGNED_IN_EFFECT = (TypeKind.CHAR_S, TypeKind.BOOL, TypeKind.POINTER, TypeKind.ENUM)


class Headers:
    def __init__(self, includes: Sequence[str], roots: Sequence[Path]) -> None:
        self._source = "".join(f"#include <{name}>\n" for name in includes)
        self._roots = roots
        self._agent = self._parse(self._source, TranslationUnit.PARSE_DETAILED_PROCESSING_RECORD)
        for problem in self._agent.diagnostics:
            if problem.severity >= Diagnostic.Error:
                raise GeneratorError(f"{problem}; searched {', '.join(map(str, roots))}")
        self.constants: dict[str, Any] = {}  # Macros and enumerators, in the headers' order.
        self.structs: dict[str, Any] = {}
        self.used_files: set[Path] = set()
        for cursor in self._agent.cursor.get_children():
            if cursor.kind == CursorKind.MACRO_DEFINITION and cursor.location.file:
                self.constants[cursor.spelling] = cursor
            elif cursor.kind == CursorKind.ENUM_DECL:
                self.constants |= {member.spelling: member for member in cursor.get_children()}
            elif cursor.kind in (*RECORDS, CursorKind.TYPEDEF_DECL):
                ctype = cursor.type.get_canonical()
                if ctype.kind == TypeKind.RECORD and ctype.get_size() >= 0:
                    self.structs[cursor.spelling] = cursor

    def body(self, name: str) -> list[str]:
        """The tokens that follow a macro's name, its parameter list included."""
        return [token.spelling for token in self.constants[name].get_tokens()][1:]

    def evaluate(self, expressions: Iterable[str]) -> dict[str, int]:
        """The values of those C expressions that are integer constants."""
        by_line = dict(enumerate(expressions, self._source.count("\n") + 1))
        probes = "".join(f"enum {{ probe_{line} = ({text}) }};\n" for line, text in by_line.items())
        unit = self._parse(self._source + probes)
        failed = {problem.location.line for problem in unit.diagnostics if problem.severity >= Diagnostic.Error}
        values = {}
        for cursor in unit.cursor.get_children():
            if cursor.kind == CursorKind.ENUM_DECL and cursor.location.file.name == unit.spelling:
                line = cursor.location.line
                if line not in failed:
                    values[by_line[line]] = next(cursor.get_children()).enum_value
        return values

    def integers(self, names: Iterable[str]) -> dict[str, int]:
        """The values of those macros and enumerators that are integers."""
        values = self.evaluate(names)
        self.use(values)
        # In C, (1 << 31) is negative, but the vendors mean a flag.
        return {
            name: value & 0xFFFFFFFF if value < 0 and "-" not in self.body(name) else value
            for name, value in values.items()
        }

    def struct(self, name: str) -> Struct:
        cursor = self.structs[name]
        self.used_files.add(Path(cursor.location.file.name))
        return self._record(cursor.type.get_canonical(), name)

    def use(self, constants: Iterable[str]) -> None:
        """Note where these come from, for the table's copyright notice."""
        self.used_files |= {Path(self.constants[name].location.file.name) for name in constants}

    def _record(self, ctype: Any, name: str, anonymous: bool = False) -> Struct:
        fields: dict[str, tuple[int, CType]] = {}
        for member in ctype.get_fields():
            if member.is_bitfield():
                raise GeneratorError(f"{name}.{member.spelling} is a C bit-field, which hcq's structs cannot describe")
            offset = member.get_field_offsetof() // 8
            if member.spelling.isidentifier():
                fields[member.spelling] = offset, self._ctype(member.type, f"{name}.{member.spelling}")
            else:  # C reaches the fields of a nameless member as if they were the parent's.
                inner = self._record(member.type.get_canonical(), name).fields
                fields |= {field: (offset + start, kind) for field, (start, kind) in inner.items()}
        return Struct(name, ctype.get_size(), fields, anonymous)

    def _ctype(self, declared: Any, path: str) -> CType:
        ctype = declared.get_canonical()
        if ctype.kind == TypeKind.CONSTANTARRAY:
            element = declared.element_type if declared.kind == ctype.kind else ctype.element_type
            return Array(self._ctype(element, path), ctype.element_count)
        if ctype.kind == TypeKind.RECORD:
            name = re.sub(r"\b(const|volatile|struct|union) ", "", declared.spelling)
            return self.struct(name) if name in self.structs else self._record(ctype, path, anonymous=True)
        if ctype.kind in (*SIGNED, *UNSIGNED, *UNSIGNED_IN_EFFECT):
            return f"{'I' if ctype.kind in SIGNED else 'U'}{8 * ctype.get_size()}"
        raise GeneratorError(f"{path} has the type {declared.spelling}, which hcq's structs cannot describe")

    def _parse(self, source: str, options: int = 0) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            for name, text in STAND_INS.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_text(text + "\n")
            arguments = FLAGS + [f"-I{root}" for root in (*self._roots, folder)]
            return Index.create().parse("table.c", arguments, [("table.c", source)], options)
