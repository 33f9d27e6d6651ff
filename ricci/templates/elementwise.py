"""Kernels that compute each element from the same element of other arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ricci import dtypes
from ricci._core.launch.launcher import Launcher
from ricci._core.launch.packing import Layout
from ricci.dtypes import Element
from ricci.ptx.builder import Address, Builder, Register
from ricci.runtime.kernel import Kernel
from ricci.templates import elements, lists, tuning
from ricci.templates._binding import Binder
from ricci.templates.elements import FLOATS, NUMBERS, SCALARS, compute_type, element_for
from ricci.templates.grid_stride import GridPosition, Pointer, aligned_grid_stride_loop
from ricci.templates.template import Template, load_kernel

_MAX_UNROLL = 8


class Argument(NamedTuple):
    """An array if it is read or written, and otherwise a scalar."""

    name: str
    element: Element
    reads: bool = False
    writes: bool = False
    is_single: bool = False  # an array of one element, which the kernel reads as a scalar

    @property
    def is_array(self) -> bool:
        return self.reads or self.writes

    @property
    def role(self) -> str:
        return "single" if self.is_single else "array" if self.is_array else "scalar"

    def __str__(self) -> str:
        if not self.is_array:
            return f"{self.element.short} {self.name}"
        return f"{'' if self.writes else 'const '}{self.element.short}* {self.name}"


# Takes the builder and, by name, each scalar and one element of each array that is read. Returns those written.
Formula = Callable[..., Sequence[Register]]
# Runs once in each thread. Takes the builder and the scalars, and returns the scalars for the formula.
Prepare = Callable[[Builder, dict[str, Register]], dict[str, Register]]


class Elementwise(Binder, Template):
    """Its kernel takes the arguments and then their length. Any grid and block along x are correct."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[Argument],
        formula: Formula,
        prepare: Prepare | None = None,
    ) -> None:
        self._parameters = arguments
        arrays = [each for each in arguments if each.role == "array"]
        lanes = elements.VECTOR_BYTES // max(each.element.size for each in arrays)
        loaded = lanes * sum(each.element.size for each in arrays if each.reads) or elements.VECTOR_BYTES
        unroll = min(max(tuning.BYTES_IN_FLIGHT // loaded, 1), _MAX_UNROLL)
        self._tile = tuning.THREADS * lanes * unroll
        self._write_body = functools.partial(_write_body, arguments, formula, prepare, lanes, unroll)
        self._write_body(code := Builder(name), None)
        Template.__init__(self, code, [*map(str, arguments), "u64 n"], [each.name for each in arguments])
        columns = [(f"{name}, argument {each.name}", each.role, each.element.code, each.writes) for each in arguments]
        self._describe(columns, self._tile, tuning.THREADS)

    def over(self, n: int) -> Launcher:
        """A launcher for `n` elements. It takes `n` again as its last argument, and does not check lengths."""
        return self.kernel[self._blocks(self._length(n)), tuning.THREADS]

    def _dtypes(self) -> Sequence[Element]:
        arrays = [each.element for each in self._parameters if each.is_array]
        return arrays if self._name == "cast" else arrays[:1]

    def _list_code(self) -> tuple[Builder, lists.Table]:
        k = Builder(f"{self._name}_list")
        arrays = [each for each in self._parameters if each.role == "array"]
        table = lists.Table(k, [lists.Column(each.name, each.element, each.writes) for each in arrays])
        self._write_body(k, table)
        return k, table

    def _list_kernel(self) -> tuple[Layout, int, int, Kernel]:
        """The table's layout and capacity, the elements for each block, and the kernel."""
        code, table = self._list_code()
        signature = [*table.signature, *(str(each) for each in self._parameters if each.role != "array")]
        kernel = self._restricted(load_kernel(code.text(), code.name, signature))
        return table.layout(self._name), table.capacity, self._tile * tuning.LIST_TILES, kernel

    def _load(self) -> Kernel:
        return self._restricted(super()._load())

    def _restricted(self, kernel: Kernel) -> Kernel:
        """For a subclass whose kernels may not go everywhere."""
        return kernel


def _write_body(
    arguments: Sequence[Argument],
    formula: Formula,
    prepare: Prepare | None,
    lanes: int,
    unroll: int,
    k: Builder,
    table: lists.Table | None,
) -> None:
    pointers: dict[str, Pointer] = {}
    scalars: dict[str, Register] = {}
    for each in arguments:
        if each.is_single:
            opcode, address = "ld.global", Address(Pointer.parameter(k, each.name, each.element).base)
        elif each.is_array:
            if table is None:
                pointers[each.name] = Pointer.parameter(k, each.name, each.element)
            continue
        else:
            opcode, address = "ld.param", Address(k.parameter(each.name, elements.storage_type(each.element)))
        words = elements.load_words(k, opcode, address, each.element, 1)
        (scalars[each.name],) = elements.unpack(k, each.element, 1, words)
    if prepare is not None:
        scalars = prepare(k, scalars)
    if table is None:
        n = k.compute("ld.param.u64", Address(k.parameter("n", "u64")), name="n")
        position = GridPosition.read(k)
    else:
        pointers, n, block, blocks = table.share_of(k.special("ctaid.x"))
        position = GridPosition.read(k)._replace(block=block, blocks=blocks)
    inputs = {each.name: pointers[each.name] for each in arguments if each.reads and not each.is_single}
    outputs = [pointers[each.name] for each in arguments if each.writes]

    def visit(indices: Sequence[Register], count: int) -> None:
        # Every load comes first: ptxas cannot move one above a store that may alias it.
        loaded = [
            {key: elements.load_words(k, tuning.LOAD, p.at(k, index), p.element, count) for key, p in inputs.items()}
            for index in indices
        ]
        for index, words in zip(indices, loaded, strict=True):
            values = {key: elements.unpack(k, inputs[key].element, count, words[key]) for key in inputs}
            results = [formula(k, **scalars, **{key: values[key][lane] for key in inputs}) for lane in range(count)]
            for pointer, column in zip(outputs, zip(*results, strict=True), strict=True):
                packed = elements.pack(k, pointer.element, column)
                elements.store_words(k, tuning.STORE, pointer.at(k, index), pointer.element, count, packed)

    aligned_grid_stride_loop(k, position, list(pointers.values()), n, lanes, unroll, visit)


def vector_add(dtype: object = "float32") -> Elementwise:
    """Makes a kernel that sets `out = a + b`.

    Parameters
    ----------
    dtype : dtype or str
        A float or an integer type.

    Returns
    -------
    Template
        Call it with `(a, b, out)`.
    """
    return _vector_add(element_for("vector_add", dtype, NUMBERS))


def axpy(dtype: object = "float32") -> Elementwise:
    """Makes a kernel that sets `y = a * x + y`, with a fused multiply-add.

    Parameters
    ----------
    dtype : dtype or str
        A float or an integer type.

    Returns
    -------
    Template
        Call it with `(a, x, y)`. `a` is a number, taken as float32 for the 16-bit floats.
    """
    return _axpy(element_for("axpy", dtype, NUMBERS))


def fill(dtype: object = "float32") -> Elementwise:
    """Makes a kernel that sets every element of `out` to `value`.

    Parameters
    ----------
    dtype : dtype or str
        A float or an integer type, or bool.

    Returns
    -------
    Template
        Call it with `(value, out)`.
    """
    return _fill(element_for("fill", dtype, SCALARS))


def cast(source: object, target: object) -> Elementwise:
    """Makes a kernel that converts `x` into `out`, rounding once.

    Parameters
    ----------
    source, target : dtype or str
        The dtypes of `x` and `out`: floats, integers or bool.

    Returns
    -------
    Template
        Call it with `(x, out)`.
    """
    return _cast(element_for("cast", source, SCALARS), element_for("cast", target, SCALARS))


def scalar_dtype(element: Element) -> Element:
    """Halves are computed in float32, so their coefficients need not be rounded."""
    return dtypes.BY_NAME["float32"] if elements.is_half(element) else element


@functools.cache
def _vector_add(element: Element) -> Elementwise:
    opcode = f"{'add.rn' if element in FLOATS else 'add'}.{compute_type(element)}"
    arguments = [*(Argument(name, element, reads=True) for name in "ab"), Argument("out", element, writes=True)]
    return Elementwise("vector_add", arguments, lambda k, a, b: [k.compute(opcode, a, b)])


@functools.cache
def _axpy(element: Element) -> Elementwise:
    opcode = f"{'fma.rn' if element in FLOATS else 'mad.lo'}.{compute_type(element)}"
    arguments = [
        Argument("a", scalar_dtype(element)),
        Argument("x", element, reads=True),
        Argument("y", element, reads=True, writes=True),
    ]
    return Elementwise("axpy", arguments, lambda k, a, x, y: [k.compute(opcode, a, x, y)])


@functools.cache
def _fill(element: Element) -> Elementwise:
    arguments = [Argument("value", element), Argument("out", element, writes=True)]
    return Elementwise("fill", arguments, lambda k, value: [value])


@functools.cache
def _cast(source: Element, target: Element) -> Elementwise:
    arguments = [Argument("x", source, reads=True), Argument("out", target, writes=True)]
    return Elementwise("cast", arguments, lambda k, x: [elements.convert(k, x, source, target)])
