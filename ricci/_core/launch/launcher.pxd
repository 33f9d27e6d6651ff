cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from ricci._base.threads cimport shared_word
from ricci._core.device.device cimport Device
from ricci._core.device.flags cimport LaunchFlags
from ricci._core.device.stream cimport device_for
from ricci._core.device.usage cimport Usage
from ricci._core.launch.convention cimport Convention
from ricci._core.launch.executable cimport Executable
from ricci._core.launch.fast_path cimport ArrayArgument, PackedCall
from ricci._core.launch.library cimport Function, is_replaced
from ricci._core.launch.packing cimport Layout, Slot
from ricci._core.launch.recording cimport Recording
from ricci._core.launch.shape cimport BlockRule, Shape, has_attributes, volume
from ricci._core.memory.one_stream cimport OneStream, find_one_stream, find_timeline, is_allocation_on, is_on
from ricci._driver cimport Api, CUfunction


# The function that a kernel last launched, if the fast path may use it, with a copy of each field that it reads.
cdef struct LastFunction:
    PyObject* function  # `KernelBase.functions` owns it
    PyObject* device
    CUfunction handle
    uint64_t key
    PyObject* variables  # NULL if it uses none
    Api* api
    Slot* slots
    Py_ssize_t count


cdef class KernelBase:
    cdef LastFunction recent
    cdef readonly str name
    cdef readonly tuple params
    cdef Layout layout
    cdef Convention convention  # None if the arguments are the parameters
    cdef BlockRule rule
    cdef list functions  # by device slot
    cdef Function unlocked  # without the GIL: the recent function, if a launch of it needs no lock


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Launcher:
    cdef void* vectorcall
    cdef readonly KernelBase kernel
    cdef object stream
    cdef Shape shape
    cdef bint replays
    cdef shared_word checked_for  # the key of the function that the shape last passed with
    cdef Executable replayer  # the graph that it last went through


cdef inline bint is_usual(Launcher launcher, LastFunction* recent, Py_ssize_t count) noexcept:
    """Whether the kernel's recent function takes this many arguments, and this shape without further checks."""
    cdef Shape* shape = &launcher.shape
    if recent.function == NULL or count != recent.count:
        return False
    return shape.grid[0] and shape.grid[1] and shape.grid[2] and (
        launcher.checked_for == recent.key or not (
            shape.shared > (<Function>recent.function).shared_allowed
            or volume(shape.block) > <unsigned>(<Function>recent.function).max_threads
            or (<Function>recent.function).clustered
            or has_attributes(shape)
        )
    )


cdef inline bint is_on_one_stream(
    Launcher launcher, LastFunction* recent, PackedCall* call, OneStream* stream, LaunchFlags* flags
) except -1:
    """Whether a call that `pack_call` has accepted needs no wait and no hold."""
    cdef ArrayArgument* argument
    if not call.has_arrays and (flags.device_blocks or flags.cpu_is_forced):
        if device_for(launcher.stream) is not <Device>recent.device:
            return False
    if not find_one_stream(stream, flags, <Device>recent.device, call.exchange, launcher.stream):
        return False
    if not (call.has_own_arrays or recent.variables != NULL or launcher.replays):
        return True
    if not find_timeline(stream, <Device>recent.device):
        return False
    for argument in call.arrays[:call.count]:
        if argument.allocation != NULL and not is_allocation_on(stream, argument.allocation, argument.written):
            return False
    return recent.variables == NULL or (
        is_on(stream, <Usage>recent.variables, (<Function>recent.function).writes_variables)
        and not is_replaced(<Function>recent.function)
    )


cdef inline list expanded(Launcher launcher, PyObject** args, Py_ssize_t count):
    """The values of the parameters, for a kernel with a convention."""
    return launcher.kernel.convention.expand(args, count, &launcher.shape, launcher.stream)


cdef inline bint needs_binding(Launcher launcher, Py_ssize_t count, PyObject* keywords) noexcept:
    if launcher.kernel is None:
        return False
    if keywords != NULL and len(<tuple>keywords):
        return True
    return launcher.kernel.layout.has_defaults and count < launcher.kernel.layout.count


cdef tuple bound(Launcher launcher, PyObject** args, Py_ssize_t count, PyObject* keywords)
cdef int check_count(Launcher launcher, Py_ssize_t count) except -1
cdef Recording add_to_recording(Recording recording, Launcher launcher, tuple args)
cdef Function prepare(Launcher launcher, Device device)
