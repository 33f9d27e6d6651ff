"""What Ricci asks about a framework. `memory/adapters/` has the answers for each."""

from ricci._core.device.handles cimport borrowed_stream
from ricci._driver cimport CUstream

cdef list frameworks = []


cdef class Framework:
    """An adapter. None imports its framework, or starts it."""

    cdef void* table_for(self, object kind) except? NULL:
        """An exchange table of the adapter's own, which reads this type's usual arrays quickly and declines others."""
        return NULL

    cdef bint is_started(self) except -1:
        """Whether the framework may have work on a GPU."""
        return False

    cdef StreamHandle current_stream(self, Device device):
        """The stream on which its arrays are ready, and in whose order it reuses their memory. None if unknown."""
        return None

    cdef tuple read_stream(self, object stream):
        """The handle and the GPU's index, or -1 for any, of one of its stream objects. None for any other object."""
        return None

    cdef StreamHandle open_stream(self, object stream, Device device, size_t handle):
        """The stream behind an object that `read_stream` has accepted."""
        return borrowed_stream(device, <CUstream>handle)

    cdef object keep(self, object array, StreamHandle stream, bint is_ordered):
        """An object that keeps the array's storage alive.

        `stream` has work on it. `is_ordered` says whether the framework's own stream follows that work.
        """
        return array

    cdef object keep_for_graph(self, object array, object keeper, size_t address, dict notes):
        """The object that a captured graph must hold to keep the array's memory valid.

        `keeper` is the reference that `read_array` returned, and `notes` lasts as long as the graph.
        """
        return keeper

    cdef int mark_written(self, object array) except -1:
        return 0

    cdef bint captures_elsewhere(self, Device device) except -1:
        """Whether it is known to be capturing in another thread."""
        return False


cdef int register(Framework framework) except -1:
    framework.bit = 1 << len(frameworks)
    frameworks.append(framework)
    return 0


cdef list all_frameworks():
    return frameworks
