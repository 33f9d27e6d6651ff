"""Learns the types of kernels' parameters from the debug information of a second compilation.

A mangled name has no struct's size, and an `extern "C"` name has no types at all. DWARF has both, whatever macros,
typedefs and templates produced them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ricci.ptx import demangling
from ricci.ptx.image import Entry
from ricci.runtime import cpp_types
from ricci.runtime.compiler import dwarf
from ricci.runtime.compiler.dwarf import Attribute, Die, Tag
from ricci.runtime.cpp_types import CppType, TypedEntry

_PROBE = "ricci_types_of_"
_POINTERS = (Tag.POINTER, Tag.REFERENCE, Tag.RVALUE_REFERENCE)
# A pointer to rows, `float (*)[4]`, takes the arrays that `float*` takes.
_TRANSPARENT = (Tag.TYPEDEF, Tag.CONST, Tag.VOLATILE, Tag.RESTRICT, Tag.ARRAY)
_WITHOUT_NAMESPACE = {"Half": "c10::Half", "BFloat16": "c10::BFloat16"}  # NVRTC 13 records no namespaces


def are_needed(entry: Entry) -> bool:
    return None in _from_name(entry)


def probe(symbol: str) -> str:
    """Source that makes the compiler describe a kernel, which NVRTC 12.4 does not if it all comes from one macro."""
    return f'\n\nextern "C" __global__ void {_PROBE}{symbol}(decltype(&{demangling.readable(symbol)})) {{\n}}'


def read(ptx: str, entries: Mapping[str, Entry]) -> dict[str, list[CppType]]:
    """The types of the parameters, for each of the entries that this PTX from -G describes in full."""
    types = {}
    for die in dwarf.read(ptx):
        if die.tag == Tag.SUBPROGRAM and Attribute.LOW_PC in die.attributes:  # a definition
            name = die.get(Attribute.MIPS_LINKAGE_NAME) or die.get(Attribute.LINKAGE_NAME) or die.get(Attribute.NAME)
            symbol, parameters = str(name).removeprefix(_PROBE), _parameters(die)
            if symbol != name and parameters:
                pointer, _ = _underlying(parameters[0])
                parameters = _parameters(pointer and _underlying(pointer.get(Attribute.TYPE))[0])
            if symbol in entries and len(parameters) == len(entries[symbol].parameters):
                types[symbol] = list(map(_type, parameters))
    return types


def _parameters(function: Die | None) -> list[Die | None]:
    return [each.get(Attribute.TYPE) for each in function.children if each.tag == Tag.PARAMETER] if function else []


def attach(entry: Entry, learned: Sequence[CppType], failure: str) -> TypedEntry:
    """`failure` is the reason to give if `learned` does not cover the parameters."""
    if len(learned) != len(entry.parameters):
        return TypedEntry(**vars(entry), failure=failure)
    types = tuple(named or each for named, each in zip(_from_name(entry), learned, strict=True))
    return TypedEntry(**vars(entry), types=types)


def _from_name(entry: Entry) -> list[CppType | None]:
    """The types that the mangled name tells in full."""
    demangled = demangling.demangle(entry.name)
    if demangled is None or len(demangled.parameters) != len(entry.parameters):
        return [None] * len(entry.parameters)
    return [
        None if cpp_types.needs_compiler(spelling, parameter.is_array) else CppType(spelling)
        for spelling, parameter in zip(demangled.parameters, entry.parameters, strict=True)
    ]


def _type(declared: Die | None) -> CppType:
    die, _ = _underlying(declared)
    if die is None or die.tag not in _POINTERS:
        return CppType(_name(die))
    pointee, const = _underlying(die.get(Attribute.TYPE))
    is_struct = pointee is not None and pointee.tag in (Tag.STRUCTURE, Tag.CLASS, Tag.UNION)
    # The compiler leaves out the size of a struct that the code never looks into.
    size = pointee.get(Attribute.BYTE_SIZE) or 0 if pointee and is_struct else 0
    return CppType(f"{_name(pointee)}{' const' if const else ''}*", size)


def _underlying(die: Die | None) -> tuple[Die | None, bool]:
    """The type behind typedefs and qualifiers, and whether it is const."""
    const = False
    while die is not None and die.tag in _TRANSPARENT:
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
    name = _WITHOUT_NAMESPACE.get(name, name)
    size, expected = die.get(Attribute.BYTE_SIZE), cpp_types.builtin_bytes(name)
    return "unnamed" if size and expected and size != expected else name  # the user's own `float3`, say
