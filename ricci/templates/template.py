"""What every template offers."""

from __future__ import annotations

import functools

import ricci


class Template:
    """A generated kernel.

    Attributes
    ----------
    ptx : str
        Its text, which needs no driver.
    """

    def __init__(self, name: str, signature: str, ptx: str, items_per_thread: int) -> None:
        self.ptx = ptx
        self._name = name
        self._signature = signature
        self._items_per_thread = items_per_thread

    @functools.cached_property
    def kernel(self) -> ricci.Kernel:
        """The kernel with its declared types, loaded on first use."""
        return ricci.load(self.ptx).kernel(self._name, self._signature)

    def over(self, n: int) -> ricci.Launcher:
        """A launcher for `n` elements."""
        return self.kernel.over(-(-n // self._items_per_thread))

    def __repr__(self) -> str:
        return f"<ricci.templates.Template {self._name}({self._signature})>"
