"""Reads the arguments of `ricci run`. An .npz file names a struct's parts with dots, as in `layers.0.w`."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from ricci import dtypes
from ricci._base.wording import printable, suggestion
from ricci.errors import ArgumentError
from ricci.lang.checker.checked import Item
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.checker.types import ELEMENTS, List, Struct, Tensor, Tuple, Type
from ricci.lang.frontend import limits
from ricci.tools.result_files import SINGLE_RESULT

Arrays = dict[str, Any]  # by their names in an .npz, without the prefix that selected them

_WORDS = {"true": True, "false": False}
_DTYPES = {name: dtypes.to_numpy(DTYPES[name].numpy_name) for name in ELEMENTS}
_UNNAMED = re.compile(r"arr_\d+")  # what np.savez calls its positional arguments
_FORMS = "Give a number, or a .npy or .npz file."


def read_arguments(item: Item, inputs: Sequence[str]) -> dict[str, Any]:
    """Each input is `name=value`, an .npz file of arguments, or the value of the next parameter."""
    waiting = {parameter.name: parameter.type for parameter in item.parameters}
    arguments: dict[str, Any] = {}
    for text in inputs:
        name, equals, rest = text.partition("=")
        # A path may contain `=` too, as in `epoch=3/weights.npz`.
        is_path = _is_file(text) and not (name in waiting and _is_file(rest))
        is_named = bool(equals) and name.isidentifier() and not is_path
        given = {name: _read(rest)} if is_named else _assigned(item, text, waiting)
        for name, value in given.items():
            if name in arguments:
                raise ArgumentError(f"`{name}` is given twice. Give it once.")
            if name not in waiting:
                hint = suggestion(name, waiting)
                if not is_named:
                    hint += f" To leave part of {text} out, give the rest one by one, as in NAME={text}:NAME."
                raise ArgumentError(f"{item.name} has no parameter `{printable(name)}`.{hint} It is {item}.")
            arguments[name] = _as_declared(value, waiting.pop(name), name, text)
    return arguments


def _assigned(item: Item, text: str, waiting: dict[str, Type]) -> dict[str, Any]:
    """The parameters that an input without a name is for."""
    value, parameters = _read(text), {parameter.name for parameter in item.parameters}
    following = next(iter(waiting.values()), None)
    if not isinstance(value, dict):
        unnamed, named = [value], {}
    else:
        named = _grouped(value, "./")
        count = sum(bool(_UNNAMED.fullmatch(name)) and name not in parameters for name in named)
        numbered = [f"arr_{index}" for index in range(count)]
        # If the names are the fields of the next parameter, the file is that struct, unless they name every parameter.
        are_fields = isinstance(following, Struct) and named.keys() == set(following.names) != parameters
        has_next = isinstance(following, Struct) and next(iter(waiting)) in named.keys() - set(following.names)
        if has_next or (named.keys() <= parameters and not are_fields):
            unnamed = []
        elif not isinstance(following, Tensor) or list(value) == [SINGLE_RESULT]:
            unnamed, named = [value], {}
        else:
            unnamed = [named.pop(name) for name in numbered if name in named]
    free = [name for name in waiting if name not in named]
    if len(unnamed) > len(free):
        raise ArgumentError(f"{item.name} has no parameter left for {text}. It is {item}.")
    return dict(zip(free, unnamed, strict=False)) | named


def _split(text: str) -> tuple[str, str]:
    """`file.npz:part` as its two halves."""
    found = re.fullmatch(r"(?is)(.*\.npz):(.*)", text)
    return (found[1], found[2]) if found and not os.path.exists(text) else (text, "")


def _is_file(text: str) -> bool:
    return os.path.isfile(_split(text)[0])


def _read(text: str) -> Any:
    """A number, an array or `Arrays`."""
    for convert in (int, float, _WORDS.__getitem__):
        try:
            return convert(text.lower())
        except (ValueError, KeyError):
            pass
    path, part = _split(text)
    what = "it"
    try:
        with open(path, "rb") as stream:
            if not stream.peek().startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
                raise ArgumentError(f"Cannot read {path}: it was not written by np.save or np.savez. {_FORMS}")
            loaded = np.load(stream if stream.seekable() else io.BytesIO(stream.read()), allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            arrays = {}
            for key in loaded:
                if not part or f"{key}.".startswith((f"{part}.", f"{part}/")):
                    what = f"`{printable(key)}` in it"
                    arrays[key[len(part) + 1 :] if part else key] = array = loaded[key]
                    if not isinstance(array, np.ndarray):
                        raise ArgumentError(f"Cannot read {path}: {what} is no array. Save the arrays with np.savez.")
    except ArgumentError:
        raise
    except MemoryError:
        raise ArgumentError(f"Cannot read {path}: {what} needs more memory than is free. Use less data.") from None
    except Exception as error:  # a damaged file fails in NumPy, zipfile, a decompressor or Python's own parser
        if "allow_pickle" in str(error):
            raise ArgumentError(
                f"Cannot read {path}: {what} holds Python objects, and loading those could run any code. "
                "Save each array under its own name, like `layers.0.w`."
            ) from None
        reason = getattr(error, "strerror", None) or "it is not a whole file of plain arrays"
        raise ArgumentError(f"Cannot read {path}: {reason}. {_FORMS}") from None
    if not arrays:
        raise ArgumentError(f"{path} has no {repr(part) if part else 'arrays'}. It has {_listed(list(loaded))}.")
    return arrays.get("", arrays) if len(arrays) == 1 else arrays


def _listed(names: Sequence[str]) -> str:
    return printable(", ".join(names[:12]) or "none") + (", ..." if len(names) > 12 else "")


def _grouped(arrays: Arrays, separators: str) -> dict[str, Arrays]:
    """By the first component of each name."""
    groups: dict[str, Arrays] = {}
    for key, array in arrays.items():
        first, rest = (*re.split(f"[{separators}]", key, maxsplit=1), "")[:2]
        if groups.setdefault(first, {}).setdefault(rest, array) is not array:
            raise ArgumentError(f"`{printable(key)}` is in the file twice, under two spellings. Remove one.")
    return groups


def _as_declared(value: Any, type: Type | None, label: str, source: str, depth: int = 0) -> Any:
    """Nests `Arrays` and converts each, as far as `type` says how. The call reports whatever still does not fit."""
    if isinstance(value, dict) and len(value) == 1 and ("" in value or (isinstance(type, Tensor) and not depth)):
        (value,) = value.values()
    if not isinstance(value, dict):
        return _converted(value, type, f"`{printable(label)}` in {source}") if isinstance(value, np.ndarray) else value
    if "" in value or depth > limits.TYPE_NESTING:
        raise ArgumentError(f"The names in {source} do not form a struct. Name each part once, like `layers.0.w`.")
    if isinstance(type, Tensor):
        raise ArgumentError(
            f"`{label}` is one array, but {source} gives it {_listed(list(value))}. Choose one, as in FILE.npz:NAME."
        )
    # A generic parameter keeps the slashes in its names, so that the result is saved under the input's names.
    groups = _grouped(value, "./" if isinstance(type, Struct | List | Tuple) else ".")
    prefix = "arr_" if isinstance(type, List | Tuple) and "arr_0" in groups else ""
    numbers = [f"{prefix}{index}" for index in range(len(groups))]
    is_list = groups.keys() == set(numbers)
    declared: dict[str, Type] = {}
    if isinstance(type, Struct):
        declared = dict(zip(type.names, type.fields, strict=True))
    elif isinstance(type, List | Tuple) and is_list:
        declared = dict(zip(numbers, type.parts * (len(numbers) if isinstance(type, List) else 1), strict=False))
    parts = {
        name: _as_declared(group, declared.get(name), f"{label}.{name}", source, depth + 1)
        for name, group in groups.items()
    }
    return [parts[number] for number in numbers] if is_list else parts


def _converted(array: Any, type: Type | None, label: str) -> Any:
    """NumPy saves 64-bit numbers unless told otherwise. Floats are rounded, and integers must stay as they are."""
    if array.dtype == "V2":  # how NumPy reads back the bfloat16 of ml_dtypes and JAX
        array = array.view(bfloat16)
    is_float = array.dtype.kind == "f" or array.dtype == bfloat16
    if not is_float and array.dtype.kind not in "iu":
        if array.dtype != bool:
            raise ArgumentError(f"{label} holds {array.dtype}, but the language has only real numbers and bool.")
        return array
    element = type.element if isinstance(type, Tensor) else None
    if not isinstance(element, str):
        element = "bf16" if array.dtype == bfloat16 else "f32" if is_float else "i32"
    if element == "bool" or (DTYPES[element].is_integer and is_float) or array.dtype == _DTYPES[element]:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(_DTYPES[element])
        lost = np.isinf(converted) & np.isfinite(array) if is_float else converted != array
    if lost.any():
        raise ArgumentError(
            f"{label} holds {array[lost][0]}, which {element} cannot. Convert the array to {converted.dtype} yourself."
        )
    return converted
