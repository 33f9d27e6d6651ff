"""What a parameter of a C++ type accepts. The types come from a mangled name or from the compiler."""

from __future__ import annotations

import ctypes
import re
import struct
from dataclasses import replace
from typing import NamedTuple

from ricci import dtypes
from ricci.ptx import demangling
from ricci.ptx.image import Parameter
from ricci.runtime import params
from ricci.runtime.params import Member, Param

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
    "c10::Float8_e4m3fn": "f8e4m3",
    "c10::Float8_e5m2": "f8e5m2",
}
_ALIASES = {
    **{"half": "__half", "at::Half": "__half", "nv_bfloat16": "__nv_bfloat16", "at::BFloat16": "__nv_bfloat16"},
    **{"unsigned": "unsigned int", "size_t": "unsigned long"},
    **{f"{dtypes.BY_SHORT[short].name}_t": name for name, short in _ELEMENTS.items() if short[0] in "iu"},
}
_LANES = {
    **{"char": "i8", "short": "i16", "int": "i32", "long": "i64", "longlong": "i64"},
    **{"uchar": "u8", "ushort": "u16", "uint": "u32", "ulong": "u64", "ulonglong": "u64"},
    **{"float": "f32", "double": "f64", "__half": "f16", "__nv_bfloat16": "bf16"},
}
_VECTOR = re.compile(rf"({'|'.join(_LANES)})([1-4])(?:_(16|32)a)?")
_COMPLEX = re.compile(r"(?:\w+::)*complex<(float|double)>")  # of libcu++, Thrust, PyTorch and others alike
_QUALIFIERS = re.compile(r"\b(?:const|volatile|restrict|__restrict)\b")
# NVIDIA's compilers follow the host, so on Windows they make `long` 32 bits. Loaded code is taken to be from Linux,
# where `int64_t` is `long`.
HAS_NARROW_LONG = ctypes.sizeof(ctypes.c_long) == 4
_LONG = re.compile(r"(?<!long )\b(u?)long(?=[1-4]\b|\b(?! long| double))")


class CppField(NamedTuple):
    name: str
    type: CppType
    offset: int
    bits: int = 0  # of a bit field, which starts at bit `shift` of the byte at `offset`
    shift: int = 0
    default: bytes | None = None  # from its initializer

    @property
    def end(self) -> int:
        return self.offset + (-(-(self.shift + self.bits) // 8) if self.bits else self.type.size)


class CppType(NamedTuple):
    """Pickles hold these, so a new field needs a default."""

    spelling: str  # as a demangler writes it, such as "float const*"
    pointee_bytes: int = 0  # 0 if unknown, like `size`
    size: int = 0
    fields: tuple[CppField, ...] | None = None  # of a struct by value; an array has one, for its first element
    length: int = 0  # of an array in a struct

    @property
    def holds_its_fields(self) -> bool:
        """Launches write where the fields say, so a layout from a compiler or a file must pass this."""
        if self.length:
            return [(each[2:5], each.end * self.length) for each in self.fields or ()] == [((0, 0, 0), self.size)]
        return all(
            each.offset >= 0
            and each.type.size
            and each.end <= self.size
            and each.bits <= 64
            and each.shift < (8 if each.bits else 1)
            for each in self.fields or ()
        )


def to_param(cpp: CppType) -> Param | None:
    """None for a type that says no more than the binary does, such as an enum."""
    name, is_pointer, const = _split(cpp.spelling)
    element, vector = _element(name), _vector(name)
    if not is_pointer:
        if name == "CUtensorMap_st":
            return params.tensor_map()
        return (params.scalar(element) if element else vector) or _record(cpp)
    if element:
        return params.pointer(element, const)
    if vector and vector.dtype in ("float16", "bfloat16"):  # half2 is for arithmetic, so its dtype is checked
        return params.pointer(dtypes.BY_NAME[vector.dtype], const, vector.size)
    if vector:
        return _vector_pointer(name, vector, const)
    if name.endswith("*"):
        pointee = to_param(CppType(cpp.spelling[: cpp.spelling.rindex("*")]))
        return params.pointer_to(pointee or params.pointer(None, False), const)
    return replace(params.pointer(None, const), _record_bytes=cpp.pointee_bytes)


def declared(param: Param, name: str | None, default: bytes | None) -> Param:
    """The parameter or the field with its name and its default."""
    return replace(param, name=name or None, _default=() if default is None else (_value_of(default, param),))


def _value_of(data: bytes, param: Param) -> object:
    if param._kind == "float" and len(data) in (4, 8):
        return struct.unpack("<f" if len(data) == 4 else "<d", data)[0]
    if param._kind == "pointer" and not any(data):
        return None
    if param._kind in ("integer", "word", "pointer"):
        return int.from_bytes(data, "little", signed=param._range[0] < 0)
    return data


def _record(cpp: CppType) -> Param | None:
    if cpp.fields is None:
        return None
    members = tuple(Member(declared(_member(each), each.name, each.default), *each[2:5]) for each in cpp.fields)
    return replace(params.struct(cpp.size), _members=members, _length=cpp.length)


def _member(field: CppField) -> Param:
    param, size = to_param(field.type), field.type.size
    if param is None or param.size != size:  # an enum or a `char`, unless it is too wide for that
        param = params.recorded(Parameter(size, f"u{8 * size}")) if size in (1, 2, 4, 8) else params.struct(size)
        param = replace(param, _kind="integer") if param._kind == "word" else param
    if not field.bits:
        return param
    # An enum or a `char` may be of either sign, and takes the values of both.
    lowest, highest = param._range
    value_bits = field.bits - 1 if highest == -lowest - 1 else field.bits
    span = max(lowest, -(2 ** (field.bits - 1))), min(highest, 2**value_bits - 1)
    return Param(f"{param.type}:{field.bits}", 8, _kind="integer", _range=span)


def _vector_pointer(name: str, vector: Param, const: bool) -> Param:
    """A pointer such as float4*. Kernels use one to move any narrow dtype, so only wider dtypes are refused.

    That still catches NumPy's default, float64.
    """
    assert vector.dtype
    lane = dtypes.BY_NAME[vector.dtype]
    is_for_arithmetic = vector.size // lane.size in (1, 3) or lane.short == "f64"
    return replace(
        params.pointer(None, const, 32 if name.endswith("_32a") else params.value_alignment(vector)),
        _record_bytes=vector.size,
        _moves_in_bulk=name not in ("float2", "double2"),  # cuComplex is float2, and must not be split
        _lane_dtype=vector.dtype,
        _widest_number=1 if is_for_arithmetic else max(lane.size, 4),
    )


def needs_compiler(spelling: str, is_struct: bool) -> bool:
    """Whether a demangled type needs debug information: a pointee's size, or the type behind an enum.

    `is_struct` is whether the binary declares the parameter as a byte array.
    """
    name, is_pointer, _ = _split(spelling)
    is_known = builtin_bytes(name) or name in ("void", "char") or name.endswith("*")
    return not is_known and (is_pointer or not is_struct)


def is_half(cpp: CppType) -> bool:
    return _ELEMENTS.get(_QUALIFIERS.sub("", cpp.spelling).strip()) in ("f16", "bf16")


def spelling_of(element: dtypes.Element) -> str:
    if element.is_complex:
        return f"cuda::std::complex<{'float' if element.size == 8 else 'double'}>"
    return next(name for name, short in _ELEMENTS.items() if short == element.short and as_compiled(name) == name)


def as_compiled(spelling: str) -> str:
    """For code that was compiled on this machine: the same type, with `int` in place of a 32-bit `long`."""
    return _LONG.sub(r"\1int", spelling) if HAS_NARROW_LONG else spelling


def element_named(name: str) -> dtypes.Element | None:
    """The dtype of a type as a demangler or a person writes it."""
    return _element(_ALIASES.get(name.removeprefix("std::"), name))


def builtin_bytes(name: str) -> int:
    """The size of a number or of one of CUDA's vectors; 0 for any other type."""
    known = _element(name) or _vector(name)
    return known.size if known else 0


def _split(spelling: str) -> tuple[str, bool, bool]:
    """The type or its pointee, whether it is a pointer, and whether the pointee is const."""
    bare = " ".join(_QUALIFIERS.sub("", spelling).split())
    if not bare.endswith(("*", "&")):
        return bare, False, False
    qualified = spelling[: spelling.rindex(bare[-1])]
    return bare[:-1].strip(), True, qualified.removesuffix(" volatile").endswith(" const")


def _element(name: str) -> dtypes.Element | None:
    if match := _COMPLEX.fullmatch(name):
        return dtypes.BY_NAME["complex64" if match[1] == "float" else "complex128"]
    return dtypes.BY_SHORT.get(_ELEMENTS.get(name, ""))


def _vector(name: str) -> Param | None:
    match = _VECTOR.fullmatch(name)
    return params.vector(dtypes.BY_SHORT[_LANES[match[1]]], int(match[2])) if match else None


def from_symbol(symbol: str) -> list[Param | None] | None:
    """None for a name that is not mangled; a None entry for a type that says nothing, such as a struct."""
    demangling.require_demangler(symbol)
    demangled = demangling.demangle(symbol)
    return demangled and [to_param(CppType(each)) for each in demangled.parameters]
