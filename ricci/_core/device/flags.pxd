from libc.stdint cimport uint64_t

from ricci._base.threads cimport shared_bint, shared_count, shared_pointer, shared_word


# What a launch must know about the process, kept together because each driver call evicts the CPU's caches.
cdef struct LaunchFlags:
    shared_word clock  # ticks once for each piece of work that Ricci queues, on any stream
    uint64_t replaced_libraries  # how many so far, so that a batch can tell when to look at its kernels again
    shared_count device_blocks, stream_blocks, recorders  # `with` blocks that are open in any thread
    shared_count sanitizers  # open `ricci.sanitize` blocks, and one more for RICCI_SANITIZE
    shared_bint cpu_is_forced  # by RICCI_DEVICE, when that was last read
    bint waits_for_each  # RICCI_SYNC
    shared_pointer torch_exchange  # the table that names the current stream, once PyTorch has started CUDA
    void* cupy_exchange


cdef LaunchFlags* launch_flags() noexcept
