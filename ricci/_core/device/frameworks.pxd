from ricci._core.device.device cimport Device
from ricci._core.device.timeline cimport StreamHandle


cdef class Framework:
    cdef unsigned bit  # in `Usage.consumers`
    cdef str array_module, array_class
    cdef bint is_immutable  # its arrays may never be written
    cdef bint can_wait  # its user can make it wait for a stream, and can capture its current stream
    cdef bint gives_default  # its current stream is the one for work without any framework's arrays

    cdef void* table_for(self, object kind) except? NULL
    cdef bint is_started(self) except -1
    cdef StreamHandle current_stream(self, Device device)
    cdef tuple read_stream(self, object stream)
    cdef StreamHandle open_stream(self, object stream, Device device, size_t handle)
    cdef object keep(self, object array, StreamHandle stream, bint is_ordered)
    cdef object keep_for_graph(self, object array, object keeper, size_t address, dict notes)
    cdef int mark_written(self, object array) except -1
    cdef bint captures_elsewhere(self, Device device) except -1


cdef int register(Framework framework) except -1
cdef list all_frameworks()
