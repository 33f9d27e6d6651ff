"""Checks Python's values against a function's signature, and gives its results the signature's form."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ricci import dtypes
from ricci._base.wording import counted, describe, suggestion
from ricci._core.device.device import Device
from ricci.errors import ArgumentError
from ricci.lang.calls.leaves import ANY_ARRAY, Leaf, leaf_of
from ricci.lang.checker import hints, inference, types
from ricci.lang.checker.checked import Item
from ricci.lang.checker.dims import Kind, Size, Variable
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.checker.types import Bound, List, Literal, Opaque, Shape, Struct, Tensor, Tuple, Type
from ricci.lang.frontend import limits
from ricci.lang.frontend.diagnostics import TooLarge
from ricci.lang.ir.specialize import number
from ricci.runtime.memory import Array

_NUMPY_NAMES = {name: DTYPES[name].numpy_name for name in types.ELEMENTS}
# Which NumPy dtype f32 stands for depends on `float64=`.
_ELEMENTS: dict[Any, str] = {dtypes.to_numpy(dtype): name for name, dtype in _NUMPY_NAMES.items() if name != "f32"}
_USUAL = (np.ndarray, Array)
_NOTHING = Tuple(())
_SCALARS = [Tensor(element) for element in _NUMPY_NAMES]

# What a value looks like, cheap to make and to hash: ("array", element, shape), ("number", is_float),
# ("length", n), ("dict", names, looks), ("list", looks) or ("tuple", looks).
Form = tuple[Any, ...]


class Piece(NamedTuple):
    """An array, a list's length or a type generic's value, somewhere in the arguments."""

    label: str
    pattern: Type
    form: Form


class Arguments:
    """The arguments of one call, taken apart along the signature."""

    def __init__(self, item: Item, values: Sequence[Any], float64: bool) -> None:
        self.item, self.float = item, np.dtype(np.float64 if float64 else np.float32)
        self.pieces: list[Piece] = []
        self.leaves: list[Leaf] = []
        self.device: Device | None = None
        for parameter, value in zip(item.parameters, values, strict=True):
            self.parameter = parameter.name
            self._read(parameter.name, parameter.type, value)

    @property
    def forms(self) -> tuple[Form, ...]:
        """The forms that the generics may depend on. Scalars of a fixed type are left out, so `1` and `0.5` match."""
        return tuple(piece.form for piece in self.pieces if piece.pattern not in _SCALARS)

    def _refusal(self, label: str, text: str) -> ArgumentError:
        return ArgumentError(f"{self.item.name}: `{label}` {text}")

    def _read(self, label: str, pattern: Type, value: Any) -> None:
        if isinstance(pattern, Tensor):
            self.pieces.append(Piece(label, pattern, self._leaf(label, value, pattern)))
        elif isinstance(pattern, Opaque):
            self.pieces.append(Piece(label, pattern, self._anything(label, value, limits.TYPE_NESTING)))
        elif isinstance(pattern, Struct):
            self._check_fields(label, pattern, value)
            for name, field in zip(pattern.names, pattern.fields, strict=True):
                self._read(f"{label}.{name}", field, value[name])
        elif not isinstance(value, list | tuple):
            raise self._refusal(label, f"is {pattern}, but got {describe(value)}. Pass a list or a tuple.")
        elif isinstance(pattern, List) and value:
            self.pieces.append(Piece(label, List(_NOTHING, pattern.length), ("length", len(value))))
            for index, item in enumerate(value):
                self._read(f"{label}[{index}]", pattern.item, item)
        elif len(value) == len(pattern.parts):
            for index, part in enumerate(pattern.parts):
                self._read(f"{label}[{index}]", part, value[index])
        else:
            raise self._refusal(label, f"is {pattern}, but got {counted(len(value), 'item')}. Pass as many as it has.")

    def _check_fields(self, label: str, pattern: Struct, value: Any) -> None:
        fields = ", ".join(pattern.names)
        if not isinstance(value, Mapping):
            raise self._refusal(label, f"is a {pattern}, but got {describe(value)}. Pass a dict of {fields}.")
        if value.keys() != set(pattern.names):
            missing = [name for name in pattern.names if name not in value]
            for key in value.keys() - set(pattern.names):
                hint = suggestion(str(key), missing) or f" Its fields are {fields}."
                raise self._refusal(label, f"has the key {key!r}, which {pattern.name} does not.{hint}")
            raise self._refusal(label, f"lacks {', '.join(missing)}. Pass every field of {pattern.name}.")

    def _anything(self, label: str, value: Any, depth: int) -> Form:
        if not depth:
            raise self._refusal(label, f"is nested more than {limits.TYPE_NESTING} deep. Make it flatter.")
        if isinstance(value, Mapping):
            if not all(isinstance(key, str) for key in value):
                raise self._refusal(label, "has a key that is not a string. A dict is a struct, so name its fields.")
            names = tuple(sorted(value))
            return "dict", names, tuple(self._anything(f"{label}.{name}", value[name], depth - 1) for name in names)
        if isinstance(value, list | tuple):
            forms = tuple(self._anything(f"{label}[{index}]", item, depth - 1) for index, item in enumerate(value))
            return "list" if isinstance(value, list) else "tuple", forms
        return self._leaf(label, value, None)

    def _leaf(self, label: str, value: Any, pattern: Tensor | None) -> Form:
        if type(value) not in _USUAL and isinstance(value, numbers.Real) and not isinstance(value, bool | np.float32):
            self.leaves.append(Leaf(value, label, self.parameter, is_number=True))
            return "number", not isinstance(value, numbers.Integral)
        leaf = self._array(label, value, pattern)._replace(label=label, parameter=self.parameter)
        element = "f32" if leaf.dtype == self.float else _ELEMENTS.get(leaf.dtype)
        if element is None:
            wanted = pattern.element if pattern else None
            wanted = wanted if isinstance(wanted, str) else "i32" if leaf.dtype.kind in "iu" else "f32"
            name = self.float.name if wanted == "f32" else _NUMPY_NAMES[wanted]
            raise self._refusal(label, f"holds {leaf.dtype}, where {wanted} is needed. Convert it to {name} first.")
        if 0 in leaf.shape:
            raise self._refusal(label, f"has the shape {leaf.shape}, but a dimension is 1 or more. Skip this call.")
        self.leaves.append(leaf)
        return "array", element, leaf.shape

    def _array(self, label: str, value: Any, pattern: Tensor | None) -> Leaf:
        if isinstance(value, np.ndarray) and hasattr(value, "mask"):
            raise self._refusal(label, "is a masked array. Fill it first.")
        if isinstance(value, np.ndarray | np.generic | bool):
            array = np.asarray(value)
            return Leaf(value, shape=array.shape, dtype=array.dtype, is_number=not isinstance(value, np.ndarray))
        is_foreign = hasattr(value, "__dlpack_device__") or hasattr(value, "__cuda_array_interface__")
        if not isinstance(value, Array) and not is_foreign:
            what = f"is {pattern}, but got" if pattern else "cannot be"
            raise self._refusal(label, f"{what} {describe(value)}. Pass a NumPy, torch or Ricci array, or a number.")
        if isinstance(value, Array) and value._closed:
            raise self._refusal(label, "is closed. If it was donated, pass the result that took its place.")
        try:
            leaf = leaf_of(value)
        except ArgumentError as error:
            raise self._refusal(label, f"cannot be read. {str(error).removeprefix(f'{ANY_ARRAY}: ')}") from None
        if self.device is None or self.device._driver.uses_host_memory:
            self.device = value.device if isinstance(value, Array) else leaf.device or self.device
        return leaf

    def bindings(self, given: types.Bindings, remedy: str) -> dict[Variable, Bound]:
        try:
            pairs = [(piece.pattern, _type_of(piece.form)) for piece in self.pieces]
            solved = inference.Inference(self.item.generics.values(), given, pairs)
            for at, (pattern, actual) in enumerate(pairs):
                if found := solved.difference(pattern, actual):
                    raise self._mismatch(at, found, solved)
        except TooLarge as error:
            raise ArgumentError(f"{self.item.name}: in the arguments, {error.args[0]}. {error.args[1]}") from None
        require_all(self.item, solved.bindings, remedy)
        for variable, bound in solved.bindings.items():
            if not all(inference.meets(element, variable.need) for element in inference.elements_of(bound)):
                needs = f"{variable.need} for {variable} (see {variable.needed_at})"
                raise ArgumentError(f"{self.item.name} needs {needs}, but got {bound}. Convert the argument.")
        return solved.bindings

    def _mismatch(self, at: int, found: inference.Difference, solved: inference.Inference) -> ArgumentError:
        label, pattern, _ = self.pieces[at]
        reasons = []
        for variable in solved.behind(pattern, found):
            source = solved.sources.get(variable)
            if source != at and variable.kind is not Kind.TYPE:
                origin = "dims" if source is None else f"`{self.pieces[source].label}`"
                reasons.append(f"{variable} is {solved.bindings[variable]}, from {origin}")
            elif source is not None and source != at:
                reasons.append(f"it must be like `{self.pieces[source].label}`")
        because = f" ({'; '.join(reasons)})" if reasons else ""
        expected, actual = found.expected, found.actual
        if isinstance(expected, List) and isinstance(actual, List):
            return self._refusal(
                label, f"must have {expected.length} items{because}, but has {actual.length}. Pass that many."
            )
        hint = "Pass a value of that type."
        if isinstance(expected, Tensor) and isinstance(actual, Tensor) and not expected.shape.pack:
            if expected.shape == actual.shape:
                hint = f"Convert it to {_NUMPY_NAMES.get(str(expected.element))}."
            elif hints.without_ones(expected.shape) == hints.without_ones(actual.shape):
                hint = "Reshape it."
            elif expected.shape.dims == actual.shape.dims[::-1]:
                hint = "Transpose it."
        return self._refusal(label + found.path, f"must be {expected}{because}, but is {actual}. {hint}")


def signature_order(item: Item, values: Sequence[Any]) -> list[int]:
    """For each leaf in the order of the signature, its position in the order of the values' own dicts."""
    positions = itertools.count()

    def ordered(pattern: Type | None, value: Any) -> list[int]:
        if isinstance(value, Mapping):
            fields = dict(zip(pattern.names, pattern.fields, strict=True)) if isinstance(pattern, Struct) else {}
            parts = {name: ordered(fields.get(name), part) for name, part in value.items()}
            return [position for name in fields or sorted(parts) for position in parts[name]]
        if not isinstance(value, list | tuple):
            return [next(positions)]
        patterns = pattern.parts if isinstance(pattern, List | Tuple) else (None,)
        return [position for each, part in zip(itertools.cycle(patterns), value) for position in ordered(each, part)]

    return [
        at for parameter, value in zip(item.parameters, values, strict=True) for at in ordered(parameter.type, value)
    ]


def _type_of(form: Form) -> Type:
    kind, first, *rest = form
    if kind == "array":
        return Tensor(first, Shape(None, tuple(map(Size.of, rest[0]))))
    if kind == "number":
        return Literal(first)
    if kind == "length":
        return List(_NOTHING, Size.of(first))
    parts = tuple(inference.default(_type_of(each)) for each in form[-1])
    return Struct("", None, (), first, parts) if kind == "dict" else Tuple(parts, kind == "list")


def read_dims(item: Item, dims: object) -> dict[Variable, Bound]:
    if not isinstance(dims, Mapping):
        raise ArgumentError(f'{item.name}: dims is a dict like {{"H": 4}}, but got {describe(dims)}.')
    known = [name for name, variable in item.generics.items() if variable.kind is Kind.DIMENSION]
    for name, size in dims.items():
        if name not in known:
            hint = suggestion(str(name), known) or f" It has {', '.join(known) or 'none'}."
            raise ArgumentError(f"{item.name} has no dimension {name!r}.{hint}")
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or not 1 <= int(size) <= limits.EXTENT:
            raise ArgumentError(
                f"{item.name}: {name} is an integer from 1 to {limits.EXTENT:,}, but got {describe(size)}."
            )
    return {item.generics[name]: Size.of(int(size)) for name, size in dims.items()}


def require_all(item: Item, bindings: types.Bindings, remedy: str) -> None:
    if missing := [name for name, variable in item.generics.items() if variable not in bindings]:
        is_size = item.generics[missing[0]].kind is Kind.DIMENSION
        how = remedy.format(missing[0]) if is_size else "Call it from a function that gives it."
        others = f" Nor does anything determine {', '.join(missing[1:])}." if missing[1:] else ""
        raise ArgumentError(f"{item.name}: nothing that was given determines {missing[0]}. {how}{others}")


def assembled(type: Type, leaves: Iterator[Any]) -> Any:
    if isinstance(type, Tensor):
        return next(leaves)
    if isinstance(type, List):
        return [assembled(type.item, leaves) for _ in range(number(type.length))]
    parts = [assembled(part, leaves) for part in type.parts]
    if isinstance(type, Struct):
        return dict(zip(type.names, parts, strict=True))
    return parts if isinstance(type, Tuple) and type.is_python_list else tuple(parts)
