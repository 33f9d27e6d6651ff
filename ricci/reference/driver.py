"""The reference driver, as the compiled core sees it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from ricci._driver import Driver
from ricci.errors import CudaError
from ricci.reference import _code_calls, _handles, launch


class ReferenceDriver(Driver):
    def error(self, code: int, doing: str, remedy: str | None = None) -> CudaError:
        failure = _handles.take_failure(code)
        if failure is not None and not isinstance(failure, CudaError):
            raise failure  # such as KeyboardInterrupt
        return failure or super().error(code, doing, remedy)

    def lend(self, *launches: Iterable[tuple[str, int, int, bool]]) -> None:
        """Makes arrays (label, start, end, whether read-only) valid memory for this thread's next launches, in turn."""
        launch.lent.turns = itertools.cycle([[launch.Lent(*each) for each in arrays] for arrays in launches])


def open_driver() -> ReferenceDriver:
    return ReferenceDriver(_code_calls.GET_PROC_ADDRESS, "the reference driver")
