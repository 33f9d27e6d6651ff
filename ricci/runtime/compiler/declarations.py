"""Reads the names and defaults of kernels' parameters, and structs' initializers, from the text of their declarations.

The compiler says on which line each kernel is defined, so overloads and `#if` cannot mislead this. Whatever takes a
preprocessor to read, such as a kernel that a macro makes, is left out; debug information then gives the names.
"""

from __future__ import annotations

import bisect
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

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
_HEAD_START = re.compile(r"(?:.*#)?\s*", re.DOTALL)
_STRUCT_MARK = re.compile(rf"{_LITERAL}|[;{{}}()]")
_NO_FIELD = re.compile(r"\b(?:static|using|typedef|friend|template|operator|enum|struct|union|class)\b|[#(]")
_INITIALIZED = re.compile(r"[^{]*?(\w+)\s*(?:\[[^\]]*\]\s*)*(\{.*)?", re.DOTALL)

Texts = Callable[[str], Mapping[str, str]]  # the sources that have a word, by path


class Default(NamedTuple):
    """A default argument or a field's initializer, with a place beside it where another declaration can go."""

    path: str
    line: int
    column: int
    expression: str
    type: str = ""  # of a parameter
    template: str = ""  # the header of its kernel


class Declared(NamedTuple):
    names: list[str]  # empty for a parameter that has none
    defaults: list[list[Default]]  # each that may be the parameter's; the compiler knows which one it reads

    @classmethod
    def from_json(cls, names: list[str], defaults: list[list[list[Any]]]) -> Declared:
        return cls(names, [[Default(*each) for each in listed] for listed in defaults])


class _Parameter(NamedTuple):
    name: str
    type: str
    default: str


class _Declaration(NamedTuple):
    place: tuple[str, int, int]
    lines: range
    is_definition: bool
    template: str
    parameters: list[_Parameter] | None  # None if they cannot be read


def find(image: Image, texts: Texts) -> dict[str, Declared]:
    """What the sources declare for each kernel of the PTX."""
    ptx, entries = image.data.decode("ascii"), image.entries or {}
    names = {symbol: demangling.readable(symbol).partition("<")[0].rpartition("::")[2] for symbol in entries}
    by_file: defaultdict[tuple[str, str], list[_Declaration]] = defaultdict(list)
    by_name: defaultdict[str, list[_Declaration]] = defaultdict(list)
    wanted = set(names.values())
    for identity, (path, source) in {_identity(each[0]): each for each in texts("__global__").items()}.items():
        for name, declaration in _declarations(path, source, wanted):
            by_file[identity, name].append(declaration)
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


def _defaults(definition: _Declaration, namesakes: list[_Declaration]) -> list[list[Default]]:
    """C++ gives a default once, and often where a header declares the kernel."""

    def types(declaration: _Declaration) -> list[str]:
        return ["".join(_QUALIFIERS.sub("", each.type).split()) for each in declaration.parameters or ()]

    own = types(definition)
    same = [each for each in namesakes if types(each) == own and bool(each.template) == bool(definition.template)]
    # With two such definitions, as in two namespaces, nothing tells which of them a declaration is for.
    if sum(each.is_definition for each in same) > 1:
        same = [definition]
    defaults: list[list[Default]] = [[] for _ in own]
    for each in same:
        for listed, parameter in zip(defaults, each.parameters or (), strict=True):
            if parameter.default:
                listed.append(Default(*each.place, parameter.default, parameter.type, each.template))
    return defaults


def initializers(struct: str, texts: Texts, derived: Collection[str] = ()) -> dict[str, list[Default]]:
    """For each field of the structs of this name and of their bases, unless a constructor may override them."""
    found = defaultdict(list)
    head = re.compile(rf"\bstruct\s+(?:\w+\([^()]*\)\s*)*{struct}\b([^;{{}}()]*)\{{")
    for path, source in texts(struct).items():
        code = _COMMENT_OR_DIRECTIVE.sub(_blank, source) if head.search(source) else ""
        for match in head.finditer(code):
            members = list(_members(code, match.end()))
            barred = rf"(?<!~)\b{struct}\s*\((?![^()]*\)\s*=\s*default)|\b(?:private|protected|virtual)\b"
            if any(re.search(barred, code[start:end]) for start, end in members):
                continue
            for start, end in members:
                for name, expression in _initialized(code[start:end]):
                    found[name].append(Default(path, *_place(code, end), expression))
            bases = re.findall(r"(\w+)\s*(?:,|$)", re.sub(r"<.*>", "", match[1], flags=re.DOTALL).partition(":")[2])
            for base in sorted({*bases} - {struct, *derived}):
                for name, listed in initializers(base, texts, [struct, *derived]).items():
                    found[name] += listed
    return found


def _members(code: str, start: int) -> Iterator[tuple[int, int]]:
    """The span of each declaration in the struct whose body begins at `start`."""
    depth, is_function = 0, False
    for mark in _STRUCT_MARK.finditer(code, start):
        is_function |= mark[0] == "(" and not depth and "=" not in code[start : mark.start()].partition("operator")[0]
        depth += (mark[0] in ("(", "{")) - (mark[0] in (")", "}"))
        if depth < 0:
            return
        if not depth and (mark[0] == ";" or (mark[0] == "}" and is_function)):
            yield start, mark.end()
            start, is_function = mark.end(), False


def _initialized(member: str) -> Iterator[tuple[str, str]]:
    """The names that a declaration such as `int a = 1, b{2}, c;` initializes, each with its expression."""
    items, _ = _split(member.lstrip("# \t\n"), 0, ";")
    for declarator, expression in [] if _NO_FIELD.search(items[0][0].partition("{")[0]) else items:
        if (match := _INITIALIZED.fullmatch(declarator)) and (expression or match[2]):
            yield match[1], expression or match[2]


def _place(code: str, position: int) -> tuple[int, int]:
    return code.count("\n", 0, position) + 1, position - code.rfind("\n", 0, position) - 1


def _declarations(path: str, source: str, names: Collection[str]) -> Iterator[tuple[str, _Declaration]]:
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
                    (path, *_place(code, start + len(_HEAD_START.findall(head)[0]))),
                    range(first, last + 1),
                    bool(end and end[0] == "{"),
                    _template(head),
                    readable if len(readable) == len(parameters) else None,
                ),
            )


def _blank(match: re.Match[str]) -> str:
    """Keeps a literal, and the `#` of a directive. What follows keeps its line and column."""
    return match[1] or (match[2] or " ") + re.sub(r"[^\n]", " ", match[0][1:])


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
