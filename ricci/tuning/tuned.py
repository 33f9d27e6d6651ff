"""`ricci.tune`, and the function that it makes."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import os
import sys
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ricci._base.locks import Lock
from ricci._base.values import flag
from ricci._base.wording import describe, suggestion
from ricci._core.device.device import Device
from ricci._core.device.recorder import find_recorder
from ricci.errors import ArgumentError
from ricci.runtime import memory
from ricci.tracing import _reading, nests
from ricci.tracing.placeholders import Placeholder
from ricci.tracing.scalars import Scalar
from ricci.tracing.tracer import Tracer, unrecorded
from ricci.tuning import identity, search, table
from ricci.tuning._choices import Choices
from ricci.tuning.search import Outcome, Rules
from ricci.tuning.survey import Survey

MAX_CANDIDATES = 10_000


class _Decision(NamedTuple):
    choice: str
    outcomes: Mapping[str, Outcome]
    origin: str = ""


class Tuned(Choices):
    """What `ricci.tune` makes of a function. Call it without the tuned parameters."""

    def __init__(self, function: Any, space: Mapping[str, Sequence[Any]], path: Path | None, rules: Rules) -> None:
        if not callable(function):
            raise ArgumentError(f"ricci.tune(...) decorates a function, but got {describe(function)}.")
        super().__init__(function)
        self.__name__ = self.__qualname__ = type(function).__name__
        functools.update_wrapper(self, function, updated=())
        signature = inspect.signature(function)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        for name in (*(() if takes_any else space), *rules.ignore):
            if name not in signature.parameters:
                hint = suggestion(str(name), signature.parameters) or f" It has {', '.join(signature.parameters)}."
                raise ArgumentError(f"{self.__name__} has no parameter {name!r:.60}.{hint}")
        own = [each for each in signature.parameters.values() if each.name not in space]
        self.__signature__ = signature.replace(parameters=own)
        self._function, self._space, self._path, self._rules = function, space, path, rules
        self._names = [each.name for each in own if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        self._candidates = _candidates(space)
        self._decisions: dict[tuple[Device, str], _Decision] = {}
        self._code: str | None = None
        self._lock = Lock()

    def best(self, /, *args: Any, **keywords: Any) -> dict[str, Any]:
        """The candidate for a call, which is tuned now if need be. The arrays are left as they were.

        Parameters
        ----------
        *args, **keywords
            As for a call.

        Returns
        -------
        dict
            The value of each tuned parameter.
        """
        return dict(self._choose(args, keywords))

    def report(self) -> str:
        """Each candidate's time, or why it was skipped, for each set of shapes so far.

        Returns
        -------
        str
        """
        lines = []
        for (on, shapes), (choice, outcomes, origin) in list(self._decisions.items()):
            lines.append(f"{self.__name__}({shapes}) on {on}{origin}")
            width = max(map(len, outcomes), default=0)
            for name, outcome in sorted(
                outcomes.items(), key=lambda each: math.inf if isinstance(each[1], str) else each[1]
            ):
                text = outcome if isinstance(outcome, str) else f"{outcome:,.2f} us"
                lines.append(f"{'*' if name == choice else ' '} {name:{width}}  {text}")
        return "\n".join(lines) or f"{self.__name__} has not been tuned yet."

    def _choose(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        for name in keywords.keys() & self._space.keys():
            raise ArgumentError(f"{self.__name__} tunes `{name}`. Leave it out, or call {self.__name__}.__wrapped__.")
        key = identity.describe(identity.leaves_of(self._names, args, keywords))
        if key not in self._decisions:
            with self._lock:
                if key not in self._decisions:
                    self._decisions[key] = self._decide(*key, args, keywords)
        return self._candidates[self._decisions[key].choice]

    def _decide(self, on: Device, shapes: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> _Decision:
        path = self._path if search.is_timed(on) else None
        if path is None:
            return _Decision(*self._search(on, shapes, args, keywords))
        self._code = self._code or identity.code_of(self._function, list(self._candidates))
        key = table.Key(self.__qualname__, identity.gpu_of(on), self._code, shapes)
        origin = f", from {path}" if (entry := table.find(path, key)) else ""
        if entry is None:
            choice, outcomes = self._search(on, shapes, args, keywords)
            entry = table.add(path, key, {"choice": choice, "candidates": outcomes})
        if entry["choice"] not in self._candidates:
            raise ArgumentError(
                f"{path} chooses {entry['choice']!r:.80}, which {self.__name__} does not have. Delete that entry."
            )
        return _Decision(entry["choice"], entry["candidates"], origin)

    def _search(self, on: Device, shapes: str, args: Any, keywords: Any) -> tuple[str, dict[str, Outcome]]:
        name, recorder = f"{self.__name__}({shapes})", find_recorder()
        if (recorder is not None and not isinstance(recorder, Tracer)) or _reading.is_capturing(on):
            raise ArgumentError(
                f"{name} is not tuned yet, and cannot be while a graph is captured. Call it, or its best(), once with "
                "these shapes before the capture."
            )
        recorder = None if isinstance(recorder, Survey) else recorder  # whose arrays are real
        if recorder is not None and not recorder.invents_data:
            recorder.stop(f"calls {self.__name__}, which is still to be tuned")
        with unrecorded():
            if recorder is not None:
                args, keywords = _invented((args, keywords))
            calls = {
                text: functools.partial(self._function, *args, **keywords, **each)
                for text, each in self._candidates.items()
            }
            return search.Search(name, calls, on, self._rules).run(identity.leaves_of(self._names, args, keywords))

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __copy__(self) -> Tuned:
        return self

    def __deepcopy__(self, memo: object) -> Tuned:
        return self

    def __reduce__(self) -> Any:
        """By its name, like a function."""
        if getattr(sys.modules.get(self.__module__), self.__qualname__, None) is not self:
            raise ArgumentError(
                f"{self.__name__} cannot be pickled. Define it at the top of a module, with @ricci.tune."
            )
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<ricci.tune {self.__name__}: {', '.join(self._space)}>"


def _invented(arguments: Any) -> Any:
    """In place of a trace's arrays: random floats, and zeros for all else, which are safe as indices."""
    leaves: list[Any] = []
    skeleton, random = nests.flatten(arguments, leaves), np.random.default_rng(0)
    for at, leaf in enumerate(leaves):
        if isinstance(leaf, Scalar):
            leaves[at] = leaf.value if leaf.conditions is not None else type(leaf.value)(1)
        elif isinstance(leaf, Placeholder):
            is_float = "float" in leaf.dtype.name or leaf.dtype.kind == "c"
            values = random.uniform(0.5, 1.5, leaf.shape) if is_float else np.zeros(leaf.shape, leaf.dtype)
            leaves[at] = memory.array(np.asarray(values, leaf.dtype))
    return nests.unflatten(skeleton, iter(leaves))


def _candidates(space: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """By names such as `block=256, unroll=4`."""
    axes = []
    for name, values in space.items():
        texts = [identity.text_of(each) for each in values]
        texts = [f"{text} #{at + 1}" if texts.count(text) > 1 else text for at, text in enumerate(texts)]
        axes.append([(f"{name}={text}", value) for text, value in zip(texts, values, strict=True)])
    return {
        ", ".join(text for text, _ in each): dict(zip(space, [value for _, value in each], strict=True))
        for each in itertools.product(*axes)
    }


def _values(name: str, given: object) -> list[Any]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    if not is_list or not (values := list(itertools.islice(given, MAX_CANDIDATES + 1))):  # type: ignore[call-overload]
        raise ArgumentError(
            f"ricci.tune takes a list of values for {name}, as in [128, 256], but got {describe(given)}."
        )
    return values


def _tolerance(name: str, value: Any) -> float | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0):
        raise ArgumentError(f"ricci.tune's {name} is a number, 0 or more, but got {describe(value)}.")
    return value


def tune(
    *,
    table: str | os.PathLike[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    ignore: str | Collection[str] = (),
    isolate: bool = True,
    **space: Iterable[Any],
) -> Callable[[Callable[..., Any]], Tuned]:
    """Makes a function choose some of its own parameters, by trying each combination once for each set of shapes.

    Parameters
    ----------
    **space : list
        The values to try for each tuned parameter, which the function gets by name.
    table : str or path, optional
        A JSON file that keeps the choices for later runs.
    rtol, atol : float, optional
        How far the candidates' floats may differ. By default, `rtol` suits the dtype, and `atol` the values' size.
    ignore : str or collection of str
        Parameters on whose contents the candidates need not agree, such as a workspace.
    isolate : bool
        Whether each candidate first runs in another process, where a fault does no harm.

    Returns
    -------
    callable
        A decorator. Its result also has `best(*args)` and `report()`.
    """
    values = {name: _values(name, given) for name, given in space.items()}
    if not values or math.prod(map(len, values.values())) > MAX_CANDIDATES:
        raise ArgumentError(f"ricci.tune takes 1 to {MAX_CANDIDATES:,} candidates. Write ricci.tune(block=[128, 256]).")
    if table is not None and not (table and isinstance(table, str | os.PathLike)):
        raise ArgumentError(f"ricci.tune's table is a path, such as 'tuned.json', but got {describe(table)}.")
    if not isinstance(ignore, str | tuple | list | set | frozenset):
        raise ArgumentError(f'ricci.tune\'s ignore names parameters, as in ("workspace",), but got {describe(ignore)}.')
    names = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    rules = Rules(_tolerance("rtol", rtol), _tolerance("atol", atol), names, flag(isolate, "ricci.tune's isolate"))
    return functools.partial(Tuned, space=values, path=Path(table).absolute() if table else None, rules=rules)
