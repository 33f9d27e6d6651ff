"""One piece of GPU code, loaded into each driver that it is used with."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from ricci._base.locks import Lock
from ricci._core.device.device import Device, device, devices
from ricci._core.launch.launcher import KernelBase
from ricci._core.launch.library import Function, Library
from ricci._core.memory.allocation import Allocation
from ricci._driver import Driver
from ricci.errors import ArgumentError, CudaError, PtxError
from ricci.ptx import compatibility, isa, linking
from ricci.ptx.effects import Analysis
from ricci.ptx.image import Entry, Image, Parameter


class WeakKernelSet:
    """A module's live kernels. `weakref.WeakSet` would not do: its callback is Python code, which swallows Ctrl-C."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[KernelBase]] = set()

    def add(self, kernel: KernelBase) -> None:
        self._references.add(weakref.ref(kernel, self._references.discard))

    def __iter__(self) -> Iterator[KernelBase]:
        return iter([kernel for reference in self._references.copy() if (kernel := reference()) is not None])


class Code:
    """Shared by a module and its kernels, so that a kernel can outlive the `Module` object."""

    def __init__(self, image: Image, name: str, machine_code: Image | None = None) -> None:
        """`machine_code` is the same code as a cubin, which spares the driver its compilation."""
        self.image = image
        self.machine_code = machine_code
        self.name = name
        self.closed = False
        self.kernels = WeakKernelSet()
        self._libraries: dict[Driver, Library] = {}
        self.orders_variables = True  # False if launches on different streams may use the variables at once
        self._analysis: Analysis | None = None
        self._lock = Lock()
        self._missing = linking.missing(image)
        if self._missing:  # it is of use only to ricci.link
            self.entries = image.entries or {}
            return
        library = self.library(self._first_suitable_device())
        self.entries = image.entries if image.entries is not None else self._ask_for_entries(library)

    @property
    def analysis(self) -> Analysis:
        # Not a `cached_property`, whose one lock a fork can leave held before Python 3.12.
        if self._analysis is None:
            self._analysis = Analysis(self.image)
        return self._analysis

    def library(self, on: Device) -> Library:
        # Loading twice would give the module two copies of its variables.
        with self._lock:
            self.require_open()
            if self._missing:
                raise linking.missing_error(self._missing, self.name)
            if error := self._architecture_error(on):
                raise error
            while on._driver not in self._libraries:
                # A signal handler may have loaded it meanwhile, and used that copy's variables.
                self._libraries.setdefault(on._driver, self._load(on._driver))
            return self._libraries[on._driver]

    def function(self, on: Device, name: str) -> Function:
        with self._lock:
            reads = writes = False
            if self.orders_variables and self.analysis.has_variables:
                _, reads, writes = self.analysis.of(name)
            function = self._library_in_use(on).function(on, name, reads, writes)
            function.code = self.image.data
            function.grid_counts_clusters = name in self.entries and self.entries[name].grid_counts_clusters
            return function

    def variable(self, on: Device, name: str) -> Allocation | None:
        with self._lock:
            return self._library_in_use(on).variable(on, name)

    def _library_in_use(self, on: Device) -> Library:
        library = self.library(on)
        library.variable_bytes = self.analysis.variable_bytes
        return library

    def require_open(self) -> None:
        if self.closed:
            raise ArgumentError(f"The module {self.name} is closed. Load it again.")

    def close(self) -> None:
        with self._lock:
            self.closed = True
            for kernel in self.kernels:
                kernel._unload()
            self._libraries.clear()

    def _architecture_error(self, on: Device) -> PtxError | None:
        if not on._driver.runs_machine_code:  # the reference device checks the target itself, with a more exact message
            return None
        # A cubin does not say that it is for sm_100a alone, but its PTX does.
        images = self.image, self._image_for(on._driver)
        errors = (compatibility.architecture_error(each, str(on), on.compute_capability) for each in images)
        error = next(filter(None, errors), None)
        return error and compatibility.with_source_name(error, self.name)

    def _first_suitable_device(self) -> Device:
        current = device()
        others = devices() if current._driver.runs_machine_code else []
        return next((each for each in (current, *others) if not self._architecture_error(each)), current)

    def _image_for(self, driver: Driver) -> Image:
        """One library serves all GPUs, so it is the machine code if that suits them all, or if the PTX suits none."""
        cubin = self.machine_code
        if cubin is None or not driver.runs_machine_code:
            return self.image
        is_too_new = self.image.version is not None and self.image.version > isa.newest_version(driver.version)
        errors = (compatibility.architecture_error(cubin, "", each.compute_capability) for each in devices())
        return cubin if is_too_new or not any(errors) else self.image

    def _load(self, driver: Driver) -> Library:
        image = self._image_for(driver)
        library = Library(driver, image.data)
        try:
            library.load(next(iter(self.image.entries or ()), "none"))
        except PtxError as error:
            raise compatibility.with_source_name(error, self.name) from None
        except CudaError as failure:
            if failure.code not in isa.INVALID_CODE_ERRORS:
                raise
            raise compatibility.load_error(image, self.name, driver.version, failure, library.log) from None
        return library

    def _ask_for_entries(self, library: Library) -> dict[str, Entry]:
        sizes = library.parameter_sizes()
        if sizes is None:
            raise PtxError(
                f"{self.name}: this fatbin is compressed, and a driver before CUDA 12.4 cannot list its "
                "parameters. Update the driver, or build it with nvcc --no-compress.",
                801,
                "CUDA_ERROR_NOT_SUPPORTED",
            )
        return {name: Entry(name, tuple(map(Parameter, each))) for name, each in sizes.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        self.require_open()
        return Code, (self.image, self.name, self.machine_code)
