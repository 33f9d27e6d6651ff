"""Recovers a kernel's C++ name and parameter types from its mangled name."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ricci import dtypes
from ricci.runtime import params
from ricci.runtime.params import Param

# The demangler refuses longer names, to protect its stack.
_LONGEST_NAME = 1024
_LONGEST_TEXT = 1 << 16
_BACK_REFERENCE = re.compile(r"S([0-9A-Z]{1,2})_")
_REFERENCES_PER_STAGE = 8

_ELEMENTS = {
    "bool": "bool",
    "signed char": "i8",
    "unsigned char": "u8",
    "short": "i16",
    "unsigned short": "u16",
    "int": "i32",
    "unsigned int": "u32",
    "long": "i64",
    "unsigned long": "u64",
    "long long": "i64",
    "unsigned long long": "u64",
    "float": "f32",
    "double": "f64",
    "__half": "f16",
    "c10::Half": "f16",
    "__nv_bfloat16": "bf16",
    "c10::BFloat16": "bf16",
    "__nv_fp8_e4m3": "f8e4m3",
    "__nv_fp8_e5m2": "f8e5m2",
    "__nv_fp8_e8m0": "f8e8m0",
}
_VECTOR = re.compile(r"u?(char|short|int|long|longlong|float|double)([1-4])|(__half|__nv_bfloat16)(2)")
_LANE_BYTES = {"char": 1, "short": 2, "int": 4, "float": 4, "long": 8, "longlong": 8, "double": 8}
_QUALIFIERS = re.compile(r"\b(?:const|volatile|restrict|__restrict)\b")


class Demangled(NamedTuple):
    name: str  # such as "ns::norm<float, 256>"
    parameters: list[str]


@functools.cache
def _demangler() -> Callable[[bytes], str | None] | None:
    """The C++ runtime's own demangler, which NumPy needs installed too."""
    import ctypes

    try:
        runtime = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
    # The process's own `free`, which is not the C library's where an allocator such as tcmalloc is preloaded.
    demangle, free = runtime["__cxa_demangle"], ctypes.CDLL(None).free
    demangle.restype = ctypes.c_void_p

    def call(symbol: bytes) -> str | None:
        result = demangle(symbol, None, None, ctypes.byref(ctypes.c_int()))
        if not result:
            return None
        text = ctypes.string_at(result).decode("ascii", "replace")
        free(ctypes.c_void_p(result))
        return text

    return call


def _split(text: str, separator: str) -> list[str]:
    """Splits at each separator that is outside all brackets."""
    parts, depth, start = [], 0, 0
    for index, letter in enumerate(text):
        if letter == separator and depth == 0:
            parts.append(text[start:index].strip())
            start = index + 1
        depth += (letter in "(<[{") - (letter in ")>]}")
    return [*parts, text[start:].strip()]


def spelled_out(symbol: str) -> str | None:
    if not symbol.startswith("_Z") or not symbol.isascii() or len(symbol) > _LONGEST_NAME:
        return None
    demangler = _demangler()
    text = None
    for stage in _stages(symbol) if demangler else ():
        text = demangler and demangler(stage.encode())
        if not text or len(text) > _LONGEST_TEXT:
            return None
    return text and text.replace("(anonymous namespace)::", "")


def _stages(symbol: str) -> Iterator[str]:
    """The symbol with more and more of its back references, the rest pointing at something short.

    Each can double the text, and the demangler cannot be stopped, so its output is watched as it grows.
    """
    for reference in list(_BACK_REFERENCE.finditer(symbol))[_REFERENCES_PER_STAGE::_REFERENCES_PER_STAGE]:
        rest = _BACK_REFERENCE.sub(lambda match: f"S{'0' * len(match[1])}_", symbol[reference.start() :])
        yield symbol[: reference.start()] + rest
    yield symbol


def readable(symbol: str) -> str:
    """The C++ name of a function or a variable; a symbol that is not mangled stays as it is."""
    function = demangle(symbol)
    return function.name if function else spelled_out(symbol) or symbol


def demangle(symbol: str) -> Demangled | None:
    text = spelled_out(symbol)
    if not text or not text.endswith(")"):
        return None
    *head, tail = _split(text, "(")
    listed = [each for each in _split(tail[:-1], ",") if each]
    return Demangled("(".join(head).removeprefix("void "), listed)


def parameter_types(symbol: str) -> list[Param | None] | None:
    """None for a name that is not mangled; a None entry for a type that says nothing, such as a struct."""
    demangled = demangle(symbol)
    return None if demangled is None else [_param(each) for each in demangled.parameters]


def _param(spelling: str) -> Param | None:
    bare = " ".join(_QUALIFIERS.sub("", spelling).split())
    if not bare.endswith(("*", "&")):
        if bare == "CUtensorMap_st":
            return params.tensor_map()
        return params.scalar(dtypes.BY_SHORT[_ELEMENTS[bare]]) if bare in _ELEMENTS else None
    pointee = bare[:-1].strip()
    qualified = spelling[: spelling.rindex(bare[-1])]
    const = qualified.removesuffix(" volatile").endswith(" const")
    if pointee in _ELEMENTS:
        return params.pointer(dtypes.BY_SHORT[_ELEMENTS[pointee]], const)
    # Kernels move all kinds of data as float4 and the like, so those promise only an alignment.
    alignment = 8 if pointee.endswith("*") else 1
    if vector := _VECTOR.fullmatch(pointee):
        lanes = int(vector[2] or vector[4])
        alignment = min(_LANE_BYTES.get(vector[1], 2) * (1 if lanes == 3 else lanes), 16)
    return params.pointer(None, const, alignment)
