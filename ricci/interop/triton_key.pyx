"""Reduces a call's arguments to a key. Calls with equal keys get the same kernel from Triton.

The key need not be Triton's own, only at least as fine, since Triton chooses the kernel for each new key.
Every word has a tag in its low byte, and the tag tells how many words follow, so no two calls can read alike.
"""

import enum
import sys

from cpython.dict cimport PyDict_GetItemWithError
from cpython.exc cimport PyErr_Clear
from cpython.long cimport PyLong_AsUnsignedLongLong
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, fabs
from libc.stdint cimport INT32_MAX, INT32_MIN, int64_t
from libc.string cimport memcpy

from ricci._core.device.device cimport current
from ricci._core.launch.integers cimport int_value, is_int
from ricci._core.memory.dlpack cimport DL_CUDA, DLTensor
from ricci._core.memory.views cimport FORM_EXCHANGE, Reader, Readers, all_readers, known_reader, tensor_address

from ricci._base.wording import describe
from ricci.errors import ArgumentError
from ricci.interop.triton_launch import overrides_data_ptr
from ricci.tracing.scalars import Scalar


cdef extern from "Python.h":
    bint is_float "PyFloat_CheckExact"(PyObject* value)
    double float_value "PyFloat_AS_DOUBLE"(PyObject* value)
    PyObject* Py_None
    PyObject* Py_True
    PyObject* Py_False


cdef enum Tag:
    NONE
    BOOL
    INTEGER
    FLOAT
    TENSOR
    POINTER  # any other object with `data_ptr`
    DESCRIPTOR
    TUPLE
    LIST
    CONSTANT
    CONSTANT_BOOL
    CONSTANT_INTEGER
    CONSTANT_FLOAT
    WRAPPED_CONSTANT
    SINGLETON  # a dtype or an enum member
    FUNCTION
    OPTION
    DEVICE
    TRACED  # a number among the arguments of `ricci.op`
    UNKNOWN


cdef enum:
    LABEL_BITS = 9
    RECENT_LABELS = 1 << LABEL_BITS
    GEOMETRY = 3  # the last token of the fields that a descriptor is not specialized for


cdef struct Label:  # a name or a type, found by its address
    PyObject* thing
    uint64_t token
    bint redirects  # it is a subclass with its own `data_ptr`


cdef Readers* readers = all_readers()
# A small number for each type, name and constant that has been seen.
cdef dict tokens = {"base": 1, "shape": 2, "strides": GEOMETRY}
cdef uint64_t last_token = GEOMETRY
cdef dict singletons = {}  # their tokens by `id`
cdef list kept = []  # the objects behind the tokens, since a `repr` may show an address
cdef dict tags = {}, redirecting = {}  # by type
cdef Label[RECENT_LABELS] labels
cdef list labeled = [None] * RECENT_LABELS  # keeps their addresses from being reused
cdef object descriptor_type = None  # the last one seen


cdef int add_arguments(Key* key, PyObject** values, const unsigned char* treatments, Py_ssize_t count) except -1:
    cdef Py_ssize_t index
    key.length, key.has_gpu_tensor, key.has_odd_values = 0, False, False
    for index in range(count):
        if treatments[index] == CONSTEXPR:
            add_constant(key, values[index])
        else:
            add_value(key, values[index], <Treatment>treatments[index])
    return 0


cdef int add_option(Key* key, object name, object value) except -1:
    add(key, OPTION, label_of(name).token)
    return add_constant(key, <PyObject*>value)


cdef int add_device(Key* key) except -1:
    """Without a GPU's tensor, a launch goes to the current device."""
    return 0 if key.has_gpu_tensor else add(key, DEVICE, current().slot)


cdef inline int add_word(Key* key, uint64_t word) except -1:
    if key.length == MAX_KEY_WORDS:
        refuse("the arguments have too many parts")
    key.words[key.length] = word
    key.length += 1
    return 0


cdef inline int add(Key* key, Tag tag, uint64_t detail) except -1:
    return add_word(key, detail << 8 | tag)


cdef int refuse(str reason) except -1:
    raise ArgumentError(reason)


cdef inline int add_value(Key* key, PyObject* value, Treatment treatment) except -1:
    cdef DLTensor tensor
    if is_int(value):
        return add_integer(key, value, treatment)
    if is_float(value) or value == Py_None or value == Py_True or value == Py_False:
        return add_other(key, <object>value, treatment)
    if type(<object>value) is descriptor_type:
        return add_descriptor(key, <object>value)
    cdef Reader* reader = known_reader(readers, value)
    if reader == NULL or reader.form != FORM_EXCHANGE or label_of(<object><PyObject*>value.ob_type).redirects:
        return add_other(key, <object>value, treatment)
    if reader.exchange.view(value, &tensor) != 0:
        PyErr_Clear()
        return add_other(key, <object>value, treatment)
    cdef uint64_t place = (tensor.device_id & 0x7FFF) << 8 | tensor.device_type & 0xFF
    cdef bint is_aligned = treatment == SPECIALIZED and not tensor_address(&tensor) & 15
    key.has_gpu_tensor |= tensor.device_type == DL_CUDA
    return add(key, TENSOR, <uint64_t>tensor.dtype << 24 | place << 1 | is_aligned)


cdef inline int add_integer(Key* key, PyObject* value, Treatment treatment) except -1:
    cdef int overflow
    cdef int64_t number = int_value(value, &overflow)
    cdef uint64_t width = 0 if INT32_MIN <= number <= INT32_MAX else 1
    if overflow:
        width, number = 2, <int64_t>PyLong_AsUnsignedLongLong(<object>value)
    cdef bint is_one = treatment != TYPE_ONLY and number == 1
    return add(key, INTEGER, width << 2 | is_one << 1 | (treatment == SPECIALIZED and not number & 15))


cdef int add_other(Key* key, object value, Treatment treatment) except -1:
    if value is None:
        return add(key, NONE, 0)
    if value is True or value is False:
        return add(key, BOOL, 0)
    cdef Tag tag = FLOAT if is_float(<PyObject*>value) else tag_of(value)
    if tag == FLOAT:
        key.has_odd_values |= FLT_MAX < fabs(float_value(<PyObject*>value)) < INFINITY
        return add(key, FLOAT, 0)
    if tag == TRACED:  # Triton specializes for an integer's value, but not for a float's
        key.has_odd_values = True
        if value.__class__ is float:
            return add(key, FLOAT, 0)
        value = value.pinned()
        return add_value(key, <PyObject*>value, treatment)
    if tag == WRAPPED_CONSTANT or tag == FUNCTION:
        return add_constant(key, <PyObject*>value)
    if tag == DESCRIPTOR:
        return add_descriptor(key, value)
    add(key, tag, label_of(type(value)).token)
    if tag == INTEGER:
        add_integer(key, <PyObject*>value, treatment)
    elif tag == TUPLE:
        add_word(key, len(value))
        for item in value:
            add_value(key, <PyObject*>item, SPECIALIZED)  # Triton specializes items whatever the parameter says
    elif tag == POINTER:
        key.has_odd_values |= not hasattr(value, "__dlpack__") or label_of(type(value)).redirects
        add_word(key, token((value.dtype, getattr(value, "device", None))))
        add_word(key, treatment == SPECIALIZED and not value.data_ptr() % 16)
    else:
        refuse(f"Ricci does not know how Triton passes {describe(value)}")
    return 0


cdef int add_descriptor(Key* key, object value) except -1:
    global descriptor_type
    descriptor_type = type(value)
    add(key, DESCRIPTOR, label_of(descriptor_type).token)
    base, fields = value.base, <dict?>value.__dict__
    add_value(key, <PyObject*>base, TYPE_ONLY)
    add_word(key, len(fields))
    for name, field in fields.items():
        add(key, NONE, 0) if label_of(name).token <= GEOMETRY else add_option(key, name, field)
    return 0


cdef inline int add_constant(Key* key, PyObject* value) except -1:
    cdef int overflow = 1
    cdef int64_t number = int_value(value, &overflow) if is_int(value) else 0
    if not overflow:
        add(key, CONSTANT_INTEGER, 0)
        return add_word(key, number)
    if value == Py_True or value == Py_False:
        return add(key, CONSTANT_BOOL, value == Py_True)
    return add(key, NONE, 0) if value == Py_None else add_other_constant(key, <object>value)


cdef int add_other_constant(Key* key, object value) except -1:
    cdef uint64_t bits
    cdef double real
    if is_float(<PyObject*>value):
        real = float_value(<PyObject*>value)
        memcpy(&bits, &real, 8)
        add(key, CONSTANT_FLOAT, 0)
        return add_word(key, bits)
    if type(value) is str:
        return add(key, CONSTANT, label_of(value).token)
    cdef bint is_list = type(value) is list
    cdef Tag tag = TUPLE if is_list else tag_of(value)
    if tag == TUPLE:
        add(key, LIST, 0) if is_list else add(key, CONSTANT, label_of(type(value)).token)
        add_word(key, len(value))
        for item in value:
            add_constant(key, <PyObject*>item)
        return 0
    if tag == WRAPPED_CONSTANT:
        inner = value.value
        add(key, WRAPPED_CONSTANT, 0)
        return add_constant(key, <PyObject*>inner)
    if tag == TRACED:
        inner = value.pinned()
        return add_constant(key, <PyObject*>inner)
    if tag == FUNCTION:
        return add(key, FUNCTION, token(value.hash or value.cache_key))
    if tag != SINGLETON:
        return add(key, CONSTANT, shown_token(value))
    address = <size_t><PyObject*>value
    found = singletons.get(address)
    return add(key, CONSTANT, shown_token(value) if found is None else found)


cdef uint64_t shown_token(object value) except? 0:
    """Triton tells constants apart by their `repr`."""
    shown = type(value), repr(value)
    if shown not in tokens:
        kept.append(value)
        if tag_of(value) == SINGLETON:
            singletons[<size_t><PyObject*>value] = token(shown)
    return token(shown)


cdef inline Label* label_of(object thing) except NULL:
    """For a string or a type, whose address saves a search. The next call may replace the result."""
    cdef size_t index = <size_t><PyObject*>thing * 0x9E3779B97F4A7C15ULL >> (64 - LABEL_BITS)
    return &labels[index] if labels[index].thing == <PyObject*>thing else new_label(thing, index)


cdef Label* new_label(object thing, size_t index) except NULL:
    cdef Label made = Label(<PyObject*>thing, token(thing), isinstance(thing, type) and redirects(thing))
    labeled[index], labels[index] = thing, made
    return &labels[index]


cdef bint redirects(object kind) except -1:
    found = redirecting.get(kind)
    return found if found is not None else redirecting.setdefault(kind, overrides_data_ptr(kind))


cdef inline uint64_t token(object thing) except? 0:
    cdef PyObject* found = PyDict_GetItemWithError(tokens, thing)
    return <object>found if found != NULL else new_token(thing)


cdef uint64_t new_token(object thing) except? 0:
    global last_token
    last_token += 1  # not the dict's length, since hashing may let another thread run
    return tokens.setdefault(thing, last_token)


cdef inline Tag tag_of(object value) except *:
    found = tags.get(type(value))
    return <Tag><int>(found if found is not None else tags.setdefault(type(value), classify(value)))


cdef int classify(object value) except -1:
    """In the order of Triton's own tests."""
    language, jit = sys.modules["triton.language"], sys.modules["triton.runtime.jit"]
    if isinstance(value, tuple):
        return TUPLE
    if isinstance(value, language.constexpr):
        return WRAPPED_CONSTANT
    if any([each.__name__.startswith("TensorDescriptor") for each in type(value).__mro__]):
        return DESCRIPTOR
    if isinstance(value, getattr(jit, "JITCallable", jit.JITFunction)):
        return FUNCTION
    if isinstance(value, Scalar):
        return TRACED
    if hasattr(value, "data_ptr"):
        return POINTER
    if isinstance(value, (int, float)):
        return INTEGER if isinstance(value, int) else FLOAT
    torch_dtype = getattr(sys.modules.get("torch"), "dtype", ())
    return SINGLETON if type(value) is language.dtype or isinstance(value, (enum.Enum, torch_dtype)) else UNKNOWN
