"""Runs a program with NumPy. This defines what each primitive means, and is the back end for the CPU.

bf16 is held as float32, and rounded after each primitive.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from ricci.errors import OutOfRange, RicciError
from ricci.lang.frontend.diagnostics import excerpt
from ricci.lang.ir import sums
from ricci.lang.ir.ssa import Node, Program

HELD_AS = {"f64": np.float64, "f32": np.float32, "bf16": np.float32, "i32": np.int32, "bool": np.bool_}
_RENAMED = {"remainder": "fmod", "pow": "power", "and": "logical_and", "or": "logical_or", "not": "logical_not"}
_REDUCTIONS = {"max": np.maximum, "min": np.minimum}
_VIEWS = ("reshape", "transpose", "slice", "broadcast", "variable", "stop_grad")
_MAX_FIXED = 1 << 14  # elements
Kernel = Callable[..., Any]


def _ufunc(function: str) -> np.ufunc:
    found: np.ufunc = getattr(np, _RENAMED.get(function, function))
    return found


def fold(function: str, operands: Sequence[float]) -> float:
    """For literals, which are worked out in double precision."""
    with np.errstate(all="ignore"):
        return float(_ufunc(function)(*operands))


def constant_of(node: Node) -> Any:
    """The value of a map of constants."""
    with np.errstate(all="ignore"):
        return _kernel(node)(*(_kernel(each)() for each in node.inputs)).item()


def _to_bf16(x: Any) -> Any:
    return x.astype(bfloat16).astype(np.float32)


def _divide_integers(a: Any, b: Any) -> Any:
    """Toward zero. By zero it gives 0."""
    return (a - np.fmod(a, b)) // b


def _to_integer(x: Any) -> Any:
    """Toward zero, and as far as i32 goes. NaN gives 0."""
    return np.clip(np.nan_to_num(x.astype(np.float64)), -(2**31), 2**31 - 1).astype(np.int32)


def _masked(keeps_where: bool, condition: Any, *branches: Any) -> Any:
    """`where` against zero, which is several times faster on the bits than with a branch for each element."""
    x = branches[not keeps_where]
    return (x.view(f"i{x.itemsize}") * (condition if keeps_where else ~condition)).view(x.dtype)


def _is_plain(node: Node) -> bool:
    """Whether it is one ufunc, which can write over an operand."""
    is_special = node.function in ("cast", "where") or (node.function, node.dtype) == ("divide", "i32")
    return node.primitive == "map" and not is_special


def _in_place(function: str) -> Kernel:
    """Takes the array to write over after the operands."""
    ufunc = _ufunc(function)
    if function in ("maximum", "minimum"):  # NumPy deprecates a third positional argument for these
        return lambda a, b, out: ufunc(a, b, out=out)
    return ufunc


def _map(node: Node) -> Kernel:
    if _is_plain(node):
        return _ufunc(node.function)
    if node.function == "divide":
        return _divide_integers
    if node.function == "cast":
        return _to_integer if node.dtype == "i32" else lambda x: x.astype(HELD_AS[node.dtype])
    zeros = [each.primitive == "constant" and repr(each.attributes[0]) == "0.0" for each in node.inputs[1:]]
    return functools.partial(_masked, zeros[1]) if any(zeros) else np.where


def _rows_of_table(lookup: Node) -> int:
    return int((lookup.inputs[0] if lookup.primitive == "gather" else lookup).shape[lookup.attributes[0]])


def check_indices(lookup: Node, indices: Any) -> None:
    if np.maximum.reduce(indices.view(np.uint32), None) >= (count := _rows_of_table(lookup)):
        place = [int(each) for each in np.argwhere((indices < 0) | (indices >= count))[0]]
        raise out_of_range(lookup, indices[tuple(place)], place)


def out_of_range(node: Node, index: int, place: list[int], more: str = "") -> OutOfRange:
    count = _rows_of_table(node)
    which = f"The index {index}" + (f", at {place} of the indices," if place else "")
    return OutOfRange(f"{which} is outside an axis of {count}. Use 0 to {count - 1}.\n{excerpt(node.span)}{more}")


def _row_finder(node: Node, table: tuple[int, ...]) -> Kernel:
    """From indices to the rows that they name, once the table's batch axes and its indexed axis are merged."""
    batch, count = node.attributes[0], table[node.attributes[0]]
    firsts = np.arange(0, math.prod(table[: batch + 1]), count)[:, None]

    def rows(indices: Any) -> Any:
        check_indices(node, indices)
        return (indices.reshape(len(firsts), -1) + firsts).ravel()

    return rows


def _gather(node: Node) -> Kernel:
    shape = node.inputs[0].shape
    rows, width = _row_finder(node, shape), math.prod(shape[node.attributes[0] + 1 :])
    return lambda table, indices: table.reshape(-1, width).take(rows(indices), 0).reshape(node.shape)


def _scatter(node: Node) -> Kernel:
    rows, width = _row_finder(node, node.shape), math.prod(node.shape[node.attributes[0] + 1 :])

    def scatter(values: Any, indices: Any) -> Any:
        result, places = np.zeros(node.shape, values.dtype), rows(indices)
        used, places = np.unique(places, return_inverse=True)
        if width > 1:
            places = (places[:, None] * width + np.arange(width)).ravel()
        result.reshape(-1, width)[used] = np.bincount(places, values.ravel()).reshape(-1, width)  # adds in float64
        return result

    return scatter


def _exact_kernel(node: Node) -> Kernel:
    attributes, shape, dtype = node.attributes, node.shape, HELD_AS[node.dtype]
    match node.primitive:
        case "constant":
            return lambda: np.array(attributes[0], dtype)
        case "iota":
            return lambda: np.arange(shape[0], dtype=dtype)
        case "map":
            return _map(node)
        case "broadcast":
            return lambda x: np.broadcast_to(x, shape)
        case "reshape" | "variable" | "stop_grad":
            return operator.methodcaller("reshape", shape)
        case "transpose":
            return operator.methodcaller("transpose", attributes[0])
        case "slice":
            axis, start = attributes
            window = (*[slice(None)] * axis, slice(start, start + shape[axis]))
            return operator.itemgetter(window)
        case "concat":
            return lambda *parts: np.concatenate(parts, attributes[0])
        case "reduce" if attributes[0] == "sum":
            return functools.partial(sums.total, axes=attributes[1])
        case "reduce":
            return functools.partial(_REDUCTIONS[attributes[0]].reduce, axis=attributes[1], dtype=dtype, keepdims=True)
        case "matmul":
            return sums.masked_matmul if node.inputs[2:] else sums.matmul
    return {"gather": _gather, "scatter": _scatter}[node.primitive](node)


def _kernel(node: Node) -> Kernel:
    exact = _exact_kernel(node)
    if node.dtype != "bf16" or node.primitive in _VIEWS:
        return exact
    return lambda *operands: _to_bf16(exact(*operands))


class _Task(NamedTuple):
    result: int
    kernel: Kernel
    read: Callable[[list[Any]], Any]  # gives the operands, and after them any that a ufunc writes over
    done_with: list[int]


def _spare_operands(program: Program, kept: set[Node]) -> dict[Node, Node]:
    """For each map that can write over an operand, that operand."""
    owner: dict[Node, Node] = {}  # of each node's memory
    last_reader: dict[Node, Node | None] = {}  # of each owner's
    for node in program.nodes:
        owner[node] = owner[node.inputs[0]] if node.primitive in _VIEWS else node
        last_reader |= {owner[x]: node for x in node.inputs}
    last_reader |= {owner[x]: None for x in (*program.outputs, *kept)}
    return {
        node: x
        for node in program.nodes
        if _is_plain(node) and node.size > 1 and node.dtype != "bf16"
        for x in node.inputs
        if last_reader[owner[x]] is node and (x.dtype, x.shape) == (node.dtype, node.shape)
        if x is owner[x] or (x.primitive == "reshape" and x.inputs[0] is owner[x])
    }


class Interpreter:
    """A program, ready to run. A temporary is freed after its last use, or written over by it."""

    def __init__(self, program: Program) -> None:
        self.nodes = nodes = program.nodes
        place = {node: index for index, node in enumerate(nodes)}
        self.outputs = [place[node] for node in program.outputs]
        # What is small and needs no input is worked out once.
        fixed: dict[Node, Any] = {}
        for node in nodes:
            if node.primitive != "input" and node.size <= _MAX_FIXED and all(x in fixed for x in node.inputs):
                fixed[node] = None
        kept = {*fixed, *(node for node in nodes if node.primitive == "input")}
        last_reader = {x: node for node in nodes for x in node.inputs} | dict.fromkeys(program.outputs)
        needed = {*program.outputs, *(x for node in nodes if node not in fixed for x in node.inputs)}
        with np.errstate(all="ignore"):
            for node in fixed:
                fixed[node] = _kernel(node)(*(fixed[x] for x in node.inputs))
                fixed |= {x: None for x in node.inputs if last_reader[x] is node and x not in needed}
        self.start = [fixed.get(node) for node in nodes]
        spare, self.tasks = _spare_operands(program, kept), []
        for node in nodes:
            if node not in kept:
                reads = [place[x] for x in (*node.inputs, spare.get(node)) if x]
                done_with = [place[x] for x in node.inputs if last_reader[x] is node]
                kernel = _in_place(node.function) if node in spare else _kernel(node)
                self.tasks.append(_Task(place[node], kernel, _reader(reads), done_with))

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The results may be views, also of the inputs."""
        values = [*inputs, *self.start[len(inputs) :]]
        try:
            with np.errstate(all="ignore"):
                for result, kernel, read, done_with in self.tasks:
                    values[result] = kernel(*read(values))
                    for index in done_with:
                        values[index] = None
        except MemoryError:
            raise no_memory(self.nodes[result]) from None
        return [values[index] for index in self.outputs]


def no_memory(node: Node) -> RicciError:
    message = f"There is no memory for {node.dtype}{list(node.shape)}. Use smaller sizes."
    return RicciError(f"{message}\n{excerpt(node.span)}")


def _reader(places: list[int]) -> Callable[[list[Any]], Any]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
