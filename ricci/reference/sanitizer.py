"""`ricci.sanitize`: a block in which every launch is checked for hazards."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from typing import NoReturn

from ricci._base.wording import describe, suggestion
from ricci._core.device.device import chosen_reference
from ricci._core.launch.rehearsal import count_sanitizers
from ricci._core.memory.transfer import find_array
from ricci.errors import ArgumentError, OutOfRange
from ricci.reference.checks import options, streams
from ricci.reference.checks.writes import Write, Writes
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
        self._device = chosen_reference().__enter__()
        options.blocks.set((*(each for each in options.blocks.get() if each.is_open), self._options))
        self._options.is_open = True
        options.in_force.add(self._options)
        count_sanitizers(1)
        return self

    def __exit__(self, *error: object) -> None:
        if not self._options.is_open:
            return
        self._options.is_open = False
        options.in_force.discard(self._options)
        count_sanitizers(-1)
        self._device.__exit__(None, None, None)
        if not options.in_force:
            streams.wait_on_host()

    def last_write(self, array: object, index: int | tuple[int, ...]) -> Write | None:
        """Says which thread last wrote an element, among the launches of this block.

        Parameters
        ----------
        array : array
        index : int or tuple of int
            One for each axis, or a single one that counts the elements in row-major order.

        Returns
        -------
        Write or None
            It has `kernel`, `block`, `thread`, `line`, `file` and `ptx_line`. None if no launch wrote the element, or
            if a copy or a fill has since.
        """
        assert self._options.writes
        return self._options.writes.find(_address_of_element(array, index))

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("A sanitize() block belongs to its process, and cannot be copied. Make a new one.")


def sanitize(
    *, warn: str | Iterable[str] = (), ignore: str | Iterable[str] = (), seed: int | None = None, nan: bool = False
) -> Sanitizer:
    """Checks every launch in a `with` block, and raises `HazardError` at the first hazard.

    The reference device is current inside the block. A launch with a GPU's arrays is checked on copies, and then runs
    on the GPU.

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
    return Sanitizer(options.Options(enabled, warned, None if seed is None else int(seed), Writes()))


def _address_of_element(array: object, index: object) -> int:
    found = find_array(array, "last_write")
    if found is None:
        raise ArgumentError(f"last_write takes an array and an index; got {describe(array)}.")
    given = index if isinstance(index, tuple) else (index,)
    lengths = found.shape if isinstance(index, tuple) else (math.prod(found.shape),)
    if len(given) != len(lengths) or not all(isinstance(each, numbers.Integral) for each in given):
        raise ArgumentError(f"last_write's index is an int, or one for each axis of {found.shape}; got {index!r:.80}.")
    flat = 0
    for each, length in zip(given, lengths, strict=True):
        if not -length <= each < length:
            raise OutOfRange(f"last_write's index {index!r:.80} is outside an array of shape {found.shape}.")
        flat = flat * length + int(each) % length
    if found.strides is None:
        return found.address + flat * (found.span[1] // math.prod(found.shape))
    address = found.address
    for length, stride in zip(reversed(found.shape), reversed(found.strides), strict=True):
        flat, position = divmod(flat, length)
        address += position * stride
    return address


def _kinds(parameter: str, names: str | Iterable[str]) -> frozenset[HazardKind]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str | bytes) else [names]
    for name in listed:
        if not isinstance(name, str) or name not in _KINDS:
            hint = suggestion(name, _KINDS) if isinstance(name, str) else ""
            raise ArgumentError(
                f"sanitize's {parameter} names kinds of hazard ({', '.join(_KINDS)}); got {describe(name)}.{hint}"
            )
    return frozenset(_KINDS[str(name)] for name in listed)
