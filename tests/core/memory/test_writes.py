"""Which arguments a call may write, as the signature and the PTX show it, and what autograd is told."""

import numpy as np
import pytest
from support import corpus
from support.kernels import HEADER, from_cuda

import ricci
from ricci import templates
from ricci.ptx import source
from ricci.ptx.effects import Analysis

LOAD = "ld.param.u64 %a, [a]; ld.param.u64 %b, [b];"
CALLEE = ".func put(.param .u64 p) { .reg .u64 %p; ld.param.u64 %p, [p]; st.u32 [%p], 1; ret; }"
CALLEE += ".func get(.param .u64 p) { .reg .u64 %p; .reg .u32 %v; ld.param.u64 %p, [p]; ld.u32 %v, [%p]; ret; }"
CALLEE += ".extern .func unknown(.param .u64 p);"


def call(name, register):
    return f"{{ .param .u64 param0; st.param.u64 [param0], {register}; call.uni {name}, (param0); }}"


def effects(body, before=""):
    registers = ".reg .u64 %a, %b, %c, %d; .reg .u32 %v, %w; .reg .pred %p;"
    text = f"{HEADER}{before}.visible .entry k(.param .u64 a, .param .u64 b) {{ {registers} {LOAD} {body} ret; }}"
    return Analysis(source.read(text)[0]).of("k")


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("", ""),
        ("ld.global.u32 %v, [%a]; st.global.u32 [%b+4], %v;", "b"),
        ("atom.global.add.u32 %v, [%a], 1; prefetch.global.L2 [%b];", "a"),
        ("ld.global.u64 %c, [%a]; add.u64 %c, %b, %c; red.global.add.u32 [%c], 1;", "b"),
        ("mov.u64 %c, %a; ld.u32 %v, [%c]; mov.u64 %c, %b; st.u32 [%c], %v;", "b"),
        ("mov.u64 %c, %a; @%p mov.u64 %c, %b; st.u32 [%c], 1;", "ab"),
        ("mov.u64 %c, %a; @%p bra SKIP; mov.u64 %c, %b; SKIP: st.u32 [%c], 1;", "ab"),
        ("mov.u64 %c, 0; AGAIN: st.u32 [%c], 1; mov.u64 %c, %a; @%p bra AGAIN;", "a"),
        ("setp.eq.u64 %p, %a, 0; selp.u32 %v, 1, 2, %p; and.b64 %c, %a, 15; add.u64 %c, %c, %b; st.u32 [%c], %v;", "b"),
        ("and.b64 %c, %a, -16; st.u32 [%c], 1;", "a"),
        ("mov.b64 {%v, %w}, %a; mov.b64 %c, {%v, %w}; st.u32 [%c], 1;", "a"),
        ("st.shared.u64 [0], %a;", "a"),
        (".local .u64 cell; st.local.u64 [cell], %a; ld.local.u64 %c, [cell]; ld.u32 %v, [%c];", ""),
        (".local .u64 cell; st.local.u64 [cell], %a; ld.local.u64 %c, [cell]; st.u32 [%c], 1;", "a"),
        ("mov.u64 %c, %a; { .reg .u64 %c; mov.u64 %c, 0; } st.u32 [%c], 1;", "a"),
        ("mov.u64 %c, b; ld.param.u64 %d, [%c]; st.u32 [%d], 1;", "b"),
        ("cp.async.cg.shared.global [%v], [%a], 16; cp.async.bulk.global.shared::cta.bulk_group [%b], [%v], 16;", "b"),
        (call("get", "%a") + call("put", "%b"), "b"),
        (call("unknown", "%a"), "a"),
        ("// st.u32 [%a], 1;\n", ""),
    ],
)
def test_what_ptx_writes(body, written):
    assert effects(body, CALLEE).written == {"ab".index(name) for name in written}


@pytest.mark.parametrize(
    ("before", "body", "reads", "writes"),
    [
        (".global .u32 v;", "", False, False),
        (".global .u32 u, v;", "ld.global.u32 %v, [v]; st.u32 [%a], %v;", True, False),
        (".const .u32 v[4];", "mov.u64 %c, v; ld.const.u32 %v, [%c];", True, False),
        (".global .u32 v;", "mov.u64 %c, v; red.add.u32 [%c], 1;", True, True),
        (".global .u32 v; .func f() { st.global.u32 [v], 1; ret; }", "call f;", True, True),
        (".global .u32 u; .global .u64 v = generic(u);", "ld.u64 %c, [v]; st.u32 [%c], 1;", True, True),
        (".global .b8 $str[2] = {65, 0};", "mov.u64 %c, $str; st.u64 [%a], %c;", False, False),
    ],
)
def test_what_ptx_does_to_variables(before, body, reads, writes):
    assert effects(body, before)[1:] == (reads, writes)


def test_recorded_kernels_count_as_writing_what_they_changed_and_hardly_more():
    missed, false_alarms, inputs = [], [], 0
    for name, case in corpus.CASES.items():
        written = Analysis(source.read(corpus.DIRECTORY / case["ptx"])[0]).of(case["entry"]).written
        with np.load(corpus.DIRECTORY / f"{name}.npz") as recorded:
            for position in (at for at, each in enumerate(case["args"]) if "array" in each):
                has_changed = f"out{position}" in recorded or case["args"][position].get("unchecked", False)
                inputs += not has_changed
                if has_changed != (position in written):
                    (missed if has_changed else false_alarms).append((name, position))
    assert missed == [] and inputs > 100
    # Three are locks and counters that end as they began. A debug build keeps its pointers in memory.
    assert false_alarms == [("hash_table", 3), ("spin_lock", 2), ("t_layernorm_backward", 8), ("debug_mlp", 0)]


@pytest.fixture
def tensors(torch, device):
    return [torch.ones(64, 64, device="cpu" if device.is_reference else "cuda") for _ in range(4)]


def newer(tensors, call):
    """Which of the tensors a call gives a new version, by the general path and then by the fast one."""
    seen = []
    for _ in range(2):
        before = [each._version for each in tensors]
        call()
        seen.append([at for at, each in enumerate(tensors) if each._version != before[at]])
    assert seen[0] == seen[1]
    return seen[0]


def test_autograd_raises_for_a_saved_tensor_that_was_written_and_not_for_one_that_was_read(torch, tensors):
    copy, (x, y, *_) = from_cuda("KERNEL k(float* x, float* y) { *y = *x + 1; }")[1, 1], tensors
    kept, spoilt = ((each.requires_grad_() ** 2).sum() for each in (x, y))
    copy(x, y.view(-1))
    kept.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoilt.backward()


def test_a_signature_is_trusted_and_a_cpp_name_is_not(tensors):
    module, (x, y, *_) = ricci.compile("__global__ void k(float* x, float* y) { *y = *x; }"), tensors
    assert newer(tensors, lambda: module["k"][1, 1](x, y)) == [1]
    assert newer(tensors, lambda: module.kernel("k", "f32* x, f32* y")[1, 1](x, y)) == [0, 1]


def test_structs_go_by_their_fields(tensors):
    source = "struct S { const float* x; float* y; }; KERNEL k(S first, S second) { *first.y = *first.x + *second.y; }"
    packs = [ricci.pack("const f32*, f32*", *tensors[at : at + 2]) for at in (0, 2)]
    assert newer(tensors, lambda: from_cuda(source)[1, 1](*packs)) == [1]

    def batched():
        with ricci.Batch() as batch:
            batch.add(from_cuda(source)[1, 1], *packs)

    assert newer(tensors, batched) == [1]


def test_templates_and_tensor_maps(device, tensors):
    w, g, m, v = tensors
    assert newer(tensors, lambda: templates.adam()(w, g, m, v, 1, lr=0.1)) == [0, 2, 3]
    assert newer(tensors, lambda: templates.strided_copy()(w.T, g)) == [1]
    if device.compute_capability >= (9, 0):
        assert newer(tensors, lambda: templates.tma_transpose()(w, g)) == [1]
        undeclared = ricci.load(templates.tma_copy().ptx)
        assert Analysis(undeclared._code.image).of(undeclared.kernels[0]).written == {1}


def test_a_triton_kernels_inputs_are_only_read(device, tensors):
    from interop.test_triton_recorded import kernel

    scale, (x, out, *_) = kernel("scale"), tensors
    assert newer(tensors, lambda: scale[2](x, 1, out, 1, None, 2.0, False, 256)) == [1]


def test_inference_tensors_have_no_version(torch, tensors):
    with torch.inference_mode():
        x = tensors[0] + 1
    for _ in range(2):
        templates.fill()(7.0, x)
    assert (x == 7).all()
