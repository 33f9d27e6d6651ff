"""Reads the names and defaults of kernels' parameters from the text of their declarations.

The compiler says on which line each kernel is defined, so overloads and `#if` cannot mislead this. Whatever takes a
preprocessor to read, such as a kernel that a macro makes, is left out; debug information then gives the names.
"""

from __future__ import annotations

import bisect
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ricci.ptx import demangling, text
from ricci.ptx.image import Image
from ricci.ptx.parser import NAME
from ricci.runtime.compiler.request import TEXT_NAME

_FIRST_LOCATION = re.compile(rf"\.entry\s+({NAME})[^{{;]*\{{(?:(?!\.loc\b)[^}}])*\.loc\s+(\d+)\s+(\d+)")
_LITERAL = r""""(?:[^"\\\n]|\\.)*"|(?<!\w)'(?:[^'\\\n]|\\.)*'"""
_COMMENT_OR_DIRECTIVE = re.compile(
    rf"({_LITERAL})|//[^\n]*|/\*.*?(?:\*/|\Z)|^[ \t]*(#)(?:[^\\\n/]|\\.|/\*.*?\*/|/)*", re.DOTALL | re.MULTILINE
)
_CALL_OR_END = re.compile(rf"{_LITERAL}|([;{{}}])|\b(\w+)\s*(?:<[^;{{}}()]{{0,500}}>\s*)?\(")
# A `<` between spaces is taken for a comparison. Where that is wrong, so is the count of parameters.
_PUNCTUATION = re.compile(rf"{_LITERAL}|<<|<=|->|\s<\s|[<>()\[\]{{}},=;]")
_CLOSERS = dict(zip("([{<", ")]}>", strict=True))
_QUALIFIERS = re.compile(r"\b(?:const|volatile|struct|class|enum|union|typename|__restrict_*|__grid_constant__)\b")
_NAMED = re.compile(r"(.*[\w>*&])(?:\s+|(?<=[>*&]))([A-Za-z_]\w*)(?:\s*\[[^\]]*\])*", re.DOTALL)
_BUILT_IN_WORDS = frozenset({"int", "long", "short", "char", "float", "double", "bool", "signed", "unsigned"})


class Declared(NamedTuple):
    names: list[str]  # empty for a parameter that has none
    defaults: list[list[str] | None]  # the template's header, the parameter's type, and the expression


class _Parameter(NamedTuple):
    name: str
    type: str
    default: str


class _Declaration(NamedTuple):
    lines: range
    is_definition: bool
    template: str
    parameters: list[_Parameter] | None  # None if they cannot be read


def find(image: Image, texts: Mapping[str, str]) -> dict[str, Declared]:
    """What the sources, which `texts` has by path, declare for each kernel of the PTX."""
    ptx, entries = image.data.decode("ascii"), image.entries or {}
    names = {symbol: demangling.readable(symbol).partition("<")[0].rpartition("::")[2] for symbol in entries}
    by_file: defaultdict[tuple[str, str], list[_Declaration]] = defaultdict(list)
    by_name: defaultdict[str, list[_Declaration]] = defaultdict(list)
    wanted = set(names.values())
    for path, source in {_identity(path): source for path, source in texts.items()}.items():
        for name, declaration in _declarations(source, wanted) if "void" in source else ():
            by_file[path, name].append(declaration)
            by_name[name].append(declaration)
    files = {number: _identity(path) for number, path in text.source_files(ptx).items()}
    found = {}
    for symbol, file, line in _FIRST_LOCATION.findall(text.without_comments(ptx)):
        here = by_file[files.get(int(file), ""), names[symbol]]
        definitions = [each for each in here if each.is_definition and int(line) in each.lines]
        parameters = definitions[0].parameters if len(definitions) == 1 else None
        if parameters is not None and len(parameters) == len(entries[symbol].parameters):
            defaults = _defaults(definitions[0], by_name[names[symbol]])
            found[symbol] = Declared([each.name for each in parameters], defaults)
    return found


def _identity(path: str) -> str:
    return TEXT_NAME if os.path.basename(path) == TEXT_NAME else os.path.realpath(path)


def _defaults(definition: _Declaration, namesakes: list[_Declaration]) -> list[list[str] | None]:
    """C++ gives a default once, and often where a header declares the kernel."""

    def types(declaration: _Declaration) -> list[str]:
        return ["".join(_QUALIFIERS.sub("", each.type).split()) for each in declaration.parameters or ()]

    own = types(definition)
    same = [each for each in namesakes if types(each) == own and bool(each.template) == bool(definition.template)]
    # With two such definitions, as in two namespaces, nothing tells which of them a declaration is for.
    if sum(each.is_definition for each in same) > 1:
        same = [definition]
    defaults: list[list[str] | None] = []
    for at in range(len(own)):
        given = {(each.template, *each.parameters[at][1:]) for each in same if each.parameters}
        with_default = [list(each) for each in given if each[2]]
        defaults.append(with_default[0] if len(with_default) == 1 else None)
    return defaults


def _declarations(source: str, names: Collection[str]) -> Iterator[tuple[str, _Declaration]]:
    code = _COMMENT_OR_DIRECTIVE.sub(_blank, source)
    line_ends = [each.start() for each in re.finditer("\n", code)]
    start = done = 0
    for match in _CALL_OR_END.finditer(code):
        if match[1]:
            start = match.end()
        elif (
            match[2] in names and match.start() >= done and re.search(r"\bvoid\b", head := code[start : match.start()])
        ):
            pieces, done = _split(code, match.end())
            end = re.compile(r"[;{]|\Z").search(code, done)
            first, last = (
                bisect.bisect_left(line_ends, each) + 1 for each in (match.start() - len(head.lstrip()), done)
            )
            parameters = [] if pieces in ([("", "")], [("void", "")]) else [_parameter(*each) for each in pieces]
            readable = [each for each in parameters if each is not None]
            yield (
                match[2],
                _Declaration(
                    range(first, last + 1),
                    bool(end and end[0] == "{"),
                    _template(head),
                    readable if len(readable) == len(parameters) else None,
                ),
            )


def _blank(match: re.Match[str]) -> str:
    """Keeps a literal, the line ends of a comment, and the `#` of a directive."""
    return match[1] or (match[2] or " ") + "\n" * match[0].count("\n")


def _split(code: str, start: int, closer: str = ")") -> tuple[list[tuple[str, str]], int]:
    """The items of the list that begins at `start`, each split at its `=`, and the position after the list."""
    items, opened, equals = [], [closer], None
    for mark in _PUNCTUATION.finditer(code, start):
        if mark[0] in _CLOSERS:
            opened.append(_CLOSERS[mark[0]])
        elif mark[0] in ")]}" or mark[0] == opened[-1]:
            while opened and opened.pop() != mark[0]:  # an angle bracket that is still open was a comparison
                pass
        elif mark[0] == "=" and len(opened) == 1 and equals is None:
            equals = mark.start()
        if not opened or mark[0] == ";" or (mark[0] == "," and len(opened) == 1):
            default = "" if equals is None else code[equals + 1 : mark.start()]
            items.append((code[start : equals or mark.start()].strip(), default.strip()))
            start, equals = mark.end(), None
            if mark[0] != ",":
                return items, start
    return [("#", "")], len(code)


def _template(head: str) -> str:
    match = re.search(r"\btemplate\s*<", head)
    return head[match.start() : _split(head, match.end(), ">")[1]] if match else ""


def _parameter(declarator: str, default: str) -> _Parameter | None:
    if re.search(r"[#(]|\.\.\.", declarator) or "#" in default:
        return None
    match = _NAMED.fullmatch(_QUALIFIERS.sub(" ", declarator).strip().replace("  ", " "))
    if not match or match[2] in _BUILT_IN_WORDS:
        return _Parameter("", declarator, default)
    before, _, after = re.split(rf"(\b{match[2]}\b)(?!.*\b{match[2]}\b)", declarator, maxsplit=1, flags=re.DOTALL)
    return _Parameter(match[2], f"{before.strip()}{'*' if '[' in after else ''}", default)
