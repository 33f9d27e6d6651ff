from cpython.object cimport PyObject


cdef extern from "Python.h":
    bint is_int "PyLong_CheckExact"(PyObject* value)


cdef extern from *:
    """
    /* PyLong_AsLongLongAndOverflow, with sizes and addresses read in place on known CPythons. */
    static inline long long ricci_int_value(PyObject* value, int* overflow) {
    #if PY_VERSION_HEX < 0x03100000 && !defined(PYPY_VERSION)
    #if PY_VERSION_HEX >= 0x030C0000
        uintptr_t tag = ((PyLongObject*)value)->long_value.lv_tag;
        Py_ssize_t length = (tag & 2) ? -1 : (Py_ssize_t)(tag >> 3);
        const digit* digits = ((PyLongObject*)value)->long_value.ob_digit;
    #else
        Py_ssize_t length = Py_SIZE(value);
        const digit* digits = ((PyLongObject*)value)->ob_digit;
    #endif
        *overflow = 0;
        if (length == 0) return 0;
        if (length == 1) return digits[0];
        if (length == 2) return (long long)digits[1] << PyLong_SHIFT | digits[0];
    #endif
        return PyLong_AsLongLongAndOverflow(value, overflow);
    }
    """
    long long int_value "ricci_int_value"(PyObject* value, int* overflow)
