"""Memory for calls that need the same arrays again and again.

The driver's pool takes microseconds for each array, and gives its memory back to the system at every wait.
"""

cimport cython

from ricci._allocation cimport Allocation, ArrayBase, Spares, borrow
from ricci._device cimport Device
from ricci._queue cimport Queue, same_queue
from ricci._stream cimport current_queue

from ricci._allocation import allocate
from ricci._transfer import find_array


@cython.final
@cython.no_gc
cdef class Shelf:
    """Makes arrays of fixed forms, from the memory of earlier ones that nobody can reach any more.

    A form is a shape, a dtype, its code and the bytes. `check` is called whenever `numpy()` has read one of the arrays.
    """

    cdef Device device
    cdef object kind, check
    cdef list forms, spares
    cdef readonly bint was_captured  # some stream was being captured when arrays were taken

    def __cinit__(self, Device device not None, type kind not None, list forms not None, check):
        self.device, self.kind, self.forms, self.check = device, kind, forms, check
        self.spares = [Spares() for _ in forms]

    def __dealloc__(self):
        for spares in self.spares or ():
            (<Spares>spares).allocations = None

    def take(self):
        """One array of each form, ready on the current stream."""
        cdef Queue queue = current_queue(None, self.device)
        cdef Allocation allocation
        cdef Spares spares
        cdef list arrays = []
        # A captured graph needs memory of its own, for as long as it lasts.
        cdef bint is_captured = queue.handle != NULL and queue.capturing()
        self.was_captured |= is_captured
        for index in range(len(self.forms)):
            shape, dtype, code, nbytes = <tuple>self.forms[index]
            spares = self.spares[index]
            allocation = None if is_captured else spare_on(spares.allocations, queue)
            if allocation is None:
                allocation = allocate(self.device, nbytes)
            allocation.spares, allocation.check = None if is_captured else spares, self.check
            arrays.append(self.kind(allocation, 0, shape, dtype, code))
        return arrays

    def inherit(self, donor, dtype):
        """A new array in the memory of `donor`, which is closed if it is Ricci's."""
        cdef Allocation allocation
        if isinstance(donor, ArrayBase):
            array = <ArrayBase>donor
            allocation = array.open_allocation()
            heir = self.kind(allocation, array.address - allocation.block.address, array.shape, array.dtype, array.code)
            array.allocation = None
        else:
            found = find_array(donor, "donate")
            allocation = borrow(self.device, found.address, found.span[1], donor)
            allocation.last = allocation.block.queue = current_queue(None, self.device)
            heir = self.kind(allocation, 0, found.shape, dtype, found.code)
        allocation.check = self.check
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


def wait_for_stream(Device device not None):
    """Waits for the current stream, unless it is being captured."""
    cdef Queue queue = current_queue(None, device)
    if not queue.capturing():
        queue.drain()
