"""The seam: a table of driver entry points, filled through `cuGetProcAddress`."""

import atexit
import os

from libc.stdint cimport uintptr_t

from ricci._base import remedies
from ricci.errors import CudaError

cdef bint started = False, forked = False, exiting = False


cdef bint abandoned() noexcept nogil:
    """Whether finalizers must leave the driver alone."""
    return forked or exiting


def _note_fork():
    global forked
    forked = started


def _note_exit():
    global exiting
    exiting = True


atexit.register(_note_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


cdef CUresult not_supported() noexcept nogil:
    return CUDA_ERROR_NOT_SUPPORTED


cdef class Driver:
    """A driver library. An entry point that it lacks is listed in `missing` and fails when called."""

    def __cinit__(self, uintptr_t get_proc_address, str path not None):
        cdef const EntryPoint* entry = entry_points()
        cdef CUdriverProcAddressQueryResult status
        cdef void** field
        cdef int version = 0
        self.path, self.runs_machine_code = path, True
        missing = set()
        while entry.name != NULL:
            field = <void**>(<char*>&self.api + entry.offset)
            code = (<GetProcAddress>get_proc_address)(entry.name, field, entry.version, 0, &status)
            if code == CUDA_ERROR_STUB_LIBRARY:
                advice = remedies.startup_remedy(code, forked)
                raise CudaError(f"{path} cannot run kernels. {advice}", code, "CUDA_ERROR_STUB_LIBRARY")
            if code != CUDA_SUCCESS or field[0] == NULL:
                field[0] = <void*>not_supported
                missing.add(entry.name.decode())
            entry += 1
        self.missing = frozenset(missing)
        self.check(self.api.cuDriverGetVersion(&version), f"Asking {path} for its version")
        self.release = version
        self.version = (version // 1000, version % 1000 // 10)

    def start(self):
        """Initializes CUDA, and returns the number of devices."""
        global started
        cdef int count = 0
        cdef CUresult code
        with nogil:
            code = self.api.cuInit(0)
        if code == CUDA_SUCCESS:
            started = True
            code = self.api.cuDeviceGetCount(&count)
        if code == CUDA_SUCCESS and count == 0:
            code = CUDA_ERROR_NO_DEVICE
        if code != CUDA_SUCCESS:
            raise self.error(code, f"Starting the driver {self.path}", remedies.startup_remedy(code, forked))
        return count

    def error(self, int code, str doing, str remedy=None):
        """The exception for a call that returned `code`."""
        cdef const char* name = NULL
        cdef const char* text = NULL
        self.api.cuGetErrorName(<CUresult>code, &name)
        self.api.cuGetErrorString(<CUresult>code, &text)
        known_as = name.decode("ascii", "replace") if name else f"CUDA_ERROR_{code}"
        meaning = f" ({text.decode('ascii', 'replace')})" if text else ""
        if remedy is None:
            remedy = remedies.remedy(code, forked)
        return CudaError(f"{doing} failed with {known_as}{meaning}. {remedy}", code, known_as)

    cdef int check(self, CUresult code, str doing) except -1:
        if code != CUDA_SUCCESS:
            raise self.error(code, doing)
        return 0
