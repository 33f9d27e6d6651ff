"""Memory for calls that need the same arrays again and again.

The driver's pool takes microseconds for each array, and gives its memory back to the system at every wait.
"""

cimport cython

from ricci._core.memory.allocation cimport Allocation, ArrayBase, Spares, borrow
from ricci._core.device.device cimport Device
from ricci._core.device.disposal cimport may_be_capturing
from ricci._core.device.queue cimport Queue, same_queue
from ricci._core.device.stream cimport current_queue

from ricci._core.memory.allocation import allocate
from ricci._core.memory.transfer import find_array


@cython.final
@cython.no_gc
cdef class Shelf:
    """Makes arrays of fixed forms, from the memory of earlier ones that nobody can reach any more.

    A form is a shape, a dtype, its code and the bytes.
    """

    cdef Device device
    cdef object kind
    cdef list forms, spares

    def __cinit__(self, Device device not None, type kind not None, list forms not None):
        self.device, self.kind, self.forms = device, kind, forms
        self.spares = [Spares() for _ in forms]

    def __dealloc__(self):
        for spares in self.spares or ():
            (<Spares>spares).allocations = None

    def take(self, check):
        """One array of each form, ready on the current stream. `check` is called when `numpy()` has read one."""
        cdef Queue queue = current_queue(None, self.device)
        cdef Allocation allocation
        cdef Spares spares
        cdef list arrays = []
        # A captured graph needs memory of its own, for as long as it lasts.
        cdef bint is_recorded = queue.handle != NULL and queue.capturing()
        for index in range(len(self.forms)):
            shape, dtype, code, nbytes = <tuple>self.forms[index]
            spares = self.spares[index]
            allocation = None if is_recorded else spare_on(spares.allocations, queue)
            if allocation is None:
                allocation = allocate(self.device, nbytes)
            allocation.spares, allocation.check = None if is_recorded else spares, check
            arrays.append(self.kind(allocation, 0, shape, dtype, code))
        return arrays

    def inherit(self, donor, dtype, ArrayBase companion not None):
        """A new array in the memory of `donor`, which is closed if it is Ricci's. Work on both has just been queued."""
        cdef Allocation allocation, beside = companion.open_allocation()
        if isinstance(donor, ArrayBase):
            array = <ArrayBase>donor
            allocation = array.open_allocation()
            heir = self.kind(allocation, array.address - allocation.block.address, array.shape, array.dtype, array.code)
            array.allocation = None
        else:
            # A torch tensor can be given other memory, and then frees this.
            found = find_array(donor.detach() if hasattr(donor, "detach") else donor, "donate")
            allocation = borrow(self.device, found.address, found.span[1], found)
            allocation.last = allocation.block.queue = beside.last
            heir = self.kind(allocation, 0, found.shape, dtype, found.code)
        allocation.check = beside.check
        return heir

    def clear(self):
        """Frees the spare memory, and that of the arrays made so far once they are dropped."""
        old, self.spares = self.spares, [Spares() for _ in self.forms]
        for spares in old:
            (<Spares>spares).allocations = None


cdef inline Allocation spare_on(list spares, Queue queue):
    cdef Py_ssize_t index
    for index in range(len(spares or ()) - 1, -1, -1):
        if same_queue((<Allocation>spares[index]).last, queue):
            return spares.pop(index)
    return None


def is_captured(ArrayBase array not None):
    """Whether the work that has just been queued on it is only being recorded."""
    cdef Queue last = array.open_allocation().last
    return last.handle != NULL and last.capturing()


def wait_for(ArrayBase array not None):
    array.open_allocation().last.drain()


def wait_unless_capturing(Device device not None):
    if not may_be_capturing(device):
        device.wait()
