"""`GrowingCode`: code that can be replaced by a larger build of the same source, keeping its variables."""

from __future__ import annotations

import gc
import sys
from typing import TYPE_CHECKING, Any

from ricci import dtypes
from ricci._core.device.device import Device
from ricci._core.launch.library import Library
from ricci._core.memory.allocation import Allocation
from ricci.errors import ArgumentError
from ricci.interop.program import Build
from ricci.runtime.code import Code
from ricci.runtime.memory import Array

if TYPE_CHECKING:
    from numpy.typing import NDArray

_REMEDY = "Look up every template right after ricci.compile, before using the module."


class GrowingCode(Code):
    def __init__(self, build: Build, name: str) -> None:
        self.build = build
        self._used_on: set[Device] = set()
        self._ever_lent: set[str] = set()
        self._replaced: list[Library] = []
        super().__init__(build.image, name)
        self._used_on.clear()  # loading alone gives no device any variables

    def library(self, on: Device) -> Library:
        with self._lock:
            library = super().library(on)
            self._used_on.add(on)
            return library

    def grow(self, build: Build, reason: str) -> None:
        """Moves the kernels and the variables' contents to `build`. On an error, nothing has changed."""
        with self._lock:
            self.require_open()
            refusal = f"Cannot add {reason} to {self.name} now, because that moves the module's variables"
            larger = Code(build.image, self.name)
            self._unload_kernels()  # new launches now wait for the lock
            for on in self._used_on:
                on.synchronize()
            if held := self._still_lent():
                raise ArgumentError(
                    f"{refusal}, and an Array from module.symbol still points to {held}. "
                    "Look the template up first, or drop that Array and its views."
                )
            self._ever_lent.update(name for _, name in self._variables)
            for on in self._used_on:
                self._carry(on, larger, refusal)
            if self._used_on:
                # A captured graph may still launch the old code.
                self._replaced += self._libraries.values()
            self.build, self.image, self.entries = build, build.image, larger.entries
            self._libraries = larger._libraries
            self._variables.clear()
            self._unload_kernels()  # one may have been loading in another thread

    def close(self) -> None:
        with self._lock:
            super().close()
            self._replaced.clear()

    def _unload_kernels(self) -> None:
        for kernel in list(self.kernels):
            kernel._unload()

    def _still_lent(self) -> str | None:
        """A variable that an Array, a view or an export still refers to. Each of those holds the allocation."""

        def first_held() -> str | None:
            unshared = (object(), 0)
            alone = sys.getrefcount(unshared[0])
            lent_out = self._variables.items()
            return next((name for (_, name), lent in lent_out if sys.getrefcount(lent[0]) > alone), None)

        if first_held():
            gc.collect()
        return first_held()

    def _carry(self, on: Device, larger: Code, refusal: str) -> None:
        names = [name for name, variable in self.build.variables.items() if variable.used or name in self._ever_lent]
        library = self.library(on)
        old = {name: _as_bytes(found) for name in names if (found := library.variable(on, name))}
        with on:
            for name, source in old.items():
                contents = source.numpy()
                if self.build.variables[name].starts_as_address or _points_into(contents, list(old.values())):
                    raise ArgumentError(f"{refusal}, and {name} holds an address inside the module. {_REMEDY}")
                target = larger.variable(on, name)
                if target is None or target[1] != source.nbytes:
                    raise ArgumentError(f"{refusal}, and {name} is different in the new code. {_REMEDY}")
                _as_bytes(target).copy_from(contents)
            on.synchronize()

    def __reduce__(self) -> tuple[Any, ...]:
        self.require_open()
        return GrowingCode, (self.build, self.name)


def _as_bytes(variable: tuple[Allocation, int]) -> Array:
    allocation, nbytes = variable
    byte = dtypes.to_numpy("uint8")
    return Array(allocation, 0, (nbytes,), byte, dtypes.code_of(byte))


def _points_into(contents: NDArray[Any], variables: list[Array]) -> bool:
    words = contents[: contents.size // 8 * 8].view("uint64")
    return any(((words >= each.ptr) & (words < each.ptr + each.nbytes)).any() for each in variables)
