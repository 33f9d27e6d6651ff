"""`CompiledModule`: a module that still has its source, and so can instantiate templates."""

from __future__ import annotations

import re
import warnings
from typing import Any

from ricci._base.locks import Lock
from ricci._base.wording import callers_level, install_command, suggestion
from ricci._core.device.device import Device, device
from ricci._core.memory.allocation import Allocation
from ricci.errors import ArgumentError, CompileError, CompileWarning, NameNotFound, PtxError
from ricci.ptx import demangling
from ricci.ptx.image import Entry
from ricci.runtime import kernel_names
from ricci.runtime.bundle import Bundle, Variant
from ricci.runtime.code import Code
from ricci.runtime.compiler import output
from ricci.runtime.compiler.base_program import BaseProgram, Build
from ricci.runtime.compiler.linked_program import LinkedProgram
from ricci.runtime.compiler.reloadable_code import CompiledCode, ReloadableCode
from ricci.runtime.kernel_names import KernelNames, Name
from ricci.runtime.module import Module

Buildable = BaseProgram | LinkedProgram

_CPP_NAME = re.compile(r"((?:::)?(?:[A-Za-z_]\w*::)*([A-Za-z_]\w*))(<[^;\"#\\]*>)?", re.ASCII)
_NEEDLESS_SPACE = re.compile(r"(?<=[<,(:]) | (?=[<>,():])")


def module_of(program: Buildable, name: str, shown: str = "") -> CompiledModule:
    """`shown` has the warnings that the user has seen already."""
    build = program.build()
    try:
        module = CompiledModule(program, ReloadableCode(build, name), {}, shown)
    except PtxError as error:
        if not (isinstance(program, BaseProgram) and program.needs_cubin):
            raise
        compiler = program.compiler()
        if device()._driver.version[0] >= compiler.version[0]:
            raise
        raise PtxError(
            f"{error}\n{compiler} needs a CUDA {compiler.version[0]} driver. Update the driver, or uninstall "
            f"nvidia-cuda-nvrtc and run {install_command('nvrtc-cu12')}. For nvcc, use CUDA 12's toolkit.",
            error.code,
            error.name,
            error.log,
        ) from None
    module._note(build.log)
    return module


class CompiledModule(Module):
    """Compiled CUDA C++. `module["norm<float, 256>"]` instantiates a template."""

    _code: ReloadableCode

    def __init__(
        self, program: Buildable, code: ReloadableCode, instances: dict[str, tuple[Code, str]], log: str = ""
    ) -> None:
        super().__init__(code)
        self._program = program
        self._instances = instances  # the code and the symbol for each name expression
        self._code_by_symbol = {symbol: owner for owner, symbol in instances.values()}
        self._all_entries = code.entries | {
            symbol: owner.entries[symbol] for symbol, owner in self._code_by_symbol.items()
        }
        self._variable_names: dict[str, str] = {}  # the symbol for each C++ name
        self._warnings = dict.fromkeys(output.diagnostics(log))
        self._lock = Lock()

    @property
    def kernels(self) -> list[str]:
        with self._lock:
            return super().kernels

    @property
    def ptx(self) -> str | None:
        with self._lock:
            if self._all_entries.keys() <= self._code.entries.keys():
                return super().ptx
            image = self._program.build(self._expressions(), self._all_entries).image
            return image.data.decode("ascii") if image.format == "PTX" else None

    @property
    def log(self) -> str:
        return "\n\n".join(self._warnings)

    def close(self) -> None:
        with self._lock:
            super().close()
            for code in list(self._code_by_symbol.values()):
                code.close()

    def _entries(self) -> dict[str, Entry]:
        return self._all_entries

    def _note(self, log: str) -> None:
        """Keeps and shows the warnings that are new. Each instantiation repeats those of the whole source."""
        new = dict.fromkeys(each for each in output.diagnostics(log) if each not in self._warnings)
        self._warnings = self._warnings | new
        if new:
            message = output.excerpt("\n\n".join(new), "module.log")
            warnings.warn(f"{self._code.name} compiled with warnings:\n{message}", CompileWarning, callers_level())

    def _expressions(self) -> list[str]:
        """All that has been instantiated."""
        with self._lock:
            return list(dict.fromkeys([*self._code.build.lowered, *self._instances]))

    def _bundle(self) -> Bundle:
        return bundle_of(self._program, self._expressions())

    def _names(self) -> KernelNames:
        with self._lock:
            if self._index is None:
                self._index = KernelNames(list(self._all_entries))
            return self._index

    def _find(self, name: Name) -> tuple[Code, Entry]:
        self._code.require_open()
        found = self._resolve(name)
        with self._lock:
            if isinstance(found, Build):
                self._note(found.log)  # first, since a warning may be an error
                ((expression, symbol),) = found.lowered.items()
                owner = self._code_of(symbol) or self._add(found)
                self._code.require_open()
                # Ctrl-C or a fork may stop these steps halfway. In this order, the module stays consistent.
                owner = self._code_by_symbol.setdefault(symbol, owner)
                self._all_entries[symbol] = owner.entries[symbol]
                self._names().add(symbol)
                self._by_name = {}  # a short name may now be ambiguous
                self._instances[expression] = owner, symbol
                return owner, owner.entries[symbol]
            return self._code_of(found.name) or self._code, found

    def _code_of(self, symbol: str) -> Code | None:
        return self._code_by_symbol.get(symbol) or (self._code if symbol in self._code.entries else None)

    def _resolve(self, name: object) -> Entry | Build:
        """The entry if the module has it already, or else a build that has it. Changes nothing."""
        text = kernel_names.spelled(name)
        match = _parse(text)
        with self._lock:
            if match is None or not match[3]:
                return self._plain_entry(text)
            expression, entries = match[0], self._entries()
            if expression in self._instances:
                return entries[self._instances[expression][1]]
            # A dtype does not say which C++ type is meant, so one that the source instantiates comes first.
            same = self._names().exactly(expression) or (self._names().equivalent(text) if text is not name else [])
            if not same and match[1] in self._program.lone_names:  # which spares a compilation that can only fail
                same = [each for each in self._names().matching(text) if "::" in _cpp_name(each).partition("<")[0]]
            if len(same) == 1:
                return entries[same[0]]
            known_entries = dict(entries)
        try:  # without the lock, so that threads can compile side by side
            build = self._program.build([expression], known_entries)
        except CompileError as error:
            if not re.search(rf'identifier "{match[1].split("::")[0]}" is undefined|no member "{match[2]}"', error.log):
                raise
            if super().__contains__(text):  # the namespace was left out
                return self._entry(text)
            known = self._program.kernel_names
            hint = " Give its namespace in full." if match[2] in known else suggestion(match[2], known)
            raise NameNotFound(f"{self._code.name} has no kernel template {match[1]!r}.{hint}") from error
        if build.lowered[expression] not in (build.image.entries or ()):
            raise NameNotFound(f"{expression} is not a __global__ function defined in {self._code.name}.")
        return build

    def _plain_entry(self, name: str) -> Entry:
        try:
            return self._entry(name)
        except NameNotFound as error:
            compiled = {_cpp_name(symbol).partition("<")[0].rpartition("::")[2] for symbol in self._all_entries}
            templates = [each for each in self._program.kernel_names if each not in compiled]
            if not templates:
                raise
            listed = ", ".join(f"{each}<...>" for each in templates[:12])
            raise NameNotFound(f"{error} A template needs its arguments: {listed}.") from None

    def _add(self, alone: Build) -> Code:
        """Loads a build of one name expression, and returns the code that holds it."""
        ((expression, symbol),) = alone.lowered.items()
        if symbol not in alone.variables and not any(variable.used for variable in alone.variables.values()):
            return CompiledCode(alone.image, self._code.name, alone.machine_code)
        # Separate code would have its own copy of each variable.
        while symbol not in self._code.entries and symbol not in self._code.build.variables:
            base = self._code.build  # which a signal handler may replace meanwhile
            known = self._all_entries | (alone.image.entries or {})
            larger = self._program.build([*base.lowered, expression], known) if base.lowered else alone
            if self._code.reload(base, larger, expression):
                break
        return self._code

    def _variable(self, on: Device, name: str) -> Allocation | None:
        match = _parse(name)
        if match is None or not (match[3] or "::" in match[1]):
            return super()._variable(on, name)
        expression = f"&{match[0]}"
        with self._lock:
            self._code.require_open()
            known = self._variable_names
            if match[0] not in known:
                known = self._variable_names = {_cpp_name(symbol): symbol for symbol in self._code.build.variables}
            symbol = known.get(match[0]) or self._code.build.lowered.get(expression)
            if symbol is None:
                try:
                    build = self._program.build([expression], self._all_entries)
                except CompileError as error:
                    if not error.log:
                        raise
                    raise NameNotFound(
                        f"{self._code.name} has no __device__ or __constant__ variable {name!r}."
                        f"{suggestion(name, known)}\n{error.log}"
                    ) from None
                symbol = build.lowered[expression]
                if symbol in build.variables and symbol not in self._code.build.variables:
                    self._add(build)
            return super()._variable(on, symbol)

    def __contains__(self, name: object) -> bool:
        with self._lock:
            try:
                self._resolve(name)
            except ArgumentError:
                return False
            except CompileError as error:
                if not error.log:  # the compiler did not get to judge the name
                    raise
                return False
            return True

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            return CompiledModule, (self._program, self._code, dict(self._instances), self.log)


def bundle_of(program: Buildable, expressions: list[str]) -> Bundle:
    """The program for each of its targets, with these names instantiated."""
    variants, logs = [], []
    for arch in program.archs or [program.arch]:
        build = program.build(expressions, arch=arch, with_cubin=True)
        names = {each: symbol for each, symbol in build.lowered.items() if symbol in (build.image.entries or ())}
        variants.append(Variant(build.image, build.machine_code, names))
        logs += output.diagnostics(build.log)
    return Bundle(variants, "\n\n".join(dict.fromkeys(logs)))


def instantiation(name: str) -> str | None:
    """The name expression, if this is a template with its arguments."""
    match = _parse(name)
    return match[0] if match and match[3] else None


def _tidy(name: str) -> str:
    return _NEEDLESS_SPACE.sub("", " ".join(name.split()))


def _parse(name: object) -> re.Match[str] | None:
    """Splits a C++ name into its qualified name, the last part of that, and its template arguments."""
    tidy = _tidy(name) if isinstance(name, str) else ""
    return _CPP_NAME.fullmatch(tidy) if tidy.isprintable() else None


def _cpp_name(symbol: str) -> str:
    return _tidy(demangling.readable(symbol))
