"""`ricci.pack`, which runs no Python for a signature that it has seen."""

from cpython.tuple cimport PyTuple_GET_ITEM
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from ricci._core.launch.fast_path cimport accept_number, fits_slot
from ricci._core.launch.packing cimport POINTER, Layout, Struct, new_struct, pack_struct_of
from ricci._core.memory.tensors cimport PlainTensor, read_plain_tensor
from ricci._core.memory.views cimport FORM_EXCHANGE, Readers, all_readers, known_reader

cdef enum:
    MAX_PLANS = 256

cdef dict plans = {}  # the layout and the alignment, for signatures that take one value for each slot
cdef object planner = None
cdef Readers* readers = all_readers()


def pack(signature, *values):
    """Makes a struct in C layout, to pass to a kernel by value.

    In a launch the struct counts as the arrays in it, for checks, device, stream and lifetime.

    Parameters
    ----------
    signature : str
        The fields' types, such as `"f32*[3] tensors, i32 count"`.
    *values
        One for each field. A field with a length takes a list of that length.

    Returns
    -------
    Struct
        `bytes(struct)` gives its contents.

    Raises
    ------
    ArgumentError
        A value does not fit its field.
    """
    cdef tuple plan = plans.get(signature) if type(signature) is str else None
    if plan is not None and len(values) == (<Layout>plan[0]).count:
        packed = pack_plain(<Layout>plan[0], values, plan[1], signature)
        return pack_struct_of(<Layout>plan[0], values, plan[1], signature) if packed is None else packed
    layout, alignment, flat, is_flat = planner(signature, values)
    if is_flat:
        if len(plans) >= MAX_PLANS:
            plans.clear()
        plans[signature] = layout, alignment
    return pack_struct_of(layout, flat, alignment, str(signature))


cdef Struct pack_plain(Layout layout, tuple values, int alignment, str signature):
    """Accepts Python numbers and tensors of one GPU, as a launch's fast path does. Gives None for anything else."""
    cdef Struct packed = new_struct(layout, values, layout.nbytes + -layout.nbytes % alignment)
    cdef PlainTensor tensor
    cdef uint64_t word
    cdef int gpu = -1
    cdef Py_ssize_t index
    packed.alignment, packed.signature = alignment, signature
    for index in range(layout.count):
        slot, value = &layout.slots[index], PyTuple_GET_ITEM(values, index)
        if not accept_number(slot, value, &word):
            reader = known_reader(readers, value) if slot.kind == POINTER else NULL
            if reader == NULL or reader.form != FORM_EXCHANGE or not read_plain_tensor(reader.exchange, value, &tensor):
                return None
            gpu, word = tensor.dlpack.device_id if gpu < 0 else gpu, tensor.address
            if not fits_slot(slot, &tensor, gpu, False):
                return None
            packed.add_field(slot, slot.offset, value)
        memcpy(<char*>packed.data + slot.offset, &word, slot.size)
    return packed


def set_planner(function):
    """`function(signature, values)` gives the layout, the alignment, a value for each slot, and whether those are
    always the values as given."""
    global planner
    planner = function
