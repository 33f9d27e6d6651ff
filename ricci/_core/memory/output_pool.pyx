"""Memory for calls that need the same arrays again and again.

Unlike the device's pool, it has no limit on their size, since a model's step needs the same memory each time.
"""

cimport cython
from cpython.object cimport PyObject, PyTypeObject

from ricci._core.device.capture cimport CaptureResources
from ricci._core.device.device cimport Device
from ricci._core.device.frameworks cimport Framework
from ricci._core.device.recorder cimport current_recorder, current_tracer
from ricci._core.device.stream cimport captured_stream, current_stream
from ricci._core.device.timeline cimport Timeline, state_of
from ricci._core.device.usage cimport Usage, note_use
from ricci._core.memory.allocation cimport Allocation, FreeList, borrow
from ricci._core.memory.array cimport ArrayBase, store_allocation
from ricci._core.memory.views cimport Reader, find_reader

from ricci._core.memory.allocation import allocate
from ricci._core.memory.transfer import find_array


@cython.final
@cython.no_gc
cdef class OutputPool:
    """Makes arrays of fixed forms, from the memory of earlier ones that nobody can reach any more.

    A form is a tuple of a shape, a dtype, that dtype's DLPack code and the size in bytes.
    """

    cdef Device device
    cdef type kind
    cdef list forms, free_lists

    def __cinit__(self, Device device not None, type kind not None, list forms not None):
        self.device, self.kind, self.forms = device, kind, forms
        self.free_lists = [FreeList() for _ in forms]

    def __dealloc__(self):
        for free_list in self.free_lists or ():
            (<FreeList>free_list).allocations = None

    def take(self, check):
        """One array of each form. `check` is called when `numpy()` has read one."""
        cdef Timeline timeline = current_stream(None, self.device).timeline
        cdef Allocation allocation
        cdef FreeList free_list
        cdef list arrays = []
        # A captured graph's memory goes back to the driver with the graph.
        cdef bint is_recorded = captured_stream(self.device) is not None or current_tracer() is not None
        for index in range(len(self.forms)):
            shape, dtype, code, nbytes = <tuple>self.forms[index]
            free_list = self.free_lists[index]
            allocation = None if is_recorded else take_free(free_list.allocations, timeline)
            if allocation is None:
                allocation = allocate(self.device, nbytes)
            allocation.free_list, allocation.check = None if is_recorded else free_list, check
            arrays.append(new_array(self.kind, (allocation, 0, shape, dtype, code)))
        return arrays

    def add_donated(self, list results, list arguments, list donations, ArrayBase companion not None):
        """Each donation is a result's position, in rising order, its donor's among the arguments, and its dtype."""
        for at, position, dtype in donations:
            results.insert(at, self.reuse_donated(arguments[position], dtype, companion))

    @cython.nonecheck(True)
    cpdef reuse_donated(self, donor, dtype, ArrayBase companion):
        """A new array in the memory of `donor`, which is closed if it is Ricci's. Work on both has just been queued."""
        cdef Allocation allocation, beside = companion.open_allocation()
        cdef Reader reader
        if isinstance(donor, ArrayBase):
            array = <ArrayBase>donor
            allocation = array.open_allocation()
            offset = array.address - allocation.memory.address
            result = new_array(self.kind, (allocation, offset, array.shape, array.dtype, array.code))
            store_allocation(array, None)
        else:
            # A torch tensor can be given other memory, and then frees this.
            found = find_array(donor.detach() if hasattr(donor, "detach") else donor, "donate")
            allocation = borrow(self.device, found.address, found.span[1], found, None)
            find_reader(found.array, &reader)
            if reader.framework != NULL:
                allocation.framework, allocation.donor = <Framework>reader.framework, found.array
                allocation.memory.keeper_waits = True  # each use is ordered like a use of the donor
            if beside.usage.timeline is not None:
                note_use(allocation.usage, beside.usage.timeline, beside.usage.used, True)
            result = new_array(self.kind, (allocation, 0, found.shape, dtype, found.code))
        allocation.check = beside.check
        return result

    def clear(self):
        """Frees the spare memory, and that of the arrays made so far once they are dropped."""
        old, self.free_lists = self.free_lists, [FreeList() for _ in self.forms]
        for free_list in old:
            (<FreeList>free_list).allocations = None


cdef inline object new_array(type kind, tuple fields):
    """Without the call of `__init__`, which does nothing."""
    return (<PyTypeObject*>kind).tp_new(kind, <PyObject*>fields, NULL)


cdef inline Allocation take_free(list free, Timeline timeline):
    """Removes and returns a free allocation that `timeline` can use without a wait, or None."""
    cdef Py_ssize_t index
    cdef Usage usage
    for index in range(len(free or ()) - 1, -1, -1):
        usage = (<Allocation>free[index]).usage
        if usage.next is None and (usage.timeline is timeline or usage.timeline.is_finished(usage.used)):
            return free.pop(index)
    return None


def reopen(donor, ArrayBase result not None):
    """Undoes `reuse_donated`, so that both arrays share the memory."""
    if isinstance(donor, ArrayBase) and (<ArrayBase>donor).allocation is None:
        store_allocation(<ArrayBase>donor, result.allocation)


def keep_if_captured(ArrayBase array not None, resource):
    """Gives `resource` to the graph that has just recorded work on a new array. Returns False if that work runs now."""
    cdef Usage usage = array.open_allocation().usage
    cdef CaptureResources capture
    recorder = current_recorder()
    if recorder is not None:
        recorder.keep(resource)
        return True
    for capture in list(state_of(array.device).captures.values()) if usage.graphs else ():
        if usage in capture.usages:
            capture.keep(resource)
    return usage.graphs != 0


def wait_for(ArrayBase array not None):
    array.open_allocation().usage.finish(True)
