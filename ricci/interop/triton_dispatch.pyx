"""The path of `fn[grid](...)` through heuristics, a tuner and a jit function, once Triton has chosen the kernel.

Each of Triton's objects gets a *stage* that does the work of its `run`. What a stage has not seen before, or cannot
do, it leaves to `triton_jit`.
"""

import sys

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
from libc.string cimport memcmp

from ricci._base.threads cimport FREE_THREADED, hold_core_lock
from ricci._core.launch.vectorcall cimport PyVectorcall_NARGS, enable_vectorcall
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
from ricci.interop.triton_variant cimport MAX_ARGUMENTS, VariantBase, untraced

from ricci.errors import ArgumentError
from ricci.interop import triton_jit


cdef extern from "Python.h":
    Py_ssize_t PyDict_GET_SIZE(PyObject* dictionary)
    Py_ssize_t Py_SIZE(PyObject* sequence)
    PyObject** PySequence_Fast_ITEMS(object sequence)
    void retain "Py_INCREF"(PyObject* value)
    void release "Py_DECREF"(PyObject* value)


cdef extern from *:
    """
    #define ricci_is_interned(name) (PyUnicode_CheckExact(name) && PyUnicode_CHECK_INTERNED(name))
    """
    bint is_interned "ricci_is_interned"(PyObject* name)


cdef struct Call:
    PyObject* grid
    bint replays
    Py_ssize_t positional, count  # the keywords follow the positional arguments
    PyObject* values[MAX_ARGUMENTS]
    PyObject* names[MAX_ARGUMENTS]


cdef struct Condition:  # `container[name]` is `value`, which is NULL for "absent"; with no name, the list is empty
    PyObject* container
    PyObject* name
    PyObject* value
    Py_ssize_t position  # where `PyDict_Next` found the item, which is quicker than a search


cdef object ABSENT = triton_jit.ABSENT
cdef tuple CONFIG_OPTIONS = tuple(map(sys.intern, ("num_warps", "num_ctas", "num_stages", "maxnreg", "ir_override")))
cdef dict dtype_names = {}
cdef unsigned long long launches = 0


def count_launches():
    """How many launches of jit functions Ricci has made."""
    return launches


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


cdef inline bint is_same_name(PyObject* first, PyObject* second) except -1:
    return first == second or (not (is_interned(first) and is_interned(second)) and <object>first == <object>second)


cdef inline Py_ssize_t find_name(PyObject* name, PyObject** names, Py_ssize_t start, Py_ssize_t end) except -2:
    cdef Py_ssize_t index
    for index in range(start, end):
        if is_same_name(names[index], name):
            return index
    return -1


cdef inline Py_ssize_t find_keyword(Call* call, PyObject* name) except -2:
    return find_name(name, call.names, call.positional, call.count)


cdef inline void append_keyword(Call* call, PyObject* name, PyObject* value) noexcept:
    call.names[call.count], call.values[call.count] = name, value
    call.count += 1


cdef class Stage:
    """By itself, it hands each call to Triton."""

    cdef object owner
    cdef object checked_run  # the `run` of the owner's class, if that is known to be Triton's own or Ricci's patch
    cdef str obstacle

    cdef object run(self, Call* call):
        return self.hand_over(call, self.obstacle)

    cdef object hand_over(self, Call* call, str reason):
        return untraced(triton_jit.hand_over)(self.owner, positional_of(call), keywords_of(call), reason)

    def __reduce__(self):
        return type(None), ()  # a copy of the owner makes its own


cdef inline Stage stage_of(object owner, dict fields):
    cdef PyObject* found = PyDict_GetItemWithError(fields, "_ricci_stage")
    if found != NULL and <object>found is not None and (<Stage?>found).owner is owner:
        return <Stage>found
    return new_stage(owner, fields)


cdef Stage new_stage(object owner, dict fields):
    kind, obstacle = triton_jit.examine(owner)
    if kind == "jit" and obstacle is None and len(owner.params) > MAX_ARGUMENTS:
        obstacle = f"it has more than {MAX_ARGUMENTS} parameters"
    cdef Stage stage
    if kind == "jit" and obstacle is None:
        stage = JitStage(owner.params)
    elif kind == "tuner" and obstacle is None:
        stage = TunerStage()
    elif kind == "heuristics" and obstacle is None:
        stage = HeuristicsStage()
    else:
        stage = Stage()
    stage.owner, stage.obstacle = owner, obstacle
    fields["_ricci_stage"] = stage
    return stage


cdef object dispatch(object owner, Call* call):
    """`owner.run(...)`."""
    if type(owner) is TritonFunction:  # a tuner or heuristics around `from_triton`
        call.replays |= (<TritonFunction>owner).replays
        return dispatch((<TritonFunction>owner).__wrapped__, call)
    cdef dict fields = getattr(owner, "__dict__", None)
    cdef Stage stage
    if fields is not None and PyDict_GetItemWithError(fields, "run") == NULL:
        stage, method = stage_of(owner, fields), getattr(type(owner), "run", ABSENT)
        if method is stage.checked_run or triton_jit.is_tritons_own(method):
            stage.checked_run = method
            return stage.run(call)
    return untraced(triton_jit.call_foreign)(owner, positional_of(call), keywords_of(call))


@cython.final
cdef class HeuristicsStage(Stage):
    cdef object run(self, Call* call):
        cdef dict heuristics = dict(self.owner.values)
        if call.count + len(heuristics) > MAX_ARGUMENTS:
            return self.hand_over(call, "it has too many arguments")
        if "warmup" in heuristics:
            return self.hand_over(call, "a heuristic decides whether it is launched")
        cdef dict named = named_of(call, list(self.owner.arg_names))
        cdef Py_ssize_t index
        for name, heuristic in heuristics.items():
            value = named[name] = heuristic(named.copy())  # `named` keeps it alive
            index = find_keyword(call, <PyObject*>name)
            if name == "grid":
                call.grid = <PyObject*>value
            elif index < 0:
                append_keyword(call, <PyObject*>name, <PyObject*>value)
            else:
                call.values[index] = <PyObject*>value
        return dispatch(self.owner.fn, call)


@cython.final
cdef class TunerStage(Stage):
    cdef object config_type

    def __cinit__(self):
        self.config_type = sys.modules["triton"].Config

    cdef object run(self, Call* call):
        tuner = self.owner
        cdef Py_ssize_t index, given = call.count
        configs = tuner.configs
        config = configs[0] if len(configs) == 1 else tuner.cache.get(tuning_key(tuner, call))
        if config is not None:
            tuner.best_config, hook = config, config.pre_hook
            if hook is not None:  # first, since it may change the configuration
                hook(named_of(call, list(tuner.arg_names)) | config.all_kwargs())
        cdef bint is_plain = type(config) is self.config_type
        cdef dict settings = None if config is None else as_dict(config.kwargs if is_plain else config.all_kwargs())
        if config is None or not append_settings(call, settings, config.__dict__ if is_plain else {}):
            call.count = given
            inner = TritonFunction(tuner.fn, call.replays)
            return untraced(triton_jit.tune)(tuner, inner, positional_of(call), keywords_of(call))
        cdef Py_ssize_t count = call.count - given
        cdef PyObject* held[2 * MAX_ARGUMENTS]  # a heuristic or a grid function may change the configuration
        for index in range(count):
            held[2 * index], held[2 * index + 1] = call.names[given + index], call.values[given + index]
            retain(held[2 * index])
            retain(held[2 * index + 1])
        try:
            return dispatch(tuner.fn, call)
        finally:
            for index in range(2 * count):
                release(held[index])


cdef inline dict as_dict(object mapping):
    return <dict>mapping if type(mapping) is dict else dict(mapping)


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


@cython.final
@cython.freelist(8)
cdef class GridCall:
    """`fn[grid]`."""

    cdef void* vectorcall
    cdef object function, grid
    cdef bint replays

    def __call__(self, *args, **keywords):
        return call_with(self.function, args, keywords, self.grid, self.replays, False)


cdef inline GridCall new_grid_call(object function, object grid, bint replays):
    cdef GridCall made = GridCall.__new__(GridCall)
    made.vectorcall, made.function, made.grid, made.replays = <void*>call_grid, function, grid, replays
    return made


cdef object call_grid(GridCall self, PyObject** args, size_t flagged_count, PyObject* names):
    hold_core_lock()
    cdef Call call
    cdef Py_ssize_t index
    call.grid, call.replays, call.positional = <PyObject*>self.grid, self.replays, PyVectorcall_NARGS(flagged_count)
    call.count = call.positional + (PyTuple_GET_SIZE(<object>names) if names != NULL else 0)
    if call.count > MAX_ARGUMENTS:
        values = [<object>args[index] for index in range(call.count)]
        keywords = dict(zip(<tuple>names if names != NULL else (), values[call.positional:]))
        return call_with(self.function, tuple(values[:call.positional]), keywords, self.grid, self.replays, False)
    for index in range(call.count):
        call.values[index] = args[index]
    for index in range(call.positional, call.count):
        call.names[index] = PyTuple_GET_ITEM(<object>names, index - call.positional)
    return dispatch(self.function, &call)


cdef object call_with(object function, tuple args, dict keywords, object grid, bint replays, bint is_inside_run):
    cdef Call call
    if len(args) + len(keywords) > MAX_ARGUMENTS:
        keywords = dict(keywords, grid=grid, warmup=False)
        if not (is_inside_run or triton_jit.is_tritons_own(getattr(type(function), "run", None))):
            return untraced(triton_jit.call_foreign)(function, args, keywords)
        return untraced(triton_jit.hand_over)(function, args, keywords, "it has too many arguments")
    call.grid, call.replays, call.positional, call.count = <PyObject*>grid, replays, len(args), 0
    for value in args:
        append_keyword(&call, NULL, <PyObject*>value)
    for name, value in keywords.items():
        append_keyword(&call, <PyObject*>name, <PyObject*>value)
    return stage_of(function, function.__dict__).run(&call) if is_inside_run else dispatch(function, &call)


def index(function, grid):
    """The patched `__getitem__`."""
    return new_grid_call(function, grid, False)


def index_replaying(function, grid):
    return new_grid_call(function, grid, True)


def run_stage(function, tuple args not None, dict keywords not None, grid, bint replays):
    """The patched `run`, which a subclass's own `run` may have called."""
    return call_with(function, args, keywords, grid, replays, True)


@cython.final
cdef class TritonFunction:
    """A Triton function whose launches go through Ricci. Its other attributes are the function's."""

    cdef readonly object __wrapped__
    cdef bint replays

    def __cinit__(self, function, bint replays):
        self.__wrapped__, self.replays = function, replays
        triton_jit.prepare_for_reference()

    def __getitem__(self, grid):
        return new_grid_call(self.__wrapped__, grid, self.replays)

    def run(self, *args, grid, warmup, **keywords):
        if warmup:
            return self.__wrapped__.run(*args, grid=grid, warmup=True, **keywords)
        return call_with(self.__wrapped__, args, keywords, grid, self.replays, False)

    @property
    def fn(self):
        """What it wraps, as for Triton's own wrappers."""
        return self.__wrapped__

    def __getattr__(self, name):
        return getattr(self.__wrapped__, name)

    def __call__(self, *args, **keywords):
        raise ArgumentError("A Triton function needs a grid. Call fn[grid](...).")

    def __iter__(self):
        raise TypeError("A Triton function is not iterable.")  # or Python would index it for ever

    def __copy__(self):
        return self

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        raise ArgumentError("A Triton function cannot be pickled. Import it where it is needed, and wrap it there.")

    def __repr__(self):
        return f"ricci.from_triton({self.__wrapped__!r}{', replay=True' if self.replays else ''})"


cdef GridCall specimen = GridCall.__new__(GridCall)
enable_vectorcall(specimen, &specimen.vectorcall)
