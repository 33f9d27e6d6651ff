"""The program's device code, and the host addresses that stand for its kernels and variables."""

from __future__ import annotations

import ctypes
from ctypes import c_char, c_size_t

from ricci.ptx import binary, demangling, linking
from ricci.reference import hardware
from ricci.reference.driver.library import Library
from ricci.reference.linker.kernel import Kernel
from ricci.tools.cudart import allocations
from ricci.tools.cudart.allocations import Allocation, Kind
from ricci.tools.cudart.entries import Address, Handle, Pointer, entry
from ricci.tools.cudart.status import Refusal, Status
from ricci.tools.cudart.structs import FatbinWrapper


class Module(Handle):
    """The code of one source, or of all that were compiled with -rdc."""

    noun = "module"

    def __init__(self) -> None:
        super().__init__()
        self.fatbins: list[bytes] = []
        self.variables: list[_Variable] = []
        self.managed: list[tuple[Pointer[c_size_t], _Variable]] = []  # with the pointers that host code reads
        self._library: Library | None = None

    def add(self, wrapper: FatbinWrapper) -> None:
        header_bytes = ctypes.c_uint16.from_address(wrapper.data + 6).value
        self.fatbins.append(
            ctypes.string_at(wrapper.data, header_bytes + c_size_t.from_address(wrapper.data + 8).value)
        )

    def load(self) -> Library:
        """Every variable is placed at once, since a kernel may give the host the address of any."""
        if self._library is None:
            self._library = self._new_library()
            for each in self.variables:
                each.place(self._library)
        return self._library

    def unload(self) -> None:
        """The variables will have their first values again. Host code asks for a __managed__ one's address once."""
        if self._library:
            self._library = None
            place_managed_variables(self)

    def _new_library(self) -> Library:
        if self is not _relocatable:
            return Library(self.fatbins[0])
        images = (image for each in self.fatbins for image in binary.open_fatbin(each)[1])
        parts = [(image, "the device code") for image in images if image.format == "PTX"]
        return Library(linking.join(parts, "sm_{}{}".format(*hardware.CAPABILITY)).encode())


class Function:
    def __init__(self, module: Module, symbol: bytes) -> None:
        self.module, self.symbol = module, symbol
        self.settings: dict[int, int] = {}  # by cudaFuncAttribute

    def __str__(self) -> str:
        return demangling.readable(self.symbol.decode())

    @property
    def kernel(self) -> Kernel:
        if (kernel := self.module.load().kernel(self.symbol.decode())) is None:
            raise Refusal(
                f"{self} was not compiled for the device. Check for an `#if __CUDA_ARCH__` around it or its launch.",
                Status.INVALID_DEVICE_FUNCTION,
            )
        return kernel


class _Variable:
    def __init__(self, module: Module, symbol: bytes, kind: Kind) -> None:
        self.module, self.symbol, self.kind = module, symbol.decode(), kind
        self._allocation: Allocation | None = None
        module.variables.append(self)

    def __str__(self) -> str:
        return demangling.readable(self.symbol)

    def place(self, library: Library) -> None:
        if region := library.variable(self.symbol):
            self._allocation = allocations.holding(region.host) or Allocation(
                self.kind, region.host, region.nbytes, str(self)
            )

    @property
    def allocation(self) -> Allocation:
        library = self.module.load()
        if self._allocation is None:  # With -rdc, a source may be registered after a constructor has used the code.
            self.place(library)
        if self._allocation is None:
            raise Refusal(f"the variable {self} was not compiled for the device.", Status.INVALID_SYMBOL)
        return self._allocation


_relocatable = Module()
_functions: dict[int, Function] = {}
_variables: dict[int, _Variable] = {}


def unload_all() -> None:
    for function in _functions.values():
        function.settings.clear()
    for module in Module.live():
        module.unload()


def function_at(address: int) -> Function:
    if address not in _functions:
        raise Refusal(f"{address:#x} is not a __global__ function.", Status.INVALID_DEVICE_FUNCTION)
    return _functions[address]


def variable_at(address: int) -> Allocation:
    if address not in _variables:
        raise Refusal(
            "the symbol is no __device__ or __constant__ variable. Pass the variable itself: no &, and no quotes.",
            Status.INVALID_SYMBOL,
        )
    return _variables[address].allocation


@entry("__cudaRegisterFatBinary", result=c_size_t)
def register_module(wrapper: FatbinWrapper) -> int:
    (module := Module()).add(wrapper)
    return module.handle


@entry("__cudaRegisterLinkedBinary")
def register_relocatable(register_symbols: Address, wrapper: FatbinWrapper) -> None:
    _relocatable.add(wrapper)
    ctypes.CFUNCTYPE(None, c_size_t)(register_symbols)(_relocatable.handle)


@entry("__cudaRegisterFatBinaryEnd __cudaUnregisterFatBinary", result=c_char)
def do_nothing() -> None:
    pass


@entry("__cudaInitModule", result=c_char)
def place_managed_variables(module: Module) -> int:
    """Host code calls this, and then reaches a __managed__ variable through a pointer."""
    for pointer, variable in module.managed:
        pointer.set(variable.allocation.start)
        _variables[variable.allocation.start] = variable
    return 1


@entry("__cudaRegisterFunction")
def register_function(module: Module, address: Address, _: Address, symbol: bytes) -> None:
    _functions.setdefault(address, Function(module, symbol))


@entry("__cudaRegisterVar")
def register_variable(module: Module, address: Address, _: Address, symbol: bytes) -> None:
    _variables.setdefault(address, _Variable(module, symbol, Kind.DEVICE))


@entry("__cudaRegisterManagedVar")
def register_managed(module: Module, pointer: Pointer[c_size_t], _: Address, symbol: bytes) -> None:
    module.managed.append((pointer, _Variable(module, symbol, Kind.MANAGED)))


@entry("__cudaGetKernel cudaGetKernel cudaGetFuncBySymbol", survives_faults=True)
def get_kernel(kernel: Pointer[c_size_t], address: Address) -> None:
    """A kernel's handle is its host function's address."""
    function_at(address)
    kernel.set(address)


@entry("cudaGetSymbolAddress")
def symbol_address(address: Pointer[c_size_t], symbol: Address) -> None:
    address.set(variable_at(symbol).start)


@entry("cudaGetSymbolSize")
def symbol_size(nbytes: Pointer[c_size_t], symbol: Address) -> None:
    nbytes.set(variable_at(symbol).nbytes)
