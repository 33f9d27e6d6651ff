"""`ricci.op`, and the object that it returns."""

from __future__ import annotations

import copy
import functools
import itertools
import numbers
import pickle
import pkgutil
import sys
import weakref
from collections.abc import Callable, Collection, Sequence
from types import MethodType
from typing import Any

import numpy as np

from ricci._base.lazy import imported
from ricci._base.wording import describe, type_name
from ricci._core.memory.transfer import find_array
from ricci.errors import ArgumentError
from ricci.operators._calls import Entry, Table, look_up_before_calling
from ricci.operators.arrangement import ARRAY, Constant
from ricci.operators.definition import Definition, Launches
from ricci.operators.libraries import Library, library_of
from ricci.operators.variant import Variant
from ricci.tracing import nests

_MAX_VARIANTS = 256
_BOUND = (MethodType, functools.partial)
_modules = sys.modules
_serials = itertools.count()
operators: dict[str, weakref.ref[Operator]] = {}  # by keys that are never used again, for compiled graphs to find them


@look_up_before_calling
class Operator(Entry):
    """What `ricci.op` returns. Call it with one library's arrays, and it returns that library's."""

    def __init__(self, definition: Definition, recipe: tuple[Any, ...]) -> None:
        self.__name__, self._definition, self._recipe = definition.name, definition, recipe
        self._key = f"{definition.name} {next(_serials)}"
        operators[self._key] = weakref.ref(self, functools.partial(operators.pop, self._key))
        self._roots = definition.roots  # where the guards of another operator's launch find them
        self._variants: dict[object, Variant] = {}

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if _modules.get("torch._dynamo") is not None and _modules["torch"].compiler.is_dynamo_compiling():
            from ricci.operators.torch_compile import call_in_graph

            return call_in_graph(self._key, args, keywords)
        return self._call(args, keywords)

    def torch_op(self, /, *args: Any, **keywords: Any) -> Any:
        """The operator that PyTorch's dispatcher has for such arguments, as for `torch.library.opcheck`.

        Parameters
        ----------
        *args, **keywords
            As for a call. Nothing is launched.

        Returns
        -------
        torch._ops.OpOverload
            It takes the tensors and the numbers among the arguments, and returns every output, saved ones too.
        """
        variant, leaves, library = self._read(args, keywords)
        if library.name != "PyTorch":
            raise ArgumentError(f"{self.__name__}.torch_op takes PyTorch's tensors, but got {library.name} arrays.")
        return imported("ricci.operators.torch_operators").registered(variant, leaves).overload

    def _call(self, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        variant, leaves, library = self._read(args, keywords)
        result = variant.table.call(leaves)
        return variant.assemble(library.call(variant, leaves)) if result is NotImplemented else result

    def _read(self, args: Sequence[Any], keywords: dict[str, Any]) -> tuple[Variant, tuple[Any, ...], Library]:
        leaves: list[Any] = []
        skeleton = nests.flatten((*args, *keywords.values()), leaves)
        libraries = set(filter(None, map(library_of, leaves)))
        if len(libraries) > 1 and "JAX" in _names(libraries):  # which takes NumPy's arrays wherever it takes its own
            libraries = {each for each in libraries if each.name != "NumPy"}
        if len(libraries) > 1:
            names = " and ".join(_names(libraries))
            raise ArgumentError(f"{self.__name__} got arrays of {names}. Convert them to one library's.")
        pattern = [self._kind_of(leaves, at) for at in range(len(leaves))]
        if not libraries:
            raise ArgumentError(f"{self.__name__} got no array, so it cannot tell what to return, or where. Pass one.")
        library = libraries.pop()
        find = functools.partial(self._variant, skeleton, tuple(keywords))
        return library.choose(find, pattern, leaves), tuple(leaves), library

    def _kind_of(self, leaves: list[Any], at: int) -> Any:
        """It makes NumPy's scalars plain numbers."""
        if library_of(leaf := leaves[at]):
            return ARRAY
        if isinstance(leaf, np.generic) and not isinstance(leaf, np.void):
            leaf = leaves[at] = leaf.item()
        kind = {"SymInt": int, "SymFloat": float}.get(type(leaf).__name__, leaf.__class__)
        if kind is int or kind is float:
            return kind
        if not isinstance(leaf, numbers.Number) and find_array(leaf, self.__name__) is not None:
            raise ArgumentError(
                f"{self.__name__} takes the arrays of PyTorch, JAX, CuPy, NumPy and Ricci, but got {describe(leaf)}. "
                "Copy it with ricci.array."
            )
        try:
            hash(leaf)
        except TypeError:
            raise ArgumentError(
                f"{self.__name__} cannot tell when a {type_name(leaf)} changes, since it cannot be hashed. Pass "
                "arrays, numbers, tuples, lists, dicts, or values such as strings and frozen dataclasses."
            ) from None
        return Constant(type(leaf), leaf)

    def _variant(self, skeleton: nests.Skeleton, keywords: tuple[str, ...], pattern: Sequence[Any]) -> Variant:
        key = skeleton, keywords, tuple(pattern)
        if (variant := self._variants.get(key)) is None:
            table = Table() if any(skeleton[2]) else self._tables.setdefault(keywords, Table())
            if len(self._variants) >= _MAX_VARIANTS:
                self._variants.pop(next(iter(self._variants)), None)
            variant = self._variants.setdefault(key, Variant(self._definition, skeleton, keywords, key[2], table))
        return variant

    def __copy__(self) -> Operator:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Operator:
        """An operator of an object's methods must follow that object to its copy."""
        _, make, parts = self._recipe
        copies = [copy.deepcopy(each, memo) if isinstance(each, _BOUND) else each for each in parts]
        if id(self) in memo:  # copying the object has come back here
            return memo[id(self)]  # type: ignore[no-any-return]
        return make(*copies) if any(isinstance(each, _BOUND) for each in parts) else self

    def __reduce__(self) -> tuple[Any, ...]:
        """By its name in the module that made it, like a function, or else by its functions."""
        module, *recipe = self._recipe
        for name, value in list(getattr(_modules.get(module), "__dict__", {}).items()):
            if value is self:
                return pkgutil.resolve_name, (f"{module}:{name}",)
        try:
            pickle.dumps(recipe)
        except (pickle.PicklingError, AttributeError, TypeError):
            raise ArgumentError(f"{self.__name__} cannot be pickled. Make it at the top of a module.") from None
        return tuple(recipe)

    def __repr__(self) -> str:
        return f"<ricci.op {self.__name__}>"


def _names(libraries: Collection[Any]) -> list[str]:
    return sorted(each.name for each in libraries)


def op(
    launch: Callable[..., Any],
    outputs: Callable[..., Any] | None = None,
    backward: Callable[..., Any] | None = None,
    name: str | None = None,
    *,
    mutates: str | Collection[str] = (),
    zeroed: str | Collection[str] = (),
    saved: str | Collection[str] = (),
) -> Operator:
    """Makes launches an operator of PyTorch, JAX, CuPy and Ricci.

    Parameters
    ----------
    launch : callable
        `launch(*inputs, *outputs)` launches the kernels. It may be called just once for each set of shapes, on arrays
        that have no values. A function of the language needs no other argument.
    outputs : callable
        `outputs(*inputs)` gives an argument to resemble, a `(shape, dtype)`, or a list of those.
    backward : callable, optional
        `backward(grad, output, *saved, *inputs)` gives a gradient or None for each input, and may call other
        operators. With several outputs, `grad` and `output` are tuples.
    name : str, optional
        For errors, profiles and `torch.ops.ricci`. By default, that of `launch`.
    mutates, zeroed, saved : str or collection of str
        Names of `launch`'s parameters: inputs that it changes, outputs that start as zeros, and outputs that only
        `backward` sees.

    Returns
    -------
    callable
        It takes the inputs, and returns the outputs as the same kind of array.
    """
    if name is not None and not isinstance(name, str):
        raise ArgumentError(f"An operator's name is a string, but got {describe(name)}.")
    word = name or getattr(launch, "__name__", "launch").replace("<lambda>", "launch")
    roles: dict[str, Any] = {"mutates": mutates, "zeroed": zeroed, "saved": saved}
    recipe = (
        sys._getframe(1).f_globals.get("__name__"),
        functools.partial(op, **roles),
        (launch, outputs, backward, name),
    )
    if isinstance(launch, getattr(_modules.get("ricci.lang"), "Function", ())):
        if outputs is not None or backward is not None or any(roles.values()):
            raise ArgumentError(f"The compiler gives the outputs and the gradient of {word}. Write ricci.op(function).")
        language = imported("ricci.operators.language")
        return Operator(language.Compiled(launch, op, word), recipe)
    return Operator(Launches(word, launch, outputs, backward, roles), recipe)
