"""`load` and `Module`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from ricci import dtypes
from ricci._base.wording import counted, describe, printable, suggestion
from ricci._core.device.device import Device, device
from ricci._core.memory.allocation import Allocation
from ricci.errors import ArgumentError, NameNotFound, PtxError
from ricci.ptx import binary, compatibility, demangling, isa, limits
from ricci.ptx import source as sources
from ricci.ptx.image import Entry
from ricci.runtime import bundle as bundles
from ricci.runtime import cutile, kernel_names
from ricci.runtime.bundle import Bundle, Variant
from ricci.runtime.code import Code
from ricci.runtime.kernel import Kernel
from ricci.runtime.kernel_names import KernelNames, Name
from ricci.runtime.memory import Array


def load(source: sources.Source) -> Module:
    """Loads PTX, a cubin, a fatbin or a bundle, without creating a CUDA context.

    Parameters
    ----------
    source : str, bytes or path
        PTX text, the bytes of any of the four, or a file that holds one.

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
    bundle, name = read_bundle(source)
    return _module_of(bundle, name)


def read_bundle(source: sources.Source) -> tuple[Bundle, str]:
    """The code in `source`, and a name for it. Any other form is read as a bundle with one variant."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and sources.is_file(source)):
        name = os.fsdecode(source)
        data = sources.read_file(name)  # once only, since it may be a pipe
        if data.startswith(bundles.MAGIC):
            return bundles.read(data, name), name
        try:
            image = sources.from_bytes(data)
        except PtxError as error:
            raise compatibility.with_source_name(error, name) from None
    elif isinstance(source, bytes | bytearray | memoryview) and bytes(source[:4]) == bundles.MAGIC:
        limits.check_size(len(source), "This bundle")
        return bundles.read(bytes(source), "<bundle>"), "<bundle>"
    else:
        image, name = sources.read(source)
    return Bundle([Variant(image, None, {})], ""), name


def _module_of(bundle: Bundle, name: str) -> Module:
    targets = [each.target for each in bundle.variants]
    on = device()
    chosen = bundle.variants[compatibility.best_target(targets, on.compute_capability)]
    if len(targets) > 1 and not isa.runs_on(chosen.target, on.compute_capability):
        raise PtxError(
            f"{name} is for {', '.join(targets)}, but {on} is {on.target}. Build it with {on.target} in --arch.",
            209,
            "CUDA_ERROR_NO_BINARY_FOR_GPU",
        )
    return Module(Code(chosen.image, name, chosen.machine_code), bundle)


class Module:
    """Loaded GPU code, from `ricci.load`, `ricci.compile` or `ricci.link`.

    `module[name]` is a kernel with the types that the code records, and `module["cube", x.dtype, 256]` is
    `module["cube<float, 256>"]`. As a context manager, a module closes at the end.
    """

    def __init__(self, code: Code, bundle: Bundle | None = None) -> None:
        if not isinstance(code, Code):
            raise ArgumentError("A Module cannot be made directly. Use ricci.load(source).")
        self._code = code
        self._loaded = bundle or Bundle([Variant(code.image, code.machine_code, {})], "")
        self._by_name: dict[object, Kernel] = {}  # as spelled by the user; replaced whenever a kernel is added
        self._by_symbol: dict[str, Kernel] = {}
        self._index: KernelNames | None = None

    @property
    def kernels(self) -> list[str]:
        """The kernels' names, as in C++. An overloaded one has its parameters too, so each finds its kernel."""
        names = self._names()
        return [names.plainest(symbol) for symbol in list(self._entries())]

    @property
    def ptx(self) -> str | None:
        """The PTX, with every template that has been looked up. None for machine code."""
        image = self._code.image
        members = binary.open_fatbin(image.data)[1] if image.format == "fatbin" else [image]
        choices = [each for each in members if each.format == "PTX"]
        best = compatibility.best_target([each.ptx_targets[0] for each in choices], device().compute_capability)
        return choices[best].data.decode("ascii") if choices else None

    @property
    def log(self) -> str:
        """The compiler's warnings."""
        return self._loaded.log

    def kernel(self, name: Name, signature: str | None = None, convention: str | None = None) -> Kernel:
        """Finds a kernel, and declares its parameters' types.

        Parameters
        ----------
        name : str or tuple
            Its entry name, its C++ name, or a unique short form of that. Or a template's name and its arguments.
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

    def __getitem__(self, name: Name) -> Kernel:
        by_name = self._by_name
        key = (name, *map(type, name)) if type(name) is tuple else name  # with the types, because True == 1
        try:
            return by_name[key]
        except (KeyError, TypeError):
            self._code.require_open()
        code, entry = self._find(name)
        kernel = self._by_symbol.get(entry.name) or Kernel._create(code, entry, None)
        kernel = self._by_symbol.setdefault(entry.name, kernel)
        with contextlib.suppress(TypeError):  # a 0-d array is an integer, but no key
            by_name[key] = kernel
        return kernel

    def symbol(self, name: str, dtype: Any) -> Array:
        """Views a `.global` or `.const` variable on the current device.

        Parameters
        ----------
        name : str
            Its name in the PTX, or its C++ name.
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
                "Give its namespace in full, or use the name that the PTX has."
            )
        nbytes = found.nbytes
        if nbytes % element.itemsize:
            raise ArgumentError(
                f"{name} has {counted(nbytes, 'byte')}, which is no whole number of {element}. Pass its own dtype."
            )
        return Array(found, 0, (nbytes // element.itemsize,), element, dtypes.code_of(element))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a bundle, which `ricci.load` reads with no compiler installed.

        Compiled code is written as PTX and as machine code for each of its targets, with its kernels' signatures and
        with the templates that have been looked up. Loaded code is written as it is.

        Parameters
        ----------
        path : str or path
            By convention it ends in `.ricci`. If saving fails, a file that was there stays as it was.

        Raises
        ------
        ArgumentError
            The file cannot be written.
        CompileError
            The machine code cannot be made.
        """
        self._code.require_open()
        bundles.write(bundles.require_path(path), self._bundle())

    def close(self) -> None:
        """Unloads the code once queued work is done with it. Its kernels can no longer be launched."""
        self._by_name, self._by_symbol = {}, {}
        self._code.close()

    def _entries(self) -> dict[str, Entry]:
        return self._code.entries

    def _bundle(self) -> Bundle:
        return self._loaded

    def _find(self, name: Name) -> tuple[Code, Entry]:
        return self._code, self._entry(kernel_names.spelled(name))

    def _variable(self, on: Device, name: str) -> Allocation | None:
        if found := self._code.variable(on, name):
            return found
        declared = (each.name for each in binary.variables_in(self._code.image) or ())
        symbols = [each for each in declared if demangling.readable(each).replace(" ", "") == name.replace(" ", "")]
        return self._code.variable(on, symbols[0]) if len(symbols) == 1 else None

    def _names(self) -> KernelNames:
        if self._index is None:
            index = KernelNames(self._entries())
            for variant in self._loaded.variants:
                for name, symbol in variant.names.items():
                    if symbol in index.readable:
                        index.add_alias(name, symbol)
            self._index = index
        return self._index

    def _matching(self, name: str) -> list[str]:
        if name in self._entries():
            return [name]
        names = self._names()
        if not (matches := names.matching(name)) and not demangling.can_demangle():
            for symbol in names.readable:
                demangling.require_demangler(symbol)
        return matches

    def _entry(self, name: str) -> Entry:
        matches = self._matching(name)
        if len(matches) == 1:
            return self._entries()[matches[0]]
        if matches:
            choices = ", ".join(map(self._names().plainest, matches[:8]))
            raise NameNotFound(f"{name!r} names {len(matches)} kernels in {self._code.name}. Pick one: {choices}.")
        known = self.kernels
        listed = ", ".join(known[:12]) + (", ..." if len(known) > 12 else "")
        hint = suggestion(name, known)
        if "<" in name and self._code.machine_code:
            hint = " A bundle has only the instantiations that it was built with, so add this one with --kernel."
        raise NameNotFound(f"{self._code.name} has no kernel {name!r}.{hint} It has {printable(listed) or 'none'}.")

    def __contains__(self, name: object) -> bool:
        try:
            return len(self._matching(kernel_names.spelled(name))) == 1
        except ArgumentError:
            return False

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
        return Module, (self._code, self._loaded)

    def __repr__(self) -> str:
        state = "closed" if self._code.closed else counted(len(self._entries()), "kernel")
        return f"<ricci.Module {self._code.name}: {state}>"
