"""Has the compiler work out kernels' default arguments and structs' initializers, as the initial values of variables.

Each expression is repeated right beside its declaration. At the end of the source, a macro or a name in it could mean
something else, and the declaration could be one that `#if` leaves out.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ricci.errors import CompileError
from ricci.ptx import demangling
from ricci.runtime import cpp_types
from ricci.runtime.compiler import declarations
from ricci.runtime.compiler.declarations import Declared, Default, Texts
from ricci.runtime.compiler.insertions import Insertion
from ricci.runtime.cpp_types import CppField, CppType
from ricci.runtime.typed_entries import TypedEntry

_VALUE = re.compile(r"\.[bu](\d+)\s+ricci_default_(\d+)\[(\d+)\](?:\s*=\s*\{([\d,\s]*)\})?;")
_PROBE = re.compile(r"ricci_(?:get_)?default_(\d+)")
_OF_ITS_PLACE = re.compile(r"\b(?:__LINE__|__COUNTER__|__builtin_LINE|this)\b")
_TO_HALF = r"__(?:float|double)2(?:half|bfloat16)(?:_rn)?|(?:\w+::)?(?:\w*half|\w*bfloat16|Half|BFloat16)"
_PARAMETER_TYPE = """
template <int N, class A, class... Rest> struct ricci_nth : ricci_nth<N - 1, Rest...> {};
template <class A, class... Rest> struct ricci_nth<0, A, Rest...> { using type = A; };
template <int N, class... A> __host__ __device__ typename ricci_nth<N, A...>::type ricci_parameter(void (*)(A...));
template <class T> __host__ __device__ T ricci_copy(const T&);
"""

Path = Sequence[int]  # a parameter's position, then that of each field on the way down
Answer = tuple[str, Path, str]  # a kernel's symbol, a path, and the bytes in hex


class Question(NamedTuple):
    symbol: str
    path: Path
    type: CppType
    candidates: list[Default]
    struct: str = ""  # for a field, an expression of its struct's type
    field: str = ""


def are_possible(entries: Mapping[str, TypedEntry], declared: Mapping[str, Declared]) -> bool:
    return any(
        any(each.fields for each in entry.types) or (symbol in declared and any(declared[symbol].defaults))
        for symbol, entry in entries.items()
    )


def questions(entries: Mapping[str, TypedEntry], declared: Mapping[str, Declared], texts: Texts) -> list[Question]:
    initializers = functools.cache(lambda struct: declarations.initializers(struct, texts))

    def of_fields(symbol: str, path: Path, type: CppType, struct: str) -> Iterator[Question]:
        name = re.search(r"\w+$", type.spelling.partition("<")[0])
        given = initializers(name[0]) if name and type.fields and not type.length else {}
        hidden = {each.name.rpartition("::")[2] for each in type.fields or () if "::" in each.name}
        for at, field in enumerate(type.fields or ()):
            if field.name in given and field.name not in hidden and not field.bits:
                yield Question(symbol, (*path, at), field.type, given[field.name], struct, field.name)
            yield from of_fields(symbol, (*path, at), field.type, struct + (f".{field.name}" if field.name else "[0]"))

    found = []
    for symbol, entry in entries.items():
        for at, type in enumerate(entry.types):
            if symbol in declared and declared[symbol].defaults[at]:
                found.append(Question(symbol, (at,), type, declared[symbol].defaults[at]))
            found += of_fields(symbol, (at,), type, f"ricci_parameter<{at}>(&{demangling.readable(symbol)})")
    return [each for each in found if not any(_OF_ITS_PLACE.search(one.expression) for one in each.candidates)]


def evaluate(asked: Sequence[Question], compile: Callable[[list[Insertion], str], str]) -> list[Answer]:
    """Those defaults that are constants. `compile` takes source to insert and to append, and gives PTX."""
    remaining = dict(enumerate(asked))
    while remaining:
        probes = [
            (_field_probe if each.field else _parameter_probe)(number, each) for number, each in remaining.items()
        ]
        inserted = [each for insertions, _ in probes for each in insertions]
        try:
            ptx = compile(inserted, _PARAMETER_TYPE + "\n".join(appendix for _, appendix in probes))
        except CompileError as error:
            if not error.log:  # the compiler did not get to judge them
                raise
            # Each probe has a line to itself, which the log quotes.
            blamed = set(map(int, _PROBE.findall(error.log))).intersection(remaining) or remaining
            remaining = {number: each for number, each in remaining.items() if number not in blamed}
        else:
            return [(*asked[number][:2], data.hex()) for number, data in _values(ptx)]
    return []


def _values(ptx: str) -> Iterator[tuple[int, bytes]]:
    for bits, number, count, listed in _VALUE.findall(ptx):
        data = b"".join(int(each).to_bytes(int(bits) // 8, "little") for each in re.findall(r"\d+", listed))
        yield int(number), data.ljust(int(count) * int(bits) // 8, b"\0")


def _parameter_probe(number: int, question: Question) -> tuple[list[Insertion], str]:
    """A function template with the kernel's own header, so that the kernel's template arguments fit it."""
    qualified, bracket, arguments = demangling.readable(question.symbol).partition("<")
    name = f"ricci_get_default_{number}"
    is_mangled = qualified != question.symbol  # or else nothing tells its namespace
    call = f"{qualified.rpartition('::')[0]}::{name}{bracket}{arguments}()" if is_mangled else f"{name}()"
    variable = f'extern "C" {{ __device__ decltype({call}) ricci_default_{number} = {call}; }}'
    inserted = []
    for each in question.candidates:
        box = _box("ricci_box", question, each, each.type.replace("__grid_constant__", ""))
        function = f"{each.template} __host__ __device__ constexpr auto {name}() {{ {box} return ricci_box{{}}; }}"
        inserted.append(_beside(each, function if is_mangled else f"{function} {variable}"))
    return inserted, variable if is_mangled else ""


def _field_probe(number: int, question: Question) -> tuple[list[Insertion], str]:
    """A nested struct cannot use the other fields, so an initializer that depends on them fails."""
    name, struct = f"ricci_get_default_{number}", f"decltype(ricci_copy({question.struct}))"
    inserted = [
        _beside(each, _box(name, question, each, f"decltype({question.field})")) for each in question.candidates
    ]
    check = f'static_assert(__is_aggregate({struct}), "");'
    return inserted, f"{check} __device__ {struct}::{name} ricci_default_{number} = {{}};"


def _box(name: str, question: Question, default: Default, type: str) -> str:
    """A struct that starts with the value. With a second field, PTX lists it as bytes."""
    expression = default.expression
    if cpp_types.is_half(question.type):  # which has no constant expressions; Ricci rounds it
        type, expression = "double", _unconverted(expression, default.type)
    return f"struct {name} {{ {type} ricci_value = {expression}; char ricci_end = 0; }};"


def _beside(default: Default, text: str) -> Insertion:
    return Insertion(*default[:3], text.replace("\\\n", "").replace("\n", " "))


def _unconverted(expression: str, type: str) -> str:
    """The number in `T(1)`, `(half)0.5f`, `static_cast<T>(1)` or `__float2half(2)`, but not in `T(1) / 3`."""
    name = "|".join(filter(None, [re.escape(type.removeprefix("const ").strip()), _TO_HALF]))
    bracketed = r"\((?:[^()]|\([^()]*\))*\)"
    cast = rf"\(\s*(?:{name})\s*\)\s*(-?[\w.]+(?:(?<=\de)[-+]\w+)?|{bracketed})"
    match = re.fullmatch(rf"{cast}|(?:static_cast\s*<\s*(?:{name})\s*>|{name})\s*({bracketed})", expression)
    return match[1] or match[2] if match else expression


def attach(entries: Mapping[str, TypedEntry], answers: Sequence[Answer]) -> dict[str, TypedEntry]:
    attached = dict(entries)
    for symbol, (position, *path), value in answers:
        entry, data = attached[symbol], bytes.fromhex(value)
        types, defaults = list(entry.types), list(entry.defaults or [None] * len(entry.types))
        if path:
            types[position] = _with_initializer(types[position], path, data)
        else:
            defaults[position] = _cut(data, types[position], entry.parameters[position].size)
        attached[symbol] = dataclasses.replace(entry, types=tuple(types), defaults=tuple(defaults))
    return attached


def _with_initializer(struct: CppType, path: Path, data: bytes) -> CppType:
    fields: list[CppField] = list(struct.fields or ())
    field = fields[path[0]]
    if path[1:]:
        fields[path[0]] = field._replace(type=_with_initializer(field.type, path[1:], data))
    else:
        fields[path[0]] = field._replace(default=_cut(data, field.type, field.type.size))
    return struct._replace(fields=tuple(fields))


def _cut(box: bytes, type: CppType, size: int) -> bytes | None:
    size = 8 if cpp_types.is_half(type) else size
    return box[:size] if len(box) > size else None
