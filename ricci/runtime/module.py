"""`load` and `Module`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ricci import dtypes
from ricci._base.wording import counted, describe, printable, suggestion
from ricci._core.device.device import Device, device
from ricci._core.memory.allocation import Allocation
from ricci.errors import ArgumentError, NameNotFound
from ricci.ptx import demangling
from ricci.ptx import source as sources
from ricci.ptx.image import Entry
from ricci.runtime import cutile
from ricci.runtime.code import Code
from ricci.runtime.kernel import Kernel
from ricci.runtime.kernel_names import KernelNames
from ricci.runtime.memory import Array


def load(source: sources.Source) -> Module:
    """Loads PTX, a cubin or a fatbin, without creating a CUDA context.

    Parameters
    ----------
    source : str, bytes or path
        PTX text, the bytes of any of the three, or a file that holds one.

    Returns
    -------
    Module

    Raises
    ------
    PtxError
        The code is not valid, or no device here can run it.
    ArgumentError
        The file cannot be read, or is over the size limit.
    """
    return Module(Code(*sources.read(source)))


class Module:
    """Loaded GPU code, from `ricci.load` or `ricci.compile`.

    `module[name]` is a kernel with the types that the code records. As a context manager, a module closes at the end.
    """

    def __init__(self, code: Code) -> None:
        if not isinstance(code, Code):
            raise ArgumentError("A Module cannot be made directly. Use ricci.load(source).")
        self._code = code
        self._by_name: dict[str, Kernel] = {}  # as spelled by the user; replaced whenever a kernel is added
        self._by_symbol: dict[str, Kernel] = {}
        self._index: KernelNames | None = None

    @property
    def kernels(self) -> list[str]:
        """The entry names of the kernels, mangled as they are in the code."""
        return list(self._entries())

    def kernel(self, name: str, signature: str | None = None, convention: str | None = None) -> Kernel:
        """Finds a kernel, and declares its parameters' types.

        Parameters
        ----------
        name : str
            Its entry name, its C++ name, or a unique short form of that.
        signature : str, optional
            Such as `"const f32* x, i32 n"`. It is checked against the types that the code records.
        convention : str, optional
            `"cutile_python_v1"` for a cuTile kernel, whose signature has arrays such as `array<f32, 2>`.

        Returns
        -------
        Kernel

        Raises
        ------
        ArgumentError
            The name matches no kernel or several, or the signature does not fit.
        CompileError
            The name is a template's instantiation that does not compile.
        """
        self._code.require_open()
        if convention is not None:
            cutile.require_convention(convention)
            return cutile.create_kernel(*self._find(name), signature)
        return Kernel._create(*self._find(name), signature)

    def __getitem__(self, name: str) -> Kernel:
        by_name = self._by_name
        kernel = by_name.get(name) if isinstance(name, str) else None
        if kernel is None:
            self._code.require_open()
            code, entry = self._find(name)
            kernel = self._by_symbol.get(entry.name) or Kernel._create(code, entry, None)
            kernel = by_name[name] = self._by_symbol.setdefault(entry.name, kernel)
        return kernel

    def symbol(self, name: str, dtype: Any) -> Array:
        """Views a `.global` or `.const` variable on the current device.

        Parameters
        ----------
        name : str
            Its name in the PTX, or its C++ name in a module from `ricci.compile`.
        dtype : dtype or str

        Returns
        -------
        Array
            A flat view of the whole variable.

        Raises
        ------
        ArgumentError
            There is no such variable, or its size is no multiple of the dtype's.
        """
        element = dtypes.to_numpy(dtype)
        if not isinstance(name, str):
            raise ArgumentError(f"A variable is named by a string; got {describe(name)}.")
        found = self._variable(device(), str.__str__(name)) if "\0" not in name else None
        if found is None:
            raise NameNotFound(
                f"{self._code.name} has no .global or .const variable called {name!r}. "
                "Use the name that the PTX has; C++ mangles those in a namespace."
            )
        nbytes = found.nbytes
        if nbytes % element.itemsize:
            raise ArgumentError(
                f"{name} has {counted(nbytes, 'byte')}, which is no whole number of {element}. Pass its own dtype."
            )
        return Array(found, 0, (nbytes // element.itemsize,), element, dtypes.code_of(element))

    def close(self) -> None:
        """Unloads the code once queued work is done with it. Its kernels can no longer be launched."""
        self._by_name, self._by_symbol = {}, {}
        self._code.close()

    def _entries(self) -> dict[str, Entry]:
        return self._code.entries

    def _find(self, name: str) -> tuple[Code, Entry]:
        return self._code, self._entry(name)

    def _variable(self, on: Device, name: str) -> Allocation | None:
        return self._code.variable(on, name)

    def _names(self) -> KernelNames:
        if self._index is None:
            self._index = KernelNames(self._entries())
        return self._index

    def _matching(self, name: str) -> list[str]:
        if name in self._entries():
            return [name]
        names = self._names()
        if not (matches := names.matching(name)) and not demangling.can_demangle():
            for symbol in names.readable:
                demangling.require_demangler(symbol)
        return matches

    def _entry(self, name: object) -> Entry:
        if not isinstance(name, str):
            raise ArgumentError(f"A kernel is named by a string; got {describe(name)}.")
        matches = self._matching(name)
        if len(matches) == 1:
            return self._entries()[matches[0]]
        readable = dict(self._names().readable)
        if matches:
            choices = ", ".join(f"{symbol} ({readable[symbol]})" for symbol in matches[:8])
            raise NameNotFound(f"{name!r} names {len(matches)} kernels in {self._code.name}. Pick one: {choices}.")
        listed = ", ".join(list(readable.values())[:12]) + (", ..." if len(readable) > 12 else "")
        raise NameNotFound(
            f"{self._code.name} has no kernel {name!r}.{suggestion(name, readable.values())} "
            f"It has {printable(listed) or 'none'}."
        )

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and len(self._matching(name)) == 1

    def __iter__(self) -> Iterator[str]:
        return iter(self.kernels)

    def __enter__(self) -> Module:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __copy__(self) -> Module:
        return self  # a copy that loaded the code again would lose the variables' values

    def __deepcopy__(self, memo: object) -> Module:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Module, (self._code,)

    def __repr__(self) -> str:
        state = "closed" if self._code.closed else counted(len(self._entries()), "kernel")
        return f"<ricci.Module {self._code.name}: {state}>"
