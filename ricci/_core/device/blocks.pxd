# What a launch must know about the process, kept together because the driver evicts the caches between launches.
cdef struct Ambient:
    Py_ssize_t device_blocks, stream_blocks  # open in any thread
    bint cpu_is_forced  # by RICCI_DEVICE, when that was last read
    bint waits_for_each  # RICCI_SYNC
    void* torch_exchange  # the table that names the current stream, once PyTorch has started CUDA


cdef Ambient* ambient() noexcept


cdef class Blocks:
    cdef object local
    cdef Py_ssize_t* open

    cdef list entered(self)
    cdef int push(self, object item) except -1
    cdef int pop(self, object item) except -1


cdef Blocks new_blocks(Py_ssize_t* counter)
