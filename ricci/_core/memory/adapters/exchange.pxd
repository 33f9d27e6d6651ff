from ricci._core.device.device cimport Device
from ricci._core.device.frameworks cimport Framework
from ricci._core.memory.dlpack cimport Exchange


cdef Exchange* exchange_table(object kind) except? NULL
cdef size_t work_stream(Exchange* exchange, Device device) except? 1
cdef Framework framework_with_table(Exchange* exchange)
