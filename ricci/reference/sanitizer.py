"""`ricci.sanitize`: a block in which every launch is checked for hazards."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import NoReturn

from ricci._base.wording import describe, suggestion
from ricci._core.device.device import device
from ricci.errors import ArgumentError
from ricci.reference.checks import options
from ricci.reference.engine.enums import HazardKind

_KINDS = {kind.name.lower(): kind for kind in HazardKind}


class Sanitizer:
    """The value of `ricci.sanitize`."""

    def __init__(self, chosen: options.Options) -> None:
        self._options = chosen
        chosen.is_open = False

    def __enter__(self) -> Sanitizer:
        if self._options.is_open:
            raise ArgumentError("This sanitize() block is already open. Call ricci.sanitize() again for another.")
        device("cpu").__enter__()
        options.blocks.set((*(each for each in options.blocks.get() if each.is_open), self._options))
        self._options.is_open = True
        return self

    def __exit__(self, *error: object) -> None:
        self._options.is_open = False
        device("cpu").__exit__(None, None, None)

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("A sanitize() block belongs to its process, and cannot be copied. Make a new one.")


def sanitize(
    *, warn: str | Iterable[str] = (), ignore: str | Iterable[str] = (), seed: int | None = None, nan: bool = False
) -> Sanitizer:
    """Checks every launch in a `with` block, and raises `HazardError` at the first hazard.

    The reference device is current inside the block.

    Parameters
    ----------
    warn, ignore : str or iterable of str
        Kinds of hazard that only give a `RuntimeWarning`, or nothing: "race", "uninitialized", "sync", "stream",
        "bounds" or "nan".
    seed : int, optional
        Shuffles the order in which warps and blocks run. One seed always gives one order.
    nan : bool
        Whether to stop also at the first instruction that makes a NaN from operands that are not.

    Returns
    -------
    Sanitizer
    """
    warned, ignored = _kinds("warn", warn), _kinds("ignore", ignore)
    if both := warned & ignored:
        raise ArgumentError(f"sanitize has {min(both).name.lower()!r} in both warn and ignore. Choose one.")
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, numbers.Integral)):
        raise ArgumentError(f"sanitize's seed is an int or None; got {describe(seed)}.")
    if not isinstance(nan, bool):
        raise ArgumentError(f"sanitize's nan is True or False; got {describe(nan)}.")
    enabled = (options.Options().enabled | warned | ({HazardKind.NAN} if nan else set())) - ignored
    return Sanitizer(options.Options(enabled, warned, None if seed is None else int(seed)))


def _kinds(parameter: str, names: str | Iterable[str]) -> frozenset[HazardKind]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str | bytes) else [names]
    for name in listed:
        if not isinstance(name, str) or name not in _KINDS:
            hint = suggestion(name, _KINDS) if isinstance(name, str) else ""
            raise ArgumentError(
                f"sanitize's {parameter} names kinds of hazard ({', '.join(_KINDS)}); got {describe(name)}.{hint}"
            )
    return frozenset(_KINDS[str(name)] for name in listed)
