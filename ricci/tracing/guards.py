"""Finds the outside variables that a function may read, so that a trace is not used once one has changed."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

MAX_GUARDS = 10_000
_MAX_DEPTH = 8
_MAX_ITEMS = 256  # a larger container is followed only by the names and the constants in the code
_LIBRARIES = ("ricci", "numpy", "torch", "jax", "cupy", "triton")


class Guard(NamedTuple):
    """`holder[key]` is `value`, or is missing if that is `...`. The key `...` stands for the holder's length.

    The holder is a dict, a list, a cell with the key None, or anything with `get`.
    """

    holder: Any
    key: object
    value: object


def guards_of(roots: Iterable[object]) -> dict[tuple[int, object], Guard]:
    """Follows closures, globals, attributes and items from the roots. It runs none of their code."""
    walk = _Walk()
    roots = list(roots)
    for root in roots:
        walk.visit(root, frozenset(), 0)
    for root in roots:  # an argument's attributes are named by the functions that get it
        walk.visit(root, frozenset(walk.all_words), 0)
    return walk.guards


def unchanged(before: dict[tuple[int, object], Guard], after: dict[tuple[int, object], Guard]) -> list[Guard]:
    """What a function has itself changed, such as a count of its calls, is its output and needs no guard."""
    resized = {
        place[0] for place, guard in after.items() if guard.key is ... and before.get(place, guard)[2] != guard[2]
    }
    kept = [(place, guard) for place, guard in after.items() if place in before and place[0] not in resized]
    return [guard for place, guard in kept if guard.key is ... or before[place].value is guard.value]


class _Slots(NamedTuple):
    instance: object

    def get(self, name: str, default: object) -> object:
        return getattr(self.instance, name, default)


class _Walk:
    def __init__(self) -> None:
        self.guards: dict[tuple[int, object], Guard] = {}
        self.seen: set[tuple[int, frozenset[object]]] = set()
        self.all_words: set[object] = set()

    def visit(self, value: Any, words: frozenset[object], depth: int) -> None:
        """`words` are the names and the constants of the code that has reached the value."""
        if depth > _MAX_DEPTH or len(self.guards) >= MAX_GUARDS or (id(value), words) in self.seen:
            return
        self.seen.add((id(value), words))
        kind: Any = type(value)
        if kind is FunctionType:
            self.visit_function(value, depth)
        elif kind is MethodType and type(value.__func__) is FunctionType:
            self.visit(value.__func__, words, depth)
            self.visit(value.__self__, words | _words(value.__func__.__code__), depth)
        elif kind is functools.partial:
            self.visit(value.func, words, depth)
            self.visit((*value.args, *value.keywords.values()), frozenset(self.all_words), depth)
        elif issubclass(kind, dict) or kind is list:
            self.guards[id(value), ...] = Guard(value, ..., len(value))
            keys = range(min(len(value), _MAX_ITEMS)) if kind is list else value if len(value) <= _MAX_ITEMS else words
            self.follow(value, list(keys), words, depth)
        elif issubclass(kind, tuple):
            for item in value[:_MAX_ITEMS]:
                self.visit(item, words, depth + 1)
        else:
            self.visit_object(value, words, depth)

    def visit_function(self, function: FunctionType, depth: int) -> None:
        if _is_library(function.__module__):
            return
        words = _words(function.__code__)
        self.all_words |= words
        self.follow(function.__globals__, words, words, depth)
        self.visit((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()), words, depth)
        for cell in function.__closure__ or ():
            self.follow(cell, [None], words, depth)

    def visit_object(self, value: Any, words: frozenset[object], depth: int) -> None:
        kind = type(value)
        if kind is ModuleType and _is_library(value.__name__):
            return
        attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
        if issubclass(kind, type):
            kind, attributes = value, {}
        self.follow(attributes, [*words, "__wrapped__", "_roots"], words, depth)
        for store in ("_parameters", "_buffers", "_modules"):  # where a torch.nn.Module keeps its attributes
            if isinstance(attributes.get(store), dict):
                self.follow(attributes[store], words, words, depth)
        for owner in (each for each in kind.__mro__ if not _is_library(each.__module__)):
            self.follow(vars(owner), words, words, depth, id(owner))
            for name, member in list(_items(vars(owner), (*words, "__call__"))):
                if type(member) in (property, staticmethod, classmethod):
                    member = member.fget if type(member) is property else member.__func__
                if type(member) is FunctionType:
                    self.visit(member, words, depth + 1)
                    self.visit(value, words | _words(member.__code__), depth + 1)
                elif type(member) is MemberDescriptorType and kind is not value:
                    held = getattr(value, str(name), ...)
                    self.guards[id(value), name] = Guard(_Slots(value), name, held)
                    self.visit(held, words, depth + 1)
                elif (
                    kind is not value and kind.__dictoffset__ and name not in attributes
                ):  # the instance may get its own
                    self.guards[id(attributes), name] = Guard(attributes, name, ...)

    def follow(self, holder: Any, keys: Iterable[Any], words: frozenset[object], depth: int, owner: int = 0) -> None:
        for key, value in list(_items(holder, keys)):
            if type(value) is not ModuleType or not _is_library(value.__name__):
                self.guards[owner or id(holder), key] = Guard(holder, key, value)
                self.visit(value, words, depth + 1)


def _items(holder: Any, keys: Iterable[Any]) -> Iterator[tuple[object, Any]]:
    if type(holder) is CellType:
        try:
            yield None, holder.cell_contents
        except ValueError:  # it is not assigned yet
            return
    else:
        yield from ((key, holder[key]) for key in keys if type(holder) is list or key in holder)


def _words(code: CodeType) -> frozenset[object]:
    inner = [_words(each) for each in code.co_consts if type(each) is CodeType]
    return frozenset(code.co_names).union((each for each in code.co_consts if type(each) in (str, int)), *inner)


def _is_library(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names
