from ricci._dlpack cimport Exchange


cdef Exchange* quickest(Exchange* table) except NULL
