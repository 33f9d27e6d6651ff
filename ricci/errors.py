"""The exceptions Ricci raises."""

from __future__ import annotations

__all__ = [
    "ArgumentError",
    "CompileError",
    "CompileWarning",
    "CudaError",
    "DriverNotFound",
    "HazardError",
    "PtxError",
    "RicciError",
]


class RicciError(Exception):
    """The base of every Ricci error."""


class CudaError(RicciError, RuntimeError):
    """The driver refused a call, or a kernel faulted.

    Attributes
    ----------
    code : int
        The `CUresult`.
    name : str
        Its name, such as `CUDA_ERROR_OUT_OF_MEMORY`.
    """

    def __init__(self, message: str, code: int = 999, name: str = "CUDA_ERROR_UNKNOWN") -> None:
        super().__init__(message)
        self.code = code
        self.name = name


class DriverNotFound(CudaError):
    """No usable NVIDIA driver library could be opened."""

    def __init__(self, message: str, code: int = 3, name: str = "CUDA_ERROR_NOT_INITIALIZED") -> None:
        super().__init__(message, code, name)


class PtxError(CudaError):
    """PTX, a cubin or a fatbin cannot be loaded.

    Attributes
    ----------
    log : str
        The driver's JIT log, if it wrote one.
    """

    def __init__(self, message: str, code: int = 218, name: str = "CUDA_ERROR_INVALID_PTX", log: str = "") -> None:
        super().__init__(message, code, name)
        self.log = log


class HazardError(CudaError):
    """Under `ricci.sanitize`, a kernel did something whose outcome is not defined.

    Attributes
    ----------
    kind : str
        "race", "uninitialized", "sync", "stream", "bounds" or "nan".
    """

    def __init__(
        self, message: str, code: int = 719, name: str = "CUDA_ERROR_LAUNCH_FAILED", kind: str = "race"
    ) -> None:
        super().__init__(message, code, name)
        self.kind = kind


class CompileError(RicciError):
    """CUDA C++ or a program in the Ricci language does not compile.

    Attributes
    ----------
    log : str
        The compiler's own output, if it ran.
    """

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class CompileWarning(UserWarning):
    """The compiler warned about CUDA C++ that it compiled. `module.log` has all that it said."""


class ArgumentError(RicciError, TypeError, ValueError):
    """An argument or a launch shape is wrong. Nothing was launched."""


# Failed lookups also derive from the built-in error that Python's protocols expect.


class NameNotFound(ArgumentError, KeyError):
    """A module has no kernel or variable of that name."""

    __str__ = Exception.__str__


class SourceNotFound(ArgumentError, FileNotFoundError):
    """A path names no file."""


class OutOfRange(ArgumentError, IndexError):
    """An index lies outside an array."""


class ExportError(ArgumentError, BufferError):
    """An array cannot be exported in the way that was asked."""
