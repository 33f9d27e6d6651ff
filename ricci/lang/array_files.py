"""Arguments and results in .npy and .npz files. An .npz names a struct's parts with dots, as in `layers.0.w`."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

import ricci
from ricci._wording import suggestion
from ricci.errors import ArgumentError
from ricci.lang import limits
from ricci.lang.checked import Item
from ricci.lang.types import List, Opaque, Struct, Tensor, Type

_WORDS = {"true": True, "false": False}


def _nested(arrays: dict[str, Any], where: str, depth: int = 0) -> Any:
    if "" in arrays or depth > limits.TYPE_NESTING:
        if len(arrays) > 1 or "" not in arrays:
            raise ArgumentError(f"The names in {where} do not form a struct. Name each part once, like `layers.0.w`.")
        return arrays[""]
    groups: dict[str, dict[str, Any]] = {}
    for key, array in arrays.items():
        first, _, rest = key.partition(".")
        groups.setdefault(first, {})[rest] = array
    parts = {name: _nested(group, where, depth + 1) for name, group in groups.items()}
    numbers = [str(index) for index in range(len(parts))]
    return [parts[number] for number in numbers] if parts and set(parts) == set(numbers) else parts


def _read(text: str) -> Any:
    for convert in (int, float, _WORDS.__getitem__):
        try:
            return convert(text)
        except (ValueError, KeyError):
            pass
    path, _, part = text.rpartition(":") if ".npz:" in text else (text, "", "")
    try:
        with open(path, "rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            chosen = [key for key in loaded if not part or f"{key}.".startswith(f"{part}.")]
            arrays = {key[len(part) :].removeprefix("."): loaded[key] for key in chosen}
    except Exception as error:  # a damaged file fails in NumPy, zipfile, a decompressor or Python's own parser
        reason = getattr(error, "strerror", None) or "it is not a whole file of plain arrays"
        raise ArgumentError(f"Cannot read {path}: {reason}. Give a number, or a .npy or .npz file.") from None
    if not arrays and part:
        raise ArgumentError(f"{path} has no {part!r}. It has {', '.join(loaded)}.")
    return _nested(arrays, path)


def _as_declared(value: Any, type: Type) -> Any:
    """These files cannot hold bf16, so float32 stands for it."""
    if isinstance(type, Tensor) and type.element == "bf16" and getattr(value, "dtype", None) == np.float32:
        return value.astype(bfloat16)
    if isinstance(type, Struct) and isinstance(value, dict):
        fields = dict(zip(type.names, type.fields, strict=True))
        return {name: _as_declared(part, fields[name]) if name in fields else part for name, part in value.items()}
    if isinstance(value, list) and (isinstance(type, List) or len(type.parts) == len(value)):
        return [_as_declared(part, type.parts[index % len(type.parts)]) for index, part in enumerate(value)]
    return value


def read_arguments(item: Item, inputs: Sequence[str]) -> dict[str, Any]:
    """Each input is `name=value`, an .npz file of arguments by name, or the value of the next parameter."""
    types = {parameter.name: parameter.type for parameter in item.parameters}
    arguments: dict[str, Any] = {}
    for text in inputs:
        name, is_named, rest = text.partition("=")
        if is_named and name.isidentifier():
            given = {name: _read(rest)}
        elif (
            isinstance(value := _read(text), dict)
            and value.keys() <= types.keys()
            and not _is_next(value, types, arguments)
        ):
            given = value
        elif waiting := [each for each in types if each not in arguments]:
            is_struct = not isinstance(types[waiting[0]], Tensor)
            given = value if isinstance(value, dict) and not is_struct else {waiting[0]: value}
        else:
            raise ArgumentError(f"{item.name} has no parameter left for {text}. It is {item}.")
        for name, value in given.items():
            if name not in types:
                raise ArgumentError(f"{item.name} has no parameter `{name}`.{suggestion(name, types)} It is {item}.")
            if name in arguments:
                raise ArgumentError(f"`{name}` is given twice. Give it once.")
            arguments[name] = _as_declared(value, types[name])
    return arguments


def _is_next(value: dict[str, Any], types: dict[str, Type], given: dict[str, Any]) -> bool:
    """Whether these are the fields of the next parameter, though parameters have those names too."""
    waiting = next((type for name, type in types.items() if name not in given), None)
    return isinstance(waiting, Struct) and value.keys() == set(waiting.names) and value.keys() != types.keys()


def check_output(path: Path | None, result: Type) -> None:
    if path and path.suffix != ".npz" and not (path.suffix == ".npy" and isinstance(result, Tensor | Opaque)):
        choices = ".npy or .npz" if isinstance(result, Tensor) else ".npz"
        raise ArgumentError(f"Cannot write {result} to {path}. Name a {choices} file.")


def _named(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if isinstance(value, ricci.Array):
        array = value.numpy()
        yield ".".join(path) or "result", array.astype(np.float32) if array.dtype == bfloat16 else array
        return
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _named(part, (*path, str(key)))


def write(result: Any, path: Path | None) -> None:
    arrays = dict(_named(result))
    if path is None:
        for name, array in arrays.items():
            print(f"{name}: {array.dtype}{list(array.shape) or ''} = {array}".replace(" = [[", " =\n[["))
        return
    if path.suffix == ".npy" and not isinstance(result, ricci.Array):
        raise ArgumentError(f"The result has several parts, which {path} cannot hold. Name an .npz file.")
    try:
        if path.suffix == ".npy":
            np.save(path, arrays["result"])
            return
        # np.savez would take a field called `file` for its own argument.
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    except OSError as error:
        raise ArgumentError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
