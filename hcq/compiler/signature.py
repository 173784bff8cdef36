"""The types of a kernel's parameters, as far as a launch cares, and signatures as people type them."""

import re
from dataclasses import dataclass
from typing import Literal

from hcq.errors import UsageError

Kind = Literal["pointer", "signed", "unsigned", "float", "bfloat", "bool", "bytes"]

MAX_SIGNATURE_LENGTH = 1 << 16


@dataclass(frozen=True)
class ParameterType:
    """`bytes` is a struct or vector by value, of size 0 where that is unknown. `const` is the pointee's."""

    kind: Kind
    size: int
    const: bool = False

    def __str__(self) -> str:
        match self.kind:
            case "pointer":
                return "const pointer" if self.const else "pointer"
            case "bytes":
                return f"struct of {self.size} bytes" if self.size else "struct"
            case "bool":
                return "bool"
        prefix = {"signed": "int", "unsigned": "uint"}.get(self.kind, self.kind)
        return f"{prefix}{8 * self.size}"


def _named_types() -> dict[str, ParameterType]:
    spellings: dict[tuple[Kind, int], str] = {
        ("bool", 1): "bool _bool",
        ("float", 2): "half __half nv_half _float16 __fp16 float16 f16 fp16",
        ("float", 4): "float float32 f32 fp32",
        ("float", 8): "double float64 f64 fp64",
        ("bfloat", 2): "__nv_bfloat16 nv_bfloat16 __hip_bfloat16 hip_bfloat16 __bf16 bfloat16 bf16",
        ("signed", 8): "ssize_t ptrdiff_t intptr_t longlong",
        ("unsigned", 1): "uchar",
        ("unsigned", 2): "ushort",
        ("unsigned", 4): "uint",
        ("unsigned", 8): "size_t uintptr_t ulong ulonglong",
        ("bytes", 4): "half2 __half2 __nv_bfloat162 nv_bfloat162",
        ("bytes", 12): "dim3",
    }
    types = {name: ParameterType(*key) for key, names in spellings.items() for name in names.split()}
    for bits in (8, 16, 32, 64):
        types |= dict.fromkeys((f"int{bits}_t", f"int{bits}", f"i{bits}"), ParameterType("signed", bits // 8))
        types |= dict.fromkeys((f"uint{bits}_t", f"uint{bits}", f"u{bits}"), ParameterType("unsigned", bits // 8))
    elements = {1: "char uchar", 2: "short ushort", 4: "int uint float", 8: "long ulong longlong ulonglong double"}
    for size, names in elements.items():
        types |= {f"{name}{n}": ParameterType("bytes", n * size) for name in names.split() for n in (1, 2, 3, 4)}
    return types


_NAMED_TYPES = _named_types()
_INTEGER_WORDS = {"signed", "unsigned", "char", "short", "int", "long", "__int128"}
_KEYWORDS = {
    *_INTEGER_WORDS,
    "float",
    "double",
    "bool",
    "void",
    *(name for name in _NAMED_TYPES if name.endswith("_t")),
}
_IGNORED_WORDS = {"volatile", "restrict", "__restrict", "__restrict__", "__grid_constant__", "__global", "global"}
_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TOKEN = re.compile(r"[A-Za-z_][\w:]*|\[\s*\w*\s*\]|\S")


def parse(text: str) -> tuple[ParameterType, ...]:
    """Read a parameter list like `float*, const float *x, float, int`, or a whole declaration that has one."""
    if not isinstance(text, str):
        raise UsageError(f'a signature is text like "float*, const float*, int", not {type(text).__name__}')
    if len(text) > MAX_SIGNATURE_LENGTH:
        raise UsageError(f"a signature has at most {MAX_SIGNATURE_LENGTH} characters, not {len(text)}")
    text = _COMMENT.sub(" ", text).strip().removesuffix(";").rstrip()
    if text.endswith(")") and "(" in text and _is_declaration_head(text[: text.rindex("(")]):
        text = text[text.rindex("(") + 1 : -1]
    parameters = _split(_TOKEN.findall(text.lower()))
    if not parameters[-1]:
        parameters.pop()
    if parameters == [["void"]]:
        return ()
    return tuple(_parameter(tokens, position) for position, tokens in enumerate(parameters, 1))


def _is_declaration_head(text: str) -> bool:
    return "*" not in text and ("," not in text or "__launch_bounds__" in text)


def _split(tokens: list[str]) -> list[list[str]]:
    """Split at commas, dropping template arguments."""
    parameters: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        if token == "<" or depth:
            depth += (token == "<") - (token == ">")
        elif token == ",":
            parameters.append([])
        elif token not in _IGNORED_WORDS:
            parameters[-1].append(token.removeprefix("cuda::").removeprefix("std::"))
    if depth:
        raise UsageError("the signature has a < without its >")
    return parameters


def _parameter(tokens: list[str], position: int) -> ParameterType:
    levels = [index for index, token in enumerate(tokens) if _is_level(token)]
    base = tokens[: levels[0]] if levels else tokens
    words = [word for word in base if word != "const"]
    names = [token for token in tokens[len(base) :] if not _is_level(token) and token != "const"]
    well_formed = words and len(names) <= 1 and all(word.replace("::", "").isidentifier() for word in words + names)
    if well_formed and levels and not _KEYWORDS.intersection(names) and (len(words) <= 2 or _scalar(words)):
        # Only a const that stands directly inside the outermost level protects the buffer itself.
        stars = [index for index in levels if not tokens[index].startswith("[")]
        inner = stars if tokens[levels[-1]].startswith("[") else stars[:-1]
        return ParameterType("pointer", 8, "const" in tokens[inner[-1] if inner else 0 : levels[-1]])
    if well_formed and not levels and (scalar := _scalar(words)):
        return scalar
    raise UsageError(
        f"parameter {position} of the signature, {' '.join(tokens)!r}, is not a type that hcq knows; write "
        "pointers and numbers as in C with commas between them, spell out typedefs and enums, and write `struct Name` "
        "for a struct"
    )


def _is_level(token: str) -> bool:
    """Whether the token adds a level of indirection."""
    return token in ("*", "&") or (token.startswith("[") and token.endswith("]"))


def _scalar(words: list[str]) -> ParameterType | None:
    """The type that `words` spell, where one more word may name the parameter."""
    if words[0] in ("struct", "class", "union"):
        return ParameterType("bytes", 0) if len(words) <= 3 else None
    integer = [word for word in words if word in _INTEGER_WORDS]
    name = words[len(integer) or 1 :]
    # `float int` is a lost comma, while `int i32` and `int half` are parameters with names.
    if len(name) > 1 or _KEYWORDS.intersection(name):
        return None
    if not integer:
        return _NAMED_TYPES.get(words[0])
    sizes = {"char": 1, "short": 2, "": 4, "long": 8, "long long": 8, "__int128": 16}
    size = sizes.get(" ".join(word for word in integer if word not in ("signed", "unsigned", "int")))
    if size is None or integer.count("int") > 1 or integer.count("signed") + integer.count("unsigned") > 1:
        return None
    return ParameterType("unsigned" if "unsigned" in integer else "signed", size)
