"""Turns Python functions into the C functions that a program calls.

A function's annotations give its C prototype. It returns nothing, and raises `Refusal` for an error code.
"""

from __future__ import annotations

import collections
import ctypes
import inspect
import itertools
import os
import re
import threading
import traceback
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Generic, Protocol, TypeVar

from ricci._base.locks import Lock
from ricci.errors import RicciError
from ricci.tools.cudart import outcome
from ricci.tools.cudart.sites import Site
from ricci.tools.cudart.status import Lacking, Refusal, Status
from ricci.tools.cudart.structs import ByValue

Size = Annotated[int, ctypes.c_size_t]
Address = Size
Unsigned = Annotated[int, ctypes.c_uint]

_T = TypeVar("_T")
_Handle = TypeVar("_Handle", bound="Handle")
_Function = TypeVar("_Function", bound=Callable[..., object])

# Held during each call, except while it waits for the device.
lock = Lock()
device_process = 0  # the one with the thread that runs the work, once there is any


@dataclass
class Caller:
    """One of the program's threads, and the call that it is in."""

    name: str = ""
    uses_own_stream: bool = False  # whether stream 0 means the thread's own, as with --default-stream per-thread
    is_device: bool = False  # the thread that runs the queued work, and with it the program's callbacks
    last_error: int = 0
    refused_launch: str = ""  # where, until the program has read the error
    capture_mode: int = 0
    own_stream: Any = None
    launch_site: Site | None = None
    configurations: list[Any] = field(default_factory=list)  # between <<<>>> and the launch


# By thread id, because Python drops the thread-local data of a C thread after each call.
callers: dict[int, Caller] = collections.defaultdict(Caller)


def caller() -> Caller:
    return callers[threading.get_native_id()]


def is_forked() -> bool:
    return device_process not in (0, os.getpid())


class Origin:
    """The call that is under way, for messages that come later."""

    def __init__(self, name: str = "", site: Site | None = None) -> None:
        self.name, self.site = name or caller().name, site or Site()

    def __str__(self) -> str:
        return f"{self.name} at {self.site}"


class Pointer(Generic[_T]):
    """A pointer to results or to an array."""

    def __init__(self, element: Any, address: int, parameter: str) -> None:
        self.element, self.address, self._parameter = element, address, parameter

    def __bool__(self) -> bool:
        return self.address != 0

    def array(self, count: int) -> Any:
        if count and not self.address:
            raise Refusal(f"its argument `{self._parameter}` is a null pointer.")
        return (self.element * count).from_address(self.address)

    def get(self) -> Any:
        return self.array(1)[0]

    def set(self, value: object) -> None:
        self.array(1)[0] = value

    def set_if_given(self, value: object) -> None:
        if self:
            self.set(value)


class Handle:
    """An object that the program knows by a number. Numbers are never reused, so a stale one is always caught."""

    noun: ClassVar[str]
    _live: ClassVar[dict[int, Handle]] = {}
    _numbers = itertools.count(0x1000, 16)

    def __init__(self) -> None:
        self.handle = next(self._numbers)
        self._live[self.handle] = self

    def destroy(self) -> None:
        self._live.pop(self.handle, None)

    @classmethod
    def of(cls: type[_Handle], handle: int) -> _Handle:
        if not isinstance(found := cls._live.get(handle), cls):
            reason = "was never created, or has been destroyed" if handle else "is null. Create it first"
            raise Refusal(f"the {cls.noun} {reason}.", Status.INVALID_RESOURCE_HANDLE)
        return found

    @classmethod
    def live(cls: type[_Handle]) -> list[_Handle]:
        return [each for each in cls._live.values() if isinstance(each, cls)]


class _Entry(typing.NamedTuple):
    function: Callable[..., Any]
    parameters: Callable[[], dict[str, Any]]  # their annotations, which are read only for a call that is used
    result: Any
    survives_faults: bool


class _Register(Protocol):
    def __call__(self, function: _Function, /) -> _Function: ...


_entries: dict[str, _Entry] = {}
_callbacks: dict[str, Any] = {}
_PER_THREAD = re.compile(r"_pt(sz|ds)$")
# Each object of relocatable code registers itself through a function of its own name.
_OBJECT_ID = re.compile(r"(?<=^__cudaRegisterLinkedBinary).*")
_LIBRARIES = {
    "cublas": "cuBLAS",
    "cudnn": "cuDNN",
    "cufft": "cuFFT",
    "curand": "cuRAND's host library",
    "cusolver": "cuSOLVER",
    "cusparse": "cuSPARSE",
    "cutensor": "cuTENSOR",
    "nccl": "NCCL",
    "npp": "NPP",
    "nvjpeg": "nvJPEG",
    "nvml": "NVML",
}
# The functions of CUDA and of its libraries, which a program gets from the stand-in whether it has them or not.
CUDA_SYMBOL = re.compile(rf"(?:__cuda|cuda|cu|{'|'.join(_LIBRARIES)}|npp[is])[A-Z]\w*")


def library_of(name: str) -> str | None:
    """The NVIDIA library that a function, a header or a `-l` option belongs to."""
    return next((library for prefix, library in _LIBRARIES.items() if name.startswith(prefix)), None)


def entry(names: str, result: Any = None, survives_faults: bool = False) -> _Register:
    """Registers a function under each of these names. One with a `result` type returns that, and no error code.

    It may leave out the last parameters of the C function.
    """

    def register(function: _Function, /) -> _Function:
        for name in names.split():
            _entries[name] = _Entry(function, lambda: _hints(function), result, survives_faults or result is not None)
        return function

    return register


def derived_entry(name: str, function: Callable[..., object], *parts: Callable[..., object]) -> None:
    """Registers a function that takes the parameters of each of `parts` in turn."""
    _entries[name] = _Entry(function, lambda: {k: v for part in parts for k, v in _hints(part).items()}, None, False)


def _hints(function: Callable[..., object]) -> dict[str, Any]:
    hints = typing.get_type_hints(function, include_extras=True)
    return {name: hints[name] for name in inspect.signature(function).parameters}


def has(symbol: str) -> bool:
    return _plain(symbol) in _entries


def address_of(symbol: str) -> int:
    """The C function for a symbol. For one that the stand-in lacks, it is a function that says so."""
    if symbol not in _callbacks:
        _callbacks[symbol] = _callback(symbol) if has(symbol) else ctypes.CFUNCTYPE(None)(lambda: _lack(symbol))
    return ctypes.cast(_callbacks[symbol], ctypes.c_void_p).value or 0


def _plain(symbol: str) -> str:
    return _OBJECT_ID.sub("", _PER_THREAD.sub("", symbol))


def _lack(symbol: str) -> None:
    name = re.sub(r"_v\d$", "", _plain(symbol))
    library = library_of(name) or ("CUDA's runtime" if "cuda" in name else "CUDA's driver API")
    outcome.stop(f"{Site()}: the program calls {name}, of {library}, which `ricci exec` lacks. Run it on a GPU.")


def _callback(symbol: str) -> Any:
    name, is_per_thread = _plain(symbol), bool(_PER_THREAD.search(symbol))
    function, hints, result, survives_faults = _entries[name]
    parameters = [_parameter(*each) for each in hints().items()]
    is_runtime = "cuda" in name  # The driver API has no last error.

    def call(*words: object) -> object:
        thread = caller()
        thread.name, thread.uses_own_stream = name, is_per_thread
        try:
            if thread.is_device and result is None:
                raise Refusal("a stream's callback must not call CUDA.", Status.NOT_PERMITTED)
            if is_forked() and not survives_faults:
                raise Refusal("the process was forked after it had used CUDA.", Status.INITIALIZATION_ERROR)
            if outcome.fault and not survives_faults:
                raise Refusal("", outcome.fault)
            with lock:
                return function(*(read(word) for (_, read), word in zip(parameters, words, strict=True))) or 0
        except Refusal as refusal:
            if str(refusal):
                outcome.say(f"{Site()}: {name} returns {refusal.name}: {refusal}")
            if is_runtime and refusal.code != Status.NOT_READY:
                thread.last_error = refusal.code
            return refusal.code
        except Lacking as lacking:
            outcome.stop(f"{Site()}: {name}: `ricci exec` lacks {lacking}. Run the program on a GPU.")
        except RicciError as error:
            outcome.stop(f"{Site()}: {name}: {error}")
        except BaseException:  # ctypes would only print it, and return whatever a register holds
            outcome.stop(f"{Site()}: {name} failed inside Ricci.\n{traceback.format_exc()}")

    return ctypes.CFUNCTYPE(result or ctypes.c_int, *(kind for kind, _ in parameters))(call)


def _parameter(name: str, hint: Any) -> tuple[Any, Callable[[Any], object]]:
    """A parameter's C type, and what makes its Python value."""
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin is Pointer:
        return ctypes.c_size_t, lambda address: Pointer(inner[0], address, name)
    if origin is Annotated:
        return inner[1], int
    if hint is int:
        return ctypes.c_int, int
    if hint is bytes:
        return ctypes.c_char_p, lambda text: text or b""
    if issubclass(hint, Handle):
        return ctypes.c_size_t, hint.of
    if issubclass(hint, ByValue):
        return hint, lambda value: value
    return ctypes.c_size_t, lambda address: Pointer(hint, address, name).get()
