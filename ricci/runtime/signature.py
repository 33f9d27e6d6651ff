"""Parses declared signatures, such as `const f32* x, i32 n`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ricci import dtypes
from ricci._base.wording import describe, suggestion
from ricci.errors import ArgumentError
from ricci.runtime import params
from ricci.runtime.params import MAX_PARAMETER_BYTES, Param

_FIELD = re.compile(
    r"(?P<const>const )?(?P<type>\w+) ?(?P<star>\*)?(?P<stars>(?<=\*) ?(?P<inner_const>const ?)?\*)?"
    r"(?P<extents>(?: ?\[ ?\d{1,9} ?\]){0,2}) ?(?P<name>\b[A-Za-z_]\w*)?",
    re.ASCII,
)
_COMMON_LANES = {"float": "f32", "double": "f64", "int": "i32", "uint": "u32", "uchar": "u8"}
# These are refused, with the right spelling as the remedy.
_OTHER_SPELLINGS = {
    **{element.name: element.short for element in dtypes.ELEMENTS},
    **{"float": "f32", "double": "f64", "half": "f16", "int": "i32", "unsigned": "u32", "size_t": "u64"},
    **{f"{name}{lanes}": f"{lane}x{lanes}" for name, lane in _COMMON_LANES.items() for lanes in (2, 3, 4)},
    **{"half2": "f16x2", "cuComplex": "c64", "cuFloatComplex": "c64", "cuDoubleComplex": "c128"},
    **{f"{prefix}{layout}": f"f8{layout}" for prefix in ("", "fp8") for layout in ("e4m3", "e5m2")},
}
_MAX_CHARACTERS = 1 << 22
_TYPES = (*dtypes.IN_SIGNATURES, "void", "tensormap", "bytes")
_VECTOR = re.compile(r"(\w+)x(\d{1,9})")


class Field(NamedTuple):
    """One entry of a signature. `length` is set for an array field, such as `f32*[300]`."""

    param: Param
    length: int | None


def check_length(signature: str) -> None:
    if len(signature) > _MAX_CHARACTERS or signature.count(",") > MAX_PARAMETER_BYTES:
        raise ArgumentError(
            f"A signature has at most {_MAX_CHARACTERS:,} characters and {MAX_PARAMETER_BYTES:,} entries. "
            "Put the data in an array."
        )


def from_pickle(signature: str | None) -> str | None:
    """Stored kernels may have `f32 const*`, and other spellings of the fp8 types, which a signature no longer takes."""
    if signature is None:
        return None
    signature = re.sub(r"(?<![^,<])\s*(?:const\s+)?(\w+)\s+const\b", r"const \1", signature)
    return re.sub(r"(?<![^,<])(\s*(?:const\s+)?)(?:fp8|f8|float8_)?(e4m3|e5m2)(?:fn)?\b", r"\1f8\2", signature)


def parse_fields(signature: object) -> list[Field]:
    if not isinstance(signature, str):
        raise ArgumentError(f"A signature is text such as 'const f32* x, i32 n'; got {describe(signature)}.")
    check_length(signature)
    entries = [" ".join(entry.split()) for entry in signature.split(",")]
    if not entries[-1]:
        entries.pop()
    fields = [_field(entry, position) for position, entry in enumerate(entries, 1)]
    total = sum(field.param.size * (field.length or 1) for field in fields)
    if total > MAX_PARAMETER_BYTES:
        raise ArgumentError(
            f"This signature takes {total:,} bytes, but a kernel's parameters hold {MAX_PARAMETER_BYTES:,}. "
            "Put the data in an array."
        )
    return fields


def parse(signature: object) -> list[Param]:
    fields = parse_fields(signature)
    for position, (param, length) in enumerate(fields, 1):
        if length is not None:
            raise ArgumentError(
                f"Signature entry {position}: a kernel takes no array of {param.type}. "
                f"Declare bytes[{param.size * length}], and pass ricci.pack('{param.type}[{length}]', values)."
            )
    return [field.param for field in fields]


def _field(entry: str, position: int) -> Field:
    def refuse(reason: str) -> ArgumentError:
        return ArgumentError(f"Signature entry {position} ({entry[:80]!r}): {reason}")

    match = _FIELD.fullmatch(entry)
    if not match and re.match(r"(const )?array ?<", entry):
        raise refuse('arrays belong to cuTile kernels. Pass convention="cutile_python_v1", or write a pointer.')
    if not match or match["name"] == "const":
        raise refuse("expected a type and an optional name, such as 'const f32* x', 'i32 n' or 'bytes[24]'.")
    base = match["type"]
    extents = [int(extent) for extent in re.findall(r"\d+", match["extents"])]
    vector = None
    if (parts := _VECTOR.fullmatch(base)) and parts[1] in dtypes.IN_SIGNATURES:
        base = parts[1]
        if (vector := params.vector(dtypes.IN_SIGNATURES[base], int(parts[2]))) is None:
            raise refuse("CUDA has no such vector. It has 1 to 4 integers, f32 or f64, and f16x2 and bf16x2.")
    if base not in _TYPES:
        hint = f" Write {_OTHER_SPELLINGS[base]}." if base in _OTHER_SPELLINGS else suggestion(base, _TYPES)
        raise refuse(f"{base[:40]!r} is not a type.{hint or ' The types are ' + ', '.join(_TYPES) + '.'}")
    if 0 in extents:
        raise refuse("a length must be 1 or more.")
    param: Param | None
    if match["star"]:
        if base in ("bytes", "tensormap"):
            raise refuse(f"a pointer to {base} is written void*.")
        param = params.pointer(dtypes.IN_SIGNATURES.get(base), bool(match["const"]))
        if vector:
            param = replace(
                param, type=param.type.replace(base, vector.type), _alignment=params.value_alignment(vector)
            )
        if match["stars"]:
            param = params.pointer_to(param, bool(match["inner_const"]))
    elif vector:
        param = vector
    elif base == "bytes":
        if not extents:
            raise refuse("bytes needs a size, such as bytes[24].")
        param = params.struct(extents.pop(0))
    elif base == "tensormap":
        param = params.tensor_map()
    else:
        param = None if base == "void" else params.scalar(dtypes.IN_SIGNATURES[base])
        if param is None:
            raise refuse(f"{base} can only be pointed to. Write {base}*.")
    if param._kind == "bytes" and match["const"]:
        param = replace(param, type=f"const {param.type}", _may_write=False)
    if len(extents) > 1:
        raise refuse("a field has one length. Multiply the two.")
    return Field(replace(param, name=match["name"]), extents[0] if extents else None)


def labels(owner: str, noun: str, parameters: Sequence[object]) -> list[str]:
    """How errors refer to each parameter."""
    return [f"{owner}, {noun} {position} ({each})" for position, each in enumerate(parameters, 1)]
