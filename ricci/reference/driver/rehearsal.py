"""Checks a GPU's launches on copies of their arrays, before the GPU runs them.

Each copy is mapped at its original's address, so every pointer among the arguments means what it did.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ricci._base.wording import callers_level
from ricci._core.device.device import Device
from ricci._core.launch import library as loaded
from ricci.errors import PtxError
from ricci.ptx.image import Dims
from ricci.reference import hardware
from ricci.reference.checks import options
from ricci.reference.checks.launch import UnknownMemory
from ricci.reference.checks.streams import Submission
from ricci.reference.driver.library import Library
from ricci.reference.engine import allocations
from ricci.reference.linker.kernel import Kernel
from ricci.reference.run import launch
from ricci.reference.shape import Shape
from ricci.reference.state.launch import LentArray, merged_spans

if TYPE_CHECKING:
    from ricci._core.launch.rehearsal import Reader

_Fields = tuple[str, int, int, bool, bool, object]  # of a `LentArray`
_Shape = tuple[Dims, Dims, int, Dims | None, bool]
Launch = tuple[str, loaded.Function, loaded.Library | None, _Shape, list[bytes], list[_Fields]]
# A copy lies as its original does within a page of the checker's shadow.
_ALIGNMENT = 256


def rehearse(device: Device, launches: Sequence[Launch], reader: Reader) -> None:
    """A launch that the reference device cannot run gets a warning, and ends the check: the rest may need its work."""
    chosen = options.current()
    if chosen is None:
        return
    reader.wait()
    spans = merged_spans(LentArray(*fields) for *_, arrays in launches for fields in arrays)
    with launch.kernel_lock, contextlib.ExitStack() as stack:
        copies = [(start, end, _copy(start, end, reader, stack)) for start, end in spans]
        stack.callback(setattr, launch.lent, "turns", launch.lent.turns)
        variables: set[tuple[int, str]] = set()
        for name, function, library, fields, arguments, arrays in launches:
            try:
                kernel = _kernel(function, hardware.MODELS.get(device.target, hardware.H100))
                _copy_variables(kernel, library, device, variables)
                shape = Shape(*fields)
                launch.lent.turns = iter([[LentArray(*each) for each in arrays]])
                submission = Submission(copies=tuple(copies))
                launch.launch(
                    kernel, shape._replace(cluster=shape.cluster or kernel.required_cluster), arguments, submission
                )
            except (PtxError, UnknownMemory) as reason:
                message = f"{name} runs on {device} unchecked. {str(reason).splitlines()[0]}"
                warnings.warn(message, RuntimeWarning, stacklevel=callers_level())
                return


def _copy(start: int, end: int, reader: Reader, stack: contextlib.ExitStack) -> int:
    """Returns the copy's host address."""
    storage = ctypes.create_string_buffer(end - start + _ALIGNMENT)
    host = ctypes.addressof(storage) + (start - ctypes.addressof(storage)) % _ALIGNMENT
    reader.read(host, start, end - start)
    stack.callback(allocations.unmap_memory, start)
    allocations.map_memory(start, end - start, host, storage)
    return host


def _kernel(function: loaded.Function, model: hardware.Model) -> Kernel:
    kernel = _library(function.code, model).kernel(function.name) if function.code and function.name else None
    if kernel is None:
        raise PtxError("Ricci does not have its PTX. Load it with ricci.load.")
    return kernel


@functools.lru_cache(maxsize=32)
def _library(code: bytes, model: hardware.Model) -> Library:
    return Library(code, model)


def _copy_variables(kernel: Kernel, library: loaded.Library | None, device: Device, done: set[tuple[int, str]]) -> None:
    for region in list(kernel.module.placed.values()):
        found = (
            library.read_variable(device, region.name) if library and (id(library), region.name) not in done else None
        )
        done.add((id(library), region.name))
        if found and len(found[1]) >= region.nbytes:
            ctypes.memmove(region.host, bytes(found[1]), region.nbytes)
