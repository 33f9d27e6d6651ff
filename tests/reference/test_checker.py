"""What the reference device reports, and refuses."""

import mmap
import random
import re
import signal
import threading

import numpy as np
import pytest
from support import corpus, toolkit
from support.kernels import FIRST_LINE, from_cuda, from_ptx, ptx

import ricci

pytestmark = pytest.mark.usefixtures("reference")

COPY = """KERNEL k(const float* x, float* y, int shift) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] = x[i + shift];
}"""


def fault(launcher, *args):
    with pytest.raises(ricci.CudaError) as caught:
        launcher(*args)
    return caught.value


def floats(count):
    return np.zeros(count, "float32")


@pytest.mark.parametrize("make", [floats, lambda count: ricci.zeros(count, "float32")], ids=["numpy", "ricci"])
def test_an_overrun_names_the_place_the_thread_and_the_argument(make):
    kernel, x, y = from_cuda(COPY), make(100), make(128)
    error = fault(kernel[4, 32], x, y, 0)
    assert (error.code, error.name) == (700, "CUDA_ERROR_ILLEGAL_ADDRESS")
    assert re.match(r"k, PTX line \d+ \(\S+:3\), block \(3, 0, 0\), thread \(4, 0, 0\): out-of-bounds read", str(error))
    assert re.search(r"0 bytes past the end of argument 1 .*400 bytes.*\n +\d+ \| ld.global", str(error))
    assert "8 bytes before the start of argument 1" in str(fault(kernel[1, 32], x, y, -2))
    assert "200 bytes past the end of argument 1" in str(fault(kernel[1, 1], x, y, 150))
    kernel[3, 32](x, y, 4)  # the device still works


def test_nothing_outside_a_view_is_touched():
    whole = np.arange(64, dtype="float32")
    assert "write" in str(fault(from_cuda(COPY)[2, 16], floats(32), whole[8:24], 0))
    assert whole.tolist() == [*range(8), *[0] * 16, *range(24, 64)]


def test_a_vector_access_must_fit_whole():
    error = fault(from_ptx("ld.global.v4.f32 {%f0, %f1, %f2, %f3}, [%d0+16];")[1, 1], ricci.zeros(7, "float32"))
    assert f"k, PTX line {FIRST_LINE}, " in str(error)
    assert "reaching 4 bytes past the end of argument 1" in str(error)


@pytest.mark.parametrize(
    "access",
    ["ld.global.u32 %r1, [%d0+2];", "st.v2.u32 [%d0+4], {%r0, %r0};", "atom.add.u64 %d1, [%d0+4], 1;"],
)
def test_a_misaligned_access(access):
    error = fault(from_ptx(access)[1, 1], ricci.zeros(8, "int32"))
    assert error.name == "CUDA_ERROR_MISALIGNED_ADDRESS"
    assert re.search(r"misaligned .* [24] bytes into argument 1", str(error))


def test_only_live_allocations_and_the_launchs_arrays_are_memory():
    kernel, host, own = from_ptx("st.u32 [%d0], 7;")[1, 1], np.zeros(1, "int32"), ricci.zeros(1, "int32")
    kernel(own.ptr)
    assert own.numpy() == 7
    kernel(host)
    host[0] = 0
    assert "pass arrays, not host addresses" in str(fault(kernel, host.ctypes.data))
    assert host == 0
    assert "null pointer" in str(fault(kernel, None))
    stale = own.ptr
    own.close()
    for address in (stale, 2**63, 2**64 - 4, 7 << 56):
        assert fault(kernel, address).code == 700


def test_a_raw_address_is_traced_to_its_argument():
    own = ricci.zeros(4, "int32")
    error = fault(from_ptx("st.u32 [%d0+20], 7;")[1, 1], own.ptr)
    assert "4 bytes past the end of the array that argument 1 points into" in str(error)


def test_arrays_in_a_struct_are_memory_too():
    kernel = from_cuda("struct Two { int* to; const int* from; }; KERNEL k(Two two, int i) { two.to[i] = *two.from; }")
    to, source = np.zeros(2, "int32"), np.array([9], "int32")
    kernel[1, 1](ricci.pack("i32* to, const i32* source", to, source), 1)
    assert to.tolist() == [0, 9]
    assert "past the end" in str(fault(kernel[1, 1], ricci.pack("i32* to, const i32* source", to, source), 2))


def test_read_only_memory_is_read_but_never_written():
    page = np.frombuffer(mmap.mmap(-1, 4096, prot=mmap.PROT_READ), "int32")
    from_ptx("ld.global.u32 %r1, [%d0];")[1, 1](page)
    for write in ("st.global.u32 [%d0], 1;", "red.global.add.u32 [%d0], 1;"):
        assert "which is read-only" in str(fault(from_ptx(write)[1, 1], page))


@pytest.mark.parametrize(
    ("statement", "index", "message"),
    [
        ("first[i] = 1", 8, "in shared memory, 0 bytes past the end of k::first"),
        ("first[i] = 1", -1, "in shared memory, 4 bytes before the start of k::first"),
        ("dynamic[i] = 1", 4, r"0 bytes past the end of dynamic shared memory, which has 16 bytes.*shared="),
        ('mine[i] = 1; printf("%d", mine[0])', 12, "in local memory, .* past the end of the thread's local arrays"),
        ("*out = table[i]", 5, "in constant memory, 4 bytes past the end of table"),
        ("cells[i] = 1", 4, "0 bytes past the end of the variable cells"),
    ],
)
def test_every_space_is_checked(statement, index, message):
    kernel = from_cuda(f"""__constant__ int table[4]; __device__ int cells[4]; extern __shared__ volatile int dynamic[];
      KERNEL k(int* out, int i) {{
        __shared__ volatile int first[8], second[8]; volatile int mine[8]; second[0] = 0; {statement}; }}""")
    launcher = kernel.configure(1, 1, shared=16)
    launcher(np.zeros(1, "int32"), 3)
    assert re.search(message, str(fault(launcher, np.zeros(1, "int32"), index)))


def test_an_inlined_function_is_traced_to_its_caller():
    kernel = from_cuda("KERNEL k(int* out) {\n\n  atomicAdd(out + 1, 1);\n}")
    assert re.search(r"PTX line \d+ \(.*:3\)", str(fault(kernel[1, 1], np.zeros(1, "int32"))))


def test_memory_that_was_never_written_holds_nans():
    out = floats(1)
    from_ptx("ld.shared.f32 %f0, [tile]; st.global.f32 [%d0], %f0;", ".shared .f32 tile;")[1, 1](out)
    assert np.isnan([*out, *ricci.empty(2, "float32").numpy()]).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("bar.sync 1, 96;", "64 threads at barrier 1 on PTX line 7, waiting for 96 threads"),
        (
            "setp.lt.u32 %p0, %r0, 32; @%p0 bar.sync 0;\n@!%p0 bar.sync 1;",
            "barrier 0 on PTX line 7.*barrier 1 on PTX line 8",
        ),
        ("setp.lt.u32 %p0, %r0, 32; @%p0 bar.sync 2, 64;", "32 threads at barrier 2 .*; and 32 exited"),
        ("setp.lt.u32 %p0, %r0, 8; @%p0 bar.warp.sync -1; bar.sync 0;", "8 threads at bar.warp.sync .*0xffffffff"),
        ("and.b32 %r1, %r0, 1; barrier.sync %r1;", "32 threads at barrier 0 .* 32 threads at barrier 1"),
    ],
)
def test_a_barrier_that_can_never_complete(body, message):
    assert re.search(f"a barrier can never complete.*{message}", str(fault(from_ptx(body)[2, 64], None)))


@pytest.mark.parametrize(
    ("body", "name", "message"),
    [
        ("setp.eq.u32 %p0, %r0, 19; @%p0 trap;", "LAUNCH_FAILED", r"thread \(19, 0, 0\): the kernel ran trap"),
        ("bar.sync 0, 20;", "ILLEGAL_INSTRUCTION", "multiple of 32"),
        ("add.u32 %r1, %r0, 16; bar.sync %r1;", "ILLEGAL_INSTRUCTION", "barrier 16"),
        ("vote.sync.any.pred %p0, %p0, 0xFFFF;", "ILLEGAL_INSTRUCTION", "lane 16 is not in the member mask 0x0000ffff"),
        ("L: .branchtargets A, A; brx.idx %r0, L; A:", "INVALID_PC", "branch index 0x2"),
        ("P: .callprototype ()_ (); call %d0, (), P;", "INVALID_PC", "function pointer 0x0"),
        ("movmatrix.sync.aligned.m8n8.trans.b16 %r1, %r0;", "ILLEGAL_INSTRUCTION", "all 32 lanes .* has 20"),
    ],
)
def test_other_faults(body, name, message):
    error = fault(from_ptx(body)[1, 20], None)
    assert error.name == f"CUDA_ERROR_{name}"
    assert re.search(message, str(error))


def test_assert():
    kernel = from_cuda("#include <assert.h>\nKERNEL k(int n) {\n assert(threadIdx.x < n); }")
    kernel[1, 8](8)
    error = fault(kernel[1, 8], 5)
    assert error.name == "CUDA_ERROR_ASSERT"
    assert re.search(r"thread \(5, 0, 0\): assertion `threadIdx.x < n` failed, in .*k.* at \S+:3", str(error))


def test_printf_malloc_and_recursion_are_checked():
    assert "out-of-bounds read" in str(
        fault(from_cuda('KERNEL k(char* s) { printf("%s", s); }')[1, 1], np.ones(3, "u1"))
    )
    twice = from_cuda("KERNEL k(void* volatile* p) { *p = malloc(8); free(*p); free(*p); }")
    assert "freed before" in str(fault(twice[1, 1], np.zeros(1, "u8")))
    stale = from_cuda("KERNEL k(int* volatile* p) { *p = (int*)malloc(8); free(*p); (*p)[1] = 1; }")
    assert "4 bytes into a block from malloc that has been freed" in str(fault(stale[1, 1], np.zeros(1, "u8")))
    deep = from_cuda("""__device__ __noinline__ int down(int n) { return n ? down(n - 1) * 3 ^ n : 1; }
      KERNEL k(int* out, int n) { *out = down(n); }""")
    deep[1, 1](np.zeros(1, "int32"), 200)
    assert "stack overflowed" in str(fault(deep[1, 1], np.zeros(1, "int32"), 10**6))


def test_a_grid_barrier_that_one_block_skips():
    kernel = from_cuda("""#include <cooperative_groups.h>
      KERNEL k() { if (blockIdx.x) cooperative_groups::this_grid().sync(); }""")
    assert "a grid-wide barrier can never complete" in str(fault(kernel.configure(20, 64, cooperative=True)))


def test_warps_must_agree_on_a_barriers_count():
    body = "setp.lt.u32 %p0, %r0, 32; selp.u32 %r1, 96, 64, %p0; bar.sync 1, %r1;"
    assert "different thread counts" in str(fault(from_ptx(body)[1, 96], None))


def test_a_grid_barrier_needs_a_cooperative_launch():
    kernel = from_cuda("#include <cooperative_groups.h>\nKERNEL k() { cooperative_groups::this_grid().sync(); }")
    assert "cooperative=True" in str(fault(kernel[2, 32]))


@pytest.mark.parametrize(("body", "grid"), [("L: bra L;", 1), ("L: bar.sync 0; bra L;", 4), ("", (2**31 - 1, 65535))])
def test_ctrl_c_stops_an_endless_kernel(body, grid):
    kernel, out = from_ptx(body), np.zeros(1, "int32")
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        kernel[grid, 64](out)
    from_ptx("st.u32 [%d0], 3;")[1, 1](out)
    assert out == 3


@pytest.mark.parametrize(
    ("statement", "what"),
    [
        ("istypep.texref %p0, %d0;", "istypep.texref"),
        ("add.rn.unheard_of.f32 %f0, %f0, %f0;", "add.rn.unheard_of.f32"),
        ("ld.global.L2::bogus.u32 %r1, [%d0];", "ld.global.L2::bogus.u32"),
        ("vmad.s32.s32.s32 %r1, -%r0, %r0, %r0;", "vmad.s32.s32.s32"),
        ("mov.u32 %r1, %pm0;", "the special register %pm0"),
        ("call cudaBeyond;", "the external function cudaBeyond"),
    ],
)
def test_what_is_not_implemented_is_refused_before_anything_runs(statement, what):
    source = ptx(f"st.u32 [%d0], 1; ret;\n{statement}", ".extern .func cudaBeyond();") + ".entry other() { ret; }"
    module, out = ricci.load(source), np.zeros(1, "int32")
    with pytest.raises(ricci.PtxError, match=f"k, PTX line {FIRST_LINE + 1}: .* does not implement {what}, so nothing"):
        module["k"][1, 1](out)
    assert out == 0
    module["other"][1, 1]()


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("addd.u32 %r1, %r1, 1;", "addd is not a PTX instruction. Did you mean 'add'"),
        ("add.u33 %r1, %r1, 1;", "the type .u33"),
        ("add.u32 %r1, %r1;", "takes 3 operands, not 2"),
        ("add.u32 %r1, %r16, 1;", "%r16 is not declared"),
        ("add.u32 %r1, %d1, 1;", "needs .u32, but %d1 is .b64"),
        ("add.u32 %r1, %f1, 1;", "needs .u32, but %f1 is .f32"),
        ("add.f32 %f1, %f1, 1;", "Write 1.0"),
        ("add.u32 %r1, %r1, 1\nret;", "semicolon missing"),
        ("add.u32 %r1, %tid.x, 1;", "Move it into one"),
        ("add.u32 1, %r1, 1;", "needs a .u32 register"),
        ("ld.global.u32 %r1, %d0;", "square brackets"),
        ("ld.v2.u32 {%r1}, [%d0];", "takes 2 in braces"),
        ("bra NOWHERE;", "NOWHERE is not a label"),
        ("mul.u32 %r1, %r1, 2;", "Add .lo or .hi or .wide"),
        ("cvt.f32.s32 %f1, %r1;", "Add .rn"),
        ("cvt.s32.f32 %r1, %f1;", "Add .rni"),
        (".reg .b128 q; atom.global.exch.v8.b128 {q,q,q,q,q,q,q,q}, [%d0], {q,q,q,q,q,q,q,q};", "vector atomic"),
        (".reg .v4 .b16 v; ld.global.v4.f32 v, [%d0];", "its vector has .b16"),
        (".reg .b128 q; .reg .v2 .b32 v; mov.v2.b128 {q, q}, v;", "no vectors of .b128"),
        ("call nothing;", "not a declared .func"),
        (".shared .b8 big[49153]; ld.shared.u8 %r1, [big];", "Use dynamic shared memory"),
    ],
)
def test_what_ptxas_refuses_is_refused_at_load(statement, message):
    with pytest.raises(ricci.PtxError, match=f"PTX line {FIRST_LINE}: .*{message}"):
        ricci.load(ptx(statement))
    with pytest.raises(AssertionError, match="ptxas"):
        toolkit.ptxas(ptx(statement))


def test_machine_code_is_refused_with_the_reason():
    source = 'extern "C" __global__ void k(int* out) { *out = 5; }'
    for options, message in (
        (("-cubin", "-arch=sm_80"), "a cubin holds a GPU's machine code.* Load the PTX"),
        (("-fatbin", "-gencode=arch=compute_90,code=sm_90"), "only machine code"),
    ):
        with pytest.raises(ricci.PtxError, match=message):
            ricci.load(toolkit.nvcc(source, *options))
    out = np.zeros(1, "int32")
    ricci.load(toolkit.nvcc(source, "-fatbin", "-arch=sm_90", "--no-compress"))["k"][1, 1](out)
    assert out == 5


def test_damaged_ptx_gives_an_error_or_runs_but_never_crashes():
    chooser, source = random.Random(0), (corpus.DIRECTORY / "t_softmax.ptx").read_text()
    tokens, case, outcomes = re.findall(r"[\w%$]+|\s+|.", source), corpus.CASES["t_softmax"], set()
    recorded = dict(np.load(corpus.DIRECTORY / "t_softmax.npz"))
    for _ in range(300):
        damaged = list(tokens)
        for _ in range(chooser.randint(1, 2)):
            damaged[chooser.randrange(len(tokens))] = chooser.choice([*tokens, "", "9" * 30])
        try:
            corpus.launch(case, recorded, ricci.load("".join(damaged)))
            outcomes.add(None)
        except ricci.RicciError as error:
            outcomes.add(type(error))
    assert outcomes >= {None, ricci.PtxError}
