cimport cython

from ricci._core.device.capture cimport CaptureResources
from ricci._core.device.device cimport Device
from ricci._core.device.timeline cimport StreamHandle
from ricci._core.memory.operands cimport Operands


cdef enum Purpose:
    KERNEL  # or any other work that a graph can record
    HOST_COPY  # which no graph can
    EXPORT  # no work, but whoever has the stream may use the arrays from now on


@cython.final
cdef class Work:
    cdef Operands* operands
    cdef Purpose purpose
    cdef StreamHandle stream  # where to queue it
    cdef bint user_chose
    cdef dict homes  # by framework or by handle
    cdef bint is_homeless  # an array's framework cannot name its stream
    cdef bint must_hold
    cdef CaptureResources capture  # None if the work runs now
    cdef StreamHandle origin  # the captured stream that `stream` has been made a branch of

    cdef int finish(self) except -1


cdef Work begin_work(Operands* operands, Device device, Purpose purpose)
cdef Work plan_work(Operands* operands, Device device, Purpose purpose)
cdef StreamHandle find_capture(Work work)
cdef int wait_on_host(Operands* operands) except -1
