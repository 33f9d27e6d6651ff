"""A failed save never harms the old file, and no standard output costs a file or gives a traceback."""

import json
import os
import resource
import subprocess
import sys
import threading

import numpy as np
import pytest
from support.interrupting import ctrl_c_at_each_place
from support.standin import ROOT, run_python

import ricci
from ricci import cli
from ricci._base import files

LAUNCH = "import ricci; ricci.templates.fill()(1, ricci.empty(4, 'float32'))"
TABLE = "1 launch of 1 kernel"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.ri").write_text("fn twice<T>(p: T) -> T { p * 2 }")
    return tmp_path


def save(path, data):
    with files.replacing(path) as file:
        file.write(data)


def names(folder):
    return {each.name for each in folder.iterdir()} - {"m.ri"}


def test_a_save_keeps_the_mode_and_the_links_to_the_file(folder):
    old = folder / ("x" * 255)
    old.write_bytes(b"old")
    old.chmod(0o600)
    (folder / "link").symlink_to(old)
    save("link", b"new")
    assert (old.read_bytes(), old.stat().st_mode & 0o777, names(folder)) == (b"new", 0o600, {old.name, "link"})


def test_a_pipe_is_written_and_not_replaced(folder):
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append((folder / "pipe").read_bytes()), daemon=True)
    reader.start()
    save("pipe", b"new")
    reader.join(60)
    assert received == [b"new"] and (folder / "pipe").is_fifo()


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write any file")
def test_a_write_protected_file_stays(folder):
    save("kept", b"old")
    os.chmod("kept", 0o444)
    with pytest.raises(PermissionError):
        save("kept", b"new")
    with pytest.raises(ricci.ArgumentError, match="write-protected"):
        files.require_writable(folder / "kept")
    assert (folder / "kept").read_bytes() == b"old"


def test_ctrl_c_at_any_point_leaves_the_old_file_or_the_new(folder):
    save("file", b"old")
    found = {
        (folder / "file").read_bytes() for _ in ctrl_c_at_each_place("_base/files.py", lambda: save("file", b"new"))
    }
    assert found == {b"old", b"new"} and names(folder) == {"file"}


@pytest.fixture
def full_disk():
    """Runs an action while no file can grow past 100 bytes. Python ignores the signal for that."""

    def run(action):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            return action()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return run


@pytest.mark.parametrize("name", ["only.npz", "only.npy"])
@pytest.mark.parametrize("size", [3, 100_000])
def test_a_full_disk_leaves_the_only_checkpoint_whole(folder, full_disk, capsys, name, size):
    (np.savez if name.endswith("z") else np.save)(name, np.ones(size, "float32"))
    before = (folder / name).read_bytes()
    assert full_disk(lambda: cli.main(["run", "m.ri", "twice", name, "-o", name])) == 1
    assert f"Cannot write {name}: File too large" in capsys.readouterr().err
    assert (folder / name).read_bytes() == before and names(folder) == {name}


def test_a_full_disk_leaves_the_old_trace_and_the_profile(folder, full_disk, reference):
    save("trace.json", b"old")
    with ricci.profile() as p:
        exec(LAUNCH)
    with pytest.raises(ricci.RicciError, match="File too large"):
        full_disk(lambda: p.save("trace.json"))
    assert (folder / "trace.json").read_bytes() == b"old" and names(folder) == {"trace.json"}
    p.save("trace.json")
    assert launches_in(folder / "trace.json") == 1


def test_a_finalizer_at_exit_can_save_a_profile(folder):
    script = f"""import ricci
class Last:
    profile = ricci.profile().start()
    def __del__(self):
        self.profile.save({str(folder / "trace.json")!r})
last = Last()
{LAUNCH}"""
    assert not run_python("-c", script, RICCI_DEVICE="cpu").stderr
    assert launches_in(folder / "trace.json") == 1


def launches_in(trace):
    return json.loads(trace.read_text())["otherData"]["launches"]


def command(line, stdout=subprocess.PIPE, **environment):
    """`line` may end with the shell's redirections."""
    environment = os.environ | environment | {"PYTHONPATH": str(ROOT), "PYTHON": sys.executable}
    environment |= {"RICCI_DEVICE": "cpu", "PYTHONUNBUFFERED": ""}
    streams = {"stdout": stdout, "stderr": subprocess.PIPE, "text": True}
    result = subprocess.run(f'exec "$PYTHON" -m ricci {line}', shell=True, env=environment, timeout=300, **streams)
    assert "Traceback" not in result.stderr and "Exception ignored" not in result.stderr
    return result


@pytest.mark.parametrize("line", ["--help", "run m.ri twice 2.0", f"inspect '{ROOT}/examples/saxpy.ptx'"])
@pytest.mark.parametrize(("redirection", "reason"), [(">&-", "it is closed"), (">/dev/full", "No space left")])
def test_a_command_says_why_it_cannot_print(line, redirection, reason):
    result = command(f"{line} {redirection}")
    assert result.returncode == 1 and f"Cannot write to standard output: {reason}" in result.stderr


def test_a_reader_that_has_left_needs_no_message():
    reader, writer = os.pipe()
    os.close(reader)
    result = command("run m.ri twice 2.0", stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, "")


def test_a_result_is_saved_with_every_stream_closed():
    assert command("run m.ri twice 2.0 -o out.npy <&- >&- 2>&-").returncode == 0
    assert np.load("out.npy") == 4


def test_text_that_the_terminal_lacks_is_escaped():
    np.savez("p.npz", größe=np.float32(1))
    assert command("run m.ri twice p.npz", PYTHONIOENCODING="ascii").stdout == "gr\\xf6\\xdfe: float32 = 2.0\n"


@pytest.mark.parametrize(
    ("ending", "redirection", "code", "table_in"),
    [
        ("", ">&-", 0, "stderr"),
        ("print('lost')", ">/dev/full", 1, "stderr"),
        ("sys.stdout.close()", "", 0, "stderr"),
        ("os.close(1)", "", 1, "stderr"),
        ("sys.stdout = open(os.devnull, 'w')", "", 0, "stdout"),
        ("sys.stdout = sys.stdout.buffer", "", 0, "stdout"),
        ("sys.stdout = io.TextIOWrapper(sys.stdout.detach())", "", 0, "stderr"),
        ("del sys.stdout, sys.stderr", "", 0, "stdout"),
    ],
)
def test_a_profiled_script_may_do_anything_to_its_output(folder, ending, redirection, code, table_in):
    (folder / "script.py").write_text(f"import io, os, sys\n{LAUNCH}\n{ending}")
    result = command(f"profile -o trace.json script.py {redirection}")
    assert launches_in(folder / "trace.json") == 1
    assert result.returncode == code and TABLE in getattr(result, table_in)


def test_a_command_prints_to_a_stream_that_can_only_write(monkeypatch):
    class Tee(list):
        write = list.append

    monkeypatch.setattr(sys, "stdout", Tee())
    assert cli.main(["run", "m.ri", "twice", "2.0"]) == 0
    assert sys.stdout == ["result: float32 = 4.0\n"]
