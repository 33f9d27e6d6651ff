"""Finds what a function may read besides its arguments, so that a trace is not used once that has changed."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import enum
import functools
import gc
import io
import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterable
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from ricci.tracing.names import TYPE_TEST, names_in

MISSING = ...
_MAX_CHECKS = 10_000  # of guards and of containers' items; more would cost a call as much as Python does
_BYTES_PER_CHECK = 64
_CONTAINERS = (list, dict, set, collections.deque)
_DESCRIPTORS = (staticmethod, classmethod)
_CACHED = type(functools.cache(len))
_LIBRARIES = ("ricci", "numpy", "torch", "jax", "jaxlib", "cupy", "triton")
_CHANCE = ("random", "_random", "secrets", "uuid", "time", "datetime", "numpy.random", "cupy.random")
_SETTINGS = {  # PyTorch's
    "allow_tf32",
    "are_deterministic_algorithms_enabled",
    "get_default_dtype",
    "get_float32_matmul_precision",
    "initial_seed",
    "is_autocast_enabled",
    "is_grad_enabled",
}
# The ways from an operator, a tuned function or a program to the user's functions. All else that these hold is caches.
_TO_FUNCTIONS = ("_roots", "__wrapped__", "_Module__functions", "_item", "uses", "callee", "gradient", "launch")
_ALL_ATTRIBUTES = {"__dict__", "vars", "getattr", "asdict", "astuple"}  # code with these may read any
_ITEM_METHODS = {"__getitem__", "__len__", "__iter__", "__contains__"}
_SPECIAL = "call getattr getattribute get missing enter exit bool int index float add radd sub mul rmul"
_IMPLIED_METHODS = {"forward", *_ITEM_METHODS, *(f"__{each}__" for each in _SPECIAL.split())}  # which run unnamed
_CONSTRUCTORS = {"__init__", "__new__", "__post_init__"}


class Test(enum.IntEnum):
    """What must still be a guard's value. `operators/_calls.pyx` has these too."""

    ITEM = 0  # the dict's item, or `MISSING`
    CELL = 1  # the cell's contents
    LENGTH = 2
    CONTENTS = 3  # the container's items, or a dict's keys and values in turn
    START = 4  # the first of those
    RESULT = 5  # what the holder gives when it is called


class Guard(NamedTuple):
    test: Test
    holder: Any
    key: object
    value: Any


class Outside:
    """Follows closures, globals, attributes and items from the roots, by the names in the code that it finds.

    It runs none of that code. `unwatched` completes "The function ...", if it can reach what no guard can watch.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        # Any function may be handed any object, so the walk is repeated until it finds no new names.
        self._loaded: set[str] = set()
        self._read: set[str] = set()
        self._installed: set[str] = set()  # the names in the methods of installed packages
        self._home: str | None = None  # the first function's package, which is the user's even if it is installed
        roots, counts = list(roots), None
        while counts != (counts := (len(self._loaded), len(self._read), len(self._installed))):
            self._walk(roots)

    @property
    def tests_types(self) -> bool:
        return TYPE_TEST in self._loaded

    def _walk(self, roots: list[object]) -> None:
        self.guards: list[Guard] = []
        self.reached: dict[int, Any] = {}
        self.unwatched: str | None = None
        self._waiting, self._checks = collections.deque(roots), 0
        self._seen: set[tuple[int, object]] = set()  # modules with the names that count, and classes' members
        while self._waiting and self._checks <= _MAX_CHECKS:
            if id(value := self._waiting.popleft()) not in self.reached:
                self.reached[id(value)] = value
                self._visit(value)
        if self._checks > _MAX_CHECKS:
            self.unwatched = "can reach more outside values than a call can check"

    def _visit(self, value: Any) -> None:
        kind: Any = type(value)
        if value is None or kind in (int, float, bool, str, bytes):
            return
        if reason := _why_unwatched(value, self._loaded):
            self.unwatched = reason
        elif kind in (FunctionType, BuiltinFunctionType) and is_library(value.__module__):
            is_setting = value.__name__ in _SETTINGS and _package(value.__module__) == "torch"
            if is_setting and (".cuda" not in value.__module__ or sys.modules["torch"].cuda.is_initialized()):
                self._watch(value)
        elif kind is FunctionType:
            self._visit_function(value)
        elif kind in (MethodType, BuiltinFunctionType):
            self._waiting += value.__self__, getattr(value, "__func__", None)
        elif kind is functools.partial:
            self._waiting += value.func, *value.args, *value.keywords.values()
        elif kind is contextvars.ContextVar:
            self._watch(functools.partial(value.get, MISSING))
        elif kind is _CACHED:  # Python has no other way to its results
            for part in gc.get_referents(value):
                self._waiting += part.values() if type(part) is dict else [part]
        elif kind is weakref.ref:
            self._waiting.append(value())
        elif issubclass(kind, ModuleType):
            self._visit_module(value, self._loaded)
        elif _package(kind.__module__) in ("ricci", "triton"):
            parts = value._asdict() if hasattr(kind, "_asdict") else _attributes(value)
            for part in map(parts.get, _TO_FUNCTIONS):
                self._waiting += part.values() if type(part) is dict else part if type(part) is list else [part]
        else:
            self._visit_contents(value)
            self._visit_attributes(value)

    def _visit_function(self, function: FunctionType) -> None:
        names, self._home = names_in(function.__code__), self._home or _package(function.__module__)
        self._loaded |= names.loaded
        self._read |= names.read
        self._follow(function.__globals__, names.loaded)
        self._follow(vars(function), self._loaded)
        self._waiting += *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is not assigned yet
                if name in names.loaded:
                    self._variable(name, Guard(Test.CELL, cell, None, cell.cell_contents), names.loaded)
        for name in names.imported:
            for full in (name, f"{function.__globals__.get('__package__')}.{name}".rstrip(".")):
                if module := sys.modules.get(full):
                    self._visit_module(module, names.loaded)
        if "getenv" in names.loaded:
            self._waiting.append(os.environ)

    def _visit_module(self, module: ModuleType, names: Collection[str]) -> None:
        """A module is seldom passed on, so only the names of the code that has it count."""
        if (id(module), id(names)) in self._seen:
            return
        self._seen.add((id(module), id(names)))
        if reason := _why_unwatched(module, names):
            self.unwatched = reason
        elif not is_library(module.__name__):
            self._follow(vars(module), names)
        elif _package(module.__name__) in ("torch", "numpy", "cupy", "os"):
            for name in vars(module).keys() & names:
                value = vars(module)[name]
                self._visit_module(value, names) if issubclass(type(value), ModuleType) else self._waiting.append(value)

    def _visit_contents(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, _CONTAINERS):
            items = tuple([each for pair in dict.items(value) for each in pair] if issubclass(kind, dict) else value)
            self._add(Guard(Test.CONTENTS, value, None, items), len(items))
            self._waiting += items
        elif issubclass(kind, tuple | frozenset):
            self._waiting += value
        elif issubclass(kind, np.ndarray | np.void):
            self._watch_bytes(value.tobytes, value.nbytes)
        elif _is_tensor(value):
            if "data_ptr" in self._loaded:
                self._watch(value.data_ptr)
        elif not issubclass(kind, np.generic) and _package(kind.__module__) not in ("jax", "jaxlib"):
            with contextlib.suppress(TypeError, ValueError, BufferError):  # ctypes' structures, and their like
                self._watch_bytes(lambda: memoryview(value).tobytes(), memoryview(value).nbytes)

    def _visit_attributes(self, value: Any) -> None:
        is_class = issubclass(type(value), type)
        kind: Any = value if is_class else type(value)
        names = self._visit_class(kind, is_class)
        if is_class or _is_tensor(value):
            return
        if _package(kind.__module__) == "torch" and "allow_tf32" in names and hasattr(value, "allow_tf32"):
            self._watch(functools.partial(getattr, value, "allow_tf32"))
        slots = {n for owner in kind.__mro__ for n, each in vars(owner).items() if type(each) is MemberDescriptorType}
        is_plain = not is_library(kind.__module__) or kind.__name__.endswith("Namespace")
        reads_all = is_plain and not self._loaded.isdisjoint(_ALL_ATTRIBUTES)
        if issubclass(kind, threading.local):
            slots = {name for name in names if name.isidentifier() and not hasattr(kind, name)}
        elif kind.__dictoffset__:
            attributes = _attributes(value)
            self._add(Guard(Test.LENGTH, attributes, None, len(attributes)))
            # A torch.nn.Module has many attributes of its own, and keeps some of the user's in these.
            stores = [attributes[name] for name in ("_parameters", "_buffers", "_modules") if name in attributes]
            for store in (attributes, *(each for each in stores if isinstance(each, dict))):
                self._follow(store, list(store) if reads_all and not stores else names | {"__wrapped__"})
        for name in slots - {"__dict__"} if reads_all else slots & names:
            read = functools.partial(getattr, value, name, MISSING)
            self._variable(name, Guard(Test.RESULT, read, None, read()), self._loaded)

    def _visit_class(self, kind: type, may_be_called: bool) -> set[str]:
        """Returns the names that count for an instance.

        The methods of a library or an installed package are not followed, since they lead to most of it. Their names
        count only for its own objects.
        """
        names = set(self._loaded)
        for owner in kind.__mro__:
            if is_library(owner.__module__):
                names.update(*map(_loaded_by, _methods(owner, self._loaded | _ITEM_METHODS)))
                continue
            wanted = (self._loaded | _IMPLIED_METHODS) - _CONSTRUCTORS
            if is_installed := _is_installed(owner.__module__) and _package(owner.__module__) != self._home:
                self._installed.update(*map(_loaded_by, _methods(owner, wanted | self._installed - _CONSTRUCTORS)))
                names |= self._installed
            else:
                self._waiting += _methods(owner, wanted | _CONSTRUCTORS if may_be_called else wanted)
            for name in vars(owner).keys() & self._loaded:
                member, read = vars(owner)[name], functools.partial(vars(owner).get, name)
                is_variable = not (
                    name.startswith("__")
                    or type(member) is MemberDescriptorType
                    or (is_installed and _methods(owner, {name}))
                )
                if is_variable and (id(owner), name) not in self._seen:
                    self._seen.add((id(owner), name))
                    self._variable(name, Guard(Test.RESULT, read, None, member), self._loaded)
        return names

    def _follow(self, holder: dict[str, Any], names: Collection[str]) -> None:
        for name in holder.keys() & names:
            self._variable(name, Guard(Test.ITEM, holder, name, holder[name]), names)

    def _variable(self, name: str, guard: Guard, names: Collection[str]) -> None:
        kind = type(guard.value)
        if name in self._loaded and name not in self._read and issubclass(kind, (int, float, *_CONTAINERS)):
            return
        if not (issubclass(kind, ModuleType) and is_library(guard.value.__name__)):
            self._add(guard)
        self._visit_module(guard.value, names) if issubclass(kind, ModuleType) else self._waiting.append(guard.value)

    def _watch(self, read: Callable[[], object]) -> None:
        self._add(Guard(Test.RESULT, read, None, value := read()))
        self._waiting.append(value)

    def _watch_bytes(self, read: Callable[[], bytes], nbytes: int) -> None:
        self._checks += nbytes // _BYTES_PER_CHECK
        if self._checks <= _MAX_CHECKS:
            self._watch(read)

    def _add(self, guard: Guard, items: int = 0) -> None:
        self.guards.append(guard)
        self._checks += 1 + items


def _why_unwatched(value: Any, names: Collection[str]) -> str | None:
    kind = type(value)
    is_code = issubclass(kind, FunctionType | BuiltinFunctionType | type) or kind.__name__.startswith("cython_")
    home = str(value.__name__ if issubclass(kind, ModuleType) else (value if is_code else kind).__module__)
    name = getattr(value, "__name__", "") if is_code else kind.__name__
    if f"{home}.".startswith(tuple(f"{each}." for each in _CHANCE)) or (_package(home), name) in (
        ("torch", "Generator"),
        (os.name, "urandom"),
    ):
        return "uses random numbers or the time"
    if hasattr(kind, "__next__") and not issubclass(kind, io.IOBase):
        return "uses an iterator"
    if (_package(home), kind.__name__) == ("cupy", "ndarray"):
        return "uses a CuPy array that is not among its arguments"
    if (_package(home), kind.__name__) == ("ricci", "Graph"):
        return "launches a graph"
    return "may read a tensor's values on the host" if "tolist" in names and _is_tensor(value) else None


def _methods(owner: type, names: Collection[str]) -> list[FunctionType]:
    members = (vars(owner)[name] for name in vars(owner).keys() & names)
    inner = (x.fget if type(x) is property else x.__func__ if type(x) in _DESCRIPTORS else x for x in members)
    return [each for each in inner if type(each) is FunctionType]


def _loaded_by(function: FunctionType) -> frozenset[str]:
    return names_in(function.__code__).loaded


def _attributes(value: object) -> dict[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _is_tensor(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_installed(module: object) -> bool:
    return "-packages" in str(_attributes(sys.modules.get(str(module))).get("__file__"))


def is_library(module: object) -> bool:
    return _package(module) in _LIBRARIES or _package(module) in sys.stdlib_module_names
