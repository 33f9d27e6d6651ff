"""Work on the reference device grows no faster than the job. It is counted in calls and bytes, not timed."""

import itertools
import random
import sys
import tracemalloc

import numpy as np
import pytest
from support.kernels import HEADER, from_ptx, ptx

import ricci


def repeated(line, count):
    return "".join(line.replace("#", str(index)).replace("^", str(index + 1)) + "\n" for index in range(count))


def load_and_launch(code, launches=1):
    launcher, out = ricci.load(code)["k"][1, 1], np.zeros(1, "uint64")
    for _ in range(launches):
        launcher(out)


JOBS = {
    "constants and launches": lambda n: load_and_launch(ptx("", repeated(".const .u8 c#;", n)), n),
    "kernels that share a function": lambda n: ricci.load(
        f"{HEADER}.func f() {{ .reg .b32 r; {repeated('add.u32 r, r, #;', 4 * n)} ret; }}"
        + repeated(".entry k#() { call f; ret; }", n)
    ),
    "indirect calls": lambda n: load_and_launch(
        ptx("P: .callprototype _();" + repeated("mov.u64 %d1, f#; call %d1, P;", n), repeated(".func f#() { ret; }", n))
    ),
    "variables that point to each other": lambda n: load_and_launch(
        ptx(f".global .u64 g0; {repeated('.global .u64 g^ = g#;', 4 * n)} mov.u64 %d1, g{4 * n};")
    ),
}


def calls_in(job, size):
    counter = itertools.count()
    sys.setprofile(lambda *_: next(counter))
    try:
        job(size)
    finally:
        sys.setprofile(None)
    return next(counter)


@pytest.mark.parametrize("name", JOBS)
def test_ten_times_the_job_takes_ten_times_the_calls(reference, name):
    JOBS[name](1)
    assert calls_in(JOBS[name], 300) < 13 * calls_in(JOBS[name], 30)


def test_a_launch_after_an_allocation_copies_no_table_of_all_arrays(reference):
    launcher, kept = from_ptx("st.u8 [%d0], 1;")[1, 1], [ricci.empty(1, "uint8") for _ in range(20_000)]
    launcher(kept[0])
    tracemalloc.start()
    launcher(ricci.empty(1, "uint8"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * len(kept)


def test_exactly_the_live_arrays_are_memory(reference):
    launcher, chooser = from_ptx("st.u8 [%d0], 1;")[1, 1], random.Random(0)
    arrays = []
    for _ in range(1500):
        arrays.append(ricci.zeros(chooser.randint(1, 3000), "uint8"))
        if chooser.random() < 0.4:
            arrays.pop(chooser.randrange(len(arrays))).close()
    gone = [each.ptr for each in arrays[::9]]
    for each in arrays[::9]:
        each.close()
    del arrays[::9]
    for each in arrays:
        launcher(each.ptr + each.nbytes - 1)
    for address in (*gone, *(each.ptr + each.nbytes for each in arrays[::9]), *(each.ptr - 1 for each in arrays[::9])):
        with pytest.raises(ricci.CudaError, match="out-of-bounds"):
            launcher(address)
    assert all(each.numpy().nonzero()[0].tolist() == [each.nbytes - 1] for each in arrays)


def test_a_kernel_left_unchecked_at_load_is_checked_when_used(reference):
    shared = f"{HEADER}.func f() {{ .reg .b32 r; {repeated('add.u32 r, r, #;', 200)} ret; }}"
    module = ricci.load(shared + repeated(".entry k#() { call f; ret; }", 30) + ".entry bad() { bra nowhere; }")
    module["k29"][1, 1]()
    with pytest.raises(ricci.PtxError, match="nowhere"):
        module["bad"][1, 1]()


POINTED_TO = """.func (.reg .b32 y) double(.reg .b32 x) { add.u32 y, x, x; ret; }
.func (.reg .u32 y) square(.reg .u32 x) { mul.lo.u32 y, x, x; ret; }
.func (.reg .b32 y) sum(.reg .b32 x) {
    .reg .b64 f; .reg .b32 less; .reg .pred p; P: .callprototype (.reg .b32 _) _ (.reg .b32 _);
    mov.u32 y, 0; setp.eq.u32 p, x, 0; mov.u64 f, sum; sub.u32 less, x, 1; @!p call (y), f, (less), P;
    add.u32 y, y, x; ret;
}
.func wide(.reg .b64 x) { ret; }
.global .u64 table[] = {double, square, sum, wide};
"""
CALL = """P: .callprototype (.reg .b32 _) _ (.reg .b32 _); rem.u32 %r1, %r0, 3; mov.u64 %d1, table;
    mad.wide.u32 %d1, %r1, 8, %d1; ld.global.u64 %d2, [%d1]; call (%r2), %d2, (%r0), P; activemask.b32 %r3;
    mad.wide.u32 %d0, %r0, 8, %d0; st.v2.u32 [%d0], {%r2, %r3};"""


def test_lanes_call_different_functions_through_one_pointer_and_meet_again(reference):
    out = np.zeros((32, 2), "uint32")
    from_ptx(CALL, POINTED_TO)[1, 32](out)
    assert out.tolist() == [[(2 * x, x * x, sum(range(x + 1)))[x % 3], 2**32 - 1] for x in range(32)]


@pytest.mark.parametrize("pointer", ["ld.global.u64 %d2, [table+24];", "add.u64 %d2, %d2, 8;"])
def test_a_bad_function_pointer_is_reported_at_its_own_call(reference, pointer):
    with pytest.raises(ricci.CudaError, match=r"function pointer .*\n.*call \(%r9\)"):
        from_ptx(f"{CALL} {pointer}\ncall (%r9), %d2, (%r0), P;", POINTED_TO)[1, 1](np.zeros(2, "uint32"))
