"""Recovers a kernel's C++ name and the text of its parameters' types from its mangled name."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ricci.errors import RicciError

# The demangler refuses longer names, to protect its stack.
_MAX_NAME_LENGTH = 1024
_MAX_TEXT_LENGTH = 1 << 16
_BACK_REFERENCE = re.compile(r"S([0-9A-Z]{1,2})_")
_REFERENCES_PER_STAGE = 8
_UNIT = re.compile(r"__nv_static_(\d{1,4})_")
_PRIVATE_NAMESPACE = re.compile(r"\(anonymous namespace\)::|\b_INTERNAL\w+::")


class Demangled(NamedTuple):
    name: str  # such as "ns::norm<float, 256>"
    parameters: list[str]


def _cpp_runtime() -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        return ctypes.CDLL("libstdc++.so.6")
    # NumPy links to a C++ runtime, whatever its name and folder, and a library's handle finds what it links to.
    with contextlib.suppress(ImportError, OSError):
        library = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
        return library if hasattr(library, "__cxa_demangle") else None
    return None


@functools.cache
def _demangler() -> Callable[[bytes], str | None] | None:
    """GCC's demangler on Linux, where its C++ runtime is at hand, and LLVM's elsewhere."""
    if sys.platform != "linux":
        return llvm_demangled
    if (runtime := _cpp_runtime()) is None:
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


def llvm_demangled(symbol: bytes) -> str | None:
    """In GCC's spelling, which stored types have: with a space between closing brackets."""
    try:
        text = importlib.import_module("pycxxfilt").itanium_demangle(symbol.decode())
    except ValueError:
        return None
    return text and re.sub(r">(?=>)", "> ", text)


def can_demangle() -> bool:
    return _demangler() is not None


def require_demangler(symbol: str) -> None:
    """Raises if a mangled symbol cannot be demangled here, for callers that need its types to check arguments."""
    if symbol.startswith("_Z") and not can_demangle():
        raise RicciError(
            f"Ricci reads the types in the C++ name {symbol[:80]} with libstdc++.so.6, which cannot be loaded. "
            "Install it (the package libstdc++6 or libstdc++), or add its folder to LD_LIBRARY_PATH."
        )


def _split(text: str, separator: str) -> list[str]:
    """Splits at each separator that is outside all brackets."""
    parts, depth, start = [], 0, 0
    for index, letter in enumerate(text):
        if letter == separator and depth == 0:
            parts.append(text[start:index].strip())
            start = index + 1
        depth += (letter in "(<[{") - (letter in ")>]}")
    return [*parts, text[start:].strip()]


def _without_unit(symbol: str) -> str:
    """In relocatable code, nvcc starts the name of a static function or variable with that of its file."""
    match = _UNIT.match(symbol)
    return symbol[match.end() + int(match[1]) + 1 :] if match else symbol


def spelled_out(symbol: str) -> str | None:
    symbol = _without_unit(symbol)
    if not symbol.startswith("_Z") or not symbol.isascii() or len(symbol) > _MAX_NAME_LENGTH:
        return None
    demangler = _demangler()
    text = None
    for stage in _stages(symbol) if demangler else ():
        text = demangler and demangler(stage.encode())
        if not text or len(text) > _MAX_TEXT_LENGTH:
            return None
    return text and _PRIVATE_NAMESPACE.sub("", text)


def _stages(symbol: str) -> Iterator[str]:
    """Versions of the symbol that keep more and more of its back references, with the rest made trivial.

    Each reference can double the demangled text, and the demangler cannot be interrupted. Demangling these in turn
    finds a huge name before it has taken much time.
    """
    for reference in list(_BACK_REFERENCE.finditer(symbol))[_REFERENCES_PER_STAGE::_REFERENCES_PER_STAGE]:
        rest = _BACK_REFERENCE.sub(lambda match: f"S{'0' * len(match[1])}_", symbol[reference.start() :])
        yield symbol[: reference.start()] + rest
    yield symbol


def without_signatures(name: str) -> str:
    """Shortens a function that is a template's argument, from `&(int ns::f<int>(int))` to `&ns::f<int>`."""
    head, found, rest = name.partition("&(")
    if not found:
        return name
    function = _split(rest, ")")[0]
    bare = _split("(".join(_split(function, "(")[:-1]) or function, " ")[-1]
    return f"{head}&{without_signatures(bare)}{without_signatures(rest[len(function) + 1 :])}"


def readable(symbol: str) -> str:
    """The C++ name of a function or a variable; a symbol that is not mangled stays as it is."""
    function = demangle(symbol)
    return function.name if function else spelled_out(symbol) or _without_unit(symbol)


def demangle(symbol: str) -> Demangled | None:
    text = spelled_out(symbol)
    if not text or not text.endswith(")"):
        return None
    *head, tail = _split(text, "(")
    listed = [each for each in _split(tail[:-1], ",") if each]
    return Demangled("(".join(head).removeprefix("void "), listed)
