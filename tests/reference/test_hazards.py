"""Each hazard is named, and no correct kernel is, however it bends PTX's memory model."""

import functools
import re

import numpy as np
import pytest
from support import corpus, hazards
from support.compiling import require_nvrtc
from support.kernels import from_ptx

import ricci

pytestmark = pytest.mark.usefixtures("reference")


@pytest.mark.parametrize("name", hazards.PAIRS)
def test_a_hazard_is_named_and_its_cure_is_not(name):
    require_nvrtc()
    pair = hazards.PAIRS[name]
    for seed in (None, 1, 2):
        with pytest.raises(ricci.HazardError) as raised, ricci.sanitize(seed=seed):
            hazards.launch(pair, "bug")
        assert raised.value.kind == pair.kind
        assert seed or pair.words in str(raised.value)
        with ricci.sanitize(seed=seed):
            hazards.launch(pair, "cure")


def test_every_pair_has_a_heading():
    assert len(hazards.PAIRS) == sum(each.read_text().count("\nPAIR(") for each in hazards.FOLDER.glob("*.cu")) >= 60


@functools.cache
def corpus_module(name):
    return ricci.load(corpus.DIRECTORY / name)


@pytest.mark.parametrize("name", corpus.CASES)
def test_the_corpus_has_no_hazard(name):
    case = corpus.CASES[name]
    with ricci.sanitize():
        corpus.check(case, corpus_module(case["ptx"]))


def harmless_kernels():
    return re.findall(r"^// (\d+) (\d+)\nHARMLESS\((\w+)\)", (hazards.FOLDER / "harmless.cu").read_text(), re.MULTILINE)


@pytest.mark.parametrize(("grid", "block", "name"), harmless_kernels())
def test_code_that_bends_the_model_is_accepted(grid, block, name):
    require_nvrtc()
    for seed in (None, 1, 2):
        with ricci.sanitize(seed=seed):
            a, b = ricci.array(np.arange(4096, dtype="int32")), ricci.zeros(4096, "int32")
            hazards.module(hazards.FOLDER / "harmless.cu")[name][int(grid), int(block)](a, b)
        assert b.numpy().any()


def kind_of(launcher, *arguments):
    try:
        with ricci.sanitize():
            launcher(*arguments)
    except ricci.HazardError as error:
        return error.kind
    return None


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_race_if_and_only_if_a_model_says_so(seed):
    """Threads of two blocks make accesses of mixed widths, between barriers of a warp or a block."""
    rng = np.random.default_rng(seed)
    threads = np.arange(128)
    lines = ["mov.u32 %r7, %ctaid.x; mad.lo.u32 %r7, %r7, 64, %r0;"]
    accesses, epochs, has_race = [], np.zeros(2, int), False  # how many barriers of each kind have passed
    for step in range(40):
        if rng.random() < 0.3:
            is_block = rng.random() < 0.6
            lines.append("bar.sync 0;" if is_block else "bar.warp.sync -1;")
            epochs = epochs + np.array([1, is_block])
            continue
        size, writes = int(rng.choice([1, 2, 4, 8])), rng.random() < 0.5
        stride, flip = int(rng.choice([size, size, 8, 0])), int(rng.choice([0, 0, 0, 1, 5, 32]))
        base, first = 8 * int(rng.choice([0, 2, 256])), int(rng.choice([0, 0, 0, 7, 40, 64]))
        active = threads[first : first + int(rng.choice([1, 16, 128, 128]))]
        if writes and not stride:
            active = active[:1]
        starts = base + (active ^ flip) * stride
        races = False
        for others, other_starts, other_size, wrote, then in accesses:
            overlaps = (starts[:, None] < other_starts + other_size) & (other_starts < starts[:, None] + size)
            ordered = active[:, None] == others
            for width, passed in zip((32, 64), epochs > then, strict=True):
                ordered |= passed & (active[:, None] // width == others // width)
            races |= bool((writes or wrote) and (overlaps & ~ordered).any())
        # Most programs stay free of races to the end, so that the shadow gets into many states first.
        if races and (seed % 2 or step < 30):
            continue
        has_race |= races
        accesses.append((active, starts, size, writes, epochs))
        lines.append(
            f"xor.b32 %r1, %r7, {flip}; mad.wide.u32 %d1, %r1, {stride}, %d0; sub.u32 %r2, %r7, {first};"
            f"setp.lt.u32 %p1, %r2, {len(active)}; mov.u64 %d2, {0x0101010101010101 * (step + 1)};"
            + (
                f"@%p1 st.global.u{8 * size} [%d1+{base}], %d2;"
                if writes
                else f"@%p1 ld.global.u{8 * size} %d3, [%d1+{base}];"
            )
        )
    for memory in (ricci.zeros(4096, "uint8"), np.zeros(600, "uint64")[seed % 32 :]):
        assert kind_of(from_ptx("\n".join(lines))[2, 64], memory) == ("race" if has_race else None)


def test_the_only_unordered_one_of_many_readers_is_found():
    """Every block reads a word and signs off, but one signs off first. The last to sign off writes the word."""
    source = """mov.u32 %r1, %ctaid.x; setp.eq.u32 %p1, %r1, {early};
        @!%p1 ld.global.u32 %r2, [%d0+4]; atom.acq_rel.gpu.global.add.u32 %r3, [%d0], 1;
        @%p1 ld.global.u32 %r2, [%d0+4]; setp.eq.u32 %p2, %r3, 499; @%p2 st.global.u32 [%d0+4], 7;"""
    for early, kind in ((250, "race"), (0, "race"), (500, None)):
        kernel = from_ptx(source.format(early=early))
        assert kind_of(kernel[500, 1], ricci.zeros(2, "int32")) == kind


REPLICATED = """.version 8.0
.target sm_90
.address_size 64
.entry update(.param .u64 p) .reqntid 128 {{
    .reg .b64 d; .reg .b32 t, v; .reg .pred first, reads;
    ld.param.u64 d, [p]; mov.u32 t, %tid.x; setp.eq.u32 first, t, 0; setp.ge.u32 reads, t, {first_reader};
    @reads ld.global.u32 v, [d]; add.u32 v, v, 1; @first st.global.u32 [d], v;
}}"""


@pytest.mark.parametrize(
    ("compiler", "first_reader", "blocks", "kind"),
    [
        ("LLVM NVPTX Back-End", 0, 1, None),
        ("LLVM NVPTX Back-End", 32, 1, "race"),
        ("LLVM NVPTX Back-End", 0, 2, "race"),
        ("hand", 0, 1, "race"),
    ],
)
def test_triton_may_store_from_one_thread_what_all_have_loaded(compiler, first_reader, blocks, kind):
    module = ricci.load(f"// Generated by {compiler}\n" + REPLICATED.format(first_reader=first_reader))
    assert kind_of(module["update"][blocks, 128], ricci.zeros(1, "int32")) == kind


@pytest.mark.parametrize(
    ("compiler", "stores", "kind"),
    [
        ("LLVM NVPTX Back-End", "st.shared.u32 [cell], t;", None),
        ("LLVM NVPTX Back-End", "st.shared.u32 [cell], t; st.shared.u32 [cell], t;", "race"),
        ("LLVM NVPTX Back-End", "st.global.u32 [d], t;", "race"),
        ("hand", "st.shared.u32 [cell], t;", "race"),
    ],
)
def test_tritons_replicas_in_shared_memory_may_differ(compiler, stores, kind):
    module = ricci.load(f"""// Generated by {compiler}
        .version 8.0
        .target sm_90
        .address_size 64
        .entry spread(.param .u64 p) .reqntid 128 {{
            .reg .b64 d; .reg .b32 t; .shared .u32 cell;
            ld.param.u64 d, [p]; mov.u32 t, %tid.x; {stores}
        }}""")
    assert kind_of(module["spread"][1, 128], ricci.zeros(1, "int32")) == kind


def test_a_tensor_store_that_is_rounded_up_past_its_view():
    require_nvrtc()
    module = ricci.compile(
        r"""struct alignas(64) Map { char bytes[128]; };
        extern "C" __global__ void store(const __grid_constant__ Map map) {
            __shared__ alignas(128) int tile[32];
            tile[threadIdx.x] = 1;
            asm volatile("fence.proxy.async; bar.sync 0;" ::: "memory");
            if (threadIdx.x == 0) asm volatile(
                "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {0, 0}], [%1]; cp.async.bulk.commit_group;"
                "cp.async.bulk.wait_group 0;" :: "l"(&map), "r"((unsigned)__cvta_generic_to_shared(tile)) : "memory");
        }""",
        arch="sm_90",
    )
    whole = np.asarray(ricci.zeros((5, 8), "int32"))
    for columns, kind in ((6, "bounds"), (4, None), (8, None)):
        assert kind_of(module["store"][1, 32], ricci.TensorMap(whole[:4, :columns], (4, 8))) == kind


def test_the_languages_spare_threads_may_read_an_element_that_is_overwritten():
    step = ricci.lang.loads("fn step(x: f32[77]) -> f32[77] { x * 2 }", backend="ptx").step
    with ricci.sanitize():
        assert (step(ricci.array(np.ones(77, "float32")), donate="x").numpy() == 2).all()
