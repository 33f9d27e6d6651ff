"""`Kernel`: an entry point with typed parameters."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

from ricci._base.lazy import imported
from ricci._base.values import as_integer
from ricci._base.wording import describe
from ricci._core.device.device import Device, device
from ricci._core.launch.convention import Convention
from ricci._core.launch.executable import BorrowedHandle
from ricci._core.launch.launcher import KernelBase
from ricci._core.launch.library import Function
from ricci._core.launch.packing import Layout
from ricci.errors import ArgumentError, PtxError
from ricci.ptx import demangling
from ricci.ptx.image import Entry, Parameter
from ricci.runtime import param_types
from ricci.runtime import signature as signatures
from ricci.runtime.code import Code
from ricci.runtime.params import MAX_PARAMETER_BYTES, Param

if TYPE_CHECKING:
    from ricci.reference.assembler import Resources

_K = TypeVar("_K", bound="Kernel")


def _shown(entry: Entry) -> str:
    demangled = demangling.demangle(entry.name)
    return demangled.name if demangled else entry.name


def _assembled(function: Function, name: str) -> Resources | None:
    """The reference device has no registers of its own, so it asks NVIDIA's assembler."""
    if function.device._driver.runs_machine_code:
        return None
    found: Resources | None = imported("ricci.reference.assembler").resources(function, name)
    return found


class Attributes(dict[str, int]):
    """A compiled kernel's resources, as items or as attributes."""

    registers: int
    shared_bytes: int
    local_bytes: int
    max_threads: int

    if not TYPE_CHECKING:  # a type checker would accept any name

        def __getattr__(self, name: str) -> int:
            if name not in self:
                raise AttributeError(f"A kernel has no attribute {name!r}. It has {', '.join(self)}.")
            return self[name]

    def __dir__(self) -> list[str]:
        return list(self)


class Kernel(KernelBase):
    """A GPU kernel. `kernel[grid, block](*args)` launches it on the device of its arrays.

    Attributes
    ----------
    name : str
        Its symbol in the code.
    params : tuple
        What is known of each parameter: its `type`, `size`, `name` and `dtype`.
    """

    _source: Code | Function
    _entry: Entry
    _signature: str | None
    _loan: BorrowedHandle  # of a borrowed function

    __iter__ = None  # indexing makes launchers, which Python would otherwise loop over for ever

    @classmethod
    def _make(cls, source: Code, entry: Entry, signature: str | None) -> Kernel:
        """What a pickle calls."""
        return cls._create(source, entry, signatures.from_pickle(signature))

    @classmethod
    def _create(
        cls, source: Code | Function, entry: Entry, signature: str | None, alignments: Sequence[int] = ()
    ) -> Kernel:
        """`alignments` has what each parameter's address needs, if the code relies on more than its types say."""
        params: Sequence[Param] = param_types.resolve(entry, signature)
        if alignments:
            pairs = zip(params, alignments, strict=True)
            params = [replace(each, _alignment=max(each._alignment, needed)) for each, needed in pairs]
        if isinstance(source, Code):
            params = param_types.narrow_writes(params, source.analysis, entry.name, signature is not None)
        labels = signatures.labels(_shown(entry), "argument", params)
        kernel = cls._assemble(entry, params, params, labels, None)
        kernel._source, kernel._signature = source, signature
        if isinstance(source, Code):
            source.kernels.add(kernel)
        return kernel

    @classmethod
    def _assemble(
        cls: type[_K],
        entry: Entry,
        arguments: Sequence[Param],
        params: Sequence[Param],
        labels: Sequence[str],
        convention: Convention | None,
    ) -> _K:
        """`arguments` are what the caller passes, and `params` what the binary takes."""
        if (total := sum(param.size for param in params)) > MAX_PARAMETER_BYTES:
            raise PtxError(
                f"The parameters of {_shown(entry)} take {total:,} bytes, but a kernel's hold {MAX_PARAMETER_BYTES:,}. "
                "Put the data in an array."
            )
        # The driver places each parameter itself, so here they need only be aligned for the CPU.
        offsets = list(itertools.accumulate((-(-param.size // 8) * 8 for param in params), initial=0))
        layout = Layout(params, labels, offsets, offsets[-1])
        kernel = cls(_shown(entry), tuple(arguments), layout, entry.required_block, entry.max_threads, convention)
        kernel._entry = entry
        return kernel

    @classmethod
    def from_handle(cls, function: Any, signature: str | None = None) -> Kernel:
        """Borrows a kernel that another library has loaded on the current device.

        Parameters
        ----------
        function : int or ctypes pointer
            A `CUfunction`, which must outlive the kernel.
        signature : str, optional
            The parameters' types. A driver before CUDA 12.4 needs them, and cannot check them.

        Returns
        -------
        Kernel

        Raises
        ------
        ArgumentError
            The handle is null, or the signature is missing or does not fit.
        """
        handle = as_integer(getattr(function, "value", function))  # a ctypes pointer
        if handle is None or not 0 < handle < 2**64:
            raise ArgumentError(f"Expected a CUfunction as a non-zero integer; got {describe(function)}.")
        borrowed = Function(device(), handle, None)
        sizes = borrowed.parameter_sizes()
        if sizes is None:
            if signature is None:
                raise ArgumentError("A driver before CUDA 12.4 cannot list a function's parameters. Pass a signature.")
            sizes = [param.size for param in signatures.parse(signature)]
        entry = Entry(borrowed.name or f"function {handle:#x}", tuple(map(Parameter, sizes)))
        kernel = cls._create(borrowed, entry, signature)
        kernel._loan = BorrowedHandle(borrowed)
        return kernel

    @property
    def name(self) -> str:
        return self._entry.name  # the base class has the C++ name, for its messages

    @property
    def attributes(self) -> Attributes:
        """`registers`, `shared_bytes` (static), `local_bytes` and `max_threads`, on the current device."""
        function = self._function()
        block = self._entry.required_block
        limit = block[0] * block[1] * block[2] if block else function.max_threads
        assembled = _assembled(function, self.name)
        return Attributes(
            registers=(assembled or function).registers,
            shared_bytes=function.static_shared,
            local_bytes=(assembled or function).local_bytes,
            max_threads=min(limit, function.max_threads, 32 * assembled.resident_warps if assembled else limit),
        )

    def occupancy(self, block: Any, shared: SupportsIndex = 0) -> int:
        blocks = super().occupancy(block, shared)
        if assembled := _assembled(self._function(), self.name):
            return min(blocks, assembled.resident_warps // -(-math.prod(self.configure(1, block).block) // 32))
        return blocks

    occupancy.__doc__ = KernelBase.occupancy.__doc__

    def _load(self, on: Device) -> Function:
        if isinstance(self._source, Code):
            return self._source.function(on, self.name)
        if on is not self._source.device:
            raise ArgumentError(
                f"{self.name} was borrowed on {self._source.device}, and cannot run on {on}. "
                "Borrow that device's own function inside `with ricci.device(index):`."
            )
        return self._source

    def __call__(self, *args: object, **keywords: object) -> None:
        raise ArgumentError(
            f"{super().name} needs a launch shape. Call kernel[grid, block](...) or kernel.over(n)(...)."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self._source, Code):
            raise ArgumentError(f"{self.name} is a borrowed handle and cannot be pickled. Load its code instead.")
        return Kernel._make, (self._source, self._entry, self._signature)

    def __repr__(self) -> str:
        listed = (f"{each} = {each._default[0]!r}" if each._default else str(each) for each in self.params)
        return f"<ricci.Kernel {super().name}({', '.join(listed)})>"
