"""Joins modules of PTX that use each other's functions and variables."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ricci.errors import PtxError
from ricci.ptx import binary, compatibility, demangling, isa, text
from ricci.ptx.image import Image
from ricci.ptx.parser import FUNCTION_ATTRIBUTE, NAME, NUMBER, integer, scalar_bytes
from ricci.ptx.variables import WORD

_EXTERNAL = re.compile(rb"\.extern\s+\.(?!shared)[^;]*;")
_PROVIDED = re.compile(r"(?:v?f?printf|malloc|free)$|__(?:assert|cuda|nv|prof)|cuda|cnp")  # by the driver
_STRING = r'"[^"\n]*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LINE = re.compile(
    rf"\.(?:version|address_size)\s+[\d.]+|\.target\s+\w+(?:\s*,\s*\w+)*|\.file\s+\d+\s*{_STRING}(?:\s*,\s*{NUMBER})*"
)
_MARK = re.compile(rf"\.pragma\b[^;]*;|{_STRING}|[{{}};]")
_LINKAGE = re.compile(r"\.(visible|extern|weak|common)\b\s*")
_FUNCTION = re.compile(
    rf"\.(?P<kind>entry|func)\b\s*{FUNCTION_ATTRIBUTE}(?P<results>\([^()]*\))?\s*(?P<name>{NAME})\s*"
    r"(?P<parameters>\([^()]*\))?(?:\s*\.noreturn)?"
)
_VARIABLE = re.compile(
    rf"((?:\.align\s+{NUMBER}\s*|\.attribute\s*\((?:[^()]|\([^()]*\))*\)\s*|\.\w+\s*)+)(?<=[\s)])(?={NAME})"
)
_DECLARATOR = re.compile(r"(?:[^,{}]|\{[^;]*\})+")
_FILE_NUMBER = re.compile(r"(\.loc\s+|\.file\s+|\binlined_at\s+)(\d+)")
_NAME_OR_STRING = re.compile(rf"{_STRING}|{WORD.pattern}")
_DOUBLED = "is defined twice, in {}. Remove or rename one, or make a device function inline or static."
_MISMATCHED = "has different types in {}. Declare it in both as it is defined."


@dataclass
class _Symbol:
    name: str
    linkage: str  # empty if private to its module
    kind: str  # "entry", "func", or a variable's space
    text: str
    prototype: str  # of a function
    sizes: object  # of a function's results and parameters, or of a variable; None for an array of unknown length
    is_defined: bool
    origin: int


def missing(image: Image) -> list[str]:
    """The symbols that this code uses, and that another module must define."""
    declarations = _EXTERNAL.findall(image.data) if image.format == "PTX" else []
    try:
        # Most code declares only what the driver provides, and is then not read in full.
        if all(_PROVIDED.match(each.name) for each in _read(_without_comments(b"\n".join(declarations)), 0)[0]):
            return []
        code = _without_comments(image.data)
        return _undefined(_read(code, 0)[0], code)
    except PtxError:  # loading it explains that better
        return []


def missing_error(symbols: Sequence[str], user: str) -> PtxError:
    listed = ", ".join(demangling.spelled_out(each) or each for each in symbols[:12])
    return _error(f"{user} uses {listed}, but nothing defines that. Pass the module that does to ricci.link.")


def refuse_doubles(modules: Sequence[tuple[Image, str]]) -> None:
    """For code in any form. nvJitLink takes the first of two definitions, and says so only on the terminal."""
    owners: dict[str, int] = {}
    for origin, (image, _) in enumerate(modules):
        for symbol in _public_definitions(image):
            if owners.setdefault(symbol, origin) != origin:
                raise _conflict(symbol, _DOUBLED, owners[symbol], origin, [name for _, name in modules])


def _public_definitions(image: Image) -> list[str]:
    if image.format == "fatbin":
        return [symbol for member in binary.open_fatbin(image.data)[1][:1] for symbol in _public_definitions(member)]
    if image.format == "cubin":
        return list(binary.public_definitions(image))
    return [
        each.name
        for each in _read(_without_comments(image.data), 0)[0]
        if each.is_defined and each.linkage == "visible"
    ]


def join(modules: Sequence[tuple[Image, str]], target: str, *, is_complete: bool = True) -> str:
    """One module of PTX for `target` from these, each with its name. Unless `is_complete`, it may lack symbols."""
    names = [name for _, name in modules]
    units = _made_distinct([_without_comments(image.data) for image, _ in modules])
    read = [_read(code, origin) for origin, code in enumerate(units)]
    chosen: dict[str, _Symbol] = {}
    for symbols, _ in read:
        for symbol in symbols:
            chosen[symbol.name] = _preferred(chosen.get(symbol.name, symbol), symbol, names)
    for (symbols, _), code, name in zip(read, units, names, strict=True):
        if is_complete and (absent := [each for each in _undefined(symbols, code) if not chosen[each].is_defined]):
            raise missing_error(absent, name)
    # PTX wants each name declared before its use, and a variable may start as the address of anything.
    variables = {name: each for name, each in chosen.items() if not each.prototype}
    functions = [each for each in chosen.values() if each.prototype]
    declared = {each.name for symbols, _ in read for each in symbols if not each.is_defined}
    parts = [
        _header(modules, target),
        *(f"{each.prototype};" for each in functions if each.kind == "func" or each.name in declared),
        *(each.text for each in _in_order_of_use(variables)),
        *(each.text for each in functions if each.is_defined),
        *(each for _, others in read for each in others),
    ]
    return "\n".join(parts) + "\n"


def _error(message: str) -> PtxError:
    return PtxError(message, 500, "CUDA_ERROR_NOT_FOUND")


def _without_comments(ptx: bytes) -> str:
    return _COMMENT.sub(lambda match: match[1] or " ", ptx.decode("ascii"))


def _header(modules: Sequence[tuple[Image, str]], target: str) -> str:
    for image, name in modules:
        if not isa.runs_on(own := image.ptx_targets[0], compatibility.capability_of(target)):
            raise _error(f"{name} is for {own}, but this link is for {target}. Give the modules the same arch.")
    target = max(target, *(image.ptx_targets[0] for image, _ in modules), key=compatibility.newness)
    version = max(isa.minimum_version(target) or (0, 0), *(image.version or (0, 0) for image, _ in modules))
    return f".version {isa.dotted(version)}\n.target {target}\n.address_size 64\n"


def _made_distinct(units: list[str]) -> list[str]:
    """Gives each module its own file numbers, and renames the private symbols that another module has too."""
    symbols = [_read(code, origin)[0] for origin, code in enumerate(units)]
    owners = Counter(name for each in symbols for name in {symbol.name for symbol in each})
    distinct, files = [], 0
    for origin, (code, own) in enumerate(zip(units, symbols, strict=True)):
        private = (each for each in own if each.kind != "entry" and (not each.linkage or _is_dynamic_shared(each)))
        renamed = {each.name for each in private if owners[each.name] > 1}
        renamed.update(re.findall(r"\$L__info_string\d+", code))
        distinct.append(_renumbered(_renamed(code, renamed, f"${origin}"), files))
        files += max((int(number) for _, number in _FILE_NUMBER.findall(code)), default=0)
    return distinct


def _renamed(code: str, names: set[str], suffix: str) -> str:
    return _NAME_OR_STRING.sub(lambda match: match[0] + suffix if match[0] in names else match[0], code)


def _renumbered(code: str, earlier_files: int) -> str:
    return _FILE_NUMBER.sub(lambda match: f"{match[1]}{int(match[2]) + earlier_files}", code)


def _is_dynamic_shared(symbol: _Symbol) -> bool:
    return symbol.kind == "shared" and symbol.sizes is None


def _undefined(symbols: Sequence[_Symbol], code: str) -> list[str]:
    defined = {each.name for each in symbols if each.is_defined}
    declared = Counter(
        each.name
        for each in symbols
        if each.linkage == "extern" and not (each.name in defined or _is_dynamic_shared(each))
    )
    mentions = Counter(WORD.findall(code))
    return [name for name, count in declared.items() if mentions[name] > count and not _PROVIDED.match(name)]


def _preferred(old: _Symbol, new: _Symbol, names: Sequence[str]) -> _Symbol:
    if old is new:
        return new
    is_strong = [each.is_defined and each.linkage not in ("weak", "common") for each in (old, new)]
    if all(is_strong):
        raise _conflict(new.name, _DOUBLED, old.origin, new.origin, names)
    if old.kind != new.kind or (old.sizes != new.sizes and None not in (old.sizes, new.sizes)):
        raise _conflict(new.name, _MISMATCHED, old.origin, new.origin, names)
    return new if is_strong[1] or (new.is_defined and not old.is_defined) else old


def _conflict(symbol: str, problem: str, first: int, second: int, names: Sequence[str]) -> PtxError:
    where = (
        f"{names[first]} and {names[second]}"
        if names[first] != names[second]
        else f"modules {first + 1} and {second + 1}"
    )
    return _error(f"{demangling.spelled_out(symbol) or symbol} {problem.format(where)}")


def _in_order_of_use(variables: dict[str, _Symbol]) -> Iterator[_Symbol]:
    seen: set[str] = set()
    pending = [(name, False) for name in reversed(variables)]
    while pending:
        name, is_ready = pending.pop()
        if is_ready:
            yield variables[name]
        elif name not in seen:
            seen.add(name)
            pending += [
                (name, True),
                *((each, False) for each in WORD.findall(variables[name].text) if each in variables),
            ]


def _read(code: str, origin: int) -> tuple[list[_Symbol], list[str]]:
    """The symbols that a module declares, and those other statements that the joined module needs."""
    symbols: list[_Symbol] = []
    others = []
    for statement in _statements(code):
        linkage = _LINKAGE.match(statement)
        start, word = (linkage.end(), linkage[1]) if linkage else (0, "")
        if function := _FUNCTION.match(statement, start):
            sizes = [list(map(_size, (function[part] or "()")[1:-1].split(","))) for part in ("results", "parameters")]
            prototype, is_defined = statement[: function.end()], statement.endswith("}")
            symbols.append(
                _Symbol(function["name"], word, function["kind"], statement, prototype, sizes, is_defined, origin)
            )
        elif re.match(r"\.(?:file|alias|pragma|section\s+\.debug_str)\b", statement):
            others.append(statement)  # the other sections are for a debugger, and cannot be joined as text
        elif not re.match(r"\.(?:version|target|address_size|\w*section)\b|;", statement):
            symbols += _variables(statement, start, word, origin)
    return symbols, others


def _variables(statement: str, start: int, linkage: str, origin: int) -> Iterator[_Symbol]:
    head = _VARIABLE.match(statement, start)
    space = head and re.search(r"\.(global|const|shared|local|tex)\b", head[1])
    if not head or not space:
        raise PtxError(f"This is neither a function nor a variable, so it cannot be linked: {statement[:80]!r}")
    for declarator in _DECLARATOR.findall(statement[head.end() : -1]):
        named = declarator.partition("=")[0]
        name, whole = "".join(WORD.findall(named)[:1]), f"{statement[: head.end()]}{declarator.strip()};"
        yield _Symbol(name, linkage, space[1], whole, "", _size(head[1] + named), linkage != "extern", origin)


def _size(declaration: str) -> int | None:
    words = re.findall(r"\.(\w+)", declaration)
    size = max(map(scalar_bytes, words), default=0) * next((int(each[1]) for each in words if each in ("v2", "v4")), 1)
    for extent in re.findall(rf"\[\s*({NUMBER})?\s*\]", declaration):
        if not extent:
            return None
        size *= integer(extent)
    return size


def _statements(code: str) -> Iterator[str]:
    """Those outside functions, and each whole function."""
    start = 0
    while word := re.compile(r"\S").search(code, start):
        line = _LINE.match(code, word.start())
        start = line.end() if line else _end(code, word.start())
        yield code[word.start() : start]


def _end(code: str, start: int) -> int:
    depth, has_initializer = 0, None
    for mark in _MARK.finditer(code, start):
        depth += (mark[0] == "{") - (mark[0] == "}")
        if mark[0] == "{" and has_initializer is None:
            has_initializer = "=" in code[start : mark.start()]
        ends = (
            mark[0] == ";" or (mark[0] == "}" and not has_initializer) or (mark.start() == start and mark[0][0] == ".")
        )
        if ends and not depth:
            return mark.end()
    raise text.error_at(code, start, "this statement has no end. Is the file cut short?")
