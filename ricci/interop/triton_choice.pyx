"""A jit function's stage: it binds the arguments, finds the kernel that Triton chose for them, and launches it."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.string cimport memcmp

from ricci._base.threads cimport FREE_THREADED
from ricci.interop.triton_key cimport (
    CONSTEXPR,
    NO_ALIGNMENT,
    SPECIALIZED,
    TYPE_ONLY,
    Key,
    add_arguments,
    add_device,
    add_option,
)
from ricci.interop.triton_stage cimport Call, Stage, keywords_of, positional_of
from ricci.interop.triton_variant cimport MAX_ARGUMENTS, VariantBase, untraced

from ricci.errors import ArgumentError
from ricci.interop import triton_jit


cdef extern from "Python.h":
    Py_ssize_t PyDict_GET_SIZE(PyObject* dictionary)
    Py_ssize_t Py_SIZE(PyObject* sequence)


cdef struct Condition:  # `container[name]` is `value`, which is NULL for "absent"; with no name, the list is empty
    PyObject* container
    PyObject* name
    PyObject* value
    Py_ssize_t position  # where `PyDict_Next` found the item, which is quicker than a search


cdef object ABSENT = triton_jit.ABSENT
cdef unsigned long long launches = 0


def count_launches():
    """How many launches of jit functions Ricci has made."""
    return launches


@cython.final
cdef class Choice:
    """The kernel that Triton chose for one key. It stands while its conditions hold."""

    cdef bytes key
    cdef object compiled
    cdef VariantBase variant  # None if only Triton can launch it
    cdef str obstacle
    cdef Condition* conditions
    cdef Py_ssize_t count
    cdef tuple owned  # what the conditions point to
    cdef tuple comparisons

    def __cinit__(self, bytes key, compiled, variant, conditions, comparisons):
        cdef Condition* each
        self.key, self.compiled, self.owned = key, compiled, tuple(conditions)
        self.comparisons = tuple(comparisons)
        if isinstance(variant, str):
            self.obstacle = variant
        else:
            self.variant = variant
        self.conditions = <Condition*>PyMem_Malloc((len(self.owned) + 1) * sizeof(Condition))
        if self.conditions == NULL:
            raise MemoryError
        for container, name, value in self.owned:
            if not isinstance(container, list if name is None else dict):
                raise TypeError("a condition is on a dict's item, or on a list")
            each = &self.conditions[self.count]
            each.container, each.name, each.value = <PyObject*>container, <PyObject*>name, <PyObject*>value
            each.position = 0 if name is None or value is ABSENT else position_in(container, name)
            if name is None:
                each.name = NULL
            if value is ABSENT:
                each.value = NULL
            self.count += 1

    def __dealloc__(self):
        PyMem_Free(self.conditions)

    cdef inline bint holds(self) except -1:
        cdef Condition* each
        for each in self.conditions[:self.count]:
            if not is_met(each):
                return False
        for value, copied in self.comparisons:
            if value != copied:
                return False
        return True


cdef inline bint is_met(Condition* condition) except -1:
    cdef Py_ssize_t position = condition.position
    cdef PyObject* name = NULL
    cdef PyObject* value = NULL
    if condition.name == NULL:
        return not Py_SIZE(condition.container)
    if not PyDict_GET_SIZE(condition.container):
        return condition.value == NULL
    if condition.value != NULL and not FREE_THREADED:  # only the GIL keeps a dict still for `PyDict_Next`
        PyDict_Next(<object>condition.container, &position, &name, &value)
    if name != condition.name:
        value = PyDict_GetItemWithError(<object>condition.container, <object>condition.name)
    return value == condition.value


cdef Py_ssize_t position_in(object items, object wanted) noexcept:
    cdef Py_ssize_t position = 0, before = 0
    cdef PyObject* name
    while not FREE_THREADED and PyDict_Next(items, &position, &name, NULL) and name != <PyObject*>wanted:
        before = position
    return before


@cython.final
cdef class JitStage(Stage):
    cdef Py_ssize_t count
    cdef unsigned char[MAX_ARGUMENTS] treatments
    cdef PyObject* defaults[MAX_ARGUMENTS]  # NULL where there is none
    cdef dict template  # each parameter's default, which keeps those alive
    cdef tuple names
    cdef dict positions
    cdef dict choices
    cdef Choice recent

    def __cinit__(self, params):
        self.names = tuple([each.name for each in params])
        self.positions = {name: position for position, name in enumerate(self.names)}
        self.template, self.choices = {each.name: each.default for each in params}, {}
        for each in params:
            self.defaults[self.count] = PyDict_GetItemWithError(self.template, each.name) if each.has_default else NULL
            self.treatments[self.count] = (
                CONSTEXPR if each.is_constexpr
                else TYPE_ONLY if each.do_not_specialize
                else NO_ALIGNMENT if each.do_not_specialize_on_alignment
                else SPECIALIZED
            )
            self.count += 1

    cdef object run(self, Call* call):
        global launches
        cdef PyObject* arguments[MAX_ARGUMENTS]
        cdef Key key
        try:
            self.bind(call, arguments, &key)
        except Exception as error:  # if the call is wrong, Triton says so in its own words
            reason = str(error)
        else:
            reason = None
        if reason is not None:
            return self.hand_over(call, reason)
        cdef Choice choice = self.recent
        cdef Py_ssize_t nbytes = 8 * key.length
        if choice is None or PyBytes_GET_SIZE(choice.key) != nbytes or memcmp(
            PyBytes_AS_STRING(choice.key), key.words, nbytes
        ):
            choice = self.recent = self.choices.get(PyBytes_FromStringAndSize(<char*>key.words, nbytes))
        if choice is None or not choice.holds():
            reason = triton_jit.active_hook(self.owner)
            if reason is not None:
                return self.hand_over(call, reason)
            chosen = untraced(triton_jit.choose)(self.owner, positional_of(call), keywords_of(call))
            if chosen is None:  # a hook has cancelled the compilation
                return None
            choice = self.recent = Choice(PyBytes_FromStringAndSize(<char*>key.words, nbytes), *chosen)
            self.choices[choice.key] = choice
        if choice.variant is None:
            return self.hand_over(call, choice.obstacle)
        grid = <object>call.grid
        if type(grid) is not tuple and callable(grid):
            named = self.named(arguments)
            grid = grid(named)
            if self.take_changes(named, arguments):  # a hand-over must then call the function again
                key.has_odd_values = True
            else:
                call.grid = <PyObject*>grid
        try:
            choice.variant.launch(arguments, grid, call.replays, key.has_odd_values)
        except ArgumentError as error:
            if choice.variant.is_on_reference:
                raise
            reason = str(error)
        if reason is not None:
            return self.hand_over(call, reason)
        launches += 1
        return choice.compiled

    cdef inline int bind(self, Call* call, PyObject** arguments, Key* key) except -1:
        """Puts the arguments in the parameters' order, and makes their key."""
        cdef Py_ssize_t index, position, options = 0
        cdef Py_ssize_t[MAX_ARGUMENTS] option_indices
        cdef PyObject* found
        if call.positional > self.count:
            raise TypeError("it got too many arguments")
        for index in range(self.count):
            arguments[index] = call.values[index] if index < call.positional else NULL
        position = call.positional
        for index in range(call.positional, call.count):
            if position >= self.count or PyTuple_GET_ITEM(self.names, position) != call.names[index]:
                found = PyDict_GetItemWithError(self.positions, <object>call.names[index])
                if found == NULL:
                    option_indices[options] = index
                    options += 1
                    continue
                position = <object>found
            if arguments[position] != NULL:
                raise TypeError("it got an argument twice")
            arguments[position] = call.values[index]
            position += 1  # keywords mostly come in order
        for index in range(call.positional, self.count):
            if arguments[index] == NULL:
                arguments[index] = self.defaults[index]
                if arguments[index] == NULL:
                    raise TypeError("an argument is missing")
        add_arguments(key, arguments, self.treatments, self.count)
        for index in option_indices[:options]:
            add_option(key, <object>call.names[index], <object>call.values[index])
        return add_device(key)

    cdef inline dict named(self, PyObject** arguments):
        cdef dict named = self.template.copy()
        cdef Py_ssize_t index
        for index in range(self.count):
            named[<object>PyTuple_GET_ITEM(self.names, index)] = <object>arguments[index]
        return named

    cdef inline bint take_changes(self, dict named, PyObject** arguments) noexcept:
        """Triton launches with the dict that the grid function got. Returns whether that has replaced a value."""
        cdef Py_ssize_t position = 0, index = 0
        cdef PyObject* value
        cdef bint has_changed = False
        while index < self.count and PyDict_Next(named, &position, NULL, &value):
            has_changed |= arguments[index] != value
            arguments[index] = value
            index += 1
        return has_changed
