from cpython.object cimport PyObject


cdef extern from *:
    """
    /* Cython gives instances no vectorcall, which would spare each launch a tuple. */
    static void ricci_enable_vectorcall(PyObject* instance, void* field) {
        PyTypeObject* type = Py_TYPE(instance);
        type->tp_vectorcall_offset = (char*)field - (char*)instance;
        type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
        PyType_Modified(type);
    }
    """
    void enable_vectorcall "ricci_enable_vectorcall"(object instance, void* field)
    Py_ssize_t PyVectorcall_NARGS(size_t flagged_count)
