from ricci.interop.triton_stage cimport Call


cdef tuple tuning_key(object tuner, Call* call)
cdef bint append_settings(Call* call, dict settings, dict fields) except -1
