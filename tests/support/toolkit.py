"""Runs NVIDIA's compilers, which need no GPU."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest


def find(tool):
    places = ["/usr/local/cuda/bin", *(f"{entry}/nvidia/cu13/bin" for entry in sys.path)]
    found = shutil.which(tool) or shutil.which(tool, path=":".join(places))
    return found or pytest.skip(f"needs {tool}, which the test extra installs")


@functools.cache
def _run(tool, name, source, options):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, name).write_text(source)
        # NVIDIA's compilers crash with a sanitizer preloaded.
        environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
        command = [find(tool), *options, name, "-o", "out"]
        result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return Path(directory, "out").read_bytes()


def ptxas(ptx, target="sm_90", *options):
    return _run("ptxas", "in.ptx", ptx, (f"-arch={target}", *options))


def nvcc(source, *options):
    return _run("nvcc", "in.cu", source, options)
