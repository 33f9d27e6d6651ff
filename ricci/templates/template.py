"""What every template offers."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from ricci import templates
from ricci._base.wording import describe
from ricci._core.launch import refusals
from ricci._core.memory import transfer
from ricci._core.memory.transfer import Found
from ricci.dtypes import Element
from ricci.errors import ArgumentError
from ricci.ptx.builder import Builder
from ricci.runtime import overlap
from ricci.runtime.kernel import Kernel
from ricci.runtime.module import load

BoundCall = tuple[Any, ...]  # a launcher, then its arguments


class Template(ABC):
    """A generated kernel. Call it with its arrays and scalars.

    Elementwise kernels and reductions also have `over(n)`, which gives a `Launcher` for `n` elements. That takes the
    kernel's own parameters, `n` last, and compares no shapes.

    Attributes
    ----------
    ptx : str
        Its text, which needs no driver.
    """

    _element: Element
    _takes_strides = False
    _kernel: Kernel | None = None

    def __init__(self, code: Builder, signature: Sequence[str], arguments: Sequence[str]) -> None:
        self.ptx = code.text()
        self._name = code.name
        self._signature = ", ".join(signature)
        self._arguments = arguments

    @property
    def kernel(self) -> Kernel:
        """The kernel with its declared types, loaded on first use."""
        # Not a cached_property, whose lock a forked child may find held. Threads that race each load their own.
        if self._kernel is None:
            self._kernel = self._load()
        return self._kernel

    def _load(self) -> Kernel:
        module = load(self.ptx)
        module._code.orders_variables = False  # a reduction's scratch has a slot for each launch
        return module.kernel(self._name, self._signature)

    def __call__(self, *args: Any, **options: Any) -> None:
        launcher, *values = self.bind(*args, **options)
        launcher(*values)

    def bind(self, *args: Any, **options: Any) -> BoundCall:
        """Checks a call without launching it, as for `batch.add(*template.bind(...))`.

        Parameters
        ----------
        *args, **options
            As for a call.

        Returns
        -------
        tuple
            A `Launcher`, followed by the kernel's arguments.

        Raises
        ------
        ArgumentError
            A shape or a dtype is wrong, or arrays overlap.
        """
        if options:
            remedy = "Call it inside `with stream:`." if "stream" in options else "Pass arguments by position."
            raise ArgumentError(f"{self._name} has no option {next(iter(options))!r}. {remedy}")
        self._check_count(args)
        return self._bind(*args)

    @abstractmethod
    def _bind(self, *args: Any) -> BoundCall: ...

    def _check_count(self, args: Sequence[object]) -> None:
        if len(args) != len(self._arguments):
            raise refusals.wrong_count(self._name, self._arguments, len(args))

    def _length(self, n: Any) -> int:
        if not isinstance(n, int | numbers.Integral) or n < 0:
            raise ArgumentError(f"{self._name}: n is {describe(n)}. Pass a count of elements, 0 or more.")
        return int(n)

    def _find(self, name: str, value: object, element: Element) -> Found:
        label = f"{self._name}, argument {name}"
        found = transfer.find_array(value, label)
        if found is None:
            raise ArgumentError(f"{label}: expected an array, got {describe(value)}. Make one with ricci.array().")
        if found.code != element.code:
            raise refusals.wrong_dtype(label, element.code, found.code, found.array)
        if not (found.contiguous or self._takes_strides):
            raise ArgumentError(f"{label}: this view is not C-contiguous. Copy it first, as with strided_copy.")
        return found

    def _check_shapes(self, arrays: dict[str, Found]) -> None:
        (first, model), *others = arrays.items()
        for name, found in others:
            if found.shape != model.shape:
                raise ArgumentError(
                    f"{self._name}: {name} has shape {found.shape}, but {first} has {model.shape}. "
                    "Pass arrays of one shape."
                )

    def _overlap_error(self, written: str, other: str) -> ArgumentError:
        return ArgumentError(
            f"{self._name}: {written} overlaps {other}, so the result would depend on the order of threads. "
            "Pass separate arrays."
        )

    def _check_copy(self, x: Found, out: Found, size: int, are_same: bool = False) -> None:
        if overlap.repeats_elements(out, size):
            raise ArgumentError(
                f"{self._name}: out is broadcast or overlaps itself, so its elements share memory. Pass a real array."
            )
        if not are_same and overlap.share_elements(overlap.footprint(x, size), overlap.footprint(out, size)):
            raise self._overlap_error("out", "x")

    def _dtypes(self) -> Sequence[Element]:
        """The dtypes that select it from the function in `ricci.templates` that is named like the kernel."""
        return [self._element]

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr(templates, self._name), tuple(each.name for each in self._dtypes())

    def __repr__(self) -> str:
        return f"<ricci.templates.Template {self._name}({self._signature})>"


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
