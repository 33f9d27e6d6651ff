"""The primitives that reach outside the program: other people's kernels, and printing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ricci import dtypes
from ricci._base.wording import describe
from ricci.errors import ArgumentError
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.frontend.diagnostics import Problem
from ricci.lang.ir.primitives.base import NumPyFunction, Primitive, one_or_several
from ricci.lang.ir.ssa import Node, Program, Type
from ricci.runtime import memory


@dataclass(frozen=True)
class Extern(Primitive):
    """A call of an `extern fn`. `launch` takes an array for each input, and then one to fill for each result."""

    function: str
    types: tuple[Type, ...] = field(repr=False)
    launch: Callable[..., object] | None = field(repr=False, hash=False)  # None if the program is only looked at
    name = "extern"

    def accepts(self, *inputs: Node) -> bool:
        return bool(self.types)

    def shape_rule(self, *inputs: Node) -> list[Type]:
        return list(self.types)

    def run(self, arrays: Sequence[memory.Array]) -> None:
        if self.launch is None:
            how = f'Call it from Python, after load(path, externs={{"{self.function}": launch}}).'
            raise ArgumentError(f"`{self.function}` is extern, and has no kernels here. {how}")
        if (result := self.launch(*arrays)) is not None and not any(result is each for each in arrays):
            message = f"The launch of `{self.function}` returned {describe(result)}, which would be ignored."
            raise ArgumentError(f"{message} Write the results into its last arguments.")

    def numpy(self, node: Node) -> NumPyFunction:
        def run(*values: Any) -> list[Any]:
            pairs = zip(values, node.inputs, strict=True)
            inputs = [
                memory.array(np.asarray(value, dtypes.to_numpy(DTYPES[x.dtype].numpy_name))) for value, x in pairs
            ]
            outputs = [memory.empty(shape, DTYPES[dtype].numpy_name) for dtype, shape in self.types]
            self.run([*inputs, *outputs])
            return [x.numpy().astype(DTYPES[type.dtype].held_as) for x, type in zip(outputs, self.types, strict=True)]

        return one_or_several(node, run)

    def _no_gradient(self, node: Node) -> Problem:
        hint = "Name one with `with grad`, or put its result in `stop_grad`."
        return Problem(f"`{self.function}` has no gradient", node.span, hint)


@dataclass(frozen=True)
class Print(Primitive):
    """Marks one of a program's last outputs as a value to show, which the caller does not get."""

    label: str
    name = "print"
    is_free = is_view = True

    def accepts(self, x: Node) -> bool:
        return True

    def shape_rule(self, x: Node) -> Type:
        return x.type

    def numpy(self, node: Node) -> NumPyFunction:
        return lambda x: x


def printed(program: Program) -> dict[int, str]:
    """The labels of the outputs to show, by their positions."""
    return {at: x.primitive.label for at, x in enumerate(program.outputs) if isinstance(x.primitive, Print)}
