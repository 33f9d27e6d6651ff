"""Whether candidates give the same results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ricci._base.lazy import ml_dtypes
from ricci._base.wording import counted
from ricci.errors import ArgumentError

Result = Mapping[str, tuple[Any, Any]]  # each array's values after a candidate, and before it or else None

# By the bits of a float's fraction. Candidates may sum in different orders, so each allows many roundings.
_TOLERANCES = {52: 1e-9, 23: 1e-4, 10: 1e-2, 7: 4e-2}
_COARSEST_TOLERANCE = 0.25
_MAX_GROUPS = 8  # each keeps its results on the host
_MAX_NAMED = 6


class _Group(NamedTuple):
    candidates: list[str]
    result: Result


class Agreement:
    def __init__(self, name: str, rtol: float | None, atol: float | None) -> None:
        self._name, self._rtol, self._atol = name, rtol, atol
        self._groups: list[_Group] = []

    def add(self, candidate: str, result: Result) -> None:
        for group in self._groups:
            if not self._difference(group.result, result):
                group.candidates.append(candidate)
                return
        self._groups.append(_Group([candidate], result))
        if len(self._groups) == _MAX_GROUPS:
            self.require()

    def require(self) -> None:
        if len(self._groups) < 2:
            return
        most, *others = sorted(self._groups, key=lambda group: -len(group.candidates))
        lines = [f"\n  {_listed(each)}: {self._difference(most.result, each.result)}" for each in others]
        raise ArgumentError(
            f"The candidates of {self._name} give different results, so some are wrong. Compared with {_listed(most)}:"
            f"{''.join(lines)}\nMend or remove the wrong ones. If only rounding differs, pass rtol= or atol=, and for "
            "a workspace, pass its name in ignore=."
        )

    def _difference(self, expected: Result, actual: Result) -> str | None:
        for label in {**expected, **actual}:
            wanted = expected[label][0] if label in expected else actual[label][1]
            got = actual[label][0] if label in actual else expected[label][1]
            if wanted is None or got is None or (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                return f"{label} is {_form(got)}, against {_form(wanted)}"
            if np.array_equal(got, wanted):
                continue
            wrong = ~self._is_close(got, wanted)
            if count := int(np.count_nonzero(wrong)):
                first = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
                where = f"{label}{list(first) if first else ''}"
                return f"{where} is {got[first]}, against {wanted[first]} ({count:,} of {counted(got.size, 'element')})"
        return None

    def _is_close(self, got: Any, wanted: Any) -> Any:
        if got.dtype.names:
            parts = (self._is_close(got[name], wanted[name]).reshape(*got.shape, -1) for name in got.dtype.names)
            return np.all([each.all(-1) for each in parts], axis=0)
        if got.dtype.kind in "iub":
            return np.asarray(got == wanted)
        usual = _TOLERANCES.get(ml_dtypes.finfo(got.dtype).nmant, _COARSEST_TOLERANCE)  # type: ignore[no-untyped-call]
        rtol = usual if self._rtol is None else self._rtol
        got, wanted = (each.astype("float32") if each.itemsize < 4 else each for each in (got, wanted))
        with np.errstate(all="ignore"):
            atol = self._atol
            if atol is None:  # a sum may cancel, and its error is then that of a usual element
                sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
                atol = rtol * float(np.median(sizes)) if sizes.size else 0.0
            return np.asarray(np.isclose(got, wanted, rtol, atol, equal_nan=True))


def _form(values: Any) -> str:
    return "missing" if values is None else f"{values.dtype}{list(values.shape)}"


def _listed(group: _Group) -> str:
    rest = len(group.candidates) - _MAX_NAMED
    return ", ".join(f"({each})" for each in group.candidates[:_MAX_NAMED]) + (f" and {rest} more" if rest > 0 else "")
