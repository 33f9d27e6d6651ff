"""Tries an installed Ricci as a new user would, on the reference device. It needs the extra nvrtc, but on macOS."""

import importlib
import os
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = [
    "ricci/py.typed",
    "ricci/_core/launch/launcher.pyi",
    "ricci/lang/prelude.ri",
    "ricci/tools/cudart/support.c",
    "pytest_ricci.py",
]


def python(*arguments):
    with tempfile.TemporaryDirectory() as elsewhere:  # so that a checkout cannot hide the installed copy
        environment = {**os.environ, "RICCI_DEVICE": "cpu"}
        return subprocess.check_output(
            [sys.executable, *map(str, arguments)], cwd=elsewhere, env=environment, text=True
        )


def check_files():
    files = [each.as_posix() for each in metadata.files("ricci")]
    assert not set(DATA) - set(files), f"missing: {set(DATA) - set(files)}"
    foreign = [each for each in files if each.endswith((".h", ".dll", ".dylib")) or ".libs/" in each]
    assert not foreign, f"the wheel must carry no header or library of anyone else's: {foreign}"
    for name in files:
        if name.endswith((".so", ".pyd")):
            importlib.import_module(name.partition(".")[0].replace("/", "."))


def main():
    check_files()
    print(python("-m", "ricci", "doctor"))
    assert "[1. 3. 5. 7. 9.]" in python(ROOT / "examples/saxpy.py")
    python("-m", "ricci", "check", ROOT / "examples/gpt.ri")
    if sys.platform != "darwin":
        tutorial = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
        printed = python("-c", "\n".join(re.findall(r"```python\n(.*?)```", tutorial, re.DOTALL)))
        assert "out-of-bounds read of 4 bytes" in printed
        assert printed.endswith("[1.75 2.75 3.75]\n")
    print("The installed copy works.")


if __name__ == "__main__":
    main()
