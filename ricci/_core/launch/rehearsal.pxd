from ricci._core.device.timeline cimport StreamHandle
from ricci._core.launch.sequence cimport Sequence


cdef int rehearse(Sequence sequence, list spans, list maps, StreamHandle stream) except -1
