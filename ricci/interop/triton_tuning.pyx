"""Finds a call in a tuner's cache, and adds the configuration to its keywords."""

import sys

from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next
from cpython.object cimport PyObject

from ricci.interop.triton_stage cimport append_keyword, find_keyword, find_name
from ricci.interop.triton_variant cimport MAX_ARGUMENTS


cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object sequence)


cdef object ABSENT = object()
cdef tuple CONFIG_OPTIONS = tuple(map(sys.intern, ("num_warps", "num_ctas", "num_stages", "maxnreg", "ir_override")))
cdef dict dtype_names = {}


cdef tuple tuning_key(object tuner, Call* call):
    """Triton's own, so that its cache alone says which configuration is best."""
    given = tuner.arg_names
    cdef list names = given if type(given) is list else list(given), key = []
    previous = shown = ABSENT
    cdef Py_ssize_t index, position
    for name in tuner.keys:
        position = find_name(<PyObject*>name, PySequence_Fast_ITEMS(names), 0, len(names))
        index = position if position < call.positional else find_keyword(call, <PyObject*>name)
        if index >= 0:
            key.append(<object>call.values[index])
    for index in range(call.count):
        value = <object>call.values[index]
        if type(value) is int or type(value) is float or type(value) is bool or value is None:
            continue
        dtype = getattr(value, "dtype", ABSENT)
        if dtype is not ABSENT and (index < call.positional or <object>call.names[index] in names):
            if dtype is not previous:
                previous, shown = dtype, dtype_name(dtype)
            key.append(shown)
    return tuple(key)


cdef inline object dtype_name(object dtype):
    cdef PyObject* found = PyDict_GetItemWithError(dtype_names, dtype)
    if found != NULL:
        return <object>found
    return dtype_names.setdefault(dtype, str(dtype)) if type(dtype).__module__ == "torch" else str(dtype)


cdef bint append_settings(Call* call, dict settings, dict fields) except -1:
    """Adds a configuration's keywords, and the options among its `fields`. Returns False if the caller gave one too."""
    cdef Py_ssize_t index, position = 0, given = call.count
    cdef PyObject* name
    cdef PyObject* value
    if given + len(settings) + len(CONFIG_OPTIONS) > MAX_ARGUMENTS:
        return False
    while PyDict_Next(settings, &position, &name, &value):
        if find_name(name, call.names, call.positional, given) >= 0:
            return False
        append_keyword(call, name, value)
    for option in CONFIG_OPTIONS:
        value = PyDict_GetItemWithError(fields, option)
        if value != NULL and <object>value is not None:
            index = find_keyword(call, <PyObject*>option)
            if index < 0:
                append_keyword(call, <PyObject*>option, value)
            elif index < given:
                return False
            else:
                call.values[index] = value
    return True
