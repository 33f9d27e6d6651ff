"""A launch may take values from outside its arguments. Each call must see those of its own time."""

import collections
import contextvars
import ctypes
import dataclasses
import functools
import importlib
import itertools
import logging
import os
import random
import threading
import time
import types
import weakref

import numpy as np
import pytest
from support.operators import launch_scale, over

import ricci

pytestmark = [pytest.mark.filterwarnings("error:.*run again in Python"), pytest.mark.usefixtures("reference")]


def filling(read):
    operator, x = ricci.op(lambda x, y: y.fill(read()), lambda x: x), np.zeros(1)
    return lambda: operator(x).item()


@dataclasses.dataclass
class Settings:
    rate: float = 0.0


class Slotted:
    __slots__ = ("rate",)


class Forwarding:
    def __init__(self):
        self.hidden = {}

    def __getitem__(self, name):
        return self.hidden[name]

    __getattr__ = __getitem__


class Packed(ctypes.Structure):
    _fields_ = (("rate", ctypes.c_double),)


def rate_of(settings):
    return settings.rate


def assign(holder, value):
    holder.rate = value


def put(key):
    return lambda holder, value: holder.__setitem__(key, value)


# What holds the value, how a launch reads it, and how it is changed.
HOLDERS = {
    "a helper": (Settings, lambda h: rate_of(h), assign),
    "all attributes": (Settings, lambda h: dataclasses.astuple(h)[0], assign),
    "a new attribute": (types.SimpleNamespace, lambda h: len(vars(h)), lambda h, v: setattr(h, str(v), v)),
    "a function's attribute": (lambda: lambda: None, rate_of, assign),
    "slots": (Slotted, rate_of, assign),
    "__getitem__": (Forwarding, lambda h: h["rate"], lambda h, v: h.hidden.update(rate=v)),
    "__getattr__": (Forwarding, rate_of, lambda h, v: h.hidden.update(rate=v)),
    "a long list": (lambda: [0.0] * 1000, lambda h: h[900], put(900)),
    "a long dict": (lambda: dict.fromkeys(range(1000)), lambda h: h[len(h) - 1], put(999)),
    "a deque": (collections.deque, lambda h: h[-1], collections.deque.append),
    "a set": (set, len, set.add),
    "a UserDict": (collections.UserDict, lambda h: h["rate"], put("rate")),
    "a bound method": (lambda: {}.get, lambda h: h("rate"), lambda h, v: h.__self__.update(rate=v)),
    "a cached function": (lambda: functools.cache(Settings), lambda h: h().rate, lambda h, v: assign(h(), v)),
    "a weak reference": (lambda: weakref.ref(KEPT), lambda h: h().rate, lambda h, v: assign(h(), v)),
    "NumPy": (lambda: np.zeros(3), lambda h: h[1], put(1)),
    "ctypes": (Packed, rate_of, assign),
    "a thread's own": (threading.local, rate_of, assign),
    "a context's own": (lambda: contextvars.ContextVar("rate"), lambda h: h.get(), contextvars.ContextVar.set),
}
KEPT = Settings()


@pytest.mark.parametrize("name", HOLDERS)
def test_a_value_is_followed_and_costs_one_run_for_each_change(name):
    make, read, change = HOLDERS[name]
    holder, runs = make(), []
    call = filling(lambda: (runs.append(None), read(holder))[1])
    for value in (1.0, 2.0, 3.0):
        change(holder, value)
        assert [call(), call()] == [value] * 2
    assert len(runs) == 3


def test_the_environment_and_a_module_that_is_imported_late(monkeypatch):
    def read():
        from support import operators

        return float(os.environ.get("RICCI_TEST_RATE", 0)) + len(operators.NORM)

    call = filling(read)
    for rate, text in [("1", ""), ("2", ""), ("2", "abc")]:
        monkeypatch.setenv("RICCI_TEST_RATE", rate)
        monkeypatch.setattr("support.operators.NORM", text)
        assert call() == int(rate) + len(text)


def test_an_installed_packages_object_is_followed_but_not_its_machinery(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed_settings.py").write_text(INSTALLED)
    monkeypatch.syspath_prepend(folder)
    settings = importlib.import_module("installed_settings").Settings()
    call = filling(lambda: settings.rate)
    for value in (1.0, 2.0):
        settings.nodes["rate"].held = value
        assert [call(), call()] == [value] * 2


INSTALLED = """
import time
class Node:
    held = 0.0
    def resolve(self): return self.held if time.time() else None
class Settings:
    def __init__(self): self.nodes = {"rate": Node()}
    def __getattr__(self, name): return self.nodes[name].resolve()
"""


def counter():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


SOURCES = {
    "random": lambda: lambda: random.random(),
    "its function": lambda: random.random,
    "NumPy's": lambda: lambda: np.random.rand(),
    "a generator": lambda: np.random.default_rng(0).random,
    "the system's": lambda: lambda: int.from_bytes(os.urandom(6), "little"),
    "the time": lambda: lambda: time.perf_counter(),
    "an iterator": lambda: functools.partial(next, itertools.count()),
    "a counter": counter,
    "a list": lambda: [1, 2, 3, 4].pop,
    "too much": lambda: functools.partial(lambda values: np.add(values, 1, out=values)[0], np.zeros(100_000)),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_value_that_is_new_at_each_call(name):
    call = filling(SOURCES[name]())
    with pytest.warns(RuntimeWarning, match="run again in Python") as caught:
        assert len({call() for _ in range(4)}) == 4
    assert len(caught) == 1


def test_counting_and_logging_cost_nothing():
    calls, by_name, seen, log = 0, {"calls": 0}, set(), logging.getLogger("tests")
    settings = types.SimpleNamespace(calls=0, step=0)
    log.debug("ready")

    def read():
        nonlocal calls
        calls += 1
        settings.calls += 1
        by_name["calls"] += 1
        seen.add(1)
        log.debug("launching")
        return 7

    call = filling(read)
    for settings.step in range(3):
        assert call() == 7
    assert (calls, settings.calls, by_name) == (1, 1, {"calls": 1})


def test_what_is_done_only_the_first_time_is_not_repeated():
    total, done = ricci.zeros(1, "float32"), {}

    def launch(x, y):
        if x.size not in done:
            done[x.size] = True
            over("bump", 1)(total, 1.0, 1)
        y.fill(0)

    operator = ricci.op(launch, lambda x: x)
    for n in range(1, 20):  # each new entry must leave the others' plans in use
        for size in (n, n, 1):
            operator(np.zeros(size))
    assert total.item() == 19


def test_a_number_that_is_kept_is_that_of_its_own_call():
    before = [0.0]

    def launch(x, now, y):
        launch_scale(x, now - before[0], y)
        before[0] = now

    operator = ricci.op(launch, lambda x, now: x)
    with pytest.warns(RuntimeWarning, match="changes a variable that it reads"):
        assert [operator(np.ones(1, "float32"), now).item() for now in (1.0, 3.0, 6.0, 10.0)] == [1, 2, 3, 4]


def test_an_extern_of_the_language_is_followed():
    settings, x = Settings(), ricci.array(np.ones(2, "float32"))
    source = "extern fn scaled<N>(x: f32[N]) -> f32[N]; fn shifted<N>(x: f32[N]) -> f32[N] { scaled(x) + 1 }"
    program = ricci.lang.loads(
        source, backend="ptx", externs={"scaled": lambda x, y: launch_scale(x, settings.rate, y)}
    )
    operators = ricci.op(program.shifted), ricci.op(lambda x, y: y.copy_from(program.shifted(x)), lambda x: x)
    for settings.rate in (2.0, 2.0, 3.0):
        assert [each(x).numpy()[0] for each in operators] == [settings.rate + 1] * 2
