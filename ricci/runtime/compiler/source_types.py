"""Learns the types of kernels' parameters from the debug information of a second compilation.

A mangled name has no struct's size or fields, and an `extern "C"` name has no types at all. DWARF has them all,
whatever macros, typedefs and templates produced them.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping

from ricci.ptx import demangling
from ricci.ptx.image import Entry
from ricci.runtime import cpp_types
from ricci.runtime.compiler import dwarf
from ricci.runtime.compiler.declarations import Declared
from ricci.runtime.compiler.dwarf import Attribute, Die, Tag
from ricci.runtime.cpp_types import CppField, CppType
from ricci.runtime.typed_entries import Described, TypedEntry

_PROBE = "ricci_types_of_"
_POINTERS = (Tag.POINTER, Tag.REFERENCE, Tag.RVALUE_REFERENCE)
_STRUCTS = (Tag.STRUCTURE, Tag.CLASS, Tag.UNION)
_QUALIFIERS = (Tag.TYPEDEF, Tag.CONST, Tag.VOLATILE, Tag.RESTRICT)
# CUDA 13 records no namespaces.
_WITHOUT_NAMESPACE = {name: f"c10::{name}" for name in ("Half", "BFloat16", "Float8_e4m3fn", "Float8_e5m2")}
_ARRAY = "[]"  # the spelling of an array, which no struct can have
_STD_ARRAY = ("_M_elems", "__elems_")  # its one field, in libstdc++ and libcu++
_BASE = "__b_"  # starts the name of the member that stands for a base class


def are_needed(entry: Entry) -> bool:
    named = zip(_from_name(entry), entry.parameters, strict=True)
    return any(type is None or (each.is_array and cpp_types.to_param(type) is None) for type, each in named)


def probe(symbol: str) -> str:
    """Source that makes the compiler describe a kernel, which NVRTC 12.4 does not if it all comes from one macro."""
    return f'\n\nextern "C" __global__ void {_PROBE}{symbol}(decltype(&{demangling.readable(symbol)})) {{\n}}'


def read(ptx: str, entries: Mapping[str, Entry]) -> dict[str, Described]:
    """The parameters of each of the entries that this PTX from -G describes in full."""
    found, known = {}, dict[Die, CppType]()
    for die in dwarf.read(ptx):
        if die.tag == Tag.SUBPROGRAM and Attribute.LOW_PC in die.attributes:  # a definition
            name = die.get(Attribute.MIPS_LINKAGE_NAME) or die.get(Attribute.LINKAGE_NAME) or die.get(Attribute.NAME)
            symbol, parameters = str(name).removeprefix(_PROBE), _parameters(die)
            if symbol != name and parameters:
                pointer, _ = _underlying(parameters[0].get(Attribute.TYPE))
                parameters = _parameters(pointer and _underlying(pointer.get(Attribute.TYPE))[0])
            if symbol in entries and len(parameters) == len(entries[symbol].parameters):
                types = tuple(_type(each.get(Attribute.TYPE), known) for each in parameters)
                found[symbol] = Described(types, tuple(each.get(Attribute.NAME) or "" for each in parameters))
    return found


def _parameters(function: Die | None) -> list[Die]:
    return [each for each in function.children if each.tag == Tag.PARAMETER] if function else []


def attach(entry: Entry, learned: Described | None, declared: Declared | None, failure: str) -> TypedEntry:
    """`failure` is the reason to give if the types are needed, and were not learned."""
    names = tuple(declared.names if declared else learned.names if learned else ())
    named = _from_name(entry)
    if learned is None:
        types = tuple(filter(None, named))
        is_known = len(types) == len(named)
        return TypedEntry(
            **vars(entry), types=types if is_known else (), names=names, failure="" if is_known else failure
        )
    types = tuple(
        each if own is None or each.fields is not None else own for own, each in zip(named, learned.types, strict=True)
    )
    return TypedEntry(**vars(entry), types=types, names=names)


def _from_name(entry: Entry) -> list[CppType | None]:
    """The types that the mangled name tells in full."""
    demangled = demangling.demangle(entry.name)
    if demangled is None or len(demangled.parameters) != len(entry.parameters):
        return [None] * len(entry.parameters)
    return [
        None if cpp_types.needs_compiler(spelling, parameter.is_array) else CppType(cpp_types.as_compiled(spelling))
        for spelling, parameter in zip(demangled.parameters, entry.parameters, strict=True)
    ]


def _type(declared: Die | None, known: dict[Die, CppType]) -> CppType:
    die, _ = _underlying(declared)
    if die is None:
        return CppType("void")
    if die not in known:
        known[die] = _pointer(die) if die.tag in _POINTERS else _value(die, known)
    return known[die]


def _pointer(die: Die, is_inner: bool = False) -> CppType:
    pointee, const = _underlying(die.get(Attribute.TYPE))
    while pointee is not None and pointee.tag == Tag.ARRAY:  # `float (*)[4]` takes the arrays that `float*` takes
        pointee, is_const = _underlying(pointee.get(Attribute.TYPE))
        const |= is_const
    # The compiler leaves out the size of a struct that the code never looks into.
    size = pointee.get(Attribute.BYTE_SIZE) or 0 if pointee and pointee.tag in _STRUCTS else 0
    # A pointer to pointers takes a list of arrays, whose type is checked too.
    name = _pointer(pointee, True).spelling if pointee and pointee.tag in _POINTERS and not is_inner else _name(pointee)
    return CppType(f"{name}{' const' if const else ''}*", size, 8)


def _value(die: Die, known: dict[Die, CppType]) -> CppType:
    if die.tag == Tag.ARRAY:
        type = _type(die.get(Attribute.TYPE), known)
        for axis in reversed(die.children):
            last = axis.get(Attribute.UPPER_BOUND)
            length = axis.get(Attribute.COUNT) or (0 if last is None else last + 1)
            type = CppType(_ARRAY, 0, type.size * length, (CppField("", type, 0),), length)
        return type
    type = CppType(_name(die), size=die.get(Attribute.BYTE_SIZE) or 0)
    if die.tag not in _STRUCTS or not type.size or cpp_types.to_param(type):
        return type
    # A member hides a base's member of the same name, which then goes by `Base::name`.
    fields: dict[str, CppField] = {}
    for base, field in sorted(_fields(die, known), key=lambda each: bool(each[0])):
        name = field.name
        while name in fields:
            name = f"{base}::{name}"
        fields[name] = field._replace(name=name)
    if len(fields) == 1 and (only := next(iter(fields.values()))).name in _STD_ARRAY and only.type.size == type.size:
        return only.type
    whole = type._replace(fields=tuple(sorted(fields.values(), key=lambda each: (each.offset, each.shift))))
    return whole if whole.holds_its_fields else type._replace(size=0)


def _fields(struct: Die, known: dict[Die, CppType]) -> Iterator[tuple[str, CppField]]:
    """Those that hold something, each with the base class or unnamed member that it is from."""
    for member in struct.children:
        if member.tag not in (Tag.MEMBER, Tag.INHERITANCE) or (offset := dwarf.offset_of(member)) is None:
            continue
        name, type = member.get(Attribute.NAME) or "", _type(member.get(Attribute.TYPE), known)
        if (not name or name.startswith(_BASE)) and type.fields is not None:
            yield from ((type.spelling, each._replace(offset=offset + each.offset)) for each in type.fields)
        elif bits := member.get(Attribute.BIT_SIZE):
            # DWARF counts from the most significant bit of the storage unit. In a packed struct, that can be negative.
            unit = member.get(Attribute.BYTE_SIZE) or type.size
            above = ctypes.c_int64(member.get(Attribute.BIT_OFFSET) or 0).value
            first = 8 * (offset + unit) - above - bits
            yield from [("", CppField(name, type, first // 8, bits, first % 8))] if name else ()
        elif type.fields != () and (type.length or type.spelling != _ARRAY):
            yield "", CppField(name.removeprefix(_BASE).lstrip("0123456789") or type.spelling, type, offset)


def _underlying(die: Die | None) -> tuple[Die | None, bool]:
    """The type behind typedefs and qualifiers, and whether it is const."""
    const = False
    while die is not None and die.tag in _QUALIFIERS:
        const |= die.tag == Tag.CONST
        die = die.get(Attribute.TYPE)
    return die, const


def _name(die: Die | None) -> str:
    if die is None or die.tag in _POINTERS:
        return "void*" if die else "void"
    name: str = die.get(Attribute.NAME) or "unnamed"
    if name.startswith("_Z"):  # as NVRTC 12 writes those of templates and in namespaces
        demangling.require_demangler(name)
        name = demangling.spelled_out(name) or name
    name = cpp_types.as_compiled(_WITHOUT_NAMESPACE.get(name, name))
    size, expected = die.get(Attribute.BYTE_SIZE), cpp_types.builtin_bytes(name)
    return "unnamed" if size and expected and size != expected else name  # the user's own `float3`, say
