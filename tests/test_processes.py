"""Every public object and call, under what a process can do to it: copies, Ctrl-C, and finalizers at exit."""

import copy
import pickle

import pytest
from support.interrupting import ctrl_c_at_each_place
from support.scenarios import SCENARIOS
from support.standin import run_python

import ricci
import ricci.lang

PROGRAM = "fn twice<N>(x: f32[N]) -> f32[N] { x + x }"


def ones():
    return ricci.empty(64, "float32").fill(1)


def launcher():
    return ricci.templates.vector_add().over(64)


def batch():
    made = ricci.Batch()
    made.add(launcher(), ones(), ones(), ones(), 64)
    return made


def module():
    return ricci.load(
        ".version 8.0\n.target sm_80\n.address_size 64\n.global .u32 v;\n.entry k(.param .u32 n) { ret; }"
    )


def profile():
    with ricci.profile() as made:
        module()["k"][1, 1](0)
    return made


def error():
    try:
        ricci.load(".version 8.0\n.entry {")
    except ricci.RicciError as raised:
        return raised


OBJECTS = {
    "Array": ones,
    "pinned Array": lambda: ricci.pinned(4, "int8"),
    "symbol": lambda: module().symbol("v", "uint32"),
    "Batch": batch,
    "Device": ricci.device,
    "Event": lambda: ricci.Event().record(),
    "Graph": lambda: batch().graph(),
    "Kernel": lambda: module()["k"],
    "Param": lambda: module()["k"].params[0],
    "attributes": lambda: module()["k"].attributes,
    "Launcher": launcher,
    "MetricRing": lambda: ricci.MetricRing(32),
    "Module": module,
    "Stream": ricci.Stream,
    "TensorMap": lambda: ricci.TensorMap(ones(), (32,)),
    "pack": lambda: ricci.pack("f32* x, u32 n", ones(), 1),
    "strided": lambda: ricci.strided(ones()),
    "template": lambda: ricci.templates.sum("float32"),
    "profile": profile,
    "timing": lambda: ricci.benchmark(lambda: None, rounds=1),
    "program": lambda: ricci.lang.loads(PROGRAM),
    "function": lambda: ricci.lang.loads(PROGRAM).twice,
    "error": error,
}
COPIERS = {"copy": copy.copy, "deepcopy": copy.deepcopy, "pickle": lambda each: pickle.loads(pickle.dumps(each))}


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
@pytest.mark.parametrize("make", OBJECTS.values(), ids=OBJECTS)
def test_an_object_is_copied_or_says_why_not(reference, make, copier):
    original = make()
    try:
        copied = copier(original)
    except ricci.RicciError as refusal:
        assert str(refusal).count(".") >= 2  # a cause and a remedy
    else:
        assert (type(copied), repr(copied)) == (type(original), repr(original))


@pytest.mark.parametrize("name", ["copying", "launching", "streams", "tensor_maps", "batching", "frozen_graphs"])
def test_ctrl_c_arrives_wherever_it_lands_and_leaks_nothing(standin, name):
    with ricci.device(0) as gpu:
        SCENARIOS[name]()
        for _ in ctrl_c_at_each_place("runtime", SCENARIOS[name]):
            assert ricci.device() is gpu
        SCENARIOS[name]()


AT_EXIT = """
import os, sys, threading, ricci
from ricci._base.locks import Lock

lock = Lock()
holder = threading.Thread(target=lock.acquire)  # which never releases it
holder.start()
holder.join()
CALLS = [
    lambda: ricci.zeros(2, "int32").fill(3).numpy().tolist(),
    lambda: ricci.empty(1, "bfloat16").fill(1.5).numpy().tolist(),
    lambda: ricci.pinned(1, "int8").shape,
    lambda: ricci.load(".version 8.0\\n.target sm_80\\n.address_size 64\\n.entry k() { ret; }")["k"][1, 1](),
    lambda: len(bytes(ricci.pack("u32 n", 1))),
    lambda: ricci.templates.vector_add()(x := ricci.zeros(1, "float32"), x, x) and None,
    lambda: ricci.MetricRing(32).drain(),
    lambda: ricci.Stream().record().synchronize(),
    lambda: ricci.device().attribute("warp_sise"),
]

class Last:
    def __del__(self, calls=CALLS, error=ricci.RicciError, write=os.write, lock=lock):
        with lock:
            for call in calls:
                try:
                    answer = call()
                except error as refusal:
                    answer = "too late" if "too far into its exit" in str(refusal) else "refused"
                write(1, f"{answer}\\n".encode())

last = Last()
if sys.argv[1] == "warm":
    last.__del__(lock=Lock())
"""
ANSWERS = ["[3, 3]", "[1.5]", "(1,)", "None", "4", "None", "[]", "None", "refused"]


@pytest.mark.parametrize("start", ["warm", "cold"])
def test_a_finalizer_at_exit_gets_its_answer_or_is_told_that_it_is_too_late(start):
    result = run_python("-c", AT_EXIT, start, RICCI_DEVICE="cpu")
    assert not result.stderr
    answers = result.stdout.splitlines()
    assert answers == (ANSWERS * 2 if start == "warm" else ["too late"] * len(ANSWERS))
