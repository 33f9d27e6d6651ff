"""The errors for wrong arguments. `label` names the kernel and the parameter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ricci import dtypes
from ricci._base.wording import counted, describe, suggestion, type_name, with_article
from ricci.errors import ArgumentError

_TORCH_CASTS = {
    "float16": ".half()",
    "bfloat16": ".bfloat16()",
    "float32": ".float()",
    "float64": ".double()",
    "int32": ".int()",
    "int64": ".long()",
    "bool": ".bool()",
}


def _is_torch(value: object) -> bool:
    return any(base.__module__ == "torch" for base in type(value).__mro__)


def _listed(params: Sequence[object]) -> str:
    return ", ".join(map(str, params[:12])) + (", ..." if len(params) > 12 else "")


def wrong_count(name: str, params: Sequence[object], given: int) -> ArgumentError:
    return ArgumentError(f"{name} takes {counted(len(params), 'argument')} ({_listed(params)}), but got {given}.")


def by_position(name: str) -> ArgumentError:
    return ArgumentError(f"{name} takes its arguments by position. Launch options go to configure().")


def wrong_keyword(name: str, params: Sequence[Any], keyword: str, is_repeated: bool) -> ArgumentError:
    if is_repeated:
        return ArgumentError(f"{name} got {keyword!r} both by position and by name. Pass it once.")
    if not (names := [each.name for each in params if each.name]):
        return by_position(name)
    hint = suggestion(keyword, names) or " Launch options go to configure()."
    return ArgumentError(f"{name} has no one parameter called {keyword!r}.{hint} It takes {_listed(params)}.")


def missing_argument(name: str, params: Sequence[object], position: int) -> ArgumentError:
    return ArgumentError(
        f"{name}, argument {position + 1} ({params[position]}) is missing. It takes {_listed(params)}."
    )


def wrong_members(label: str, members: Sequence[object], length: int, value: object) -> ArgumentError:
    if length:
        return ArgumentError(f"{label}: expected a list of {length}, got {describe(value)}. Convert it with .tolist().")
    return ArgumentError(f"{label}: expected a struct, got {describe(value)}. Pass a dict of {_listed(members)}.")


def wrong_length(label: str, length: int, given: int) -> ArgumentError:
    return ArgumentError(f"{label}: expected a list of {length}, got {counted(given, 'item')}. Give each element.")


def unknown_field(label: str, members: Sequence[Any], key: object) -> ArgumentError:
    hint = suggestion(key, [each.name or "" for each in members]) if isinstance(key, str) else ""
    return ArgumentError(f"{label}: {describe(key)} names no field.{hint} It has {_listed(members) or 'none'}.")


def missing_fields(label: str, missing: Sequence[object]) -> ArgumentError:
    return ArgumentError(
        f"{label}: the dict lacks {_listed(missing)}. "
        "Give each field that has no known initializer, and one member of a union."
    )


def overlapping_field(label: str, name: str) -> ArgumentError:
    return ArgumentError(f"{label}: {name!r} shares its memory with another field in the dict. Give one of a union.")


def wrong_type(label: str, kind: str, size: int, value: object, is_array: bool) -> ArgumentError:
    if kind == "sized":
        expected = f"a NumPy scalar or {counted(size, 'byte')}" + (", an array or None" if size == 8 else "")
        remedy = (
            "The binary records only its size, and 2 and 2.0 differ. Declare a signature with "
            "module.kernel(name, signature), or pass a NumPy scalar of the right type."
        )
    elif kind == "bytes":
        expected = f"a struct of {counted(size, 'byte')}"
        remedy = "Pass bytes, a NumPy scalar or record, a ctypes structure or ricci.pack(...)."
        if isinstance(value, dict):
            remedy = f"Its fields are known only from source that Ricci compiled. {remedy}"
    else:
        expected, remedy = {
            "float": ("a real number", "Convert it with float()."),
            "integer": ("an integer", "Convert it with int(), if it is whole."),
            "word": ("an array, an integer or None", "Convert it with ricci.array() or int()."),
            "pointer": ("an array, an address or None", "Copy data to the device with ricci.array()."),
            "vector": ("a tuple or list of numbers", ""),
            "complex": ("a complex number", ""),
        }[kind]
        if is_array:
            remedy = "Check the order of the arguments, or take its value with "
            remedy += ".tolist()." if kind == "vector" else ".item()."
        elif type_name(value).startswith("ctypes.c_"):
            remedy = "A ctypes scalar must have the parameter's own type. Pass its .value to have it converted."
        elif kind in ("word", "pointer") and isinstance(value, list | tuple):
            remedy += " For a list of arrays, declare a pointer to pointers, such as f32**."
    return ArgumentError(f"{label}: expected {expected}, got {describe(value)}. {remedy}")


def wrong_lanes(label: str, is_complex: bool, lanes: int, value: object) -> ArgumentError:
    expected = "a complex number" if is_complex else f"a tuple or list of {counted(lanes, 'number')}"
    got = counted(len(value), "item") if isinstance(value, tuple | list) else describe(value)
    remedy = "Convert it with complex()." if is_complex else "Give each lane."
    return ArgumentError(f"{label}: expected {expected}, got {got}. {remedy}")


def out_of_range(label: str, value: int, lowest: int, highest: int) -> ArgumentError:
    wider = ", or give the kernel a wider parameter" if value > highest and highest < 2**32 else ""
    return ArgumentError(f"{label}: {describe(value)} is out of range. Pass a value from {lowest} to {highest}{wider}.")


def overflows(label: str, value: object) -> ArgumentError:
    return ArgumentError(
        f"{label}: {describe(value)} is too large for this type and would become infinite. "
        "Pass a smaller value, or math.inf if that is meant."
    )


def wrong_size(label: str, size: int, value: object, actual: int) -> ArgumentError:
    return ArgumentError(
        f"{label}: expected exactly {counted(size, 'byte')}, got {describe(value)} of {actual:,}. "
        "Match the kernel's type, padding included."
    )


def stale_table(label: str, position: int) -> ArgumentError:
    return ArgumentError(f"{label}: item {position} of this list has moved in memory since. Pack the struct again.")


def misplaced_struct(label: str, offset: int, alignment: int) -> ArgumentError:
    return ArgumentError(
        f"{label}: this struct needs {alignment}-byte alignment, but the field is at offset {offset}. "
        f"Put a padding field, bytes[{-offset % alignment}], before it."
    )


def wrong_dtype(label: str, expected_code: int, actual_code: int, array: object) -> ArgumentError:
    expected = dtypes.name_of(expected_code)
    if _is_torch(array):
        remedy = f"Convert it with {_TORCH_CASTS.get(expected, f'.to(torch.{expected})')}."
    elif hasattr(array, "astype"):
        remedy = f"Convert it with .astype({expected!r})."
    else:
        remedy = f"Make it with dtype {expected!r}."
    actual = with_article(f"{dtypes.name_of(actual_code)} {type_name(array)}")
    return ArgumentError(f"{label}: expected {expected}, got {actual}. {remedy}")


def wrong_record(label: str, size: int, actual: int, code: int, array: object) -> ArgumentError:
    items, remedy = "records", "Give the dtype the struct's fields, with np.dtype(fields, align=True) for C's padding"
    if code != dtypes.OPAQUE:
        items, remedy = f"complex{8 * actual} numbers", "Convert it to the kernel's precision"
    return ArgumentError(
        f"{label}: the kernel's elements have {counted(size, 'byte')}, but this {type_name(array)} holds {items} "
        f"of {actual:,}. {remedy}, or pass the data as uint8 if its bytes are meant."
    )


def not_contiguous(label: str, array: object, shape: Sequence[int], strides: Sequence[int]) -> ArgumentError:
    copy = ".contiguous()" if _is_torch(array) else "ascontiguousarray(x)"
    return ArgumentError(
        f"{label}: this {type_name(array)} is not C-contiguous (shape {tuple(shape)}, byte strides "
        f"{tuple(strides)}). Copy it with {copy}, or pass ricci.strided(x) if the kernel handles strides."
    )


def misaligned(label: str, address: int, alignment: int) -> ArgumentError:
    return ArgumentError(
        f"{label}: the address {address:#x} is misaligned: it must be a multiple of {alignment}. "
        "Pass a copy, or a view that starts on that boundary."
    )


def not_divisible(label: str, value: int, divisor: int) -> ArgumentError:
    return ArgumentError(
        f"{label}: the kernel was specialized for a multiple of {divisor}, but got {value}. "
        "Compile it for this value, or list the argument in do_not_specialize."
    )


def read_only(label: str, array: object) -> ArgumentError:
    return ArgumentError(
        f"{label}: this {type_name(array)} is read-only, but the pointer is not const. "
        "Pass a writable copy, or declare the parameter const."
    )


def misplaced_map(label: str) -> ArgumentError:
    return ArgumentError(
        f"{label}: a TensorMap goes by value, to a parameter of 128 bytes (const __grid_constant__ CUtensorMap). "
        "Check the order of the arguments. To pass one by pointer, copy bytes(map) into a device array."
    )


def stale_map(label: str) -> ArgumentError:
    return ArgumentError(f"{label}: this TensorMap's array has moved in memory since. Pass map.rebind(array).")
