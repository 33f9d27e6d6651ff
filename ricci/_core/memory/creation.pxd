from ricci._core.device.device cimport Device
from ricci._core.memory.allocation cimport Allocation


cdef Allocation allocate_quickly(Device device, size_t nbytes)
