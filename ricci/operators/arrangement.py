"""`Arrangement`: where each part of a call's arguments goes, and how its outputs and gradients come back."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ricci._base.wording import counted
from ricci.errors import ArgumentError
from ricci.operators.definition import Definition, Results
from ricci.operators.forms import Form
from ricci.runtime.memory import Array
from ricci.tracing import nests
from ricci.tracing.nests import Skeleton

ARRAY = Array  # in a pattern, like `int` and `float`; any other leaf is a `Constant`


class Constant(NamedTuple):
    kind: type  # so that True differs from a constant that equals it
    value: Any


class _Position(int):
    """Of a leaf. A parameter's default has none."""


class Arrangement:
    """A call's leaves are its arrays, numbers and constants, in the order that `nests.flatten` finds them."""

    def __init__(
        self, definition: Definition, skeleton: Skeleton, keywords: Sequence[str], pattern: Sequence[Any]
    ) -> None:
        self.definition, self.name, self.pattern = definition, definition.name, pattern
        # Binding positions finds where each leaf goes, once for all calls.
        given = nests.unflatten(skeleton, map(_Position, itertools.count()))
        count = len(given) - len(keywords)
        inputs, options = definition.bind(given[:count], dict(zip(keywords, given[count:], strict=True)))
        self._sources: list[Any] = []
        self._skeleton = nests.flatten((inputs, options), self._sources)
        self.is_in_order = not options and self._sources == list(range(len(inputs))) == list(range(len(pattern)))
        self.is_in_order &= all(type(each) is _Position for each in inputs)
        self.input_skeletons = self._skeleton[2][0][2]
        names = [*definition.names, *(f"argument {at + 1}" for at in range(len(definition.names), len(inputs)))]
        self.owners: dict[int, int] = {}  # the input that each leaf is part of
        self.labels: dict[int, str] = {}
        sources = iter(self._sources)
        for owner, (name, part) in enumerate(zip(names, self.input_skeletons, strict=False)):
            for label, source in zip(list(nests.paths(part, name)), sources, strict=False):
                if type(source) is _Position:
                    self.owners[source], self.labels[source] = owner, label
        self.arrays = tuple(at for at, kind in enumerate(pattern) if kind is ARRAY)
        self.numbers = tuple(at for at, kind in enumerate(pattern) if kind is int or kind is float)
        if any(at not in self.owners for at in self.arrays):
            raise ArgumentError(f"{self.name} got an array for a keyword-only parameter. Put it among the inputs.")
        self.mutated = tuple(i for i, at in enumerate(self.arrays) if names[self.owners[at]] in definition.mutates)
        self.results: Results | None = None
        self.single_output = -1  # the position of the output that is returned alone

    def arguments(self, leaves: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The inputs and the options."""
        if self.is_in_order:
            return leaves, {}
        values = (leaves[each] if type(each) is _Position else each for each in self._sources)
        inputs, options = nests.unflatten(self._skeleton, values)
        return inputs, options

    def with_arrays(self, leaves: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        changed = list(leaves)
        for at, array in zip(self.arrays, arrays, strict=False):
            changed[at] = array
        return changed

    def output_forms(self, leaves: Sequence[Any], forms: Sequence[Form]) -> list[Form]:
        outputs, results = self.definition.outputs(*self.arguments(self.with_arrays(leaves, forms)))
        if self.results is None:
            visible = [at for at in range(len(outputs)) if at not in results.saved]
            self.results, self.single_output = results, visible[0] if results.skeleton is None else -1
        if results != self.results:
            raise ArgumentError(
                f"{self.name} has {counted(len(outputs), 'output')} for these shapes, but had "
                f"{len(self.results.labels)} for others. Make an operator for each case."
            )
        return outputs

    def assemble(self, outputs: Sequence[Any]) -> Any:
        """What the caller gets."""
        assert self.results is not None
        if self.single_output >= 0:
            return outputs[self.single_output]
        visible = [each for at, each in enumerate(outputs) if at not in self.results.saved]
        return nests.unflatten(self.results.skeleton, iter(visible)) if visible else None

    def gradients(self, grads: Sequence[Any], outputs: Sequence[Any], leaves: Sequence[Any]) -> list[Any]:
        """One for each leaf, or None. `grads` has None for a saved output that nothing has used."""
        assert self.results is not None
        if not self.definition.has_gradient:
            raise ArgumentError(
                f"{self.name} has no gradient. Give ricci.op a backward=, or stop the gradient before it."
            )
        for at in self.results.saved:
            if grads[at] is not None:
                raise ArgumentError(
                    f"{self.name} has no second derivative, since its backward uses the saved output "
                    f"`{self.results.labels[at]}`. Compute that from the inputs instead."
                )
        inputs, options = self.arguments(leaves)
        saved = [outputs[at] for at in self.results.saved]
        given = self.definition.backward(self.assemble(grads), self.assemble(outputs), saved, inputs, options)
        return self.by_leaf(given)

    def by_leaf(self, given: Any) -> list[Any]:
        """Inputs that hold no array may be left out."""
        with_arrays = sorted({self.owners[at] for at in self.arrays})
        is_sequence = isinstance(given, tuple | list)
        if self.is_in_order and is_sequence and len(given) == len(self.pattern):
            return list(given)
        for parts in (given if is_sequence else ()), [given]:
            for owners in range(len(self.input_skeletons)), with_arrays:
                with contextlib.suppress(LookupError, ValueError):
                    by_input = dict(zip(owners, parts, strict=True))
                    flat = nests.matching(
                        self._skeleton[2][0], list(map(by_input.get, range(len(self.input_skeletons))))
                    )
                    found: dict[int, Any] = {
                        at: each for at, each in zip(self._sources, flat, strict=False) if type(at) is _Position
                    }
                    if not any(isinstance(found[at], tuple | list) for at in self.arrays):
                        return list(map(found.get, range(len(self.pattern))))
        raise ArgumentError(
            f"{self.name}: `backward` gave {counted(len(given) if is_sequence else 1, 'gradient')} for "
            f"{counted(len(self.input_skeletons), 'input')}. Give one for each, in its form, or None for it."
        )
