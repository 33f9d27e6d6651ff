"""`Nvcc`: NVIDIA's offline compiler, from its wheels or from a toolkit."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from ricci._base import host
from ricci._base.wording import install_command
from ricci.errors import CompileError
from ricci.ptx.isa import Version, dotted
from ricci.runtime.compiler.nvrtc_process import no_fork

_USUAL_FOLDERS = ("/usr/local/cuda/bin", "/opt/cuda/bin")


class Nvcc:
    """One copy of the compiler."""

    def __init__(self, path: str) -> None:
        self.path = path
        status, printed = self.run(["--version"])
        release = re.search(r"release (\d+)\.(\d+)", printed)
        if status or not release:
            raise CompileError(f"{path} does not work. Run {install_command('nvcc')}.\n{printed}")
        self.version: Version = (int(release[1]), int(release[2]))
        self.root = os.path.dirname(os.path.dirname(path))
        listed = self.run(["--list-gpu-arch"])[1]
        self.architectures = sorted(set(map(int, re.findall(r"compute_(\d+)", listed))))
        # The host's compiler is its preprocessor, and cicc comes in a wheel of its own.
        parts = filter(os.path.exists, [shutil.which("gcc") or "", f"{self.root}/nvvm/bin/cicc"])
        self.identity = (printed, path, [(each, os.stat(each).st_mtime_ns) for each in parts])

    def __str__(self) -> str:
        return f"nvcc {dotted(self.version)}"

    def run(self, arguments: Sequence[str], directory: str | None = None) -> tuple[int, str]:
        """Returns the exit status and all that was printed. Ctrl-C stops the compiler, and leaves no files."""
        scratch = tempfile.mkdtemp(prefix="ricci-")
        # NVIDIA's compilers crash with a sanitizer preloaded.
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        try:
            with no_fork:
                process = subprocess.Popen(
                    [self.path, *arguments],
                    cwd=directory,
                    env=environment | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), scratch),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,  # so that its own children can be stopped with it
                )
        except OSError as error:
            os.rmdir(scratch)
            raise CompileError(f"{self.path} cannot be started: {error}. Run {install_command('nvcc')}.") from None
        try:
            printed, _ = process.communicate()
        except BaseException:
            if sys.platform == "win32":  # where Ctrl-C has reached its children too
                process.kill()
            else:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
            raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return process.returncode, printed.decode("utf-8", "replace").strip()


@functools.cache
def load() -> Nvcc:
    """The nvcc that `CUDACXX` names, or that of NVIDIA's wheels, conda, `CUDA_HOME`, `PATH` or the usual folder."""
    path = os.environ.get("CUDACXX")
    with no_fork, contextlib.suppress(OSError, RuntimeError):
        path = path or host.pathfinder().find_nvidia_binary_utility("nvcc")
    path = path or shutil.which("nvcc") or shutil.which("nvcc", path=os.pathsep.join(_USUAL_FOLDERS))
    if path is None:
        raise CompileError(f"nvcc is not installed. Run {install_command('nvcc')}, or set CUDACXX to a toolkit's nvcc.")
    return Nvcc(os.path.abspath(shutil.which(path) or path))
