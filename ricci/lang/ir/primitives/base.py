"""What a primitive is: its attributes, and the rules that the passes ask it for."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from ml_dtypes import bfloat16

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.frontend.diagnostics import Problem
from ricci.lang.ir.primitives.gradients import Gradient, SliceGradient
from ricci.lang.ir.primitives.masking import Masks
from ricci.lang.ir.ssa import Node, Program, Type

if TYPE_CHECKING:
    from ricci.lang.ir.builder import Builder


NumPyFunction = Callable[..., Any]


@dataclass(frozen=True)
class Primitive:
    """A subclass is one primitive, and its dataclass fields are that primitive's attributes.

    It must have a `name`, and define `accepts`, `shape_rule` and `numpy`. The other rules have safe defaults. Equal
    primitives with the same inputs are computed once. A field that the result's type already shows has `repr=False`,
    which leaves it out of listings.
    """

    name: ClassVar[str]
    is_free: ClassVar[bool] = False  # it computes nothing, so it does not count toward the limit on operations
    is_view: ClassVar[bool] = False  # `numpy` may give its first input's memory; any other must give a new array

    # These two take one node for each input. They are declared so, because the number of inputs varies.
    accepts: ClassVar[Callable[..., bool]]  # whether the inputs and attributes are valid; only the verifier asks
    shape_rule: ClassVar[Callable[..., Type | list[Type]]]  # the result's type, or a list for several results

    def numpy(self, node: Node) -> NumPyFunction:
        """What the primitive means: a function from its inputs' arrays to the result, or to a sequence of results.

        It is made once and called often. It must not change its inputs. bf16 and f16 arrive as float32.
        """
        raise NotImplementedError

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient | SliceGradient:
        """The gradient of the input at `position`, given the gradient `g` of the result."""
        raise self._no_gradient(node)

    def gradients(
        self, builder: Builder, node: Node, wanted: Sequence[int], gs: Sequence[Gradient | None]
    ) -> Iterator[tuple[int, Gradient | SliceGradient]]:
        """Yields each `wanted` position with that input's gradient. `gs` has one for each result, with None for 0.

        Override this instead of `gradient` if the inputs share work, or if results after the first have gradients.
        """
        g, *further = gs
        if g is None or any(further):
            raise self._no_gradient(node)
        for position in wanted:
            yield position, self.gradient(builder, node, position, g)

    def masked(self, masks: Masks, node: Node) -> Node:
        """Records the result's mask in `masks`, and gives the node or a replacement. By default a mask ends here."""
        return node

    def simplified(self, builder: Builder, node: Node) -> Node | None:
        """A simpler node with the same results, or None. A rule must not lose a NaN, as `0 * x -> 0` would."""
        return None

    def keeps_constant(self, node: Node) -> bool:
        """Whether the result is filled with the same number as its one input, if that is a constant."""
        return False

    def _no_gradient(self, node: Node) -> Problem:
        return Problem(f"`{self.name}` has no gradient", node.span, "Put its result in `stop_grad`.")


@dataclass(frozen=True)
class WithBody(Primitive):
    """The base of primitives that run a program of their own, such as a loop.

    The body sees only its own inputs, so whatever it needs from outside is an input of the node. Every pass rewrites
    it, and the verifier checks it.
    """

    body: Program = field(repr=False)


@dataclass(frozen=True)
class Result(Primitive):
    """One of the further results of a node. `Builder.result` makes it, and the sweep passes its gradient on."""

    index: int
    name = "result"
    is_free = is_view = True

    def accepts(self, source: Node) -> bool:
        return 0 < self.index < len(source.results)

    def shape_rule(self, source: Node) -> Type:
        return source.results[self.index]

    def numpy(self, node: Node) -> NumPyFunction:
        return operator.itemgetter(self.index)


def one_or_several(node: Node, function: Callable[..., Sequence[Any]]) -> NumPyFunction:
    """The NumPy meaning of a primitive whose number of results varies, from a function that always gives a list."""
    return function if node.further_results else lambda *inputs: function(*inputs)[0]


def with_bodies(program: Program) -> list[Node]:
    """The program's nodes, and then those of its bodies."""
    bodies = [node.primitive.body for node in program.nodes if isinstance(node.primitive, WithBody)]
    return program.nodes + [node for body in bodies for node in with_bodies(body)]


def numpy_function(node: Node) -> NumPyFunction:
    """The node's NumPy meaning, followed by the rounding of its bf16 and f16 results."""
    exact = node.primitive.numpy(node)
    if node.further_results:
        return lambda *inputs: [_rounded(x, type.dtype) for x, type in zip(exact(*inputs), node.results, strict=True)]
    if not DTYPES[node.dtype].is_half or node.primitive.is_view:
        return exact
    return lambda *inputs: _rounded(exact(*inputs), node.dtype)


def _rounded(x: Any, dtype: str) -> Any:
    return x.astype(bfloat16 if dtype == "bf16" else np.float16).astype(np.float32) if DTYPES[dtype].is_half else x
