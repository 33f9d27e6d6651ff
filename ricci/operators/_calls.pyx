"""The path from an eager call to a plan: it finds the plan, makes the outputs and launches, with no Python of ours."""

cimport cython
from cpython.dict cimport PyDict_GetItem
from cpython.object cimport PyObject, PyTypeObject, ternaryfunc
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.math cimport copysign

from ricci._base.threads cimport FREE_THREADED
from ricci._core.device.device cimport Device
from ricci._core.device.flags cimport LaunchFlags, launch_flags
from ricci._core.device.recorder cimport current_recorder
from ricci._core.memory.creation cimport allocate_quickly
from ricci._core.memory.views cimport FORM_OTHER, Reader, find_reader
from ricci.tracing._plan cimport Plan
from ricci.tracing.keys cimport Key, add_array, add_word, is_key, key_bytes, start_key

from ricci.runtime.memory import Array


cdef extern from "Python.h":
    PyObject* cell_value "PyCell_GET"(object cell)

cdef enum:
    MAX_KEYS = 4096

cdef enum:  # `guards.Test`
    ITEM
    CELL
    LENGTH
    CONTENTS
    START
    RESULT

cdef LaunchFlags* flags = launch_flags()
cdef object MISS = NotImplemented

# Set once PyTorch is in use: what tells whether anything could notice that a call has bypassed its dispatcher.
cdef tuple torch_probes = (), torch_settings = ()
cdef object is_grad_enabled = None


def new_array(Device device not None, size_t nbytes, shape, dtype, code):
    return Array(allocate_quickly(device, nbytes), 0, shape, dtype, code)


@cython.final
cdef class QuickMaker:
    """Calls `quick(*args)`, which allocates on the current device, if that is the right one, and else `general()`."""

    cdef object quick, general, current_device, device
    cdef tuple args

    def __cinit__(self, quick, tuple args not None, general, current_device, device):
        self.quick, self.args, self.general = quick, args, general
        self.current_device, self.device = current_device, device

    def __call__(self):
        return self.quick(*self.args) if self.current_device() == self.device else self.general()


def watch_torch(tuple probes, tuple settings, grad_probe):
    """Each probe is a function that must give a false value. Each setting is a `Guard`."""
    global torch_probes, torch_settings, is_grad_enabled
    torch_probes, torch_settings, is_grad_enabled = probes, settings, grad_probe


cpdef bint torch_is_unwatched() except -1:
    for probe in torch_probes:
        if probe():
            return False
    return guards_hold(torch_settings)


cpdef bint guards_hold(tuple guards) except -1:
    cdef PyObject* found
    cdef int test
    for guard in guards:
        test, holder = item_at(guard, 0), item_at(guard, 1)
        key, value = item_at(guard, 2), item_at(guard, 3)
        if test == CONTENTS or test == START:
            if not has_items(holder, <tuple>value, test == START):
                return False
            continue
        if FREE_THREADED and (test == ITEM or test == CELL):  # another thread could free what is only borrowed
            held = (<dict>holder).get(key, ...) if test == ITEM else contents_of(holder)
            found = <PyObject*>held
        elif test == ITEM:
            found = PyDict_GetItem(holder, key)
        elif test == CELL:
            found = cell_value(holder)
        else:
            held = len(holder) if test == LENGTH else holder()
            found = <PyObject*>held
        if found != <PyObject*>value and not is_same_value(... if found == NULL else <object>found, value):
            return False
    return True


cdef object contents_of(object cell):
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return ...


cdef inline object item_at(object guard, Py_ssize_t index):
    return <object>PyTuple_GET_ITEM(guard, index)


cdef bint has_items(object container, tuple items, bint may_have_more) except -1:
    cdef Py_ssize_t index = 0, count = len(items)
    if isinstance(container, dict):
        for key, value in (<dict>container).items():
            if index == count:
                return may_have_more
            if not (is_same_value(key, items[index]) and is_same_value(value, items[index + 1])):
                return False
            index += 2
        return index == count
    for item in container:
        if index == count or not is_same_value(item, items[index]):
            return False
        index += 1
    return index == count


cdef inline bint is_same_value(object found, object value) except -1:
    if found is value:
        return True
    if type(found) is float and type(value) is float:
        return found == value and copysign(1, found) == copysign(1, value)
    return type(found) is type(value) and type(value) in (int, str, bytes) and found == value


@cython.final
cdef class Validity:
    """When a plan is right: the calls' numbers meet its conditions, and nothing outside has changed."""

    cdef tuple conditions, guards
    cdef Plan plan
    cdef readonly size_t calls

    def __cinit__(self, conditions, guards, Plan plan):
        self.conditions, self.guards, self.plan = tuple(conditions), tuple(guards), plan

    cpdef bint is_fresh(self) except -1:
        return guards_hold(self.guards) and (self.plan is None or self.plan.is_current())

    cpdef bint suits(self, leaves) except -1:
        try:
            for formula, outcome in self.conditions:
                if formula(leaves) != outcome:
                    return False
        except (ArithmeticError, ValueError):  # tracing again raises it from the user's own line
            return False
        return True


@cython.final
cdef class Call:
    """One specialization, for one library's arrays.

    `makers` has a function that makes each output, and the scratch.
    """

    cdef Validity validity
    cdef Plan plan  # None if `direct` launches
    cdef object direct, library, assemble, differentiate
    cdef tuple arrays, mutated, makers, checks
    cdef Py_ssize_t outputs, single

    def __cinit__(self, variant, specialization, library, makers):
        self.validity, self.plan, self.checks = specialization.validity, specialization.plan, specialization.checks
        self.direct, self.assemble, self.single = specialization.direct, variant.assemble, variant.single_output
        self.arrays, self.mutated, self.outputs = variant.arrays, variant.mutated, len(specialization.outputs)
        self.library, self.makers, self.differentiate = library, tuple(makers), library.differentiator(variant)

    cpdef list run(self, tuple leaves, bint is_dense):
        """All the outputs."""
        cdef list buffers = [leaves[at] for at in self.arrays]
        cdef Py_ssize_t inputs = len(buffers)
        if not is_dense:
            buffers = [self.library.dense(each) for each in buffers]
        for make in self.makers:
            buffers.append(make())
        self.validity.calls += 1
        if self.plan is None:
            self.direct(buffers, leaves)
        else:
            self.plan.launch(buffers, leaves)
        for check in self.checks:
            check()
        for index in () if is_dense else self.mutated:
            if buffers[index] is not leaves[self.arrays[index]]:
                self.library.write_back(leaves[self.arrays[index]], buffers[index])
        return buffers[inputs : inputs + self.outputs]

    cdef bint needs_gradient(self, tuple leaves) except -1:
        for at in self.arrays:
            if leaves[at].requires_grad:
                return is_grad_enabled()
        return False


@cython.final
cdef class Table:
    """Calls by their arguments' types and shapes. Each method gives NotImplemented if it has none that is right."""

    cdef dict entries  # each has its key, its calls, and the objects whose ids are in the key
    cdef tuple latest

    def __cinit__(self):
        self.entries = {}

    cpdef call(self, tuple leaves):
        """What the operator returns."""
        cdef Key key
        cdef Call call = self.find(leaves, &key)
        if call is None:
            return MISS
        if call.differentiate is None:
            outputs = call.run(leaves, key.is_dense)
        elif not torch_is_unwatched():
            return MISS
        elif call.needs_gradient(leaves):
            outputs = call.differentiate(*leaves)
        else:
            outputs = call.run(leaves, key.is_dense)
        return outputs[call.single] if call.single >= 0 else call.assemble(outputs)

    def run(self, tuple leaves not None):
        """All the outputs, with no regard to gradients."""
        cdef Key key
        cdef Call call = self.find(leaves, &key)
        return MISS if call is None else call.run(leaves, key.is_dense)

    def store(self, tuple leaves not None, list calls not None):
        cdef Key key
        cdef list kept = []
        if read_key(&key, leaves, kept):
            if len(self.entries) >= MAX_KEYS:
                self.entries.clear()
            self.entries[key_bytes(&key)] = self.latest = key_bytes(&key), calls, kept

    cdef Call find(self, tuple leaves, Key* key):
        cdef Call call
        if (flags.recorders and current_recorder() is not None) or not read_key(key, leaves, None):
            return None
        cdef tuple entry = self.latest
        if entry is None or not is_key(key, <bytes>entry[0]):
            entry = self.latest = self.entries.get(key_bytes(key))
        for call in <list>entry[1] if entry is not None else ():
            if call.validity.suits(leaves) and call.validity.is_fresh():
                return None if flags.sanitizers and not call.plan.device.driver.wants_extents else call
        return None


cdef class Entry:
    """The base of `Operator`. `_tables` has those for flat arguments, by their keywords."""

    cdef readonly dict _tables
    cdef Table positional

    def __cinit__(self):
        self.positional = Table()
        self._tables = {(): self.positional}


cdef object call_entry(Entry entry, tuple args, PyObject* keywords):
    if keywords == NULL or not <dict>keywords:
        result = entry.positional.call(args)
        return type(entry).__call__(entry, *args) if result is MISS else result
    cdef Table table = entry._tables.get(tuple(<dict>keywords))
    result = MISS if table is None else table.call((*args, *(<dict>keywords).values()))
    return type(entry).__call__(entry, *args, **<dict>keywords) if result is MISS else result


def look_up_before_calling(type kind not None):
    """Makes calls try the tables before `kind.__call__`. That stays in Python, for `torch.compile` to read."""
    if issubclass(kind, Entry):
        (<PyTypeObject*>kind).tp_call = <ternaryfunc>call_entry
    return kind


cdef inline bint read_key(Key* key, tuple leaves, list kept) except -1:
    """A number counts by its type, an array by its type and form, and any other object by its id."""
    cdef Reader reader
    start_key(key)
    for leaf in leaves:
        known = type(leaf)
        if leaf is None or known is bool or known is str:
            known = leaf
        elif known is not int and known is not float:
            find_reader(leaf, &reader)
            if reader.form >= FORM_OTHER:
                known = leaf
            elif not add_array(key, leaf, &reader):
                return False
        if not add_word(key, <size_t><PyObject*>known | (known is leaf)):
            return False
        if kept is not None:
            kept.append(known)
    return True
