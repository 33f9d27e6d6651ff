"""Builds and steers the stand-in for CUPTI in libcupti.c."""

import ctypes
import subprocess
from pathlib import Path

DEFAULTS = {"version": 130000, "held_outside": 0, "enable_error": 0, "hoards": 0, "has_clock": 0}


def build(directory, soname="libcupti-standin.so"):
    library, source = Path(directory, soname), Path(__file__).with_name("libcupti.c")
    flags = ["-O1", "-shared", "-fPIC", "-pthread", f"-Wl,-Bsymbolic,-soname,{soname}"]
    subprocess.run(["cc", *flags, "-o", library, source], check=True)
    return library


class StandInCupti:
    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.names = []  # records point at them
        self.library.cuptiFinalize()
        self.set(**DEFAULTS)

    def __getitem__(self, knob):
        return ctypes.c_int.in_dll(self.library, f"standin_{knob}").value

    def set(self, **knobs):
        for knob, value in knobs.items():
            ctypes.c_int.in_dll(self.library, f"standin_{knob}").value = value

    def emit(self, name, times=1, *, start=1_700_000_000 * 10**9, ns=1000, growth=0, grid=5, kind=0):
        self.names.append(name.encode() if isinstance(name, str) else name)
        self.library.standin_emit(self.names[-1], *map(ctypes.c_long, (times, start, ns, growth)), grid, kind)
