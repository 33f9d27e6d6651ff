"""Parses declared signatures, and reconciles them with what the binary, its C++ name and the compiler say."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ricci import dtypes
from ricci._base.wording import counted, describe, suggestion
from ricci.errors import ArgumentError
from ricci.ptx import demangling
from ricci.ptx.effects import Analysis
from ricci.ptx.image import Entry
from ricci.runtime import cpp_types, params
from ricci.runtime.params import MAX_PARAMETER_BYTES, Param

_FIELD = re.compile(
    r"(?P<const>const )?(?P<type>\w+)(?P<late_const> const\b)? ?(?P<star>\*)?"
    r"(?P<extents>(?: ?\[ ?\d{1,9} ?\]){0,2}) ?(?P<name>\b[A-Za-z_]\w*)?",
    re.ASCII,
)
_COMMON_LANES = {"float": "f32", "double": "f64", "int": "i32", "uint": "u32", "uchar": "u8"}
_OTHER_SPELLINGS = {
    **{element.name: element.short for element in dtypes.ELEMENTS},
    **{"float": "f32", "double": "f64", "half": "f16", "int": "i32", "unsigned": "u32", "size_t": "u64"},
    **{f"{name}{lanes}": f"{lane}x{lanes}" for name, lane in _COMMON_LANES.items() for lanes in (2, 3, 4)},
    **{"half2": "f16x2", "cuComplex": "c64", "cuFloatComplex": "c64", "cuDoubleComplex": "c128"},
}
_FP8_ALIASES = {
    spelling: f"f8{layout}"
    for layout, full in (("e4m3", "e4m3fn"), ("e5m2", "e5m2"))
    for spelling in (layout, f"fp8{layout}", f"f8{full}", f"float8_{full}")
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
    if not match:
        raise refuse("expected a type and an optional name, such as 'const f32* x', 'i32 n' or 'bytes[24]'.")
    base = _FP8_ALIASES.get(match["type"], match["type"])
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
        param = params.pointer(dtypes.IN_SIGNATURES.get(base), bool(match["const"] or match["late_const"]))
        if vector:
            param = replace(
                param, type=param.type.replace(base, vector.type), _alignment=params.value_alignment(vector)
            )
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
    if param._kind == "bytes" and (match["const"] or match["late_const"]):
        param = replace(param, type=f"const {param.type}", _may_write=False)
    if len(extents) > 1:
        raise refuse("a field has one length. Multiply the two.")
    return Field(replace(param, name=match["name"]), extents[0] if extents else None)


def resolve(entry: Entry, signature: str | None) -> tuple[Param, ...]:
    """The best-known type of each of the entry's parameters."""
    known = [params.recorded(parameter) for parameter in entry.parameters]
    from_cpp = _cpp_params(entry, is_declared=signature is not None)
    if from_cpp is not None and len(from_cpp) == len(known):
        known = [
            _refine(old, new) if new is not None and _agree(new, old) else old
            for old, new in zip(known, from_cpp, strict=True)
        ]
    if signature is None:
        return tuple(known)
    declared = parse(signature)
    if len(declared) != len(known):
        raise ArgumentError(
            f"{entry.name}: the signature has {counted(len(declared), 'parameter')}, but the kernel has "
            f"{len(known)}: {', '.join(map(str, known)) or 'none'}. Correct the signature."
        )
    for position, (new, old) in enumerate(zip(declared, known, strict=True), 1):
        if not _agree(new, old):
            sizes = f" ({new.size} bytes against {old.size})" if new.size != old.size else ""
            raise ArgumentError(
                f"{entry.name}, parameter {position}: the signature says {new}, but the kernel takes "
                f"{old}{sizes}. Correct the signature."
            )
    return tuple(map(_refine, known, declared))


def _cpp_params(entry: Entry, is_declared: bool) -> list[Param | None] | None:
    if isinstance(entry, cpp_types.TypedEntry):
        if not entry.failure:
            return list(map(cpp_types.to_param, entry.types))
        if not is_declared:
            raise ArgumentError(
                f"The types of {demangling.readable(entry.name)} are unknown. Declare them with "
                f"module.kernel(name, signature). {entry.failure}"
            )
    return cpp_types.from_symbol(entry.name)


def narrow_writes(known: Sequence[Param], analysis: Analysis, kernel: str, trusts_pointers: bool) -> list[Param]:
    """Marks the parameters that the code shows to be only read.

    With `trusts_pointers`, a pointer that is not `const` stays writable, because the user said so.
    """

    def is_open(param: Param) -> bool:
        takes_arrays = param.size >= 8 and param._kind not in ("integer", "float")
        return takes_arrays and param._may_write and not (trusts_pointers and param._kind == "pointer")

    written = analysis.of(kernel).written if any(map(is_open, known)) else None
    if written is None:
        return list(known)
    return [
        replace(param, _written=False, _may_write=False) if is_open(param) and position not in written else param
        for position, param in enumerate(known)
    ]


def _refine(old: Param, new: Param) -> Param:
    if new._kind == "pointer" and new.dtype is None and old._record_bytes:  # a pointer to a struct is declared `void*`
        new = replace(new, _record_bytes=old._record_bytes, _moves_in_bulk=old._moves_in_bulk)
    return replace(new, _alignment=max(new._alignment, old._alignment))


def _agree(new: Param, old: Param) -> bool:
    if new.size != old.size:
        return False
    if new._kind == "bytes" or old._kind in ("bytes", "sized"):
        return True
    if new._lane is not None and old._lane is not None:
        return _agree(new._lane, old._lane)
    if old._lane is not None:  # its bits may be passed as one integer
        return new._kind == "integer"
    if new._lane is not None:  # PTX carries small vectors in an integer
        return old._kind == "integer" and old.dtype is None
    if old._kind == "pointer" == new._kind:
        if new.dtype and old._record_bytes and not old._moves_in_bulk:
            declared = dtypes.BY_NAME[new.dtype]
            return not declared.is_complex or declared.size == old._record_bytes
        return not (new.dtype and old.dtype) or _may_stand_for(dtypes.BY_NAME[new.dtype], dtypes.BY_NAME[old.dtype])
    if "float" in (new._kind, old._kind):
        # Compilers record a 16-bit float as the integer that carries it.
        return new.dtype == old.dtype or (new.size == 2 and old.dtype is None)
    if new._kind == "pointer" and old.dtype == "uint64":  # an address that the source carries as a `uintptr_t`
        return True
    return {new._kind, old._kind} != {"pointer", "integer"}


def _may_stand_for(declared: dtypes.Element, actual: dtypes.Element) -> bool:
    """Whether a pointer to `actual` may be declared as one to `declared`."""
    if actual.is_integer:  # sources also carry bools and the narrow floats in integers
        return declared.size == actual.size and (declared.is_integer or declared.size <= 2)
    return declared == actual or (actual.is_complex and declared.short == f"f{4 * actual.size}")


def labels(owner: str, noun: str, parameters: Sequence[object]) -> list[str]:
    """How errors refer to each parameter."""
    return [f"{owner}, {noun} {position} ({each})" for position, each in enumerate(parameters, 1)]
