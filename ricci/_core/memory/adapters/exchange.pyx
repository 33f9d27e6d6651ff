"""The adapter for any framework that has DLPack's C exchange table, and no adapter of its own."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid

from ricci._core.device.handles cimport borrowed_stream
from ricci._core.device.timeline cimport StreamHandle, canonical
from ricci._core.memory.adapters.torch_table cimport quickest
from ricci._core.memory.dlpack cimport DL_CUDA, raise_pending
from ricci._driver cimport CUstream

from ricci.errors import ArgumentError

cdef dict by_table = {}


@cython.final
cdef class TableFramework(Framework):
    cdef Exchange* exchange

    cdef StreamHandle current_stream(self, Device device):
        return borrowed_stream(device, <CUstream>work_stream(self.exchange, device))


cdef Framework framework_with_table(Exchange* exchange):
    cdef TableFramework framework = TableFramework()
    framework.exchange, framework.can_wait = exchange, True
    return by_table.setdefault(<size_t>exchange, framework)


cdef Exchange* exchange_table(object kind) except? NULL:
    """The type's table, if it has one that Ricci can use."""
    cdef Exchange* table = NULL
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        table = <Exchange*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    while table != NULL and table.major > 1:
        table = table.previous
    if table == NULL or table.major != 1 or table.view == NULL or table.current_stream == NULL:
        return NULL
    return quickest(table)


cdef size_t work_stream(Exchange* exchange, Device device) except? 1:
    cdef void* handle = NULL
    if exchange.current_stream(DL_CUDA, device.index, &handle) != 0:
        raise_pending()
        raise ArgumentError("An array's framework cannot name its current stream. Convert the array.")
    return <size_t>canonical(<size_t>handle)
