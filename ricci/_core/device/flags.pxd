from libc.stdint cimport uint64_t


# What a launch must know about the process, kept together because each driver call evicts the CPU's caches.
cdef struct LaunchFlags:
    uint64_t clock  # ticks once for each piece of work that Ricci queues, on any stream
    uint64_t replaced_libraries  # how many so far, so that a batch can tell when to look at its kernels again
    Py_ssize_t device_blocks, stream_blocks, recorders  # `with` blocks that are open in any thread
    Py_ssize_t sanitizers  # open `ricci.sanitize` blocks, and one more for RICCI_SANITIZE
    bint cpu_is_forced  # by RICCI_DEVICE, when that was last read
    bint waits_for_each  # RICCI_SYNC
    void* torch_exchange  # the table that names the current stream, once PyTorch has started CUDA
    void* cupy_exchange


cdef LaunchFlags* launch_flags() noexcept
