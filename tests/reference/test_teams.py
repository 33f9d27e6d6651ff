"""A launch has the same outcome on any number of threads."""

import contextlib
import os
import random
import re
import sys

import numpy as np
import pytest
from support import corpus, hazards
from support.compiling import require_nvrtc
from support.interrupting import ctrl_c, signalled
from support.kernels import from_ptx

import ricci
from ricci.reference.run import team

BLOCK = "mov.u32 %r1, %ctaid.x; "
PRINTF = ".extern .func (.param .b32 n) vprintf(.param .b64 f, .param .b64 a);\n.global .b8 f[] = {37, 100, 32, 0};\n"


@pytest.fixture(autouse=True)
def helped(reference, monkeypatch):
    """Gives even the smallest launch a team. Lists how many clusters the helpers of each one ran."""
    counts, resume = [], team.resume

    def noting(state, workers):
        state.linked.failed_teams = 0
        reason = resume(state, workers)
        counts.append(state.worker.helped)
        return reason

    monkeypatch.setattr(team, "STEPS_FOR_A_THREAD", 1)
    monkeypatch.setattr(team, "resume", noting)
    monkeypatch.setenv("RICCI_WORKERS", "4")
    return counts


@pytest.fixture
def outcome(monkeypatch):
    """Runs an action alone and in two teams, and returns the value that all three give."""

    def compare(action):
        values = []
        for workers in ("1", "2", "7"):
            monkeypatch.setenv("RICCI_WORKERS", workers)
            values.append(action())
        assert values[0] == values[1] == values[2]
        return values[0]

    return compare


def attempt(launcher, words):
    """The error, if any, and what the array then holds."""
    words[:] = np.arange(len(words))
    try:
        launcher(words)
    except ricci.CudaError as error:
        return str(error), words.tolist()
    return None, words.tolist()


@pytest.mark.parametrize("blocks", [2, 9, 1000])
@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_blocks_that_update_neighbouring_elements_run_apart(helped, blocks, bits):
    kernel = from_ptx(
        f"{BLOCK} mad.wide.u32 %d1, %r1, {bits // 8}, %d0; ld.global.u{bits} %d2, [%d1]; add.u64 %d2, %d2, 3;"
        f"st.global.u{bits} [%d1], %d2;"
    )
    x = np.arange(blocks + 1).astype(f"uint{bits}")[1:]
    wanted = x + 3
    kernel[blocks, 1](x)
    assert (x == wanted).all()
    assert helped[-1] > 0


def test_a_short_launch_starts_no_threads(helped, monkeypatch):
    monkeypatch.setattr(team, "STEPS_FOR_A_THREAD", 1 << 15)
    from_ptx("")[64, 256](0)
    assert helped == [None]


def test_float_atomics_add_in_the_order_of_the_blocks(helped):
    kernel = from_ptx(
        f"{BLOCK} mad.wide.u32 %d1, %r1, 4, %d0; ld.global.f32 %f0, [%d1+4]; red.global.add.f32 [%d0], %f0;"
    )
    x = np.random.default_rng(0).normal(size=300).astype("float32")
    wanted = np.cumsum(x)[-1]
    kernel[299, 1](x)
    assert (x[0], helped) == (wanted, [0])


@pytest.mark.parametrize("is_checked", [False, True])
def test_random_programs_with_rare_overlaps_and_faults(outcome, helped, is_checked):
    chooser, words = random.Random(0), np.zeros(4 * 40, "uint32")
    for _ in range(60):
        body = f"{BLOCK} mad.wide.u32 %d1, %r1, 16, %d0; mov.u32 %r2, %r1;"
        for _ in range(4):
            # One block may stray into another's words, or out of the array.
            stray, to = chooser.randrange(120), 16 * chooser.randrange(-2, 42)
            body += f"setp.eq.u32 %p0, %r1, {stray}; add.s64 %d2, %d0, {to}; selp.u64 %d2, %d2, %d1, %p0;"
            access = chooser.choice(
                ["ld.u32 %r3, [@]", "st.u32 [@], %r2", "st.u16 [@], %r2", "atom.add.u32 %r3, [@], 5"]
            )
            body += f"mov.u32 %r3, 1; {access}; mad.lo.u32 %r2, %r2, 7, %r3;".replace(
                "@", f"%d2+{4 * chooser.randrange(2)}"
            )
        launcher = from_ptx(body + "st.u32 [%d1+12], %r2;")[40, 1]
        with ricci.sanitize() if is_checked else contextlib.nullcontext():
            outcome(lambda launcher=launcher: attempt(launcher, words))
    assert helped.count(0) > 20 < sum(map(bool, helped))


def test_the_first_fault_is_the_earliest_blocks_and_later_blocks_leave_nothing(outcome):
    kernel = from_ptx(
        f"{BLOCK} mad.wide.u32 %d1, %r1, 4, %d0; st.global.u32 [%d1], 777; rem.u32 %r2, %r1, 50;"
        "setp.eq.u32 %p0, %r2, 20; @%p0 trap;"
    )
    error, words = outcome(lambda: attempt(kernel[100, 1], np.zeros(100, "uint32")))
    assert "block (20, 0, 0)" in error
    assert words == [777] * 21 + list(range(21, 100))


@pytest.mark.parametrize("before", [[5], [1, 2], [1, 2, 3]])
def test_a_whole_warps_write_is_undone(before):
    kernel = from_ptx(
        f"""{BLOCK} mad.lo.u32 %r2, %r1, 31, %r0; mad.wide.u32 %d1, %r2, 4, %d0; st.global.u32 [%d1], 777;
        setp.eq.u32 %p0, %r1, 2; @%p0 trap;"""
    )
    words = np.resize(np.array(before, "uint32"), 4 * 31)
    wanted = [777] * 3 * 31 + words[3 * 31 :].tolist()
    with pytest.raises(ricci.CudaError, match="trap"):
        kernel[4, 31](words)
    assert words.tolist() == wanted


def test_printf_comes_in_the_order_of_the_blocks(capfd):
    kernel = from_ptx(
        f"""{BLOCK} .local .u32 a; st.local.u32 [a], %r1; cvta.local.u64 %d2, a; mov.u64 %d1, f;
        setp.ge.u32 %p0, %r1, 15; @%p0 call (%r2), vprintf, (%d1, %d2);""",
        PRINTF,
    )
    kernel[40, 1](0)
    assert capfd.readouterr().out.split() == [str(block) for block in range(15, 40)]


@pytest.mark.parametrize("load", ["ld.volatile.global.u32", "ld.global.u32"])
@pytest.mark.parametrize("step", [1, -1])
def test_blocks_that_wait_for_each_other_finish(load, step):
    kernel = from_ptx(
        f"""{BLOCK} mad.wide.u32 %d1, %r1, 4, %d0; W: {load} %r2, [%d1+{4 + 4 * step}]; setp.eq.u32 %p0, %r2, 0;
        @%p0 bra W; add.u32 %r2, %r2, 1; st.global.u32 [%d1+4], %r2;"""
    )
    words = np.array([1, 0, 0, 1], "uint32")
    kernel[2, 1](words)
    assert words[1:3].tolist() == [3, 2][::step]


def test_a_long_loop_with_barriers_is_not_taken_for_waiting(helped):
    kernel = from_ptx(
        """.shared .u32 s[64]; mov.u32 %r3, s; mad.lo.u32 %r3, %r0, 4, %r3; mov.u32 %r2, 0;
        L: red.shared.add.u32 [%r3], 1; fence.proxy.async; bar.sync 0;
        add.u32 %r2, %r2, 1; setp.lt.u32 %p0, %r2, 600; @%p0 bra L;"""
    )
    kernel[4, 64](0)
    assert helped == [3]


def test_the_corpus_gives_a_gpus_answers(helped):
    for name in ("hopper_gemm", "t_matmul_maps", "t_attention_sm80", "t_layernorm", "t_layernorm_backward"):
        case = corpus.CASES[name]
        with ricci.sanitize():
            corpus.check(case, ricci.load(corpus.DIRECTORY / case["ptx"]))
    assert [bool(each) for each in helped] == [True, True, True, True, False]


def test_hazards_between_blocks_get_the_same_report(outcome):
    require_nvrtc()

    def report(pair):
        with ricci.sanitize():
            hazards.launch(pair, "cure")
            with pytest.raises(ricci.HazardError) as raised:
                hazards.launch(pair, "bug")
        return re.sub(r"0x\w+", "", str(raised.value))

    pairs = [pair for pair in hazards.PAIRS.values() if pair.grid > 1 and pair.file.stem == "grid"]
    assert len(pairs) > 10
    for pair in pairs:
        outcome(lambda pair=pair: report(pair))


def test_what_outlasts_a_checked_launch_includes_the_helpers_work(outcome, helped):
    # Odd and even blocks read the last word with different instructions.
    kernel = from_ptx(
        f"""{BLOCK} mad.wide.u32 %d1, %r1, 4, %d0; and.b32 %r2, %r1, 1; setp.eq.u32 %p0, %r2, 0;
        setp.lt.u32 %p1, %r1, 31; @%p1 bra S; @%p0 ld.global.u32 %r2, [%d0+160];
        @!%p0 ld.global.u32 %r2, [%d0+160];
        S: st.global.u32 [%d1], %r2;"""
    )
    x, store = ricci.zeros(41, "uint32"), from_ptx("st.global.u32 [%d0], 1;")

    def reports():
        found = []
        with ricci.sanitize() as run:
            kernel.configure(40, 1, stream=ricci.Stream())(x.ptr)
            writers = [run.last_write(x, index).block[0] for index in range(40)]
            for index in (39, 40):
                with pytest.raises(ricci.HazardError, match="between streams") as raised:
                    store.configure(1, 1, stream=ricci.Stream())(x.ptr + 4 * index)
                found.append(str(raised.value))
        ricci.synchronize()
        return found, writers

    (_, of_read), writers = outcome(reports)
    assert "@!%p0" in of_read
    assert writers == list(range(40))
    assert helped[-3] > 0


def test_an_undone_write_leaves_its_bytes_unwritten():
    kernel = from_ptx(
        f"""{BLOCK} mov.u32 %r2, 0; L: add.u32 %r2, %r2, 1; setp.lt.u32 %p0, %r2, 20000;
        setp.eq.and.u32 %p0, %r1, 0, %p0; @%p0 bra L;
        setp.eq.u32 %p0, %r1, 1; @%p0 trap; mad.wide.u32 %d1, %r1, 4, %d0; st.global.u32 [%d1], 1;"""
    )
    x, branch = ricci.empty(16, "int32"), from_ptx("ld.global.u32 %r1, [%d0]; setp.eq.u32 %p0, %r1, 7; @%p0 trap;")
    with ricci.sanitize():
        with pytest.raises(ricci.CudaError, match="trap"):
            kernel[16, 1](x)
        branch[1, 1](x)
        with pytest.raises(ricci.HazardError, match="uninitialized"):
            branch[1, 1](x[15:])


def test_counters_include_the_helpers_work(helped):
    kernel = from_ptx(f"{BLOCK} mad.lo.u32 %r1, %r1, 32, %r0; mad.wide.u32 %d1, %r1, 8, %d0; st.global.u32 [%d1], 1;")
    with ricci.profile(counters=True) as profile:
        kernel[50, 32](ricci.zeros(3200, "uint32"))
    assert (profile.counters().global_requests, profile.counters().global_sectors) == (50, 400)
    assert helped[-1] > 0


# Each block marks its word, and counts for ever or until its word is 2.
ENDLESS = f"""{BLOCK} mad.wide.u32 %d1, %r1, 4, %d0; st.global.u32 [%d1], 1; .shared .u32 s;
    L: st.shared.u32 [s], 1; ld.global.u32 %r2, [%d1]; setp.ne.u32 %p0, %r2, 2; @%p0 bra L;"""


def test_ctrl_c_stops_all_threads_and_undoes_the_helpers_writes():
    words, kernel = np.zeros(4, "uint32"), from_ptx(ENDLESS)
    with pytest.raises(KeyboardInterrupt), signalled(words.all, ctrl_c):
        kernel[4, 1](words)
    assert words.tolist() == [1, 0, 0, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_launch_goes_on_in_a_child_that_a_handler_forks(helped):
    words, kernel, children = np.zeros(4, "uint32"), from_ptx(ENDLESS), []

    def fork():
        words[:] = 2
        children.append(os.fork())

    try:
        with signalled(words.all, fork):
            kernel[4, 1](words)
    finally:
        if children == [0]:
            os._exit(helped != [3])
    assert (helped, os.waitpid(children[0], 0)[1]) == ([3], 0)


@pytest.mark.parametrize("count", ["0", "-1", "many"])
def test_a_wrong_number_of_workers_launches_nothing(monkeypatch, count):
    monkeypatch.setenv("RICCI_WORKERS", count)
    words = np.zeros(1, "uint32")
    with pytest.raises(ricci.ArgumentError, match="RICCI_WORKERS"):
        from_ptx("st.global.u32 [%d0], 1;")[1, 1](words)
    assert words[0] == 0
