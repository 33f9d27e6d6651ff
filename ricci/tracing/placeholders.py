"""What a traced function gets in place of its arrays."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NoReturn

from ricci.runtime.memory import Array
from ricci.tracing.guards import is_library

if TYPE_CHECKING:
    from ricci.tracing.tracer import Tracer

ALIGNMENT = 16  # of each array that a placeholder stands for; `keys.pxd` has it too


class Placeholder(Array):
    """Stands for the array that each repetition will get. It has a shape, a dtype and an address, but no values."""

    __slots__ = ("_tracer",)
    _tracer: Tracer

    def _window(self, *args: Any) -> Placeholder:
        view = super()._window(*args)
        view._tracer = self._tracer
        self._tracer.placeholders.append(view)
        return view

    @property
    def ptr(self) -> int:
        return self._address()

    def data_ptr(self) -> int:
        return self._address()

    def _address(self) -> int:
        """Ricci and Triton only pass an address on, or test its alignment."""
        self._tracer.has_raw_addresses = True
        is_trusted = is_library(sys._getframe(2).f_globals.get("__name__"))
        return super().ptr if is_trusted else _Address(super().ptr, self._tracer)

    def _read(self, *args: Any, **options: Any) -> NoReturn:
        self._tracer.stop("reads an argument's values on the host")

    def _export(self, *args: Any, **options: Any) -> NoReturn:
        self._tracer.stop("hands an argument to another library")

    def __str__(self) -> str:
        return repr(self)

    numpy = __array__ = _host_view = _read
    __dlpack__ = _export
    __cuda_array_interface__ = property(_export)


class _Address(int):
    """A placeholder's. It stops the trace at any arithmetic whose result would differ for the real array."""

    tracer: Tracer

    def __new__(cls, value: int, tracer: Tracer) -> _Address:
        address = super().__new__(cls, value)
        address.tracer = tracer
        return address

    def _stop(self, *others: object) -> NoReturn:
        self.tracer.stop("computes with an argument's address")

    def _require(self, is_right: bool) -> None:
        if not is_right:
            self._stop()

    def __add__(self, offset: Any) -> _Address:
        self._require(type(offset) is not _Address)
        return _Address(int(self) + int(offset), self.tracer)

    def __sub__(self, offset: Any) -> _Address:
        self._require(type(offset) is not _Address)
        return self + -int(offset)

    def __mod__(self, divisor: Any) -> int:
        self._require(ALIGNMENT % divisor == 0)
        return int(self) % int(divisor)

    def __and__(self, mask: Any) -> int:
        self._require(0 <= mask < ALIGNMENT)
        return int(self) & int(mask)

    def __eq__(self, other: object) -> bool:
        self._require(other is None or (type(other) is int and other == 0))
        return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    __radd__, __rand__, __hash__ = __add__, __and__, int.__hash__


_REFUSED = "lt le gt ge rsub mul rmul floordiv truediv divmod lshift rshift or ror xor rxor neg invert"
for _name in _REFUSED.split():
    setattr(_Address, f"__{_name}__", _Address._stop)
