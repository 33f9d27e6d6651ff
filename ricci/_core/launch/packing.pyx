"""Checks Python values against parameter types, and writes their bytes."""

import sys

cimport cython
from cpython.buffer cimport PyBUF_FULL_RO, PyBuffer_Release, PyBuffer_ToContiguous, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_CheckExact
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_CheckExact
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Realloc
from cpython.number cimport PyIndex_Check, PyNumber_Index
from libc.math cimport isinf
from libc.stdint cimport UINT64_MAX
from libc.string cimport memcpy, memset

from ricci._core.launch.scalars cimport store_float
from ricci._core.launch.tensor_map cimport MAP_BYTES, TensorMap
from ricci._core.launch.texture cimport TextureBase
from ricci._core.memory.allocation cimport constant
from ricci._core.memory.dlpack cimport DL_BOOL, DL_FLOAT, DL_UINT, item_bytes
from ricci._core.memory.operands cimport (
    add_operand,
    add_variables,
    drop_operands,
    operands_device,
    require_device,
    start_operands,
)
from ricci._core.memory.views cimport (
    FORM_BYTES,
    FORM_NUMPY_SCALAR,
    FORM_OTHER,
    FORM_STRIDED,
    Reader,
    Strided,
    View,
    find_reader,
    read_array,
)

from ricci import dtypes
from ricci._core.launch import refusals
from ricci.errors import ArgumentError

KINDS = {
    "integer": INTEGER, "word": WORD, "pointer": POINTER, "float": FLOAT, "sized": SIZED, "bytes": BYTES,
    "vector": VECTOR, "complex": COMPLEX,
}


@cython.final
cdef class Layout:
    """Parameter types as a C array, made once. `labels` start the error messages."""

    def __cinit__(self, params, labels, offsets, Py_ssize_t nbytes):
        cdef Slot* slot
        self.labels = tuple(labels)
        self.nbytes, self.inner, self.params = nbytes, [], tuple(params)
        self.names = tuple([sys.intern(str(each.name or "")) for each in self.params])
        self.positions = {}
        for position, name in enumerate(self.names):
            self.positions[name] = -1 if name in self.positions or not name else position
        self.names = tuple([name if self.positions[name] >= 0 else object() for name in self.names])
        self.defaults = tuple([each._default for each in self.params])
        self.has_defaults = any(self.defaults)
        self.slots = <Slot*>PyMem_Calloc(len(self.labels) + 1, sizeof(Slot))
        if self.slots == NULL:
            raise MemoryError
        for param, label, offset in zip(self.params, self.labels, offsets):
            slot = &self.slots[self.count]
            slot.kind = KINDS[param._kind]
            slot.size = param.size
            slot.offset = offset
            slot.label, slot.layout = <PyObject*>label, <PyObject*>self
            slot.lowest, slot.highest = param._range
            slot.misalignment = param._alignment - 1
            slot.exponent_bits = 8 if param.dtype == "bfloat16" else 5
            slot.dtype = param._code
            slot.written, slot.may_write = param._written, param._may_write
            slot.may_be_strided = param._strided
            if param._record_bytes:
                slot.record_bytes, slot.moves_in_bulk = min(param._record_bytes, 0xFFFFFFFF), param._moves_in_bulk
                slot.dtype, slot.widest_number = dtypes.BY_NAME[param._lane_dtype].code, param._widest_number
            if param._lane is not None:
                slot.lanes, slot.lane_kind = param.size // param._lane.size, KINDS[param._lane._kind]
            if param._pointee is not None:
                self.inner.append(Layout([param._pointee], [f"{label}, an item"], [0], 8))
                slot.pointee = (<Layout>self.inner[-1]).slots
            if param._members is not None:
                self.inner.append(layout_of_members(param, label))
                slot.members = <PyObject*>self.inner[-1]
            self.count += 1

    def __dealloc__(self):
        PyMem_Free(self.slots)


cdef Layout layout_of_members(object param, str label):
    members = param._members
    labels = [f"{label}, an item" if param._length else f"{label}, field {each.param}" for each in members]
    cdef Layout layout = Layout([each.param for each in members], labels, [each.offset for each in members], param.size)
    layout.spans = tuple([(8 * each.offset + each.shift, each.bits or 8 * each.param.size) for each in members])
    layout.length, layout.is_plain = param._length, not any([each.bits for each in members])
    end = 0
    for first, count in sorted(layout.spans):
        layout.is_plain &= first >= end
        end = first + count
    return layout


@cython.final
@cython.freelist(8)
cdef class Struct:
    """A C struct from `ricci.pack`. Its scalars are fixed; its arrays are read again at each launch."""

    def __init__(self, Layout layout not None, tuple values not None, int alignment, str signature):
        if self.data is not None:
            raise ArgumentError("A struct cannot be changed. Make a new one with ricci.pack.")
        fill_struct(self, layout, values, alignment, signature)

    def __dealloc__(self):
        PyMem_Free(self.fields)

    cdef int add_field(self, Slot* slot, Py_ssize_t offset, PyObject* value) except -1:
        cdef void* larger
        if self.count == self.capacity:
            larger = PyMem_Realloc(self.fields, (8 * self.capacity + 8) * sizeof(Field))
            if larger == NULL:
                raise MemoryError
            self.fields, self.capacity = <Field*>larger, 8 * self.capacity + 8
        self.fields[self.count] = Field(slot, offset, value)
        self.count += 1
        return 0

    def _contents(self):
        """The signature, and values that pack to the same again. Lists and buffers may have changed since."""
        cdef Slot* slot
        cdef Py_ssize_t index
        if self.signature is None:
            raise ArgumentError("A template's bound call cannot be copied or pickled. Bind it again.")
        values = [(<PointerTable>each).items if type(each) is PointerTable else each for each in self.values]
        for index in range(self.layout.count):
            slot = &self.layout.slots[index]
            if slot.kind >= SIZED and type(values[index]) not in (Struct, TensorMap):
                values[index] = self.data[slot.offset : slot.offset + slot.size]
        return self.signature, tuple(values)

    def __bytes__(self):
        return self.data

    def __repr__(self):
        return f"<ricci.pack({self.signature!r}), {len(self.data)} bytes>"


cdef Struct new_struct(Layout layout, tuple values, Py_ssize_t nbytes):
    """Zeros, for a caller that has checked `values` and writes the bytes and the fields itself."""
    cdef Struct packed = Struct.__new__(Struct)
    packed.layout, packed.values, packed.alignment, packed.data = layout, values, 8, zeros(nbytes)
    return packed


cdef inline bytes zeros(Py_ssize_t nbytes):
    cdef bytes data = PyBytes_FromStringAndSize(NULL, nbytes)
    memset(PyBytes_AS_STRING(data), 0, nbytes)
    return data


cdef Struct pack_struct_of(Layout layout, tuple values, int alignment, str signature):
    cdef Struct packed = Struct.__new__(Struct)
    fill_struct(packed, layout, values, alignment, signature)
    return packed


cdef int fill_struct(Struct self, Layout layout, tuple values, int alignment, str signature) except -1:
    cdef Operands operands
    cdef Slot* slot
    cdef Field field
    cdef Py_ssize_t index
    values = frozen_values(layout, values, None)
    for value in values:
        if type(value) is Struct:
            alignment = max(alignment, (<Struct>value).alignment)
    cdef bytes data = zeros(layout.nbytes + -layout.nbytes % alignment)
    self.signature, self.layout, self.values, self.alignment, self.count = signature, layout, values, alignment, 0
    start_operands(&operands, None)
    try:
        for index in range(layout.count):
            slot, value = &layout.slots[index], values[index]
            pack_value(slot, value, PyBytes_AS_STRING(data) + slot.offset, &operands)
            if type(value) is Struct:
                if slot.offset % (<Struct>value).alignment:
                    raise refusals.misplaced_struct(<str>slot.label, slot.offset, (<Struct>value).alignment)
                for field in (<Struct>value).fields[:(<Struct>value).count]:
                    self.add_field(field.slot, slot.offset + field.offset, field.value)
            elif holds_memory(slot, value):
                self.add_field(slot, slot.offset, <PyObject*>value)
    finally:
        drop_operands(&operands)
    self.data = data
    return 0


@cython.final
cdef class PointerTable:
    """A list of arrays, and their addresses in device memory, for a pointer to pointers."""


cdef PointerTable table_of(Slot* slot, object value, object stream):
    cdef Operands operands
    cdef Py_ssize_t index
    if type(value) is PointerTable:
        return value
    cdef PointerTable table = PointerTable.__new__(PointerTable)
    table.items = tuple(value)
    table.addresses = zeros(8 * len(table.items))
    start_operands(&operands, stream)
    try:
        for index in range(len(table.items)):
            pack_value(slot.pointee, table.items[index], PyBytes_AS_STRING(table.addresses) + 8 * index, &operands)
        table.array = ArrayBase(
            constant(operands_device(&operands), table.addresses), 0, (len(table.items),), dtypes.to_numpy("uint64"))
    finally:
        drop_operands(&operands)
    return table


cdef tuple frozen_values(Layout layout, tuple values, object stream):
    """For a caller that packs the values more than once, and so needs one table for each list.

    Dicts become structs, because they may change meanwhile.
    """
    cdef Py_ssize_t index
    if not layout.inner:
        return values
    cdef list converted = list(values)
    for index in range(layout.count):
        if layout.slots[index].pointee != NULL and isinstance(values[index], (list, tuple)):
            converted[index] = table_of(&layout.slots[index], values[index], stream)
        elif has_members_for(&layout.slots[index], values[index]):
            converted[index] = struct_of(&layout.slots[index], values[index], stream)
    return tuple(converted)


cdef inline bint has_members_for(Slot* slot, object value) noexcept:
    return slot.members != NULL and isinstance(value, (list, tuple) if (<Layout>slot.members).length else dict)


cdef Struct struct_of(Slot* slot, object value, object stream):
    """The struct for a dict. Its arrays are only noted, and are checked when the struct is packed."""
    cdef list kept = []
    cdef Struct packed = new_struct(<Layout>slot.members, (kept,), slot.size)
    fill_member(packed, slot, value, 0, kept, stream)
    return packed


cdef int fill_member(Struct whole, Slot* slot, object value, Py_ssize_t offset, list kept, object stream) except -1:
    cdef char* target = PyBytes_AS_STRING(whole.data) + offset
    cdef Field field
    if has_members_for(slot, value):
        if (<Layout>slot.members).length:
            return fill_items(whole, slot, tuple(value), offset, kept, stream)
        return fill_fields(whole, slot, dict(value), offset, kept, stream)
    if slot.pointee != NULL and isinstance(value, (list, tuple)):
        value = table_of(slot, value, stream)
    if type(value) is Struct and slot.kind >= SIZED:
        pack_bytes(slot, (<Struct>value).data, value, target)
        for field in (<Struct>value).fields[:(<Struct>value).count]:
            whole.add_field(field.slot, offset + field.offset, field.value)
    elif holds_memory(slot, value):
        whole.add_field(slot, offset, <PyObject*>value)
    else:
        return pack_value(slot, value, target, NULL)
    kept.append(value)
    return 0


cdef int fill_items(Struct whole, Slot* slot, tuple items, Py_ssize_t offset, list kept, object stream) except -1:
    cdef Slot* element = (<Layout>slot.members).slots
    cdef Py_ssize_t index
    if len(items) != (<Layout>slot.members).length:
        raise refusals.wrong_length(<str>slot.label, (<Layout>slot.members).length, len(items))
    for index in range(len(items)):
        fill_member(whole, element, items[index], offset + index * element.size, kept, stream)
    return 0


cdef int fill_fields(Struct whole, Slot* slot, dict fields, Py_ssize_t offset, list kept, object stream) except -1:
    """Each field is given, has an initializer, or shares its bits with one that is, as in a union."""
    cdef Layout layout = <Layout>slot.members
    cdef Py_ssize_t position
    cdef Slot* member
    cdef bint is_complete = layout.is_plain and len(fields) == layout.count
    filled = 0  # a bit for each bit of the struct
    for name, value in fields.items():
        position = position_of(layout, <PyObject*>name, layout.count)
        if position < 0:
            raise refusals.unknown_field(<str>slot.label, layout.params, name)
        member, span = &layout.slots[position], layout.spans[position]
        if not is_complete:
            if filled & mask_of(span):
                raise refusals.overlapping_field(<str>slot.label, name)
            filled |= mask_of(span)
        if span[0] % 8 or span[1] != 8 * member.size:
            fill_bits(member, value, span[0] % 8, span[1], PyBytes_AS_STRING(whole.data) + offset + member.offset)
        else:
            fill_member(whole, member, value, offset + member.offset, kept, stream)
    if not is_complete:
        missing = []
        for position in range(layout.count):
            member, default = &layout.slots[position], layout.defaults[position]
            if filled & mask_of(layout.spans[position]):
                continue
            if default:
                fill_member(whole, member, default[0], offset + member.offset, kept, stream)
            else:
                missing.append(layout.params[position])
        if missing:
            raise refusals.missing_fields(<str>slot.label, missing)
    return 0


cdef object mask_of(tuple span):
    return ((1 << span[1]) - 1) << span[0]


cdef int fill_bits(Slot* slot, object value, int shift, int count, char* target) except -1:
    cdef uint64_t bits = 0
    cdef int index
    if type(value) is TensorMap:
        raise refusals.misplaced_map(<str>slot.label)
    pack_value(slot, value, <char*>&bits, NULL)
    for index in range(count):
        target[(shift + index) // 8] |= (bits >> index & 1) << (shift + index) % 8
    return 0


cdef bint holds_memory(Slot* slot, object value) except -1:
    """Whether a struct must note the value as a `Field`, to read it again at each launch."""
    return isinstance(value, (TensorMap, PointerTable, TextureBase)) or (slot.kind == POINTER and is_array(value))


cdef bint is_array(object value) except -1:
    cdef Reader reader
    find_reader(value, &reader)
    return reader.form < FORM_OTHER


cdef int pack_arguments(
    Layout layout, PyObject** values, char* buffer, void** pointers, Operands* operands
) except -1:
    cdef Py_ssize_t index
    cdef Slot* slot
    for index in range(layout.count):
        slot = &layout.slots[index]
        pointers[index] = buffer + slot.offset
        pack_value(slot, <object>values[index], buffer + slot.offset, operands)
    return 0


cdef inline int pack_value(Slot* slot, object value, char* target, Operands* operands) except -1:
    if PyLong_CheckExact(value) and slot.kind <= POINTER:
        return pack_integer(slot, value, target)
    if PyFloat_CheckExact(value) and slot.kind == FLOAT:
        return pack_double(slot, PyFloat_AS_DOUBLE(value), value, target)
    return pack_object(slot, value, target, operands)


cdef int pack_object(Slot* slot, object value, char* target, Operands* operands) except -1:
    cdef Reader reader
    cdef bint takes_arrays = slot.kind == POINTER or slot.kind == WORD or (slot.kind == SIZED and slot.size == 8)
    if value is None and takes_arrays:
        store_bits(0, 8, target)
        return 0
    if operands == NULL and needs_operands(slot, value, takes_arrays):  # where only a number or bytes can stand
        raise refusals.wrong_type(<str>slot.label, kind_name(slot), slot.size, value, is_array(value))
    if type(value) is Struct and slot.kind >= SIZED:
        return pack_struct(slot, <Struct>value, target, operands)
    if type(value) is TensorMap:
        return pack_tensor_map(slot, <TensorMap>value, target, operands)
    if isinstance(value, TextureBase) and slot.size == 8 and slot.kind in (INTEGER, WORD, SIZED):
        return pack_texture(slot, <TextureBase>value, target, operands)
    if slot.pointee != NULL and (type(value) is PointerTable or isinstance(value, (list, tuple))):
        return pack_table(slot, table_of(slot, value, <object>operands.stream), target, operands)
    if has_members_for(slot, value):
        return pack_struct(slot, struct_of(slot, value, <object>operands.stream), target, operands)
    find_reader(value, &reader)
    if reader.form < FORM_OTHER:
        if takes_arrays:
            return pack_array(slot, value, &reader, target, operands)
    elif slot.kind >= VECTOR and reader.form != FORM_BYTES:
        return pack_lanes(slot, value, reader.form == FORM_NUMPY_SCALAR, target)
    elif slot.kind >= SIZED:
        if reader.form == FORM_NUMPY_SCALAR and not value.dtype.hasobject:
            return pack_bytes(slot, value.tobytes(), value, target)
        if reader.form == FORM_BYTES:
            return pack_bytes(slot, value, value, target)
    elif reader.form == FORM_BYTES:
        if is_declared_type(slot, reader.scalar_dtype):
            number = value.value
            return pack_value(slot, 0 if number is None else +number, target, operands)
    elif slot.kind == FLOAT:
        if reader.scalar_dtype or isinstance(value, (int, float)) or (
            reader.form == FORM_NUMPY_SCALAR and is_real(value)
        ):
            return pack_real(slot, value, target)
    elif isinstance(value, bool) or reader.scalar_dtype & 0xFF == DL_BOOL:
        if slot.kind != POINTER:
            return pack_integer(slot, 1 if value else 0, target)
    elif PyIndex_Check(value):
        return pack_integer(slot, PyNumber_Index(value), target)
    if slot.members != NULL:
        members = <Layout>slot.members
        raise refusals.wrong_members(<str>slot.label, members.params, members.length, value)
    raise refusals.wrong_type(<str>slot.label, kind_name(slot), slot.size, value, reader.form < FORM_OTHER)


cdef inline bint needs_operands(Slot* slot, object value, bint takes_arrays) except -1:
    """Whether packing it would note some memory."""
    if isinstance(value, (list, tuple, dict)):
        return slot.pointee != NULL or has_members_for(slot, value)
    return isinstance(value, (Struct, TensorMap, PointerTable, TextureBase)) or (takes_arrays and is_array(value))


cdef inline bint is_declared_type(Slot* slot, uint32_t dtype) noexcept:
    """For a ctypes scalar. One of another type shows that the caller has another kernel in mind."""
    if slot.kind == POINTER:
        return dtype & 0xFF == DL_UINT and item_bytes(dtype) == 8
    if slot.dtype:
        return dtype == slot.dtype
    return dtype & 0xFF != DL_FLOAT and item_bytes(dtype) == slot.size


cdef str kind_name(Slot* slot):
    return list(KINDS)[slot.kind]


cdef inline void store_bits(uint64_t bits, int size, char* target) noexcept:
    if size == 8:
        memcpy(target, &bits, 8)
    elif size == 4:
        memcpy(target, &bits, 4)
    else:
        memcpy(target, &bits, size)


cdef inline int pack_integer(Slot* slot, object value, char* target) except -1:
    cdef int overflow = 0
    cdef int64_t small = PyLong_AsLongLongAndOverflow(value, &overflow)
    cdef uint64_t bits = small
    if overflow > 0 and slot.highest == UINT64_MAX and value.bit_length() == 64:
        bits = value
    elif overflow or not is_in_range(slot, small):
        raise refusals.out_of_range(<str>slot.label, value, slot.lowest, slot.highest)
    if bits & slot.misalignment and slot.kind == INTEGER:
        raise refusals.not_divisible(<str>slot.label, value, slot.misalignment + 1)
    if bits & slot.misalignment and slot.kind == POINTER:
        raise refusals.misaligned(<str>slot.label, bits, slot.misalignment + 1)
    store_bits(bits, slot.size, target)
    return 0


cdef inline int pack_double(Slot* slot, double number, object value, char* target) except -1:
    if not store_float(number, slot.size, slot.exponent_bits, target):
        raise refusals.overflows(<str>slot.label, value)
    return 0


cdef bint is_real(object scalar) except -1:
    # The scalars of ml_dtypes have no kind of their own.
    return scalar.dtype.kind in "biuf" or scalar.dtype.name.startswith(("bfloat", "float"))


cdef bint is_raw(object scalar) except -1:
    """Whether it is a record, or an unsigned integer that holds the bits of some lanes."""
    return scalar.dtype.kind == "u" or (scalar.dtype.kind == "V" and not is_real(scalar))


cdef double wide_integer(Slot* slot, object value) except? -1:
    """An integer of over 53 bits as a double, in such a way that narrowing it rounds only once."""
    excess = value.bit_length() - 53
    magnitude = abs(value)
    if slot.size < 8 and magnitude & ((1 << excess) - 1):
        magnitude = (magnitude >> excess | 1) << excess
    try:
        return float(magnitude if value > 0 else -magnitude)
    except OverflowError:
        raise refusals.overflows(<str>slot.label, value) from None


cdef int pack_real(Slot* slot, object value, char* target) except -1:
    cdef double number
    if PyIndex_Check(value):
        value = PyNumber_Index(value)
        if value.bit_length() > 53:
            return pack_double(slot, wide_integer(slot, value), value, target)
    number = float(value)
    if isinf(number) and value != number:  # a long double
        raise refusals.overflows(<str>slot.label, value)
    return pack_double(slot, number, value, target)


cdef int pack_lanes(Slot* slot, object value, bint is_numpy_scalar, char* target) except -1:
    """A vector or a complex number. A pair of floats also takes a complex number, because cuComplex is float2."""
    cdef Slot lane = slot[0]
    cdef Py_ssize_t index
    lane.kind, lane.size = <Kind>slot.lane_kind, slot.size // slot.lanes
    is_complex = isinstance(value, complex) or (is_numpy_scalar and value.dtype.kind == "c")
    if isinstance(value, (tuple, list)):
        items = tuple(value)
    elif is_complex and slot.lanes == 2 and lane.kind == FLOAT:
        items = (value.real, value.imag)
    elif slot.kind == COMPLEX and (isinstance(value, (int, float)) or (is_numpy_scalar and is_real(value))):
        items = (value, 0)
    elif is_numpy_scalar and not value.dtype.hasobject and is_raw(value):
        return pack_bytes(slot, value.tobytes(), value, target)
    else:
        raise refusals.wrong_lanes(<str>slot.label, slot.kind == COMPLEX, slot.lanes, value)
    if len(items) != slot.lanes:
        raise refusals.wrong_lanes(<str>slot.label, slot.kind == COMPLEX, slot.lanes, value)
    for index in range(slot.lanes):
        pack_value(&lane, items[index], target + index * lane.size, NULL)
    return 0


cdef int pack_bytes(Slot* slot, object source, object value, char* target) except -1:
    cdef Py_buffer buffer
    PyObject_GetBuffer(source, &buffer, PyBUF_FULL_RO)
    try:
        if buffer.len != slot.size:
            raise refusals.wrong_size(<str>slot.label, slot.size, value, buffer.len)
        if isinstance(source, memoryview):
            PyBuffer_ToContiguous(target, &buffer, buffer.len, b"C")
        else:
            memcpy(target, buffer.buf, buffer.len)
    finally:
        PyBuffer_Release(&buffer)
    return 0


cdef int pack_struct(Slot* slot, Struct value, char* target, Operands* operands) except -1:
    cdef Field field
    if len(value.data) != slot.size:
        raise refusals.wrong_size(<str>slot.label, slot.size, value, len(value.data))
    cdef Py_ssize_t index, first
    memcpy(target, PyBytes_AS_STRING(value.data), slot.size)
    for field in value.fields[:value.count]:
        first = operands.count
        pack_object(field.slot, <object>field.value, target + field.offset, operands)
        if field.slot.pointee == NULL:  # the code shows nothing about pointers that it loads from memory
            for index in range(first, operands.count):
                operands.items[index].written &= slot.may_write
    return 0


cdef int pack_table(Slot* slot, PointerTable table, char* target, Operands* operands) except -1:
    cdef uint64_t address
    cdef Py_ssize_t index, first = operands.count
    for index in range(len(table.items)):
        pack_value(slot.pointee, table.items[index], <char*>&address, operands)
        if address != (<uint64_t*><char*>table.addresses)[index]:
            raise refusals.stale_table(<str>slot.label, index)
    for index in range(first, operands.count):
        operands.items[index].slot = NULL
    cdef Slot pointer = slot[0]
    pointer.pointee, pointer.dtype = NULL, 0
    first = operands.count
    pack_object(&pointer, table.array, target, operands)
    for index in range(first, operands.count):
        operands.items[index].ran_python = True
    return 0


cdef int pack_texture(Slot* slot, TextureBase value, char* target, Operands* operands) except -1:
    store_bits(value.live_handles().texture, 8, target)
    require_device(operands, <PyObject*>value.handles.device, <str>slot.label)
    return add_variables(operands, value.usage, value, False)


cdef int pack_tensor_map(Slot* slot, TensorMap value, char* target, Operands* operands) except -1:
    cdef Reader reader
    cdef View view
    if slot.kind < SIZED or slot.size != MAP_BYTES:
        raise refusals.misplaced_map(<str>slot.label)
    memcpy(target, value.data, MAP_BYTES)
    if not value.device.driver.runs_machine_code:  # the reference device encodes maps in its own way
        require_device(operands, <PyObject*>value.device, <str>slot.label)
    if value.array is None:
        return 0
    find_reader(value.array, &reader)
    keeper = read_array(value.array, &reader, &view, <object>operands.stream, <str>slot.label)
    if view.address != value.array_address or view.empty:
        raise refusals.stale_map(<str>slot.label)
    return add_operand(operands, &view, value.array, keeper, NULL, <str>slot.label, slot.may_write)


cdef inline int pack_array(Slot* slot, object array, Reader* reader, char* target, Operands* operands) except -1:
    cdef View view
    cdef bint may_be_strided = reader.form == FORM_STRIDED
    if may_be_strided:
        array = (<Strided>array).array
        find_reader(array, reader)
    keeper = read_array(array, reader, &view, <object>operands.stream, <str>slot.label)
    if not takes_dtype(slot, view.dtype, view.itemsize):
        if slot.record_bytes and not is_plain_number(view.dtype):
            raise refusals.wrong_record(<str>slot.label, slot.record_bytes, view.itemsize, view.dtype, array)
        raise refusals.wrong_dtype(<str>slot.label, slot.dtype, view.dtype, array)
    if not (view.contiguous or may_be_strided or slot.may_be_strided):
        shape = [view.shape[axis] for axis in range(view.ndim)]
        strides = [view.strides[axis] for axis in range(view.ndim)]
        raise refusals.not_contiguous(<str>slot.label, array, shape, strides)
    if view.address & slot.misalignment and not view.empty:
        raise refusals.misaligned(<str>slot.label, view.address, slot.misalignment + 1)
    if view.readonly and slot.written and not view.empty:
        raise refusals.read_only(<str>slot.label, array)
    store_bits(view.address, 8, target)
    return add_operand(operands, &view, array, keeper, target, <str>slot.label, slot.may_write)
