"""A call of a Triton function, and the *stage* that does the work of one object's `run` on it."""

from ricci.interop.triton_variant cimport untraced

from ricci.interop import triton_jit


cdef class Stage:
    """By itself, it hands each call to Triton."""

    cdef object run(self, Call* call):
        return self.hand_over(call, self.obstacle)

    cdef object hand_over(self, Call* call, str reason):
        return untraced(triton_jit.hand_over)(self.owner, positional_of(call), keywords_of(call), reason)

    def __reduce__(self):
        return type(None), ()  # a copy of the owner makes its own


cdef tuple positional_of(Call* call):
    return tuple([<object>call.values[index] for index in range(call.positional)])


cdef dict keywords_of(Call* call):
    """As Triton's `run` methods get them."""
    cdef dict keywords = {"grid": <object>call.grid, "warmup": False}
    cdef Py_ssize_t index
    for index in range(call.positional, call.count):
        name = <object>call.names[index]
        if name in keywords:
            raise TypeError(f"A Triton function got multiple values for keyword argument {name!r}. Leave it out.")
        keywords[name] = <object>call.values[index]
    return keywords


cdef dict named_of(Call* call, list names):
    """Every argument by name, as a heuristic or a hook gets them."""
    cdef dict named = {}
    cdef Py_ssize_t index
    for index in range(min(call.positional, len(names))):
        named[names[index]] = <object>call.values[index]
    named["grid"], named["warmup"] = <object>call.grid, False
    for index in range(call.positional, call.count):
        named[<object>call.names[index]] = <object>call.values[index]
    return named
