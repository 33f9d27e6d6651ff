"""What every template offers."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from ricci import templates
from ricci._base.wording import describe
from ricci._core.launch.refusals import wrong_count
from ricci._core.memory import transfer
from ricci._core.memory.transfer import Found
from ricci.dtypes import Element
from ricci.errors import ArgumentError
from ricci.ptx.builder import Builder
from ricci.runtime import overlap
from ricci.runtime.kernel import Kernel
from ricci.runtime.module import load
from ricci.templates import refusals

BoundCall = tuple[Any, ...]  # a launcher, then its arguments


class Template:
    """A generated kernel. Call it with its arrays and scalars.

    Elementwise kernels and Adam take a list of arrays for each array.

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
        self._signature = signature
        self._arguments = self._parameter_names = arguments

    @property
    def kernel(self) -> Kernel:
        """The kernel with its declared types, loaded on first use."""
        # Not a cached_property, whose lock a forked child may find held. Threads that race each load their own.
        if self._kernel is None:
            self._kernel = self._load()
        return self._kernel

    def _load(self) -> Kernel:
        return load_kernel(self.ptx, self._name, self._signature)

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
            A `Launcher`, followed by the kernel's arguments. A call that needs several launches gives one callable.

        Raises
        ------
        ArgumentError
            A shape or a dtype is wrong, or arrays overlap.
        """
        self._check_call(args, options)
        return self._bind(*args)

    def _bind(self, *args: Any) -> BoundCall:
        """For a template that has no `Binder`."""
        raise NotImplementedError

    def _check_call(self, args: Sequence[object], options: Mapping[str, object]) -> None:
        if options:
            remedy = "Call it inside `with stream:`." if "stream" in options else "Pass arguments by position."
            raise ArgumentError(f"{self._name} has no option {next(iter(options))!r}. {remedy}")
        if len(args) != len(self._arguments):
            raise wrong_count(self._name, self._arguments, len(args))

    def _length(self, n: Any) -> int:
        if not isinstance(n, int | numbers.Integral) or n < 0:
            raise ArgumentError(f"{self._name}: n is {describe(n)}. Pass a count of elements, 0 or more.")
        return int(n)

    def _find(self, name: str, value: object, element: Element) -> Found:
        label = f"{self._name}, argument {name}"
        found = transfer.find_array(value, label)
        if found is None or found.code != element.code or not (found.contiguous or self._takes_strides):
            raise refusals.wrong_array(label, -1, value, element.code)
        return found

    def _check_shapes(self, x: Found, out: Found) -> None:
        if out.shape != x.shape:
            raise refusals.other_shape(self, -1, 1, out.array, 0, x.array)

    def _overlap_error(self, written: str, other: str) -> ArgumentError:
        return refusals.overlapping(self, self._arguments.index(written), -1, self._arguments.index(other), -1)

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
        return f"<ricci.templates.Template {self._name}({', '.join(self._signature)})>"


def load_kernel(ptx: str, name: str, signature: Sequence[str]) -> Kernel:
    module = load(ptx)
    module._code.orders_variables = False  # a reduction's scratch has a slot for each launch
    return module.kernel(name, ", ".join(signature))


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
