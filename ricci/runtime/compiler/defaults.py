"""Has the compiler work out the default arguments of kernels, as the initial values of variables."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ricci.errors import CompileError
from ricci.ptx import demangling
from ricci.runtime import cpp_types
from ricci.runtime.compiler.declarations import Declared
from ricci.runtime.typed_entries import TypedEntry

_VALUE = re.compile(r"\.[bu](\d+)\s+ricci_default_(\d+)\[(\d+)\](?:\s*=\s*\{([\d,\s]*)\})?;")


class Question(NamedTuple):
    symbol: str
    position: int
    template: str
    type: str
    expression: str


def questions(entries: Mapping[str, TypedEntry], declared: Mapping[str, Declared]) -> list[Question]:
    found = []
    for symbol, entry in entries.items():
        for position, default in enumerate(declared[symbol].defaults if symbol in declared and entry.types else ()):
            if default:
                template, type, expression = default
                if cpp_types.is_half(entry.types[position]):  # which has no constant expressions; Ricci rounds it
                    type, expression = "double", _unconverted(expression, type)
                found.append(Question(symbol, position, template, type.replace("__grid_constant__", ""), expression))
    return found


def _unconverted(expression: str, type: str) -> str:
    """The number in `T(1)`, `(half)0.5f`, `static_cast<T>(1)` or `__float2half(2)`."""
    name = re.escape(type.removeprefix("const ").strip())
    conversion = rf"\(\s*{name}\s*\)|(?:static_cast\s*<\s*{name}\s*>|{name}|__float2(?:half|bfloat16)(?:_rn)?)(?=\s*\()"
    return re.sub(rf"^(?:{conversion})", "", expression)


def evaluate(asked: Sequence[Question], compile: Callable[[str], str]) -> list[str | None]:
    """The bytes of each default in hex, or None if it is no constant. `compile` takes more source, and gives PTX."""
    box = "\ntemplate <class T> struct ricci_box { T value; char end; };\n"
    try:
        ptx = compile(box + "".join(_probe(number, each) for number, each in enumerate(asked)))
    except CompileError as error:
        if not error.log:  # the compiler did not get to judge them
            raise
        # Instantiations of one template mostly fail together.
        texts = list(dict.fromkeys(each[2:] for each in asked))
        if len(texts) == 1:
            return [None] * len(asked)
        first = set(texts[: len(texts) // 2])
        halves = [each for each in asked if each[2:] in first], [each for each in asked if each[2:] not in first]
        answers = {each: value for half in halves for each, value in zip(half, evaluate(half, compile), strict=True)}
        return [answers[each] for each in asked]
    values: list[str | None] = [None] * len(asked)
    for bits, number, count, listed in _VALUE.findall(ptx):
        data = b"".join(int(each).to_bytes(int(bits) // 8, "little") for each in re.findall(r"\d+", listed))
        values[int(number)] = data.ljust(int(count) * int(bits) // 8, b"\0").hex()
    return values


def _probe(number: int, question: Question) -> str:
    """The default is that of a function in the kernel's own namespace, with the kernel's template arguments."""
    qualified, bracket, arguments = demangling.readable(question.symbol).partition("<")
    namespaces, name = qualified.split("::")[:-1], f"ricci_get_default_{number}"
    function = (
        f"{question.template} __host__ __device__ constexpr auto {name}"
        f"({question.type} ricci_value = {question.expression}) {{ return ricci_value; }}"
    )
    call = f"{'::'.join([*namespaces, name])}{bracket}{arguments}()"
    return (
        f"{''.join(f'namespace {each} {{ ' for each in namespaces)}{function}{' }' * len(namespaces)}\n"
        f"__device__ ricci_box<decltype({call})> ricci_default_{number} = {{{call}}};\n"
    )


def attach(
    entries: Mapping[str, TypedEntry], asked: Sequence[Question], values: Sequence[str | None]
) -> dict[str, TypedEntry]:
    attached = dict(entries)
    for (symbol, position, *_), value in zip(asked, values, strict=True):
        entry = attached[symbol]
        size = 8 if cpp_types.is_half(entry.types[position]) else entry.parameters[position].size
        if value is not None and len(value) > 2 * size:
            defaults = list(entry.defaults or [None] * len(entry.parameters))
            defaults[position] = bytes.fromhex(value)[:size]
            attached[symbol] = dataclasses.replace(entry, defaults=tuple(defaults))
    return attached
