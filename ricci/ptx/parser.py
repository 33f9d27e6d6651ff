"""Reads a PTX module's header and the interface of each kernel."""

from __future__ import annotations

import functools
import math
import re

from ricci.errors import PtxError
from ricci.ptx import limits
from ricci.ptx.image import Dims, Entry, Image, Parameter
from ricci.ptx.text import error_at, normalize, without_comments

NAME = r"[A-Za-z_$%][\w$]*"
NUMBER = r"(?:0[xX][0-9a-fA-F]{1,16}|\d{1,19})U?"
# The directives that end without a semicolon and may stand between instructions, as a verbose pattern.
LINE_DIRECTIVE = rf"""\.loc\s+(?P<loc>\d+\s+\d+\s+\d+)
        (?:\s*,\s*function_name[^,;]*,\s*inlined_at\s+(?P<inlined>\d+\s+\d+\s+\d+))?
    | (?P<unused>\.loc_intermediate\s+\d+\s+\d+\s+\d+
        | \.file\s+\d{{1,9}}\s*""(?:\s*,\s*{NUMBER})*
        | (?:@@DWARF|\#\s*line\b|\#\s*\d)[^\n]*)"""
FUNCTION_ATTRIBUTE = r"(?:\.attribute\s*\((?:[^()]|\([^()]*\))*\)\s*)?"

_VERSION = re.compile(r"\s*\.version\s+(\d{1,3})\.(\d{1,3})\b")
_TARGET = re.compile(r"\.target\s+(?:\w+\s*,\s*)*?((?:sm|compute)_\w+)")
_ENTRY = re.compile(rf"\.entry\b\s*({NAME})?\s*(?:\(([^(){{}}]*)\))?([^{{;()]*(?:(?<=\"\");[^{{;()]*)*)([{{;])?")
_PARAMETER = re.compile(
    rf"\.param\b((?:\s*\.align\s+{NUMBER}\b|\s*\.[\w:]+\b)+)\s*({NAME})\s*((?:\[\s*{NUMBER}\s*\]\s*)*)"
)
_QUALIFIER = re.compile(rf"\.align\s+({NUMBER})|\.([\w:]+)")
_SCALAR = re.compile(r"(?:[bsuf]|bf)(8|16|32|64|128)(x2)?")
_THREADS = re.compile(rf"\.(reqntid|maxntid)\s+({NUMBER}(?:\s*,\s*{NUMBER}){{0,2}})")
OPAQUE_HANDLES = ("texref", "samplerref", "surfref")


def integer(literal: str) -> int:
    """The value of a PTX integer literal, in which a leading zero means octal."""
    digits = literal.strip().rstrip("U")
    if digits.isdigit():
        return int(digits, 8 if digits[0] == "0" and max(digits) < "8" else 10)
    return int(digits, 0)


def scalar_bytes(word: str) -> int:
    """The size of a type such as `f16x2`; 0 for any other word."""
    if width := _SCALAR.fullmatch(word):
        return int(width[1]) // 8 * (2 if width[2] else 1)
    return 8 if word in OPAQUE_HANDLES else 0


def parse(source: str) -> Image:
    """Reads PTX text. Kernel bodies are left to the driver, or to `ricci.ptx.bodies`."""
    if "\0" in source and ".version" not in source:
        raise PtxError("This is binary data, but not PTX, a cubin or a fatbin. Pass one of those.")
    text = normalize(source)
    code = without_comments(text)
    version = _VERSION.match(code)
    if not version:
        hint = "Pass PTX, a cubin or a fatbin."
        if "__global__" in code:
            hint = "It looks like CUDA C++: pass it to ricci.compile, or to nvcc -ptx first."
        raise PtxError(f"This is not PTX, which starts with a .version directive. {hint}")
    target = _TARGET.search(code)
    if not target:
        raise error_at(text, 0, "there is no .target directive. Add one after .version, such as .target sm_90.")
    if limits.is_nested_too_deep(code.encode("ascii")):
        raise PtxError(f"Braces and parentheses are nested more than {limits.MAX_NESTING} deep. Flatten them.")
    entries = {}
    for match in _ENTRY.finditer(code):
        if not match[1] or not match[4]:
            raise error_at(code, match.start(), "expected .entry NAME(PARAMETERS) and a body. Is the file cut short?")
        if match[4] == "{":
            entries[match[1]] = _entry(code, match)
    return Image(
        "PTX",
        text.encode("ascii"),
        entries,
        ptx_targets=(target[1],),
        version=(int(version[1]), int(version[2])),
    )


def _entry(code: str, match: re.Match[str]) -> Entry:
    parameters = []
    offset = match.start(2)
    for declaration in match[2].split(",") if match[2] and match[2].strip() else ():
        parameter = _parameter(declaration.strip())
        if parameter is None:
            start = offset + len(declaration) - len(declaration.lstrip())
            raise error_at(code, start, f"{match[1]} has a malformed parameter. Write it as .param .TYPE NAME.")
        parameters.append(parameter)
        offset += len(declaration) + 1
    threads = {directive: _dims(numbers) for directive, numbers in _THREADS.findall(match[3])}
    limit = math.prod(threads["maxntid"]) if "maxntid" in threads else None
    return Entry(match[1], tuple(parameters), threads.get("reqntid"), limit, ".blocksareclusters" in match[3])


def _dims(numbers: str) -> Dims:
    x, y, z, *_ = *map(integer, numbers.split(",")), 1, 1
    return x, y, z


def _parameter(declaration: str) -> Parameter | None:
    qualifiers, _, name = declaration.rpartition(" ")
    # Nearly all are written as one of a few types, a space and a name.
    if len(qualifiers) < 80 and name.isidentifier() and (known := _known_type(qualifiers)):
        return Parameter(known.size, known.type, name, False, known.is_pointer, known.pointee_alignment)
    return _any_parameter(declaration)


@functools.lru_cache(maxsize=256)
def _known_type(qualifiers: str) -> Parameter | None:
    return _any_parameter(f"{qualifiers} name")


def _any_parameter(declaration: str) -> Parameter | None:
    match = _PARAMETER.fullmatch(declaration)
    if not match:
        return None
    scalar, size, is_pointer, pointee_alignment = None, 0, False, 1
    for alignment, word in _QUALIFIER.findall(match[1]):
        if scalar_bytes(word):
            scalar, size = "b64" if word in OPAQUE_HANDLES else word, scalar_bytes(word)
        elif word == "ptr":
            is_pointer = True
        elif alignment and is_pointer:
            pointee_alignment = integer(alignment)
    if scalar is None:
        return None
    extents = [integer(extent) for extent in re.findall(NUMBER, match[3])]
    return Parameter(size * math.prod(extents), scalar, match[2], bool(extents), is_pointer, pointee_alignment)
