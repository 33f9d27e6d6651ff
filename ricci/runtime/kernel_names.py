"""`KernelNames`: finds a module's entries by their C++ names, and by the short forms of those."""

from __future__ import annotations

from collections.abc import Iterable

from ricci.ptx import demangling
from ricci.runtime import cutile_symbols


class KernelNames:
    """Each symbol is demangled once, so a lookup costs the same however many there are."""

    def __init__(self, symbols: Iterable[str]) -> None:
        self.readable: dict[str, str] = {}
        self._symbols: dict[str, dict[str, None]] = {}  # by spelling, without spaces
        for symbol in symbols:
            self.add(symbol)

    def add(self, symbol: str) -> None:
        """Adding a symbol again changes nothing."""
        self.readable[symbol] = full = cutile_symbols.function_name(symbol) or demangling.readable(symbol)
        qualified, bracket, arguments = full.replace(" ", "").partition("<")
        for name in (qualified, qualified.rpartition("::")[2]):
            for spelling in (name, name + bracket + arguments):
                self._symbols.setdefault(spelling, {})[symbol] = None

    def matching(self, name: str) -> list[str]:
        """The symbols that `name` may mean, with or without their namespaces and template arguments."""
        return list(self._symbols.get(name.replace(" ", ""), ()))
