"""Every driver call fails in turn, and the stand-in plays old and ruined drivers."""

import gc
import itertools
import json
import re
from pathlib import Path

import pytest
from support.scenarios import SCENARIOS, operands
from support.standin import ROOT, run_script

import ricci

OUT_OF_MEMORY, UNKNOWN = 2, 999
# What was being done, the driver's own words, and the remedy.
CLEAR = re.compile(r"[A-Z]\w+ing .+ failed with STANDIN_ERROR_\d+ \(as arranged\)\. [A-Z\d].+\.")
IN_A_CHILD = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})\n"


def attempt(standin, scenario, turn, code):
    """The call that failed, and the message if Ricci did not recover."""
    message = None
    standin.fail_in_turn(turn, code)
    try:
        scenario()
        ricci.synchronize()  # which frees what was put off
    except ricci.CudaError as error:
        assert error.code == code
        message = str(error)
    return standin.victim(), message


def fail_each_call(standin, scenario, gpu, code):
    """With the thread on GPU 0, so that work on GPU 1 has to switch. Returns the calls that were made to fail."""
    victims = set()
    with ricci.device(gpu):
        scenario()
        before = settle(standin)
        for turn in itertools.count(1):
            standin.context = 1
            victim, message = attempt(standin, scenario, turn, code)
            if victim is None:
                return victims
            victims.add(victim)
            case = f"call {turn}, {victim}: {message}"
            assert message is None or CLEAR.fullmatch(message), case
            # Where the call that puts one back has failed, it cannot be as it was.
            assert standin.context == 1 or victim == "cuCtxSetCurrent", case
            assert standin.capture_mode == 0 or victim == "cuThreadExchangeStreamCaptureMode", case
            scenario()
            # Without the GIL every collection is a full one, which is too slow for each turn.
            assert settle(standin, collects=False) <= before or settle(standin) <= before, case


def settle(standin, collects=True):
    if collects:
        gc.collect(1)
    ricci.MetricRing(32).close()  # which releases those that were dropped
    return standin.settle(collects)


@pytest.fixture
def warm(standin):
    """A device keeps a ring's few words for the next ring, and the ring's kernel, so they are no leak."""
    with standin.keeping():
        for gpu in ricci.devices():
            with gpu:
                for ring in [ricci.MetricRing(32) for _ in range(3)]:
                    ring.close()
    return standin


@pytest.mark.parametrize(("gpu", "code"), [(0, OUT_OF_MEMORY), (1, UNKNOWN)])
@pytest.mark.parametrize("name", SCENARIOS)
def test_each_call_fails_in_turn(warm, name, gpu, code):
    assert len(fail_each_call(warm, SCENARIOS[name], gpu, code)) > 3


STARTING = """
import itertools, json, os, ricci
from support.scenarios import SCENARIOS
from support.standin import StandIn

def everything():
    assert ricci.device(1).ptx_versions()[-1] == (9, 0)
    SCENARIOS["launching"]()
    ricci.synchronize()

for turn in itertools.count(1):
    if not os.fork():  # a process starts its driver once
        standin, message = StandIn(os.environ["RICCI_LIBCUDA"]), None
        standin.fail_in_turn(turn, 999)
        try:
            everything()
        except ricci.CudaError as error:
            message = str(error)
        victim = standin.victim()
        everything()
        print(json.dumps([victim, message]), flush=True)
        os._exit(0 if victim else 3)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    if status:
        raise SystemExit(status != 3)
"""


@pytest.fixture(scope="module")
def starts():
    """(call, message) for each call of a process's first launch, on a GPU without memory pools."""
    return [json.loads(line) for line in run_script(IN_A_CHILD + STARTING, STANDIN_POOLS=0).splitlines()]


def test_each_call_of_a_start_fails_in_turn(starts):
    assert [message for _, message in starts if message and not CLEAR.fullmatch(message)] == []
    assert dict(starts)["cuInit"].startswith("Starting the driver")


def test_the_scenarios_reach_every_entry_point(warm, starts):
    reached = {victim for victim, _ in starts}
    for scenario in SCENARIOS.values():
        for turn in itertools.count(1):
            victim, _ = attempt(warm, scenario, turn, UNKNOWN)
            settle(warm, collects=False)
            if victim is None:
                break
            reached.add(victim)
    table = set(re.findall(r"X\((cu\w+),", (ROOT / "ricci/_driver_api.h").read_text()))
    assert table - reached == {"cuGetErrorName", "cuGetErrorString"}  # which are called only after a failure


@pytest.mark.parametrize("turn", [1, 2])
def test_an_error_is_reported_even_if_the_driver_cannot_name_it(standin, turn):
    gpu = ricci.device(0)
    standin.fail("cuDeviceGetAttribute", UNKNOWN)
    standin.fail_in_turn(turn, UNKNOWN)
    with pytest.raises(ricci.CudaError, match=r"Reading the attribute warp_size failed with \w+_999.*ricci doctor"):
        gpu.attribute("warp_size")
    assert standin.victim() == ("cuGetErrorName", "cuGetErrorString")[turn - 1]


@pytest.mark.parametrize("gpu", [0, 1])
def test_a_cuda_12_0_driver_runs_all_but_compressed_code(gpu):
    script = f"""
import ricci
from support.scenarios import SCENARIOS
with ricci.device({gpu}) as gpu:
    print(*sorted(gpu._driver.missing))
    for name, scenario in SCENARIOS.items():
        try:
            scenario()
        except ricci.PtxError as error:
            print(name, error)
"""
    missing, refusal = run_script(IN_A_CHILD + script, STANDIN_VERSION=12000).splitlines()
    assert {"cuFuncGetName", "cuFuncGetParamInfo", "cuKernelGetParamInfo"} <= set(missing.split())
    assert re.match("compressed_code .*before CUDA 12.4.*--no-compress", refusal)


# Those of which cuda.h says that the process must be relaunched, or that the context is lost.
@pytest.mark.parametrize("code", [214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911])
def test_after_a_kernel_has_faulted_every_call_says_so(standin, code):
    kernel, x, out = operands()
    stream = ricci.Stream()
    standin.set(sticky=code)
    calls = [lambda: kernel[1, 8](x, x, out, 8), out.numpy, ricci.synchronize, stream.synchronize, stream.record]
    for call in (*calls, ricci.Stream, lambda: ricci.empty(1, "int8"), lambda: ricci.pinned(1, "int8")):
        with pytest.raises(
            ricci.CudaError, match="earlier kernel caused.*must restart.*RICCI_SYNC=1.*reference device"
        ):
            call()
    x.close()  # finalizers stay quiet


def test_out_of_host_memory_gives_both_sizes(standin):
    with pytest.raises(ricci.CudaError, match=r"Pinning 8,589,934,592 bytes.* [\d,]+ bytes are free. Ask for less"):
        ricci.pinned(2**33, "uint8")


def test_the_gil_is_free_while_the_driver_makes_loads_destroys_or_waits(standin):
    """A tool such as compute-sanitizer takes the GIL under a lock that these calls need too."""
    slow = re.compile(
        r"cu(Stream|Event|Graph|GraphExec)(Create|Destroy)|cuMem(Alloc|Free|cpy|set|HostAlloc)|cuFunc.etAttr"
    )
    slower = re.compile(r"Launch|Synchronize|Load|Unload|Instantiate|Occupancy|MemGetInfo")
    standin.set(watches_gil=1)
    try:
        with ricci.device(0), standin.keeping():
            for scenario in SCENARIOS.values():
                scenario()
            held = {each["name"] for each in standin.log("with the GIL")}
    finally:
        standin.set(watches_gil=0)
    assert "cuCtxGetCurrent" in held and not {name for name in held if slow.match(name) or slower.search(name)}
