"""Removes each barrier, fence and wait from Ricci's own kernels in turn, and checks that a hazard is then reported.

The kernels are those that some tests launch, with those tests' arguments. Each launch is run again on copies of its
memory, once for each such instruction that has not been missed yet. Arguments replace the list of tests.
"""

import ctypes
import dataclasses
import re
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ricci
from ricci.ptx.builder import Builder
from ricci.reference.driver.library import Library
from ricci.reference.engine import allocations
from ricci.reference.run import launch as launching
from ricci.reference.run import observer

ROOT = Path(__file__).parents[2]
TESTS = [
    __file__,
    "tests/templates/test_copies.py",
    "tests/templates/test_reductions.py",
    "tests/templates/test_ring.py",
    "tests/templates/test_lists.py",
    "tests/metrics/test_metrics.py",
    "tests/lang/test_large_products.py",
    "tests/lang/test_attention.py",
    "tests/lang/test_matvec.py",
    "tests/lang/test_kernels.py",
    "tests/lang/test_column_sums.py",
    "tests/lang/test_products.py",
    "tests/lang/test_masks.py",
    "tests/lang/test_gather_gradient.py",
    "examples/test_without_gpu.py",
]
ORDERS = re.compile(r"bar\.|barrier\.|membar|fence|wgmma\.(fence|wait)|cp\.async\.\S*wait|mbarrier\.try_wait")
# Why nothing is reported without some of them. A site is a function, and then an instruction.
HARMLESS = {
    r".* wgmma\.fence\S+": "it orders only registers, and ptxas adds its own",
    r"hopper_gemm\.cu:\d+ barrier\.cluster\.wait": "the wait of the other warps keeps the block alive",
    r"hopper_gemm\.cu:\d+ fence\.mbarrier_init\S+": "the cluster's barrier after it releases too",
    r"(tma|hopper|pipeline)\.py:\S+ fence\.proxy\.async\S+": "it follows mbarrier.init, which needs no proxy fence",
    r"pipeline\.py:consume:\d+ bar\.sync": "it only takes up the last arrival, so that the barrier ends empty",
    r"pipeline\.py:fetch:\d+ bar\.warp\.sync": "it only brings the lanes together, and one lane makes all accesses",
}
# These are needed, but what they order is volatile or is read by the host, so PTX calls nothing a race without them.
UNSEEN = (
    r"grid_reduction\.py:\S+ (membar\.gl|bar\.red\S+)|(kernel|ring)\.py:\S+ membar\.sys"
    r"|kernel\.py:_long_record\S+ bar\.sync"
)
TRIES = 40  # for each site: launches that reach it
MAX_SECONDS, NEVER_ENDS = 2, "it never ends"
MAX_BYTES = 1 << 22


@dataclasses.dataclass
class Site:
    report: str = ""
    tried: set = dataclasses.field(default_factory=set)


sites, alarms = {}, set()
real_emit, real_state = Builder.emit, launching.LaunchState


def emit(self, opcode, *operands, **keywords):
    """Marks each such instruction with the function of Ricci's that emitted it, and its place there."""
    real_emit(self, opcode, *operands, **keywords)
    frame = sys._getframe(1)
    while "ptx/builder" in frame.f_code.co_filename:
        frame = frame.f_back
    if ORDERS.match(opcode):
        self._lines[-1] += f" // site {Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}:{frame.f_lineno}"


def site_of(unit, op):
    text = unit.text.split("\n")[op.origin.line - 1]
    if found := re.search(r"// site (\S+)", text):
        return f"{found[1]} {op.origin.name}"
    place = op.origin.location
    while place and "/examples/" not in unit.files()[place.file]:
        place = place.inlined_at
    return place and f"{Path(unit.files()[place.file]).name}:{place.line} {op.origin.name}"


def without(unit, ops):
    lines = unit.text.split("\n")
    for op in ops:
        name, line = op.origin.name, lines[op.origin.line - 1]
        result = op.origin.operands[0].name if ".red." in name or "try_wait" in name else None
        vote = op.origin.operands[-1].name if ".red." in name else 1  # each thread goes by its own vote
        replacement = f"mov.pred {result}, {vote};" if result else ""
        lines[op.origin.line - 1] = re.sub(rf"(@\S+ )?{re.escape(name)}[^;]*;", replacement, line, count=1)
    return "\n".join(lines).encode()


def hazard_in(kernel, shape, arguments, arrays, spans):
    saved = [ctypes.string_at(start, end - start) for start, end in spans]
    turns, launching.lent.turns = launching.lent.turns, iter([arrays])
    launching.LaunchState = real_state
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, MAX_SECONDS)
        with ricci.sanitize(ignore=["stream", "uninitialized"]):
            launching.launch(kernel, shape, arguments)
    except ricci.HazardError as error:
        return f"{error.kind}: {str(error).splitlines()[0][:100]}"
    except TimeoutError:
        return NEVER_ENDS
    except ricci.CudaError:
        pass  # the test expects a fault
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        launching.LaunchState, launching.lent.turns = mutating_state, turns
        for (start, _), data in zip(spans, saved, strict=True):
            ctypes.memmove(start, data, len(data))
    return ""


def mutating_state(kernel, shape, arguments, arrays, *rest):
    unit, found = kernel.module.unit, {}
    for op in kernel.linked.ops:
        if ORDERS.match(op.origin.name) and (site := site_of(unit, op)):
            found.setdefault(site, {})[op.origin.line, op.origin.name] = op
    key = kernel.linked.function.name, shape, len(kernel.linked.ops)
    waiting = [site for site in found if not sites.setdefault(site, Site()).report and key not in sites[site].tried]
    waiting = [site for site in waiting if len(sites[site].tried) < TRIES]
    spans = reachable(arguments, arrays) if waiting else []
    if waiting and sum(end - start for start, end in spans) < MAX_BYTES:
        start = time.process_time()
        observer.tallies = tallies = {}
        alarm = hazard_in(kernel, shape, arguments, arrays, spans)
        observer.tallies, reached = None, set(map(id, tallies[id(kernel.linked)].operations_run()))
        waiting = [site for site in waiting if not reached.isdisjoint(map(id, found[site].values()))]
        alarms.update([alarm] if alarm.startswith(("race", "sync")) else [])  # tests overrun on purpose
        for site in waiting if not alarm and time.process_time() - start < MAX_SECONDS / 5 else ():
            mutant = Library(without(unit, found[site].values())).kernel(kernel.linked.function.name)
            sites[site].report = hazard_in(mutant, shape, arguments, arrays, spans)
            sites[site].tried.add(key)
    return real_state(kernel, shape, arguments, arrays, *rest)


def reachable(arguments, arrays):
    """The arrays, the allocations that arguments point into, and those that the first words of these point into."""
    spans = {(each.start, each.end) for each in arrays if not each.readonly}
    for data in (b"".join(each for each in arguments if len(each) % 8 == 0), None):
        data = data or b"".join(ctypes.string_at(start, min(end - start, 64) // 8 * 8) for start, end in spans)
        spans |= {allocations.locate(word)[2:] for word in memoryview(data).cast("Q")} - {(0, 0)}
    return sorted(spans)


def test_a_segment_sum_of_several_rounds():
    """The suite's first launches of this kernel are too short to need the barrier at the end of its loop."""
    from support.lang_ptx import compare, normal

    with ricci.device("cpu"):
        source = """fn loss(t: f32[2, 4], i: i32[5000], g: f32[5000, 4]) -> f32 { sum(gather(t, i) * g) }
            fn f(t: f32[2, 4], i: i32[5000], g: f32[5000, 4]) -> f32[2, 4] { grad(loss)(t, i, g) }"""
        compare(source, normal(2, 4), np.arange(5000, dtype="int32") % 2, normal(5000, 4), tolerance=1e-4)


def time_out(*_):
    raise TimeoutError


def main():
    signal.signal(signal.SIGVTALRM, time_out)
    Builder.emit, launching.LaunchState = emit, mutating_state
    pytest.main(
        [
            "-q",
            "--tb=no",
            "-k",
            "not standin and not thread and not interrupt and not concurrent and not profile and not are_not_read",
            *(sys.argv[1:] or TESTS),
        ]
    )
    unexplained = 0
    for name, site in sorted(sites.items()):
        reasons = [f"harmless: {why}" for pattern, why in HARMLESS.items() if re.fullmatch(pattern, name)]
        reasons += ["needed, but not a race"] if re.fullmatch(UNSEEN, name) else []
        unexplained += not (site.report or reasons)
        print(f"{name:<70}", site.report or next(iter(reasons), f"NOT REPORTED in {len(site.tried)} launches"))
    for alarm in sorted(alarms):
        print("With nothing removed:", alarm)
    print(f"{sum(bool(site.report) for site in sites.values())} of {len(sites)} were reported.")
    sys.exit(bool(unexplained or alarms))


if __name__ == "__main__":
    main()
