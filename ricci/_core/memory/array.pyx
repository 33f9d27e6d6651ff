"""The part of `Array` that the compiled core reads."""

from ricci._core.memory.allocation cimport PINNED, MemoryRange

from ricci import dtypes
from ricci.errors import ArgumentError


cdef class ArrayBase:
    """A C-contiguous window on an allocation."""

    def __cinit__(self, allocation=None, size_t offset=0, tuple shape=(), dtype=None, uint32_t code=0, *rest):
        if not isinstance(allocation, Allocation):
            raise ArgumentError("An Array cannot be made directly. Use ricci.array, ricci.empty or ricci.zeros.")
        store_allocation(self, <Allocation>allocation)
        self.device = self.allocation.memory.device
        self.address = self.allocation.memory.address + offset
        self.shape = shape
        self.dtype = dtype
        self.code = code
        self.pinned = self.allocation.memory.source == PINNED
        self.nbytes = self.itemsize = <Py_ssize_t>dtype.itemsize
        for extent in shape:
            self.nbytes *= <size_t>extent

    cdef Allocation open_allocation(self):
        if self.allocation is None:
            raise ArgumentError("This Array is closed. Make a new one.")
        return self.allocation

    cdef int64_t host_address(self) except -1:
        cdef MemoryRange memory = self.open_allocation().memory
        return <int64_t>memory.host + (self.address - memory.address) if memory.host != NULL else self.address

    @property
    def ptr(self):
        """The address that kernels use."""
        self.open_allocation()
        return self.address

    @property
    def _closed(self):
        return self.allocation is None

    @property
    def _is_pinned(self):
        return self.open_allocation().memory.source == PINNED

    @property
    def _on_host(self):
        return self._is_pinned or self.device.driver.uses_host_memory

    def _verify(self):
        check = self.open_allocation().check
        if check is not None:
            check()

    def _window(self, size_t offset, tuple shape, dtype=None):
        allocation = self.open_allocation()
        dtype, code = (self.dtype, self.code) if dtype is None else (dtype, dtypes.code_of(dtype))
        return type(self)(allocation, self.address - allocation.memory.address + offset, shape, dtype, code)

    def _retyped(self, size_t offset, tuple shape, dtype, uint32_t code):
        allocation = self.open_allocation()
        return type(self)(allocation, self.address - allocation.memory.address + offset, shape, dtype, code)

    def close(self):
        """Gives the memory up. It is freed once queued work, views and exports are done with it."""
        store_allocation(self, None)
