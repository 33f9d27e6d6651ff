"""`KernelNames`: finds a module's entries by their C++ names, and by the short forms of those."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ricci import dtypes
from ricci._base.values import as_integer
from ricci._base.wording import describe
from ricci.errors import ArgumentError
from ricci.ptx import demangling
from ricci.runtime import cpp_types, cutile_symbols

Name = str | tuple[Any, ...]

_SUFFIX = re.compile(r"\b(\d+)u?l{0,2}\b")  # a demangler writes 256 as 256ul
_ARGUMENT = re.compile(r"(?<=[<,])((?:[\w: ]*complex<\w+>)|[\w: ]+)\s*(?=[,>])")

_Index = dict[str, dict[str, None]]  # the symbols for each spelling, without its spaces


class KernelNames:
    """Each symbol is demangled once, so a lookup costs the same however many there are."""

    def __init__(self, symbols: Iterable[str]) -> None:
        self.readable: dict[str, str] = {}
        self._spellings: dict[str, tuple[str, ...]] = {}  # of each symbol in full, the plainest first
        self._full: _Index = {}
        self._short: _Index = {}
        self._by_dtypes: _Index = {}
        for symbol in symbols:
            self.add(symbol)

    def add(self, symbol: str) -> None:
        """Adding a symbol again changes nothing."""
        demangled = demangling.demangle(symbol)
        exact = cutile_symbols.function_name(symbol) or (demangled.name if demangled else demangling.readable(symbol))
        plain = _without_suffixes(demangling.without_signatures(exact))
        overload = [f"{plain}({', '.join(demangled.parameters)})"] if demangled else []
        self._spellings[symbol] = plain, exact, *overload
        for spelling in self._spellings[symbol]:
            _note(self._full, spelling, symbol)
            _note(self._short, _unqualified(spelling), symbol)
        for spelling in plain, _unqualified(plain):
            _note(self._short, spelling.partition("<")[0], symbol)
            _note(self._by_dtypes, _with_dtypes(spelling), symbol)
        self.readable[symbol] = plain

    def add_alias(self, name: str, symbol: str) -> None:
        _note(self._full, name, symbol)

    def matching(self, name: str) -> list[str]:
        """The symbols that `name` may mean, with or without their namespaces and template arguments."""
        short = self._short.get(_squeezed(name))
        return self.exactly(name) or list(short or self._by_dtypes.get(_squeezed(_with_dtypes(name)), {}))

    def exactly(self, name: str) -> list[str]:
        return list(self._full.get(_squeezed(name), ()))

    def equivalent(self, name: str) -> list[str]:
        """The symbols of this full name whose template arguments are the same dtypes, as `half` and `c10::Half` are."""
        key = _squeezed(_with_dtypes(name))
        return [each for each in self._by_dtypes.get(key, ()) if _squeezed(_with_dtypes(self.readable[each])) == key]

    def plainest(self, symbol: str) -> str:
        """The plainest full name that means this symbol alone."""
        return next((each for each in self._spellings[symbol] if self.exactly(each) == [symbol]), symbol)


def spelled(name: object) -> str:
    """The C++ for a name, or for a template's name and its arguments, such as `("cube", x.dtype, 256)`."""
    if isinstance(name, str):
        return name
    if not (isinstance(name, tuple) and name and isinstance(name[0], str)):
        raise ArgumentError(
            f"A kernel is named by a string, which a template's arguments may follow; got {describe(name)}."
        )
    return f"{name[0]}<{', '.join(map(_argument, name[1:]))}>" if name[1:] else name[0]


def _argument(value: object) -> str:
    if isinstance(value, str) and value.removeprefix("torch.") not in dtypes.BY_NAME:
        return value
    if type(value).__name__ in ("bool", "bool_"):
        return "true" if value else "false"
    if (number := as_integer(value)) is not None and number.bit_length() <= 64:
        return str(number)
    element = None
    # To NumPy, `float` is float64 and a scalar is its own dtype. Neither would be meant here.
    if value is not float and value is not int and (isinstance(value, type) or not hasattr(value, "dtype")):
        try:
            element = dtypes.element_of(dtypes.to_numpy(value))
        except ArgumentError:
            element = None
    if element is None:
        raise ArgumentError(
            f"A template's argument is a dtype, an int, a bool or C++ in a string; got {describe(value)}. "
            "For an array, pass its .dtype."
        )
    return cpp_types.spelling_of(element)


def _note(index: _Index, spelling: str, symbol: str) -> None:
    index.setdefault(_squeezed(spelling), {})[symbol] = None


def _squeezed(name: str) -> str:
    return name.replace(" ", "")


def _unqualified(name: str) -> str:
    qualified = re.split(r"[<(]", name, maxsplit=1)[0]
    return qualified.rpartition("::")[2] + name[len(qualified) :]


def _without_suffixes(name: str) -> str:
    return _SUFFIX.sub(lambda match: match[1], name)  # a template would import `re`, which a finalizer at exit cannot


def _with_dtypes(name: str) -> str:
    def dtype(match: re.Match[str]) -> str:
        element = cpp_types.element_named(match[1].strip())
        return f"${element.short}" if element else match[0]

    return _ARGUMENT.sub(dtype, _without_suffixes(name))
