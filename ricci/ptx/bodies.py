"""Reads all of a PTX module: variables, functions and, on request, each function's statements."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator

from ricci.errors import PtxError
from ricci.ptx import text as texts
from ricci.ptx.limits import MAX_NESTING, MAX_NUMBERED_NAMES
from ricci.ptx.operands import read_initializer, read_operands
from ricci.ptx.parser import FUNCTION_ATTRIBUTE, LINE_DIRECTIVE, NAME, NUMBER, integer, scalar_bytes
from ricci.ptx.syntax import Function, Instruction, Label, Location, Malformed, Name, Scope, Variable, Vector

_LINKAGE = r"(?:\.(?:visible|extern|weak|common)\b\s*)*"
_STATEMENT = re.compile(
    rf"""(?P<brace>[{{}}])
    | (?P<label>{NAME})\s*:(?!:)(?:\s*\.(?P<list>branchtargets|calltargets|callprototype)\b(?P<targets>[^;]*);)?
    | (?:@\s*(?P<negated>!?)\s*(?P<guard>{NAME})\s+)?
        (?P<opcode>[a-z]\w*(?:[ \t]*\.[a-zA-Z\d][\w:]*)*)(?![\w.:])(?P<operands>[^;]*);
    | {LINE_DIRECTIVE}
    | \.address_size\s+(?P<address_size>\d+)
    | (?P<ignored>\.version\s+[\d.]+ | \.target\s+\w+(?:\s*,\s*\w+)* | \.section\b[^{{}}]*\{{[^}}]*\}}
        | \.(?:nv_intermediate_source|metadata)_section\s*\{{(?:[^{{}}]*\{{[^{{}}]*\}})*[^{{}}]*\}}
        | \.pragma\b[^;]*; | ;)
    | \.alias\s+(?P<alias>{NAME})\s*,\s*(?P<aliased>{NAME})\s*;
    | {_LINKAGE}\.(?P<kind>entry|func)\b\s*{FUNCTION_ATTRIBUTE}
        (?:\((?P<results>[^()]*)\)\s*)?(?P<function>{NAME})(?![\w$])
        (?:\s*\((?P<parameters>[^()]*)\))?(?P<directives>(?:[^{{;()]|(?<="");)*)(?P<opener>[{{;])
    | (?P<declaration>\.[^;]*);""",
    re.VERBOSE,
)
_SPACE = re.compile(r"\s*")
_BRACE = re.compile(r"[{}]")
_QUALIFIER = re.compile(rf"\s*(?:\.align\s+({NUMBER})|\.attribute\s*\((?:[^()]|\([^()]*\))*\)|\.([\w:]+))")
_DECLARATOR = re.compile(rf"\s*({NAME})\s*(?:<\s*(\d{{1,9}})\s*>)?\s*((?:\[\s*(?:{NUMBER})?\s*\]\s*)*)")
_DIRECTIVE = re.compile(rf"\.(\w+)\s*((?:{NUMBER}\s*,?\s*)*)")
_SPACES = ("reg", "param", "global", "const", "shared", "local", "tex")
_FAMILY = re.compile(r"<\s*(\d{1,9})\s*>")
_WORDS_BEFORE_FAMILY = re.compile(rf"\.({'|'.join(_SPACES)}|branchtargets)\b")


class Unit:
    """A module's normalized text, and what it declares."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.address_size = 64
        self.variables: dict[str, Variable] = {}
        self.functions: dict[str, Function] = {}
        self._files: dict[int, str] | None = None
        self._code = texts.without_comments(text)
        self._bodies: dict[Function, Scope] = {}
        self._check_families()
        self._read_declarations()

    def files(self) -> dict[int, str]:
        if self._files is None:
            self._files = texts.source_files(self.text)
        return self._files

    def error(self, line: int, message: object) -> PtxError:
        return texts.error_on_line(self.text, line, str(message))

    def body(self, function: Function) -> Scope:
        if function not in self._bodies:
            assert function.body is not None
            self._bodies[function] = self._read_body(*function.body)
        return self._bodies[function]

    def _check_families(self) -> None:
        """Limits the names that declarations such as `a<N>` make. Registers are exempt, as they cost nothing each."""
        code, total, done, is_register = self._code, 0, 0, False
        for family in _FAMILY.finditer(code):
            words = _WORDS_BEFORE_FAMILY.findall(code, done, family.start())
            is_register, done = words[-1] == "reg" if words else is_register, family.end()
            total += 0 if is_register else int(family[1])
            if total > MAX_NUMBERED_NAMES:
                message = f"more than {MAX_NUMBERED_NAMES:,} variables and labels are declared as name<N>. Use arrays."
                raise texts.error_at(code, family.start(), message)

    def _statements(self, position: int, end: int, line: int) -> Iterator[tuple[re.Match[str], int, int]]:
        """Each statement, with its line and its end, which for a function is that of its body."""
        code, counted = self._code, position
        while (position := _SPACE.match(code, position, end).end()) < end:  # type: ignore[union-attr]
            line, counted = line + code.count("\n", counted, position), position
            match = _STATEMENT.match(code, position, end)
            if not match:
                raise self.error(line, "this is not a statement, or its semicolon is missing.")
            position = self._closing_brace(match.end(), line) if match["opener"] == "{" else match.end()
            yield match, line, position

    def _closing_brace(self, start: int, line: int) -> int:
        depth = 1
        for brace in _BRACE.finditer(self._code, start):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                return brace.end()
        raise self.error(line, "this function has no closing brace. Is the file cut short?")

    def _read_declarations(self) -> None:
        aliases = {}
        for match, line, end in self._statements(0, len(self._code), 1):
            try:
                if match["function"]:
                    self._add_function(_function(match, line, end))
                elif match["declaration"]:
                    for variable in _variables(match["declaration"], line):
                        if not (variable.external and variable.name in self.variables):
                            self.variables[variable.name] = variable
                elif match["address_size"]:
                    self.address_size = 32 if match["address_size"] == "32" else 64
                elif match["alias"]:
                    aliases[match["alias"]] = match["aliased"]
                elif not (match["ignored"] or match["unused"] or match["loc"]):
                    raise Malformed("this belongs inside a function.")
            except Malformed as error:
                raise self.error(line, error) from None
        self.functions.update(
            {alias: self.functions[name] for alias, name in aliases.items() if name in self.functions}
        )

    def _add_function(self, function: Function) -> None:
        earlier = self.functions.get(function.name)
        if earlier is None or earlier.body is None:
            self.functions[function.name] = function
        elif function.body:
            raise Malformed(f"{function.name} is defined twice.")

    def _read_body(self, start: int, end: int, first_line: int) -> Scope:
        scopes = [Scope()]
        location = None
        locations: dict[tuple[str, ...], Location] = {}
        for match, line, _ in self._statements(start, end, first_line):
            statements = scopes[-1].statements
            try:
                if match["opcode"]:
                    statements.append(_instruction(match, line, location))
                elif match["loc"]:
                    location = _location(match["loc"], match["inlined"], locations)
                elif match["label"]:
                    listed = _targets(match["targets"]) if match["list"] == "branchtargets" else ()
                    statements.append(Label(match["label"], line, tuple(listed) if match["list"] else None))
                elif match["declaration"]:
                    statements += _variables(match["declaration"], line)
                elif match["brace"] == "{":
                    if len(scopes) > MAX_NESTING:
                        raise Malformed(f"blocks are nested more than {MAX_NESTING} deep.")
                    scopes.append(Scope())
                    statements.append(scopes[-1])
                elif match["brace"] and len(scopes) > 1:
                    scopes.pop()
                elif not (match["ignored"] or match["unused"]):
                    raise Malformed("this cannot stand inside a function.")
            except Malformed as error:
                raise self.error(line, error) from None
        return scopes[0]


def _instruction(match: re.Match[str], line: int, location: Location | None) -> Instruction:
    name = "".join(match["opcode"].split())
    guard = Name(match["guard"], negated=bool(match["negated"])) if match["guard"] else None
    try:
        return Instruction(
            name, read_operands(match["operands"].strip(), name.startswith("call")), guard, line, location
        )
    except Malformed as error:
        return Instruction(name, (), guard, line, location, str(error))


def _targets(listed: str) -> Iterator[str]:
    for name, count in re.findall(rf"({NAME})(?:\s*<\s*(\d{{1,9}})\s*>)?", listed):
        yield from (f"{name}{number}" for number in range(int(count))) if count else (name,)


def _split_at_commas(text: str) -> Iterator[str]:
    """Splits at the commas that are outside braces."""
    depth = start = 0
    for mark in re.finditer(r"\{[^{}]*\}|[{},]", text):
        depth += (mark[0] == "{") - (mark[0] == "}")
        if mark[0] == "," and not depth:
            yield text[start : mark.start()]
            start = mark.end()
    yield text[start:]


def _location(place: str, inlined: str | None, known: dict[tuple[str, ...], Location]) -> Location:
    """The place, with the outermost one that it was inlined into."""
    key, caller = tuple(place.split()), None
    if inlined:
        outer = tuple(inlined.split())
        caller = known.get(outer) or Location(int(outer[0][:9]), int(outer[1][:9]))
    known[key] = Location(int(key[0][:9]), int(key[1][:9]), caller and (caller.inlined_at or caller))
    return known[key]


def _function(match: re.Match[str], line: int, end: int) -> Function:
    results, parameters = (
        tuple(variable for each in listed.split(",") for variable in _variables(each, line)) if listed.strip() else ()
        for listed in (match["results"] or "", match["parameters"] or "")
    )
    directives = {
        name: tuple(map(integer, re.findall(NUMBER, numbers)))
        for name, numbers in _DIRECTIVE.findall(match["directives"])
    }
    body = (match.end(), end - 1, line + match[0].count("\n")) if match["opener"] == "{" else None
    return Function(match["function"], match["kind"] == "entry", results, parameters, directives, line, body)


def _variables(declaration: str, line: int) -> Iterator[Variable]:
    words: list[str] = []
    alignment, position = 1, 0
    while qualifier := _QUALIFIER.match(declaration, position):
        position = qualifier.end()
        if qualifier[2]:
            words.append(qualifier[2])
        elif qualifier[1] and "ptr" not in words:  # after .ptr, an alignment is the pointee's
            alignment = integer(qualifier[1])
    space = next((word for word in words if word in _SPACES), None)
    scalar = next((word for word in words if word == "pred" or scalar_bytes(word)), None)
    if space is None or scalar is None:
        raise Malformed("a declaration needs a state space and a type, as in .reg .u32 %r;.")
    if alignment & (alignment - 1) or not 0 < alignment <= 1 << 20:
        raise Malformed("an alignment must be a power of two, up to 2^20.")
    width = next((int(word[1]) for word in words if word in ("v2", "v4", "v8")), 1)
    size = scalar_bytes(scalar) or 1
    for piece in _split_at_commas(declaration[position:]):
        named, _, initial = piece.partition("=")
        declarator = _DECLARATOR.fullmatch(" ".join(named.split()))
        if not declarator:
            raise Malformed("expected a name in this declaration. Is a semicolon missing?")
        extents = [integer(each) if each.strip() else 0 for each in re.findall(r"\[([^]]*)\]", declarator[3])]
        count = int(declarator[2]) if declarator[2] else None
        variable = Variable(
            declarator[1], space, scalar, size, line, width, tuple(extents), max(alignment, size * width), count
        )
        initializer = read_initializer(initial.strip()) if initial else None
        if extents and not extents[0] and isinstance(initializer, Vector):
            nested = initializer.items and isinstance(initializer.items[0], Vector)
            extents[0] = -(-len(initializer.items) // (1 if nested else math.prod(extents[1:]) * width or 1))
        variable = dataclasses.replace(
            variable, extents=tuple(extents), external="extern" in words, initializer=initializer
        )
        if count is None or space == "reg":
            yield variable
        else:
            yield from (
                dataclasses.replace(variable, name=f"{variable.name}{each}", count=None) for each in range(count)
            )
