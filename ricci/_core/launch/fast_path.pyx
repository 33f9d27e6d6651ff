"""The values that the fast path takes out of line, so that the usual launch does not carry their code."""

from cpython.dict cimport PyDict_Next
from cpython.mem cimport PyMem_Malloc
from cpython.sequence cimport PySequence_Fast_GET_ITEM, PySequence_Fast_GET_SIZE
from libc.string cimport memset

from ricci._base.threads cimport FREE_THREADED, hold_core_lock, snapshot
from ricci._core.device.frameworks cimport Framework
from ricci._core.launch.packing cimport SIZED, Field, Layout, Struct, pack_object, position_of
from ricci._core.launch.tensor_map cimport MAP_BYTES, TensorMap
from ricci._core.memory.dlpack cimport forget_error
from ricci._core.memory.views cimport FORM_ADAPTED, FORM_OTHER, Strided


cdef bint accept_other(PackedCall* call, Slot* slot, PyObject* value, Py_ssize_t index, PyObject* device) noexcept:
    hold_core_lock()
    cdef char* target = <char*>&call.words[index]
    cdef bint is_struct = <void*>value.ob_type == <void*>Struct
    if <void*>value.ob_type == <void*>TensorMap:
        call.pointers[index] = (<TensorMap>value).data
        return slot.size == MAP_BYTES and accept_map(call, slot, value, device)
    cdef bint is_dict = type(<object>value) is dict
    if slot.size > 8 or is_struct or is_dict:
        if call.spill == NULL:
            call.spill, call.kept_count = <char*>PyMem_Malloc((<Layout>slot.layout).nbytes + 8), 0
        call.pointers[index] = target = call.spill + slot.offset
        if call.spill == NULL:
            return False
    if is_struct:
        return accept_struct(call, slot, value, target, device)
    if is_dict:
        if FREE_THREADED and (value := keep(call, value)) == NULL:
            return False
        memset(target, 0, slot.size)
        return make_room(call, slot, slot.size // 8) and accept_fields(call, slot, value, slot.offset, slot, device)
    if not is_strided(value) and is_scalar(call, slot, value):
        return accept_scalar(slot, value, target)
    return (slot.kind == POINTER or slot.kind == WORD) and accept_pointer(call, slot, value, <uint64_t*>target, device)


cdef inline bint accept_scalar(Slot* slot, PyObject* value, char* target) noexcept:
    if pack_scalar(slot, <object>value, target) == 0:
        return True
    forget_error()
    return False


cdef inline bint is_scalar(PackedCall* call, Slot* slot, PyObject* value) noexcept:
    """An instance of some other type may have an array's protocol, although its type has none."""
    if value == Py_None:  # before the search, which would never find it
        return True
    cdef Reader* reader = known_reader(call.readers, value)
    if reader == NULL:
        return False
    if reader.form != FORM_OTHER:
        return reader.form > FORM_OTHER
    return isinstance(<object>value, (int, float, complex)) or (slot.lanes and is_of_numbers(<object>value))


cdef bint is_of_numbers(object value) noexcept:
    if type(value) is not tuple and type(value) is not list:
        return False
    for item in value:
        if not (is_int(<PyObject*>item) or is_float(<PyObject*>item)):
            return False
    return True


cdef int general_rule(Slot* slot, object value, char* target) except -1:
    return pack_object(slot, value, target, NULL)


ctypedef int (*Packer)(Slot* slot, object value, char* target) noexcept
cdef Packer pack_scalar = <Packer>general_rule  # leaves its error set, for the caller to forget


cdef bint accept_pointer(PackedCall* call, Slot* slot, PyObject* value, uint64_t* word, PyObject* device) noexcept:
    cdef PyObject* array = <PyObject*>(<Strided>value).array if is_strided(value) else value
    cdef Reader* reader = known_reader(call.readers, array)
    if reader == NULL or reader.form > FORM_ADAPTED:
        return False
    if reader.form == FORM_ADAPTED and (slot.may_write or slot.written) and (<Framework>reader.framework).is_immutable:
        return False
    if not accept_array(call, slot, array, reader, word, device, array != value):
        return False
    call.arrays[call.count - 1].value = value
    return True


cdef inline bint is_strided(PyObject* value) noexcept:
    return <void*>value.ob_type == <void*>Strided


cdef bint accept_map(PackedCall* call, Slot* slot, PyObject* value, PyObject* device) noexcept:
    cdef Slot any_array = slot[0]
    cdef uint64_t address = 0
    any_array.kind, any_array.dtype, any_array.misalignment, any_array.may_be_strided = POINTER, 0, 0, True
    if slot.kind < SIZED or <PyObject*>(<TensorMap>value).device != device:
        return False
    if (<TensorMap>value).array is None:
        call.has_raw_maps = True
        return True
    if not accept_pointer(call, &any_array, <PyObject*>(<TensorMap>value).array, &address, device):
        return False
    call.arrays[call.count - 1].value, call.arrays[call.count - 1].slot = value, slot
    return address == (<TensorMap>value).array_address


cdef bint accept_struct(PackedCall* call, Slot* slot, PyObject* value, char* target, PyObject* device) noexcept:
    cdef Field field
    cdef uint64_t address = 0
    cdef Py_ssize_t before
    if slot.kind < SIZED or (<Struct>value).data is None or len((<Struct>value).data) != slot.size:
        return False
    if not make_room(call, slot, (<Struct>value).count):
        return False
    memcpy(target, <char*>(<Struct>value).data, slot.size)
    for field in (<Struct>value).fields[:(<Struct>value).count]:
        before = call.count
        if <void*>field.value.ob_type == <void*>TensorMap:
            if not accept_map(call, field.slot, field.value, device):
                return False
        elif accept_pointer(call, field.slot, field.value, &address, device):
            memcpy(target + field.offset, &address, sizeof(address))
        else:
            return False
        if call.count > before:
            call.arrays[before].offset = slot.offset + field.offset
            call.arrays[before].written &= slot.may_write
    return True


cdef bint accept_fields(
    PackedCall* call, Slot* slot, PyObject* fields, Py_ssize_t offset, Slot* parameter, PyObject* device
) noexcept:
    """A dict for the struct at `offset` of the spill. That struct is `parameter`, or lies in it."""
    cdef PyObject* name
    cdef PyObject* value
    cdef Slot* member
    cdef Py_ssize_t cursor = 0, count = 0, position
    if slot.members == NULL or not (<Layout>slot.members).is_plain or (<Layout>slot.members).length:
        return False
    while PyDict_Next(<object>fields, &cursor, &name, &value):
        position = position_of(<Layout>slot.members, name, count) if type(<object>name) is str else -1
        if position < 0:
            return False
        member, count = &(<Layout>slot.members).slots[position], count + 1
        if not accept_member(call, member, value, offset + member.offset, parameter, device):
            return False
    for position in range((<Layout>slot.members).count if count < (<Layout>slot.members).count else 0):
        default = <tuple>(<Layout>slot.members).defaults[position]
        if default and (<Layout>slot.members).names[position] not in <dict>fields:
            member, count = &(<Layout>slot.members).slots[position], count + 1
            if not accept_member(call, member, <PyObject*>default[0], offset + member.offset, parameter, device):
                return False
    return count == (<Layout>slot.members).count


cdef bint accept_items(
    PackedCall* call, Slot* slot, PyObject* items, Py_ssize_t offset, Slot* parameter, PyObject* device
) noexcept:
    cdef Slot* element = (<Layout>slot.members).slots
    cdef Py_ssize_t index, length = (<Layout>slot.members).length
    for index in range(length):
        if PySequence_Fast_GET_SIZE(<object>items) != length or not accept_member(
            call, element, PySequence_Fast_GET_ITEM(<object>items, index), offset + index * element.size, parameter,
            device,
        ):
            return False
    return length > 0


cdef bint accept_member(
    PackedCall* call, Slot* slot, PyObject* value, Py_ssize_t offset, Slot* parameter, PyObject* device
) noexcept:
    cdef uint64_t word = 0
    cdef Py_ssize_t before = call.count
    if accept_number(slot, value, &word):
        memcpy(call.spill + offset, &word, slot.size)
        return True
    value = keep(call, value)
    if value == NULL:
        return False
    if type(<object>value) is dict:
        return accept_fields(call, slot, value, offset, parameter, device)
    if slot.members != NULL and (type(<object>value) is list or type(<object>value) is tuple):
        return accept_items(call, slot, value, offset, parameter, device)
    if is_scalar(call, slot, value):
        return accept_scalar(slot, value, call.spill + offset)
    if <void*>value.ob_type == <void*>TensorMap:
        if slot.size != MAP_BYTES or (<TensorMap>value).array is None or not accept_map(call, slot, value, device):
            return False
        memcpy(call.spill + offset, (<TensorMap>value).data, MAP_BYTES)
    elif slot.kind == POINTER and accept_pointer(call, slot, value, &word, device):
        memcpy(call.spill + offset, &word, sizeof(word))
    else:
        return False
    call.arrays[before].offset = offset
    call.arrays[before].written &= parameter.may_write
    return True


cdef inline PyObject* keep(PackedCall* call, PyObject* value) noexcept:
    """The value's `snapshot`, which lasts as long as the call; NULL if there is no room for it."""
    value = snapshot(value) if call.kept_count < FAST_PARAMETERS else NULL
    if value == NULL:
        forget_error()
    else:
        call.kept[call.kept_count] = value
        call.kept_count += 1
    return value


cdef bint make_room(PackedCall* call, Slot* slot, Py_ssize_t count) noexcept:
    """For `count` more arrays, and for one in each later parameter."""
    cdef Py_ssize_t needed = call.count + count + (<Layout>slot.layout).count
    if needed <= call.capacity:
        return True
    cdef ArrayArgument* larger = <ArrayArgument*>PyMem_Malloc(needed * sizeof(ArrayArgument))
    if larger == NULL:
        return False
    memcpy(larger, call.arrays, call.count * sizeof(ArrayArgument))
    if call.arrays != call.room:
        PyMem_Free(call.arrays)
    call.arrays, call.capacity = larger, needed
    return True
