"""Whether a result that lives in a donated tensor still has its memory. Holding a storage does not stop a resize."""

from cpython.object cimport PyObject
from libc.string cimport memcpy

from ricci._base.threads cimport hold_core_lock
from ricci._core.memory.tensors cimport PlainTensor, read_plain_tensor
from ricci._core.memory.views cimport (
    FORM_EXCHANGE,
    FORM_OLD_TORCH,
    Reader,
    View,
    all_readers,
    find_reader,
    known_reader,
    read_array,
)

from ricci.errors import ArgumentError, ExportError

cdef enum:
    STORAGE_BYTES = 64  # a StorageImpl has at least this many


cdef bint is_plainly_in_place(Allocation allocation) noexcept:
    """For the fast path. False leaves it to `require_in_place`."""
    hold_core_lock()
    cdef PlainTensor tensor
    cdef Reader* reader = known_reader(all_readers(), <PyObject*>allocation.donor)
    if reader == NULL or reader.form == FORM_OLD_TORCH:
        return False
    if reader.form != FORM_EXCHANGE:
        return True
    if not read_plain_tensor(reader.exchange, <PyObject*>allocation.donor, &tensor):
        return False
    return tensor.address == allocation.memory.address


cdef int require_in_place(Allocation allocation, str label) except -1:
    cdef Reader reader
    cdef View view
    find_reader(allocation.donor, &reader)
    if reader.form not in (FORM_EXCHANGE, FORM_OLD_TORCH):  # other arrays cannot be resized
        return 0
    try:
        read_array(allocation.donor, &reader, &view, None, label)
        if view.address == allocation.memory.address:
            return 0
    except ArgumentError:  # its storage is too short now
        pass
    raise ArgumentError(
        f"{label}: this Array was in the memory of a donated tensor, whose storage has been freed or resized since. "
        "Use the tensor, or copy the Array with ricci.array before resizing it."
    )


cdef int forbid_resizing(Allocation allocation) except -1:
    """For an export, whose consumer checks nothing. PyTorch's `numpy()` does the same, but only for CPU tensors."""
    require_in_place(allocation, "export")
    donor = allocation.donor
    storage = donor.untyped_storage() if hasattr(donor, "untyped_storage") else None
    if not hasattr(storage, "_cdata") or not storage.resizable():
        return 0
    # The flag has no setter, so it is found as the byte that `numpy()` clears.
    cdef char[STORAGE_BYTES] before
    probe = donor.new_empty(1, device="cpu").byte()
    cdef char* fields = <char*><size_t>probe.untyped_storage()._cdata
    memcpy(before, fields, STORAGE_BYTES)
    probe.numpy()
    changed = [at for at in range(STORAGE_BYTES) if before[at] == 1 and fields[at] == 0]
    if len(changed) == 1:
        (<char*><size_t>storage._cdata)[<size_t>changed[0]] = 0
    if storage.resizable():
        raise ExportError("This Array is in the memory of a donated tensor. Export that tensor, or a copy.")
    return 0
