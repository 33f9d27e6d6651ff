"""What is known about one kernel parameter, and so what it accepts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ricci import dtypes
from ricci.ptx.image import Parameter

Kind = Literal["integer", "word", "pointer", "float", "sized", "bytes", "vector", "complex"]

TENSOR_MAP_BYTES = 128
MAX_PARAMETER_BYTES = 32764
_TENSOR_MAP_ALIGNMENT = 64


class Member(NamedTuple):
    """A field of a struct that is passed by value."""

    param: Param
    offset: int
    bits: int  # of a bit field, which starts at bit `shift` of the byte at `offset`
    shift: int


@dataclass(frozen=True, repr=False)
class Param:
    """A kernel parameter.

    Attributes
    ----------
    type : str
        As in a signature. Without one, a PTX type such as `.u32`, or a size.
    size : int
        In bytes.
    name : str or None
    dtype : str or None
        The NumPy name of the value, of its lanes, or of what it points to, if known.
    """

    type: str
    size: int
    name: str | None = None
    dtype: str | None = None
    _kind: Kind = "sized"
    _range: tuple[int, int] = dtypes.BY_NAME["uint64"].limits
    _alignment: int = 1  # of what it points to; for an integer, a power of two that must divide it
    _written: bool = False  # declared without `const`, so read-only memory is refused
    _may_write: bool = True  # False if `const` or the code shows that the kernel only reads through it
    _strided: bool = False  # takes a view without ricci.strided
    _lane: Param | None = None  # each part of a vector or of a complex number
    _pointee: Param | None = None  # for a pointer to pointers, which takes a list of arrays
    _record_bytes: int = 0  # the size of the struct that it points to, which records and complex arrays must match
    _moves_in_bulk: bool = False  # as float4* does, so either element size may be a multiple of the other
    # A pointer to a vector or a struct also takes arrays of `_lane_dtype`, and of numbers up to `_widest_number` bytes.
    _lane_dtype: str = "uint8"
    _widest_number: int = 255
    _members: tuple[Member, ...] | None = None  # of a struct, which then takes a dict
    _length: int = 0  # of an array in a struct, which takes a list; its one member is its first element
    _default: tuple[object, ...] = ()  # the value for an argument that is left out, if there is one

    @property
    def _code(self) -> int:
        return dtypes.BY_NAME[self.dtype].code if self.dtype else 0

    def __str__(self) -> str:
        return f"{self.type} {self.name}" if self.name else self.type

    def __repr__(self) -> str:
        return f"<Param {self}>"


def scalar(element: dtypes.Element) -> Param | None:
    """None for the types that can only be pointed to."""
    if element.is_integer or element.name == "bool":
        return Param(element.short, element.size, None, element.name, "integer", element.limits)
    if element.is_complex:
        part = scalar(dtypes.BY_SHORT[f"f{4 * element.size}"])
        return Param(element.short, element.size, None, element.name, "complex", _lane=part)
    return Param(element.short, element.size, None, element.name, "float") if element.size > 1 else None


def vector(element: dtypes.Element, lanes: int) -> Param | None:
    """None unless CUDA has such a type."""
    lane = scalar(element)
    is_half = lane is not None and lane._kind == "float" and lane.size == 2
    if lane is None or element.is_complex or element.name == "bool" or lanes not in ((2,) if is_half else (1, 2, 3, 4)):
        return None
    return replace(lane, type=f"{element.short}x{lanes}", size=lanes * lane.size, _kind="vector", _lane=lane)


def value_alignment(param: Param) -> int:
    """The alignment that CUDA gives this type in a struct. A vector of three has that of one lane."""
    if param._kind == "bytes":
        return _TENSOR_MAP_ALIGNMENT if param.type.endswith("tensormap") else 1
    if param._lane is not None and param.size == 3 * param._lane.size:
        return param._lane.size
    return min(param.size, 16)


def pointer(element: dtypes.Element | None, const: bool, alignment: int = 1) -> Param:
    pointee = element.short if element else "void"
    return Param(
        f"const {pointee}*" if const else f"{pointee}*",
        8,
        dtype=element.name if element else None,
        _kind="pointer",
        _alignment=max(alignment, element.size if element else 1),
        _written=not const,
        _may_write=not const,
    )


def pointer_to(pointee: Param, const: bool = False) -> Param:
    """A pointer to pointers. `const` is about the pointers themselves, and `pointee` says it of their elements."""
    return replace(pointer(None, const, 8), type=f"{pointee.type}{' const' if const else ''}*", _pointee=pointee)


def struct(size: int) -> Param:
    return Param(f"bytes[{size}]", size, _kind="bytes")


def tensor_map() -> Param:
    return Param("tensormap", TENSOR_MAP_BYTES, _kind="bytes")


def recorded(parameter: Parameter) -> Param:
    """A parameter as the binary alone describes it."""
    kind, size = parameter.type, parameter.size
    if parameter.is_array:
        return struct(size)
    if parameter.is_pointer and size == 8:
        return Param(f".{kind} .ptr", size, _kind="pointer", _alignment=max(parameter.pointee_alignment, 1))
    if kind in ("f16", "bf16", "f32", "f64"):
        return Param(kind, size, None, dtypes.BY_SHORT[kind].name, "float")
    if kind in ("u8", "u16", "u32", "u64", "s8", "s16", "s32", "s64"):
        # Compilers write .u32 for a signed int too, so the values of both types are taken.
        span = dtypes.BY_SHORT[f"i{kind[1:]}"].limits[0], dtypes.BY_SHORT[f"u{kind[1:]}"].limits[1]
        return Param(f".{kind}", size, _kind="word" if size == 8 else "integer", _range=span)
    return Param(f".{kind}" if kind else "1 byte" if size == 1 else f"{size} bytes", size)
