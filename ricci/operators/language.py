"""A function of the language as an operator. Its gradient is another such function, which is put together here."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ricci import dtypes
from ricci._core.device.recorder import find_recorder
from ricci.errors import ArgumentError
from ricci.lang.calls import boundary
from ricci.lang.calls.calling import Caller
from ricci.lang.calls.module import Function
from ricci.lang.checker import types
from ricci.lang.checker.checked import Item, Parameter, Step, Use
from ricci.lang.checker.dims import Size
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.ir.specialize import tree_of
from ricci.operators.definition import Results
from ricci.operators.forms import Form, form_of
from ricci.tracing import nests
from ricci.tracing.scalars import Scalar
from ricci.tracing.tracer import Tracer

_MAX_GRADIENTS = 256


class _Leaf(NamedTuple):
    """A tensor of a signature whose generics are all known."""

    element: str
    shape: tuple[int, ...]

    @property
    def type(self) -> types.Tensor:
        return types.Tensor(self.element, types.Shape(None, tuple(map(Size.of, self.shape))))

    @property
    def is_float(self) -> bool:
        return DTYPES[self.element].is_float


class Compiled:
    """The definition that `ricci.op(program.function)` gives."""

    mutates = ()
    given_backward = None
    has_gradient, warns = True, False  # without a plan it is still one call of the language, which is quick

    def __init__(self, function: Function, make_operator: Callable[..., Any], name: str) -> None:
        self.name, self._function, self._make_operator = name, function, make_operator
        self._item, self._options = function._item, function._options
        self.roots: Sequence[object] = [function]
        self._caller = Caller(self._item, self._options)
        self.names = self._caller.names
        self._gradient = functools.lru_cache(_MAX_GRADIENTS)(self._make_gradient)

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        named = dict(keywords)
        if "donate" in named and "donate" not in self.names:
            raise ArgumentError(f"{self.name} is an operator, which takes no donate=. Call the function itself.")
        options = {"dims": named.pop("dims")} if "dims" in named and "dims" not in self.names else {}
        return list(self._caller.in_order(tuple(args), named)), options

    def _bindings(self, inputs: Sequence[Any], options: Mapping[str, Any]) -> dict[Any, Any]:
        """Only the shapes and the types matter, so arrays without memory stand in."""
        values, options = _mapped(_stand_in, inputs), _mapped(int, options)
        given = boundary.read_dims(self._item, options["dims"]) if options else {}
        return boundary.Arguments(self._item, values, self._options.float64).bindings(
            given, 'Pass dims={{"{}": SIZE}}.'
        )

    def outputs(self, inputs: Sequence[Any], options: Mapping[str, Any]) -> tuple[list[Form], Results]:
        result = types.substituted(self._item.type, self._bindings(inputs, options))
        labels, forms = [], []

        def note(label: str, element: str, shape: tuple[int, ...]) -> None:
            name = "float64" if element == "f32" and self._options.float64 else DTYPES[element].numpy_name
            labels.append(label)
            forms.append(Form(shape, dtypes.to_numpy(name)))

        tree_of(result, note, "result")
        return forms, Results(tuple(labels), nests.flatten(boundary.assembled(result, itertools.count()), []))

    def launch(self, inputs: Sequence[Any], outputs: Sequence[Any], options: Mapping[str, Any]) -> None:
        """A trace makes the results in the outputs themselves, and leaves these copies out."""
        tracer, loaded = find_recorder(), self._options
        if isinstance(tracer, Tracer):
            usual = "ptx" if tracer.device._driver.runs_machine_code and not loaded.float64 else "numpy"
            if (loaded.backend or usual) == "numpy":
                tracer.stop("runs with NumPy")
        results: list[Any] = []
        nests.flatten(self._function(*_mapped(_plain, inputs), **_mapped(_plain, options)), results)
        for output, result in zip(outputs, results, strict=True):
            output.copy_from(result)

    def backward_reads(self, position: int) -> bool:
        return position != 1  # the compiler works the result out again, in the same kernels as the gradient

    def backward(
        self, grad: Any, output: Any, saved: Sequence[Any], inputs: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        leaves: list[Any] = []
        grads: list[Any] = []
        skeleton = nests.flatten(tuple(inputs), leaves)
        nests.flatten(grad, grads)
        looks = tuple([_look(each) for each in leaves])
        dims = tuple((name, int(size)) for name, size in options["dims"].items()) if options else ()
        operator, order, wanted, used = self._gradient(skeleton, looks, dims)
        gradients = [None] * len(leaves)
        if wanted and used:
            for at, each in zip(
                wanted, operator(*[leaves[at] for at in order], *[grads[at] for at in used]), strict=True
            ):
                gradients[order[at]] = each
        return nests.unflatten(skeleton, iter(gradients))

    def _make_gradient(
        self, skeleton: nests.Skeleton, looks: Sequence[Any], dims: tuple[tuple[str, int], ...]
    ) -> tuple[Any, list[int], list[int], list[int]]:
        """An operator that takes the arguments' leaves, and then the gradients of the results that are floats.

        With it come the leaves' order in the signature, the places there that get a gradient, and those results.
        """
        item, inputs = self._item, nests.unflatten(skeleton, iter(looks))
        bindings, order = (
            self._bindings(inputs, {"dims": dict(dims)} if dims else {}),
            boundary.signature_order(item, inputs),
        )
        arguments = [_tree(each.type, bindings) for each in item.parameters]
        result = _tree(item.type, bindings)
        wanted = [at for at, leaf in enumerate(_leaves(arguments)) if leaf.is_float and type(looks[order[at]]) is Form]
        used = [at for at, leaf in enumerate(_leaves(result)) if leaf.is_float]
        gradient = _gradient_item(item, bindings, arguments, result, wanted, used)
        return self._make_operator(Function(gradient, self._options), name=f"{self.name}_backward"), order, wanted, used


def _gradient_item(
    item: Item, bindings: types.Bindings, arguments: list[Any], result: Any, wanted: list[int], used: list[int]
) -> Item:
    """The gradient of `sum(item(arguments) * gradients)`, with one parameter for each leaf."""
    span, inputs, results = item.definition.span, _leaves(arguments), _leaves(result)
    given = [*inputs, *(results[at] for at in used)]
    parameters = [Parameter(f"leaf{at}", leaf.type, span) for at, leaf in enumerate(given)]
    gradient = Item(item.definition, {}, parameters, types.Tuple(tuple(inputs[at].type for at in wanted)))
    gradient.uses.append(Use(item, bindings, span))

    def emit(kind: str, slots: Sequence[int], *attributes: Any) -> int:
        """None of these kinds reads its step's type."""
        slot = len(parameters) + len(gradient.steps)
        gradient.steps.append(Step(slot, kind, tuple(slots), attributes, gradient.type, span))
        return slot

    def packed(tree: Any) -> int:
        return next(slots) if isinstance(tree, _Leaf) else emit("pack", [packed(part) for part in tree])

    def unpacked(tree: Any, slot: int) -> list[int]:
        if isinstance(tree, _Leaf):
            return [slot]
        return [leaf for at, part in enumerate(tree) for leaf in unpacked(part, emit("part", [slot], at))]

    variables = emit("variable", [emit("pack", wanted)])
    slots = iter([emit("part", [variables], wanted.index(at)) if at in wanted else at for at in range(len(inputs))])
    values = unpacked(result, emit("call", [packed(each) for each in arguments], gradient.uses[0]))
    factors = emit("pack", [values[at] for at in used]), emit("pack", range(len(inputs), len(given)))
    gradient.result = emit("gradient", [emit("total", [emit("map", factors, "multiply", 0)]), variables])
    return gradient


def _tree(type: types.Type, bindings: types.Bindings) -> Any:
    return tree_of(types.substituted(type, bindings), lambda _, element, shape: _Leaf(element, shape))


def _leaves(tree: Any) -> list[_Leaf]:
    return [tree] if isinstance(tree, _Leaf) else [leaf for part in tree for leaf in _leaves(part)]


def _mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    leaves: list[Any] = []
    return nests.unflatten(nests.flatten(nest, leaves), map(function, leaves))


def _look(leaf: Any) -> Any:
    """An array's form, or a zero of a number's type."""
    if isinstance(leaf, np.generic) or not hasattr(leaf, "shape"):
        return _stand_in(leaf)
    return Form(tuple(map(int, leaf.shape)), form_of(leaf).dtype)


def _stand_in(leaf: Any) -> Any:
    if type(leaf) is Form:
        return np.broadcast_to(np.zeros((), leaf.dtype), tuple(map(int, leaf.shape)))
    kind = {"SymInt": int, "SymFloat": float}.get(type(leaf).__name__, leaf.__class__)
    return kind() if kind in (int, float, bool) else leaf


def _plain(leaf: Any) -> Any:
    return leaf.pinned() if isinstance(leaf, Scalar) else leaf
