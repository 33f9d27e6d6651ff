"""`ricci exec program.cu`. The programs check their own results, and the GPU tests check the programs."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import toolkit
from support.standin import ROOT

from ricci import cli

PROGRAMS = Path(__file__).with_name("programs")
SELF_CHECKING = ["runtime.cu", "refusals.cu", "textures.cu", "libraries.cu"]
COMMAND = [sys.executable, "-c", f"import sys; sys.path[0] = {str(ROOT)!r}; import ricci.__main__", "exec"]


def execute(*words, folder=PROGRAMS, **options):
    toolkit.find("nvcc")
    return subprocess.run([*COMMAND, *words], cwd=folder, capture_output=True, text=True, timeout=600, **options)


def parts_of(program):
    return re.findall(r"RUN\((\w+)\)", (PROGRAMS / program).read_text())


def comments_of(program):
    lines = enumerate((PROGRAMS / program).read_text().splitlines(), 1)
    return {f"{program}:{number}": line.partition(";  // ")[2] for number, line in lines if ";  // " in line}


def line(comment):
    return next(place for place, text in comments_of("mistakes.cu").items() if text == comment)


def test_the_runtime():
    result = execute("runtime.cu")
    assert (result.stdout.splitlines(), result.returncode) == (parts_of("runtime.cu"), 0), result.stderr
    (message,) = result.stderr.splitlines()
    assert "cuTensorMapEncodeTiled returns" in message and "is 36 bytes, but must be a multiple of 16" in message


@pytest.mark.parametrize("program", ["textures.cu", "libraries.cu"])
def test_a_right_program_passes_in_silence(program):
    result = execute(program, "--extended-lambda")
    assert (result.stdout.splitlines(), result.stderr, result.returncode) == (parts_of(program), "", 0)


def test_each_refusal_has_cudas_code_and_is_explained():
    result = execute("refusals.cu")
    assert (result.stdout.splitlines(), result.returncode) == (parts_of("refusals.cu"), 0), result.stderr
    said = dict(each.split(": ", 2)[1:] for each in result.stderr.splitlines())
    expected = comments_of("refusals.cu")
    assert said.keys() == expected.keys()
    assert {place: said[place] for place in said if expected[place] not in said[place]} == {}


@pytest.mark.gpu
@pytest.mark.parametrize("program", SELF_CHECKING)
def test_the_programs_pass_on_a_gpu(device, program, tmp_path):
    if device.is_reference or device.target != "sm_90":
        pytest.skip("written for Hopper")
    subprocess.run(
        [toolkit.find("nvcc"), "-arch=sm_90a", "--extended-lambda", PROGRAMS / program, "-o", tmp_path / "a"],
        check=True,
    )
    result = subprocess.run([tmp_path / "a"], capture_output=True, text=True, timeout=60)
    assert (result.stdout.splitlines(), result.returncode) == (parts_of(program), 0)


def test_arguments_input_output_and_status_pass_through():
    result = execute("mistakes.cu", "--", "echo", "--help", "a b", "", "--", "é", input="x")
    assert result.stdout == "[--help][a b][][--][é] x\nkernel 1\ndestructor\n"
    assert (result.stderr, result.returncode) == ("to stderr\n", 42)


@pytest.mark.parametrize(
    ("mistake", "comments", "text"),
    [
        ("overrun", ["the overrun", "the store", "the allocation"], "thread (64, 0, 0): out-of-bounds write of 4"),
        *[(each, ["the store"], "out-of-bounds") for each in ("_exit", "_Exit", "quick_exit")],
        ("freed", ["the store", "the allocation", "the free"], "freed by cudaFree"),
        ("pageable", ["the store"], "reaches only memory that CUDA gave"),
        ("race", ["the shared store", "the shared load"], "race"),
        ("unwritten", ["the use", "the allocation"], "thread (1, 0, 0)"),
        ("streams", ["the store", "the second stream"], "stream"),
        ("branches", ["the store", "the second branch"], "stream"),
        ("early", ["the dependent launch", "the use"], "griddepcontrol"),
        ("unchecked", ["the unchecked launch"], "never ran, and the program did not check"),
        ("cublas", ["the missing call"], "calls cublasCreate, of cuBLAS, which `ricci exec` lacks"),
    ],
)
def test_a_mistake_fails_the_run_though_the_program_ignores_it(mistake, comments, text):
    result = execute("mistakes.cu", "--", mistake)
    assert result.returncode == 1
    assert text in result.stderr
    assert set(map(line, comments)) <= set(re.findall(r"mistakes\.cu:\d+", result.stderr))


def test_the_main_thread_may_end_first():
    result = execute("mistakes.cu", "--", "pthread_exit")
    assert (result.stdout, result.stderr, result.returncode) == ("kernel 2\ndestructor\n", "", 0)


def test_a_blocking_launch_returns_its_own_fault():
    assert execute("mistakes.cu", "--", "blocking", env=os.environ | {"CUDA_LAUNCH_BLOCKING": "1"}).returncode == 7


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_build_leaves_no_files(number, tmp_path):
    toolkit.find("nvcc")
    (scratch := tmp_path / "tmp").mkdir()
    (tmp_path / "a.cpp").write_text('#include "endless.h"')
    os.mkfifo(tmp_path / "endless.h")
    process = subprocess.Popen(
        [*COMMAND, "a.cpp"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # A shell's background job ignores Ctrl-C.
    )
    writer = None
    while writer is None:
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)
        with contextlib.suppress(OSError):  # until the compiler reads it
            writer = os.open(tmp_path / "endless.h", os.O_WRONLY | os.O_NONBLOCK)
    with open(writer, "w"):
        process.send_signal(number)
        assert (process.communicate(timeout=60)[1], process.returncode) == (b"", -number)
    assert not list(scratch.iterdir())


def test_checking_can_be_turned_off():
    result = execute("--no-sanitize", "mistakes.cu", "--", "race")
    assert (result.stderr, result.returncode) == ("", 0)


def test_a_fault_is_sticky_and_keeps_the_programs_own_status():
    result = execute("mistakes.cu", "--", "assert")
    assert (result.stdout, result.returncode) == ("cudaErrorAssert cudaErrorAssert\ndestructor\n", 3)
    assert "assertion `number < 10` failed" in result.stderr and line("the assertion") in result.stderr


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="AddressSanitizer's vfork crashes on a signal's stack")
def test_the_host_cannot_read_device_memory():
    result = execute("mistakes.cu", "--", "dereference")
    assert result.returncode == -signal.SIGSEGV
    assert result.stderr.startswith(f"ricci: {line('the dereference')}: the host crashed")
    assert f"8 bytes into the memory of cudaMalloc at {line('the allocation')}" in result.stderr


def test_waiting_for_the_wrong_stream_reads_stale_data():
    assert execute("mistakes.cu", "--", "stale").stdout == "1 1\ndestructor\n"


def test_several_sources_with_nvccs_options_and_a_changed_header(tmp_path):
    tmp_path /= "week 1, é"
    (tmp_path / "my headers").mkdir(parents=True)
    header = tmp_path / "my headers/value.h"
    (tmp_path / "main.c").write_text('#include "value.h"\nint index(void);\nint main() { return index() + VALUE; }')
    (tmp_path / "callee.cu").write_text(
        "__device__ int half = FROM_OPTION / 2; __device__ int twice(int x) { return 2 * x; }"
    )
    (tmp_path / "kernel.cu").write_text("""
        extern __device__ int half, twice(int);
        __managed__ int result;
        __global__ void put() { result = twice(half); }
        extern "C" int index_(void) asm("index");  // which the C library has too
        int index_() { put<<<1, 1>>>(); cudaStreamSynchronize(0); return result; }""")
    options = [
        "-arch",
        "sm_80",
        "-I",
        "my headers",
        "-DFROM_OPTION=20",
        "-o",
        "app",
        "-lcublas",
        "-Xlinker",
        "-lm",
        "-w",
    ]
    for value in (1, 2):
        header.write_text(f"#define VALUE {value}")
        result = execute(
            *options, "main.c", "kernel.cu", "callee.cu", "-rdc=true", "--default-stream", "per-thread", folder=tmp_path
        )
        assert (result.stderr, result.returncode) == ("", 20 + value)
    assert not (tmp_path / "app").exists()


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("int main() { return missing; }", "a.cpp:1:"),
        ("int helper(int); int main() { return helper(1); }", "nothing defines helper"),
        ("int helper() { return 0; }", "has no `main`"),
        ("#include <cudnn_absent.h>", "That header is of cuDNN"),
    ],
)
def test_a_program_that_does_not_build(source, text, tmp_path):
    (tmp_path / "a.cpp").write_text(source)
    result = execute("a.cpp", folder=tmp_path)
    assert result.returncode == 1 and text in result.stderr and "Traceback" not in result.stderr


def test_an_option_that_nvcc_does_not_know_may_be_the_programs():
    assert "own arguments after `--`" in execute("mistakes.cu", "--size", "64").stderr


def test_another_system_is_refused(capsys, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert cli.main(["exec", "a.cu"]) == 1
    assert "only on Linux" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["absent.cu"], "There is no file absent.cu"),
        ([str(PROGRAMS / "runtime.cu"), "100"], "own arguments after `--`"),
        (["-O2"], "There is nothing to run"),
        (["wide.cu"], "Save it as UTF-8"),
        (["$HOME.cu"], "cannot take a path with '$'"),
        (["link.cu"], "cannot take a path with '$'"),
        (["a,b.cu"], "cannot take a path with ','"),
        (["a.cu", "-DA=$(id)"], "let a shell act on the $"),
        (["a.cu", "-Xcompiler", "-Wall;id"], "let a shell act on the ;"),
        (["a.cu", "--help"], "own arguments after `--`"),
        (["a.cu", "-c"], "builds no program"),
    ],
)
def test_a_wrong_command(words, text, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("wide.cu", "$HOME.cu", "a,b.cu", "a.cu"):
        Path(name).write_text("int main() {}", "utf-16" if name == "wide.cu" else "utf-8")
    Path("link.cu").symlink_to("$HOME.cu")
    assert cli.main(["exec", *words]) == 1
    assert text in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "quoted"), [(["histogram.cu", "--", "1000"], "atomicAdd"), (["triton_ci/softmax.py"], "tl.store")]
)
def test_profile_counts_programs_and_triton_scripts(words, quoted):
    toolkit.find("nvcc") if words[0].endswith(".cu") else pytest.importorskip("triton")
    command = [*COMMAND[:-1], "profile", "--counters", *words]
    result = subprocess.run(command, cwd=ROOT / "examples", capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert quoted in result.stdout.partition("Wavefronts  Conflicts")[2]
