"""Reads the DWARF that NVIDIA's compilers write into PTX, as `.b8` and `.b32` lines, when given `-G`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

_DATA = re.compile(r"^[ \t]*\.b(8|16|32|64)[ \t]+([^\n/]+)", re.MULTILINE)

# DW_FORM_*. PTX has 64-bit addresses and 32-bit offsets.
_FIXED_BYTES = {0x01: 8, 0x05: 2, 0x06: 4, 0x07: 8, 0x0B: 1, 0x0C: 1, 0x0E: 4, 0x10: 4, 0x17: 4, 0x19: 0}
_REFERENCE_BYTES = {0x11: 1, 0x12: 2, 0x13: 4, 0x14: 8}
_BLOCK_LENGTH_BYTES = {0x03: 2, 0x04: 4, 0x0A: 1}
_STRING, _BLOCKS, _VARIABLE_LENGTH = 0x08, (0x09, 0x18), (0x0D, 0x0F)
_PLUS_CONSTANT = b"\x23"  # DW_OP_plus_uconst


class Unreadable(Exception):
    """The message says why."""


class Tag(IntEnum):
    ARRAY = 0x01
    CLASS = 0x02
    PARAMETER = 0x05
    MEMBER = 0x0D
    POINTER = 0x0F
    REFERENCE = 0x10
    STRUCTURE = 0x13
    TYPEDEF = 0x16
    UNION = 0x17
    INHERITANCE = 0x1C
    CONST = 0x26
    SUBPROGRAM = 0x2E
    VOLATILE = 0x35
    RESTRICT = 0x37
    RVALUE_REFERENCE = 0x42


class Attribute(IntEnum):
    NAME = 0x03
    BYTE_SIZE = 0x0B
    BIT_OFFSET = 0x0C
    BIT_SIZE = 0x0D
    LOW_PC = 0x11
    UPPER_BOUND = 0x2F
    ABSTRACT_ORIGIN = 0x31
    COUNT = 0x37
    MEMBER_LOCATION = 0x38
    SPECIFICATION = 0x47
    TYPE = 0x49
    LINKAGE_NAME = 0x6E
    MIPS_LINKAGE_NAME = 0x2007


class Die:
    """A debugging information entry. An attribute that refers to another entry holds that entry."""

    __slots__ = ("attributes", "children", "parent", "tag")

    def __init__(self, tag: int, parent: Die | None) -> None:
        self.tag, self.parent = tag, parent
        self.attributes: dict[int, Any] = {}
        self.children: list[Die] = []

    def get(self, attribute: Attribute) -> Any:
        """The attribute's value on this entry, or else on the declaration that this entry completes, or None."""
        if attribute in self.attributes:
            return self.attributes[attribute]
        origin = self.attributes.get(Attribute.ABSTRACT_ORIGIN) or self.attributes.get(Attribute.SPECIFICATION)
        return origin.get(attribute) if origin else None


class _Section:
    def __init__(self, ptx: str, name: str) -> None:
        self.data, self.at = bytearray(), 0
        body = re.search(rf"^\s*\.section\s+\.{name}\s*\{{([^}}]*)", ptx, re.MULTILINE)
        for bits, values in _DATA.findall(body[1] if body else ""):
            size = int(bits) // 8
            for value in values.split(","):
                number = int(value) if value.strip().lstrip("-").isdigit() else 0  # a label's address is not needed
                self.data += (number % 256**size).to_bytes(size, "little")

    def take(self, size: int) -> bytearray:
        self.at += size
        if self.at > len(self.data):
            raise Unreadable("it is cut short")
        return self.data[self.at - size : self.at]

    def fixed(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def leb128(self) -> int:
        value = shift = 0
        while (byte := self.fixed(1)) & 0x80:
            value, shift = value | (byte & 0x7F) << shift, shift + 7
        return value | byte << shift

    def value(self, form: int) -> int | str | bytearray:
        if form in _FIXED_BYTES:
            return self.fixed(_FIXED_BYTES[form])
        if form == _STRING:
            return self.take(self.data.index(0, self.at) + 1 - self.at)[:-1].decode("utf-8", "replace")
        if form in _VARIABLE_LENGTH:
            return self.leb128()
        if form in _BLOCK_LENGTH_BYTES:
            return self.take(self.fixed(_BLOCK_LENGTH_BYTES[form]))
        if form in _BLOCKS:
            return self.take(self.leb128())
        raise Unreadable(f"it has the unknown form {form:#x}")


def offset_of(member: Die) -> int | None:
    """None for a static member, and for one whose place is known only at run time."""
    location = member.get(Attribute.MEMBER_LOCATION)
    if not isinstance(location, bytearray):
        return location if isinstance(location, int) else None
    if location[:1] != _PLUS_CONSTANT:
        return None
    return sum((byte & 0x7F) << 7 * at for at, byte in enumerate(location[1:]))


def read(ptx: str) -> list[Die]:
    """Every entry of the one compilation unit."""
    try:
        return _entries(ptx)
    except (KeyError, ValueError):
        raise Unreadable("it is inconsistent") from None


def _entries(ptx: str) -> list[Die]:
    info = _Section(ptx, "debug_info")
    if not info.data:
        return []
    end, version = info.fixed(4) + 4, info.fixed(2)
    if version > 4:
        raise Unreadable(f"it is DWARF {version}")
    info.take(5)  # the offset of the abbreviations, and the size of an address
    abbreviations = dict(_abbreviations(_Section(ptx, "debug_abbrev")))
    entries: dict[int, Die] = {}
    references = []
    parent: Die | None = None
    while (offset := info.at) < end:
        if not (code := info.leb128()):
            parent = parent and parent.parent
            continue
        tag, has_children, fields = abbreviations[code]
        entry = entries[offset] = Die(tag, parent)
        for attribute, form in fields:
            if form in _REFERENCE_BYTES:
                references.append((entry, attribute, info.fixed(_REFERENCE_BYTES[form])))
            else:
                entry.attributes[attribute] = info.value(form)
        if parent:
            parent.children.append(entry)
        if has_children:
            parent = entry
    for entry, attribute, offset in references:
        entry.attributes[attribute] = entries[offset]
    return list(entries.values())


def _abbreviations(section: _Section) -> Iterator[tuple[int, tuple[int, bool, list[tuple[int, int]]]]]:
    while code := section.leb128():
        tag, has_children = section.leb128(), bool(section.fixed(1))
        yield code, (tag, has_children, list(iter(lambda: (section.leb128(), section.leb128()), (0, 0))))
