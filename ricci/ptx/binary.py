"""Reads cubins and fatbins.

The driver is given no length with an image, so every extent in one is checked here first.
"""

from __future__ import annotations

import dataclasses
import math
import mmap
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ricci._base.encoding import decode
from ricci._base.lazy import imported
from ricci.errors import PtxError
from ricci.ptx import limits, parser, text, variables
from ricci.ptx.image import Dims, Entry, Image, Parameter

ELF_MAGIC = b"\x7fELF"
FATBIN_MAGIC = b"\x50\xed\x55\xba"

_MACHINE_CUDA = 190
_SYMBOL_TABLE, _RELOCATIONS, _NO_BITS, _SHORT_RELOCATIONS = 2, 4, 8, 9
_WITHOUT_CONTENTS = (0, _NO_BITS, 0x70000007, 0x70000009, 0x7000000A, 0x70000015)  # global, local, shared
_SYMBOL_IS_KERNEL, _GLOBAL_BINDING = 0x10, 1
_VARIABLE_SECTIONS = {".nv.global": False, ".nv.global.init": False, ".nv.constant3": True}  # whether it is constant
_MAX_THREADS, _REQUIRED_BLOCK, _PARAMETER, _LARGE_PARAMETER = 0x05, 0x10, 0x17, 0x45
_BLOCKS_ARE_CLUSTERS = 0x5B
_MEMBER_PTX, _MEMBER_CUBIN = 1, 2
_MAX_REREADINGS = 8
_LZ4, _ZSTANDARD = 0x2000, 0x8000
_COMPRESSED = 0x1000 | _LZ4 | 0x4000 | _ZSTANDARD  # the other two schemes are NVIDIA's own


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int


def _damaged(what: str) -> PtxError:
    return PtxError(
        f"The binary is cut short or damaged: {what}. Build or copy it again, in binary mode.",
        200,
        "CUDA_ERROR_INVALID_IMAGE",
    )


def _require_inside(data: bytes, offset: int, size: int, what: str) -> None:
    if offset + size > len(data):
        raise _damaged(f"{what} ends at byte {offset + size:,} of {len(data):,}")


def _part(data: bytes, offset: int, size: int, what: str) -> bytes:
    _require_inside(data, offset, size, what)
    return data[offset : offset + size]


def _unpack(layout: str, data: bytes, offset: int, what: str) -> tuple[Any, ...]:
    return struct.unpack(layout, _part(data, offset, struct.calcsize(layout), what))


class _Reader:
    """Limits the total bytes read. Sections and names may overlap, so a small file could ask for any number."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._bytes_left = _MAX_REREADINGS * len(data)

    def contents(self, section: _Section) -> bytes:
        if section.type in _WITHOUT_CONTENTS:
            return b""
        return self._counted(_part(self._data, section.offset, section.size, "a section"))

    def name(self, table: bytes, offset: int) -> str:
        end = table.find(b"\0", offset)
        if end < 0:
            raise _damaged("a name lies outside its string table")
        return self._counted(table[offset:end]).decode("ascii", "replace")

    def _counted(self, part: bytes) -> bytes:
        self._bytes_left -= len(part)
        if self._bytes_left < 0:
            raise _damaged("its sections or names overlap many times over")
        return part


class _Elf(NamedTuple):
    reader: _Reader
    sections: list[_Section]
    contents: list[bytes]
    names: list[str]
    architecture: int


def _read_elf(data: bytes) -> _Elf:
    header = _unpack("<4xB3xB9xH12xQQI2xHHHHH", data, 0, "the ELF header")
    bits, abi, machine, segments_at, sections_at, flags, segment_size, segment_count = header[:8]
    section_size, section_count, names_index = header[8:]
    if bits != 2 or machine != _MACHINE_CUDA:
        raise PtxError(
            "This ELF file holds host code, not GPU code. Build a cubin, with nvcc -cubin.",
            200,
            "CUDA_ERROR_INVALID_IMAGE",
        )
    if section_size != 64 or (segment_count and segment_size != 56):
        raise _damaged("its tables have the wrong row size")
    for index in range(segment_count):
        offset, size = _unpack("<8xQ16xQ16x", data, segments_at + 56 * index, "the segment table")
        _require_inside(data, offset, size, "a segment")

    def section(index: int) -> _Section:
        return _Section(*_unpack("<IIQQQQII16x", data, sections_at + 64 * index, "the section table"))

    # Counts too large for the header are kept in section 0.
    sections = [section(index) for index in range(section_count or section(0).size)]
    names_index = section(0).link if names_index == 0xFFFF else names_index
    reader = _Reader(data)
    contents = [reader.contents(each) for each in sections]
    if names_index >= len(sections) or any(
        each.link >= len(sections) for each in sections if each.type == _SYMBOL_TABLE
    ):
        raise _damaged("a section refers to one that is not there")
    names = [reader.name(contents[names_index], each.name) for each in sections]
    return _Elf(reader, sections, contents, names, (flags >> 8 if abi >= 8 else flags) & 0xFF)


def read_cubin(data: bytes) -> Image:
    reader, sections, contents, names, architecture = _read_elf(data)
    named = dict(zip(names, contents, strict=True))
    kernels = dict.fromkeys(_kernels(reader, sections, contents))
    entries = {name: _entry(name, named.get(f".nv.info.{name}", b"")) for name in kernels}
    return Image("cubin", data, entries, cubin_targets=(f"sm_{architecture}",))


def variables_in(image: Image) -> list[variables.Variable] | None:
    """The variables of a cubin or a fatbin. None if no member can be read."""
    members = open_fatbin(image.data)[1] if image.format == "fatbin" else [image]
    found = {each.name: each for member in members for each in _variables(member)}
    return list(found.values()) if members else None


def _variables(member: Image) -> Iterator[variables.Variable]:
    if member.format == "PTX":
        yield from variables.declared(text.without_comments(member.data.decode("ascii")))
        return
    reader, sections, contents, names, _ = _read_elf(member.data)
    for section, body in zip(sections, contents, strict=True):
        for offset in range(0, len(body) if section.type == _SYMBOL_TABLE else 0, 24):
            name_at, home, size = _unpack("<I2xH8xQ", body, offset, "the symbol table")
            if size and home < len(names) and names[home] in _VARIABLE_SECTIONS:
                name = reader.name(contents[section.link], name_at)
                if not variables.COMPILERS_OWN.match(name):
                    yield variables.Variable(name, _VARIABLE_SECTIONS[names[home]], size)


def public_definitions(cubin: Image) -> Iterator[str]:
    """The functions and variables that a cubin defines for other modules, the weak ones aside."""
    reader, sections, contents, _, _ = _read_elf(cubin.data)
    for section, body in zip(sections, contents, strict=True):
        for offset in range(0, len(body) if section.type == _SYMBOL_TABLE else 0, 24):
            name_at, info, home, size = _unpack("<IBxH8xQ", body, offset, "the symbol table")
            if info >> 4 == _GLOBAL_BINDING and 0 < home < len(sections) and size:
                yield reader.name(contents[section.link], name_at)


def _kernels(reader: _Reader, sections: list[_Section], contents: list[bytes]) -> Iterator[str]:
    # Up to CUDA 12.2, a relocation section's link to the symbol table is wrong, so that link is not followed.
    symbol_count = max((each.size // 24 for each in sections if each.type == _SYMBOL_TABLE), default=0)
    for section, body in zip(sections, contents, strict=True):
        if section.type == _SYMBOL_TABLE:
            for offset in range(0, len(body), 24):
                name_at, other, home = _unpack("<IxBH16x", body, offset, "the symbol table")
                name = reader.name(contents[section.link], name_at)
                if len(sections) <= home < 0xFF00:
                    raise _damaged("a symbol lies in a section that is not there")
                if other & _SYMBOL_IS_KERNEL and home:
                    yield name
        elif section.type in (_RELOCATIONS, _SHORT_RELOCATIONS):
            for offset in range(0, len(body), 24 if section.type == _RELOCATIONS else 16):
                (symbol,) = _unpack("<12xI", body, offset, "a relocation")
                if symbol >= symbol_count or section.info >= len(sections):
                    raise _damaged("a relocation refers to something that is not there")


def _entry(name: str, info: bytes) -> Entry:
    sizes: dict[int, int] = {}
    threads: dict[int, Dims] = {}
    counts_clusters = False
    offset = 0
    while offset < len(info):
        form, attribute, length = _unpack("<BBH", info, offset, "a kernel attribute")
        value = _part(info, offset + 4, length if form == 4 else 0, "a kernel attribute")
        offset += 4 + len(value)
        if attribute in (_PARAMETER, _LARGE_PARAMETER):
            position, packed = _unpack("<4xH2xI", value, 0, "a parameter")
            sizes[position] = packed >> 18 if attribute == _PARAMETER else packed & 0xFFFF
        elif attribute in (_MAX_THREADS, _REQUIRED_BLOCK):
            threads[attribute] = _unpack("<III", value, 0, "a block size")
        elif attribute == _BLOCKS_ARE_CLUSTERS:
            counts_clusters = True
    if sorted(sizes) != list(range(len(sizes))):
        raise _damaged(f"the parameters of {name} have gaps")
    parameters = tuple(Parameter(sizes[position]) for position in range(len(sizes)))
    limit = math.prod(threads[_MAX_THREADS]) if _MAX_THREADS in threads else None
    return Entry(name, parameters, threads.get(_REQUIRED_BLOCK), limit, counts_clusters)


def read_fatbin(data: bytes) -> Image:
    return open_fatbin(data)[0]


def open_fatbin(data: bytes) -> tuple[Image, list[Image]]:
    """The whole, and the members that can be read, uncompressed."""
    header_size, size = _unpack("<6xHQ", data, 0, "the fatbin header")
    members = _part(data, header_size, size, "the fatbin")
    targets: dict[int, list[str]] = {_MEMBER_PTX: [], _MEMBER_CUBIN: []}
    readable: list[Image] = []
    version = None
    offset = unpacked_bytes = 0
    while offset < len(members):
        fields = _unpack("<H2xIQI4xHHI8xQ", members, offset, "a fatbin member")
        kind, header_size, size, packed_size, minor, major, architecture, flags = fields
        if header_size < 48 or packed_size > size:
            raise _damaged("a fatbin member has impossible sizes")
        body = _part(members, offset + header_size, size, "a fatbin member")
        if kind in (_MEMBER_PTX, _MEMBER_CUBIN) and flags & (_LZ4 | _ZSTANDARD):
            (full_size,) = _unpack("<56xQ", members[offset : offset + header_size], 0, "a fatbin member's header")
            unpacked_bytes += full_size
            if unpacked_bytes > limits.MAX_SOURCE_BYTES:
                raise _damaged(f"its members would take over {limits.MAX_SOURCE_BYTES:,} bytes uncompressed")
            body, flags = _uncompressed(body[:packed_size], flags, full_size), 0
        offset += header_size + size
        targets.setdefault(kind, []).append(f"sm_{architecture}")
        if kind == _MEMBER_PTX:
            version = (major, minor)
        if kind in (_MEMBER_PTX, _MEMBER_CUBIN) and not flags & _COMPRESSED:
            readable.append(parser.parse(decode(body)) if kind == _MEMBER_PTX else read_cubin(body))
    if not members:
        raise _damaged("the fatbin is empty")
    whole = Image(
        "fatbin",
        data,
        _common_entries(readable),
        tuple(targets[_MEMBER_PTX]),
        tuple(targets[_MEMBER_CUBIN]),
        version,
    )
    return whole, readable


def _uncompressed(packed: bytes, flags: int, size: int) -> bytes:
    cramjam = imported("cramjam")
    body = mmap.mmap(-1, size + 1)  # its pages cost nothing until they are written, should the size be wrong
    try:
        if flags & _LZ4:
            length = cramjam.lz4.decompress_block_into(packed, body, output_len=size)
        else:
            length = cramjam.zstd.decompress_into(packed, body)
    except cramjam.DecompressionError:
        raise _damaged("a compressed member cannot be unpacked") from None
    if length != size:
        raise _damaged(f"a compressed member has {length:,} bytes, not {size:,}")
    return body[:size]


def _common_entries(members: list[Image]) -> dict[str, Entry] | None:
    """The members' kernels, with types from PTX and only the block limits that all members share."""
    if not members:
        return None
    entries: dict[str, Entry] = {}
    for member in sorted(members, key=lambda image: image.format != "PTX"):
        for name, entry in (member.entries or {}).items():
            first = entries.setdefault(name, entry)
            if [each.size for each in first.parameters] != [each.size for each in entry.parameters]:
                raise PtxError(
                    f"The fatbin's versions of {name} take different parameters. Load one cubin instead.",
                    200,
                    "CUDA_ERROR_INVALID_IMAGE",
                )
            if (first.required_block, first.max_threads) != (entry.required_block, entry.max_threads):
                entries[name] = dataclasses.replace(first, required_block=None, max_threads=None)
            if entry.grid_counts_clusters:
                entries[name] = dataclasses.replace(entries[name], grid_counts_clusters=True)
    return entries
