"""A loaded program, and its functions as Python callables."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ricci._base.wording import describe, printable, suggestion
from ricci.errors import ArgumentError, NameNotFound, RicciError, SourceNotFound
from ricci.lang.calls.options import Options, read_options
from ricci.lang.checker import program
from ricci.lang.checker.checked import Item
from ricci.lang.frontend import source

if TYPE_CHECKING:
    from ricci.lang.calls.calling import Caller

_LOOKS_LIKE_CODE = re.compile(r"[\n{;]")
_Self = TypeVar("_Self")
Externs = Mapping[str, Callable[..., object]]


class _Loaded:
    """Nothing about it can change, so it is its own copy."""

    def __copy__(self: _Self) -> _Self:
        return self

    def __deepcopy__(self: _Self, memo: object) -> _Self:
        return self

    def __reduce__(self) -> Any:
        raise ArgumentError("A loaded program cannot be pickled. Send its path or its text, and load it there.")


class Function(_Loaded):
    """A function of a program. It is specialized once for each set of shapes that it is called with.

    Get one from a `Module`, and call it like a Python function.
    """

    def __init__(self, item: Item, options: Options) -> None:
        self.__name__, self._item, self._options = item.name, item, options
        self._caller: Caller | None = None

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        """Runs the function. On a GPU, it queues the work on the current stream and returns.

        Parameters
        ----------
        *args, **keywords
            The arguments, by position or by name: arrays, numbers, dicts for structs, and lists or tuples.
        dims : dict, optional
            The dimensions that the arguments do not determine, as in ``{"H": 4}``.
        donate : str or tuple of str, optional
            The parameters whose arrays are given up, so that results can take their memory.

        Returns
        -------
        object
            The result in the same forms, with a `ricci.Array` for every tensor.

        Raises
        ------
        ArgumentError
            If an argument does not fit the signature.
        IndexError
            If a lookup is out of range. On a GPU, a later call may raise it.
        """
        try:
            return (self._caller or self._make_caller()).call(args, keywords)
        except ImportError:
            if not sys.is_finalizing():
                raise
            message = f"{self.__name__} needs a module, and Python is too far into its exit to import one."
            raise RicciError(f"{message} Call it earlier, as from an atexit handler.") from None

    def explain(self, /, *args: Any, **keywords: Any) -> str:
        """Lists the launches that a call with these arguments makes, and runs nothing.

        Parameters
        ----------
        *args, **keywords
            As for a call, with `dims` and `donate`.

        Returns
        -------
        str
            Each launch with its line in the source, and the arena's size. Without a GPU, they are those for an H100.
        """
        return (self._caller or self._make_caller()).explain(args, keywords)

    def _make_caller(self) -> Caller:
        from ricci.lang.calls.calling import Caller  # with NumPy, which checking alone does without

        self._caller = Caller(self._item, self._options)
        return self._caller

    def __repr__(self) -> str:
        return f"<ricci.lang.Function {self._item}>"


class _NoSuchName(NameNotFound, AttributeError):
    pass


class Module(_Loaded):
    """The functions and constants of a program, its imports and the prelude, as attributes or by `module[name]`."""

    def __init__(self, name: str, items: Mapping[str, Item], options: Options) -> None:
        self.__name = name
        ways = {"fn": options, "const": options._replace(backend="numpy")}
        self.__functions = {
            key: Function(item, ways[item.definition.keyword])
            for key, item in items.items()
            if item.definition.keyword in ways
        }

    def __getitem__(self, name: str) -> Any:
        if not isinstance(name, str) or name not in self.__functions:
            hint = suggestion(str(name), self) or f" It has {', '.join(list(self)[::-1][:20])}."
            raise _NoSuchName(f"{self.__name} has no function or constant {name!r}.{hint}")
        function = self.__functions[name]
        if function._item.definition.keyword != "const":
            return function
        from ricci.lang.gpu.recording import unrecorded

        with unrecorded():
            return function()

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_Module__")):
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.__functions)

    def __dir__(self) -> list[str]:
        return list(self)

    def __repr__(self) -> str:
        return f"<ricci.lang.Module {self.__name}>"


def read(path: str | os.PathLike[str]) -> source.File:
    try:
        return source.read(Path(path))
    except source.Unreadable as reason:
        raise SourceNotFound(
            f"Cannot read {printable(str(path))[:200]}: {reason}. Pass the path of a .ri file."
        ) from None


def _bind(externs: Externs | None, items: list[Item]) -> None:
    if not isinstance(given := {} if externs is None else externs, Mapping):
        raise ArgumentError(f'externs is a dict like {{"name": launch}}, but got {describe(externs)}.')
    names = [item.name for item in items]
    for name, launch in given.items():
        if name not in names:
            hint = suggestion(str(name), names) or " Declare it, or leave it out of externs."
            raise ArgumentError(f"The program has no `extern fn` called {name!r}.{hint}")
        if not callable(launch):
            raise ArgumentError(f"externs[{name!r}] is {describe(launch)}. Pass a function that launches its kernels.")
    for item in items:
        if item.name not in given:
            how = f'Pass externs={{"{item.name}": launch}}.'
            raise ArgumentError(f"`{item.name}` is extern, at {item.definition.span}, but has no launch. {how}")
        item.launch = given[item.name]


def load(
    path: str | os.PathLike[str],
    *,
    float64: bool = False,
    tf32: bool = True,
    backend: str | None = None,
    externs: Externs | None = None,
    group: object = None,
) -> Module:
    """Loads and checks a `.ri` file.

    Parameters
    ----------
    path : str or path-like
        The file. Its imports are relative to it.
    float64 : bool
        Makes the program's f32 float64, which suits a comparison with finite differences. It then runs with NumPy.
    tf32 : bool
        Whether `@` on a GPU may round its f32 operands to 11 bits, for the tensor cores.
    backend : "ptx" or "numpy", optional
        By default, PTX on a GPU and NumPy on the reference device.
    externs : dict, optional
        For each `extern fn`, a function `launch(*inputs, *outputs)` that launches its kernels, as for `ricci.op`.
    group : torch.distributed.ProcessGroup, optional
        The ranks over which `all_sum` and `all_mean` combine. Without one, they give their argument.

    Returns
    -------
    Module
        The functions and constants that the file can see.

    Raises
    ------
    CompileError
        With every mistake in the program.
    SourceNotFound
        If the file cannot be read.
    """
    if not isinstance(path, str | os.PathLike) or isinstance(os.fspath(path), bytes):
        raise ArgumentError(f"ricci.lang.load takes a path, but got {describe(path)}. For source, use loads.")
    if isinstance(path, str) and _LOOKS_LIKE_CODE.search(path) and not os.path.isfile(path):
        return loads(path, float64=float64, tf32=tf32, backend=backend, externs=externs, group=group)
    options, file = read_options(float64, tf32, backend, group), read(path)
    return Module(file.name, program.check(file, functools.partial(_bind, externs)), options)


def loads(
    text: str,
    *,
    float64: bool = False,
    tf32: bool = True,
    backend: str | None = None,
    externs: Externs | None = None,
    group: object = None,
) -> Module:
    """Loads and checks a program from a string.

    Parameters
    ----------
    text : str
        The source. Its imports are relative to the working directory.
    float64, tf32, backend, externs, group
        As for `load`.

    Returns
    -------
    Module
        The functions and constants that the source can see.

    Raises
    ------
    CompileError
        With every mistake in the program.
    """
    if not isinstance(text, str):
        raise ArgumentError(f"ricci.lang.loads takes source as a str, but got {describe(text)}. For a file, use load.")
    options = read_options(float64, tf32, backend, group)
    return Module(
        "<source>", program.check(source.File("<source>", text, Path()), functools.partial(_bind, externs)), options
    )
