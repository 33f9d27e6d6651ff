"""`GrowingCode`: code that can be replaced by a larger build of the same source, keeping its variables."""

from __future__ import annotations

import gc
import time
import weakref
from collections.abc import Iterable
from typing import Any

from ricci._core.device.device import Device
from ricci._core.device.disposal import wait_sparing_captures
from ricci._core.launch.library import Library
from ricci._core.memory.allocation import Allocation
from ricci.errors import ArgumentError
from ricci.interop.program import Build
from ricci.runtime.code import Code

_REMEDY = "Look up every template right after ricci.compile, before using the module."
_PATIENCE_SECONDS = 30


class GrowingCode(Code):
    def __init__(self, build: Build, name: str) -> None:
        self.build = build
        self._lent: weakref.WeakKeyDictionary[Allocation, str] = weakref.WeakKeyDictionary()  # held by Arrays
        self._ever_lent: set[str] = set()
        super().__init__(build.image, name)

    def variable(self, on: Device, name: str) -> Allocation | None:
        with self._lock:
            if found := super().variable(on, name):
                self._lent[found] = name
                self._ever_lent.add(name)
            return found

    def grow(self, build: Build, reason: str) -> None:
        """Moves the kernels and the variables' contents to `build`. On an error, nothing has changed."""
        with self._lock:
            self.require_open()
            larger, old = Code(build.image, self.name), list(self._libraries.values())
            try:
                # Launches, batches and graphs now ask `function` for their code, and so wait for the lock.
                for library in old:
                    library.set_successor(self.function)
                self._move(old, larger, f"Cannot add {reason} to {self.name} now, because that moves its variables")
            except BaseException:
                for library in old:
                    library.set_successor(None)
                raise
            self.build, self.image, self.entries = build, build.image, larger.entries
            self.analysis, self._libraries = larger.analysis, larger._libraries
            for kernel in list(self.kernels):
                kernel._unload()

    def _move(self, old: list[Library], larger: Code, refusal: str) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while any(library.is_being_launched for library in old):
            if time.monotonic() > deadline:  # as from a signal handler that interrupted the launch
                raise ArgumentError(f"{refusal}, and a launch that uses them has not returned. {_REMEDY}")
            time.sleep(1e-4)
        devices = [device for library in old for device in library.devices]
        if self._lent or any(library.is_captured for library in old):
            gc.collect()
        for device in devices:
            wait_sparing_captures(device)  # which also lets go of graphs that have been destroyed
        if any(library.is_captured for library in old):
            raise ArgumentError(f"{refusal}, and a captured graph uses them. {_REMEDY} Or destroy that graph.")
        for name in self._lent.values():
            raise ArgumentError(
                f"{refusal}, and an Array from module.symbol still points to {name}. "
                "Look the template up first, or drop that Array and its views."
            )
        for device in devices:
            self._carry(self.library(device), larger._library_in_use(device), device, refusal)

    def _carry(self, source: Library, target: Library, on: Device, refusal: str) -> None:
        names = [name for name, variable in self.build.variables.items() if variable.used or name in self._ever_lent]
        old = {name: found for name in names if (found := source.read_variable(on, name))}
        for name, (_, contents) in old.items():
            if self.build.variables[name].starts_as_address or _points_into(contents, old.values()):
                raise ArgumentError(f"{refusal}, and {name} holds an address inside the module. {_REMEDY}")
            if not target.write_variable(on, name, contents):
                raise ArgumentError(f"{refusal}, and {name} is different in the new code. {_REMEDY}")

    def __reduce__(self) -> tuple[Any, ...]:
        self.require_open()
        return GrowingCode, (self.build, self.name)


def _points_into(contents: bytearray, variables: Iterable[tuple[int, bytearray]]) -> bool:
    import numpy as np

    words = np.frombuffer(contents, "uint64", len(contents) // 8)
    return any(((words >= start) & (words < start + len(each))).any() for start, each in variables)
