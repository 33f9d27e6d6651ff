"""A kernel's printf on the reference device, whatever stdout is."""

import contextlib
import io
import os
import subprocess
import sys

import numpy as np
import pytest
from support.kernels import ptx
from support.standin import ROOT

import ricci


def printing(*calls):
    """A kernel that makes these calls of (format, 64-bit arguments...), and then stores 1."""
    before = ".extern .func (.param .b32 count) vprintf(.param .b64 format, .param .b64 values);\n"
    body = ""
    for number, (template, *values) in enumerate(calls):
        before += f".global .b8 f{number}[] = {{{', '.join(map(str, template + bytes(1)))}}};\n"
        before += f".global .b64 v{number}[] = {{{', '.join(map(str, [*values, 0]))}}};\n"
        body += f"mov.u64 %d1, f{number}; mov.u64 %d2, v{number}; call (%r1), vprintf, (%d1, %d2);\n"
    return ptx(body + "st.u32 [%d0], 1;", before)


def run(code, stdout):
    done = np.zeros(1, "uint32")
    with contextlib.redirect_stdout(stdout):
        ricci.load(code)["k"][1, 1](done)
    assert done[0] == 1


MICRO = printing(("5 µs\n".encode(),))


@pytest.mark.parametrize(
    ("encoding", "expected"), [("ascii", "5 \\xb5s\n"), ("latin-1", "5 µs\n"), ("utf-16", "5 µs\n")]
)
def test_a_replaced_stdout_gets_what_it_can_encode(reference, tmp_path, encoding, expected):
    with open(tmp_path / "log", "w", encoding=encoding) as file:
        run(MICRO, file)
    assert (tmp_path / "log").read_text(encoding) == expected


def test_stdout_may_be_binary_or_have_only_write(reference):
    binary, pieces = io.BytesIO(), []
    run(MICRO, binary)
    run(MICRO, type("Log", (), {"write": staticmethod(pieces.append)})())
    assert binary.getvalue().decode() == "".join(pieces) == "5 µs\n"


def test_formats_count_and_print_bytes_as_c_does(reference):
    text, stream = "é".encode(), io.StringIO()
    calls = [(text,), (b"[%4s]", "f0"), (b"%c", text[0]), (b"%c", text[1]), (b"%10000d", 7), (b"\xff%.1s", "f0")]
    run(printing(*calls), stream)
    expected = text + b"[%4s]" % text + text + b"%10000d" % 7 + b"\xff" + text[:1]
    assert stream.getvalue() == expected.decode("utf-8", "backslashreplace")


def test_a_stdout_that_takes_nothing_does_not_stop_the_kernel(reference):
    closed, detached = io.StringIO(), io.TextIOWrapper(io.BytesIO())
    closed.close()
    detached.detach()
    with open("/dev/full", "wb", buffering=0) as full, open(os.devnull) as read_only:
        for stdout in (None, closed, detached, full, read_only):
            run(MICRO, stdout)


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError, RuntimeError])
def test_what_a_signal_handler_raises_in_a_write_arrives(reference, error):
    class Interrupted(io.StringIO):
        def write(self, text):
            raise error

    with pytest.raises(error):
        run(MICRO, Interrupted())


def test_a_handler_prints_while_the_buffer_is_being_written(reference, tmp_path):
    class Interrupted(io.FileIO):
        def write(self, data):
            if not self.tell():
                run(MICRO, stream)
            return super().write(data)

    with io.TextIOWrapper(
        io.BufferedWriter(Interrupted(tmp_path / "log", "w")), "utf-8", line_buffering=True
    ) as stream:
        stream.write("outer\n")
    assert (tmp_path / "log").read_text("utf-8") == "5 µs\nouter\n"


def in_a_process(before, after, stdout):
    code = printing((b"5 \xc2\xb5s \xff\n",))
    script = f"""import os, sys, ricci
done = ricci.zeros(1, "uint32")
{before}
ricci.load({code!r})["k"][1, 1](done)
{after}
sys.exit(int(done.numpy()[0]) - 1)"""
    environment = {**os.environ, "RICCI_DEVICE": "cpu", "PYTHONIOENCODING": "ascii", "PYTHONUNBUFFERED": ""}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=ROOT, stdout=stdout, stderr=subprocess.PIPE, timeout=500
    )
    assert (result.returncode, result.stderr) == (0, b"")
    return result.stdout


def test_the_real_stdout_gets_the_bytes_in_order_and_once():
    printed = in_a_process("print('before')", "if os.fork(): os.wait(); print('after')", subprocess.PIPE)
    assert printed == b"before\n5 \xc2\xb5s \xff\nafter\n"


@pytest.mark.parametrize("before", ["", "os.close(1)", "a, b = os.pipe(); os.close(a); os.dup2(b, 1)"])
def test_a_full_closed_or_broken_stdout_gives_no_traceback(before):
    with open("/dev/full", "wb") as full:
        in_a_process(before, "", full)
