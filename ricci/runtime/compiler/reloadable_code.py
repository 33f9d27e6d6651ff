"""`ReloadableCode`: code that can be replaced by a larger build of the same source, keeping its variables."""

from __future__ import annotations

import gc
import os
import sys
import time
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ricci._base.locks import Lock
from ricci._core.device.device import Device, device
from ricci._core.device.disposal import wait_sparing_captures
from ricci._core.launch.library import Function, Library
from ricci._core.memory.allocation import Allocation
from ricci.errors import ArgumentError, PtxError
from ricci.ptx import compatibility
from ricci.ptx.effects import Analysis
from ricci.ptx.image import Image
from ricci.runtime.code import Code
from ricci.runtime.compiler.base_program import Build

_REMEDY = "Look up every template right after ricci.compile, before using the module."
_TIMEOUT_SECONDS = 30.0
_instances: set[weakref.ref[ReloadableCode]] = set()


class CompiledCode(Code):
    """Code that may be for a GPU which this machine lacks. Only using it is refused then."""

    def __init__(self, image: Image, name: str, machine_code: Image | None = None) -> None:
        try:
            super().__init__(image, name, machine_code)
        except PtxError:
            if not compatibility.architecture_error(image, "", device().compute_capability):
                raise
            self.entries = image.entries or {}

    def __reduce__(self) -> tuple[Any, ...]:
        self.require_open()
        return CompiledCode, (self.image, self.name, self.machine_code)


class ReloadableCode(CompiledCode):
    def __init__(self, build: Build, name: str) -> None:
        self.build = build
        # The variables that Arrays view. Not a WeakKeyDictionary, whose Python callback would swallow Ctrl-C.
        self._viewed: dict[weakref.ref[Allocation], str] = {}
        self._ever_viewed: set[str] = set()
        self._is_moving = False  # while it is set, the libraries send their launches to `function`
        self._move_lock = Lock()  # held by the thread that moves the variables
        super().__init__(build.image, name, build.machine_code)
        self._analysis = Analysis(build.image)  # not lazily, which could race with a reload
        _instances.add(weakref.ref(self, _instances.discard))

    def function(self, on: Device, name: str) -> Function:
        with self._lock:
            self._require_no_move()
            return super().function(on, name)

    def variable(self, on: Device, name: str) -> Allocation | None:
        with self._lock:
            self._require_no_move()
            while True:
                build = self.build
                if found := super().variable(on, name):
                    self._ever_viewed.add(name)
                    self._viewed[weakref.ref(found, self._viewed.pop)] = name
                if self.build is build:  # or else a signal handler has moved the variables meanwhile
                    return found

    def reload(self, base: Build, build: Build, reason: str) -> bool:
        """Moves the kernels and the variables' contents from `base` to `build`.

        Returns False if `base` is out of date. Then, as after an error, nothing has changed.
        """
        refusal = f"Cannot add {reason} to {self.name} now, because that moves its variables"
        with self._lock:
            self.require_open()
            self._require_no_move()
            larger = CompiledCode(build.image, self.name, build.machine_code)
            analysis = larger.analysis
            with self._move_lock:
                if self.build is not base:
                    return False
                try:
                    self._is_moving = True
                    old = list(self._libraries.values())
                    # Launches, batches and graphs now ask `function` for their code, and so wait for the lock.
                    for library in old:
                        library.set_successor(self.function)
                    self._move(old, larger, refusal)
                    self.require_open()
                    vars(self).update(  # in one step, which neither Ctrl-C nor a fork can split
                        build=build,
                        image=build.image,
                        machine_code=build.machine_code,
                        _missing=larger._missing,
                        entries=larger.entries,
                        _analysis=analysis,
                        _libraries=larger._libraries,
                        _is_moving=False,
                    )
                finally:
                    if self._is_moving:
                        self._stop_moving()
            for kernel in self.kernels:
                kernel._unload()
            return True

    def _stop_moving(self) -> None:
        for library in self._libraries.values():
            library.set_successor(None)
        self._is_moving = False

    def _require_no_move(self) -> None:
        """Refuses a call that has interrupted a move. The caller holds the lock, so no other thread is in one."""
        if self._move_lock.is_held_here:
            raise ArgumentError(
                f"{self.name} cannot be used now: this signal handler or finalizer has interrupted the instantiation "
                f"of a template, which moves its variables. {_REMEDY}"
            )
        if self._is_moving:  # left set by a thread that a fork removed, or by Ctrl-C during the cleanup
            self._stop_moving()

    def _move(self, old: list[Library], larger: Code, refusal: str) -> None:
        _await_launches(old, refusal)
        devices = [each for library in old for each in library.devices]
        if self._viewed or any(library.is_captured for library in old):
            gc.collect()
        for each in devices:
            wait_sparing_captures(each)  # which also lets go of graphs that have been destroyed
        if any(library.is_captured for library in old):
            raise ArgumentError(f"{refusal}, and a captured graph uses them. {_REMEDY} Or destroy that graph.")
        for name in list(self._viewed.values()):
            raise ArgumentError(
                f"{refusal}, and an Array from module.symbol still points to {name}. "
                "Look the template up first, or drop that Array and its views."
            )
        for each in devices:
            self._copy_variables(self.library(each), larger._library_in_use(each), each, refusal)

    def _copy_variables(self, source: Library, target: Library, on: Device, refusal: str) -> None:
        names = [name for name, variable in self.build.variables.items() if variable.used or name in self._ever_viewed]
        old = {name: found for name in names if (found := source.read_variable(on, name))}
        for name, (_, contents) in old.items():
            if self.build.variables[name].starts_as_address or _points_into(contents, old.values()):
                raise ArgumentError(f"{refusal}, and {name} holds an address inside the module. {_REMEDY}")
            if not target.write_variable(on, name, contents):
                raise ArgumentError(f"{refusal}, and {name} is different in the new code. {_REMEDY}")

    def __reduce__(self) -> tuple[Any, ...]:
        self.require_open()
        return ReloadableCode, (self.build, self.name)


def _await_launches(libraries: list[Library], refusal: str) -> None:
    # Other threads never run again once Python shuts down.
    deadline = time.monotonic() + (0 if sys.is_finalizing() else _TIMEOUT_SECONDS)
    while any(library.is_being_launched for library in libraries):
        if any(library.is_being_launched_here for library in libraries):
            raise ArgumentError(f"{refusal}, and this signal handler or finalizer has interrupted a launch. {_REMEDY}")
        if time.monotonic() >= deadline:
            raise ArgumentError(f"{refusal}, and a launch that uses them has not returned. {_REMEDY}")
        time.sleep(1e-4)


def _points_into(contents: bytearray, variables: Iterable[tuple[int, bytearray]]) -> bool:
    words = np.frombuffer(contents, "uint64", len(contents) // 8)
    # `ndarray.any` imports a module, which a finalizer at exit cannot do.
    return any(np.count_nonzero((words >= start) & (words < start + len(each))) for start, each in variables)


def _forget_launches_of_dead_threads() -> None:
    for code in filter(None, [reference() for reference in list(_instances)]):
        for library in code._libraries.values():
            library.forget_other_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_launches_of_dead_threads)
