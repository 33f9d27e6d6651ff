"""Puts a call's keyword arguments and the kernel's defaults in their places, out of line of the usual launch."""

from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_New, PyTuple_SET_ITEM

from ricci._core.launch.packing cimport position_of

from ricci._core.launch import refusals


cdef tuple bind(Layout layout, str kernel, PyObject** args, Py_ssize_t count, tuple keywords):
    """A value for each parameter. In `args`, those of the keywords follow the `count` that go by position."""
    cdef Py_ssize_t index, position, given = count + len(keywords)
    cdef tuple values = PyTuple_New(max(layout.count, count))
    for index in range(given):
        position = index
        if index >= count:
            position = position_of(layout, PyTuple_GET_ITEM(keywords, index - count), index)
            if position < 0 or PyTuple_GET_ITEM(values, position) != NULL:
                raise refusals.wrong_keyword(kernel, layout.params, keywords[index - count], position >= 0)
        place(values, position, <object>args[index])
    for position in range(count, layout.count if given < layout.count else 0):
        if PyTuple_GET_ITEM(values, position) == NULL:
            if not <tuple>layout.defaults[position]:
                raise refusals.missing_argument(kernel, layout.params, position)
            place(values, position, (<tuple>layout.defaults[position])[0])
    return values


cdef inline void place(tuple values, Py_ssize_t position, object value) noexcept:
    Py_INCREF(value)
    PyTuple_SET_ITEM(values, position, value)
