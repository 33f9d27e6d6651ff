"""The path of `fn[grid](...)` through heuristics, a tuner and a jit function, once Triton has chosen the kernel.

Each of Triton's objects gets a *stage* that does the work of its `run`. What a stage has not seen before, or cannot
do, it leaves to `triton_jit`.
"""

import sys

cimport cython
from cpython.dict cimport PyDict_GetItemWithError
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE

from ricci._base.threads cimport hold_core_lock
from ricci._core.launch.vectorcall cimport PyVectorcall_NARGS, enable_vectorcall
from ricci.interop.triton_stage cimport Call, Stage, append_keyword, find_keyword, keywords_of, named_of, positional_of
from ricci.interop.triton_tuning cimport append_settings, tuning_key
from ricci.interop.triton_variant cimport MAX_ARGUMENTS, untraced

from ricci.errors import ArgumentError
from ricci.interop import triton_jit
from ricci.interop.triton_choice import JitStage


cdef extern from "Python.h":
    void retain "Py_INCREF"(PyObject* value)
    void release "Py_DECREF"(PyObject* value)


cdef object ABSENT = triton_jit.ABSENT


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
