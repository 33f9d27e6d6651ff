"""Runs an example from the manual, and compares what it prints with its comments."""

import contextlib
import doctest
import io
import re
import runpy

import pytest

from support.compiling import require_nvrtc

# What a `print` shows is in a comment after it, or in the comment lines below it. There, "..." stands for any text.
SHOWN = re.compile(r"^ *print\(.*\)(  # .*|(?:\n *# .*)+)", re.MULTILINE)


def run_example(path):
    code = path.read_text()
    if "ricci.compile" in code:
        require_nvrtc()
    for framework in re.findall(r"^import .*?\b(torch|triton)\b", code, re.MULTILINE):
        pytest.importorskip(framework)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(path))  # Triton reads a kernel's source from its file.
    shown = re.sub(r"^ *# ", "", "\n".join(SHOWN.findall(code)), flags=re.MULTILINE)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    actual = printed.getvalue()
    assert doctest.OutputChecker().check_output(shown, actual, flags), f"It shows:\n{shown}\nIt prints:\n{actual}"
