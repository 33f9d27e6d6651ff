"""Under `ricci.sanitize(nan=True)`, finds the operation of a program that makes the first NaN.

A kernel fuses many operations, and may make NaNs that it then drops. So the program's NumPy meaning is what is checked.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ricci.errors import HazardError
from ricci.lang.calls import leaves
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.frontend.diagnostics import excerpt
from ricci.lang.ir.evaluate import Interpreter
from ricci.lang.ir.primitives.base import NumPyFunction
from ricci.lang.ir.primitives.elementwise import Elementwise
from ricci.lang.ir.ssa import Node, Program
from ricci.reference.checks import hazards, options
from ricci.reference.engine.enums import HazardKind


@contextlib.contextmanager
def checked(name: str, program: Program, arguments: Sequence[Any]) -> Iterator[None]:
    """A `with` block around a call, which is checked first."""
    chosen = options.current()
    if chosen is None or HazardKind.NAN not in chosen.enabled:
        yield
        return
    interpreter = Interpreter(program)
    interpreter.tasks = [
        task._replace(function=functools.partial(_apply, name, interpreter.nodes[task.result], task.function))
        for task in interpreter.tasks
    ]
    inputs = [
        np.array(each if np.isscalar(each) else leaves.on_host(each), DTYPES[node.dtype].held_as).reshape(node.shape)
        for each, node in zip(arguments, program.inputs, strict=True)
    ]
    try:
        interpreter.run(inputs)
    except HazardError as error:
        if HazardKind.NAN not in chosen.warned:
            raise
        hazards.warn(error)
    with options.without(HazardKind.NAN):
        yield


def _nans(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return any(np.any(_nans(each)) for each in value)
    return value != value


def _apply(name: str, node: Node, function: NumPyFunction, *operands: Any) -> Any:
    is_elementwise = node.is_a(Elementwise)
    given = functools.reduce(np.logical_or, map(_nans, operands), False) if is_elementwise else _nans(operands)
    kept = [np.array(each) for each in operands[: len(node.inputs)]] if is_elementwise else []  # it may work in place
    result = function(*operands)
    made = np.logical_and(_nans(result), np.logical_not(given))
    if not made.any():
        return result
    index = tuple(map(int, np.argwhere(made)[0]))
    sources = ", ".join(f"{float(np.broadcast_to(each, made.shape)[index]):.9g}" for each in kept)
    where = f", at index {list(index)}" if index else ""
    raise HazardError(
        f"{name}: `{node.primitive.name}` makes a NaN from {sources or 'operands that hold none'}{where}, "
        f"on line {node.span.line}.\n{excerpt(node.span)}\n{hazards.CURE_OF_NAN}",
        kind="nan",
    )
