"""Builds and steers the stand-in driver in libcuda.c."""

import atexit
import contextlib
import ctypes
import functools
import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import ricci
from ricci._core.device import pool
from ricci._core.launch import executable

ROOT = Path(__file__).parents[2]
DEFAULTS = {"max_threads": 1024, "static_shared": 0, "required_cluster": 0, "busy": 0, "param_count": 0}


@functools.cache
def build(*flags):
    directory = tempfile.mkdtemp(prefix="ricci-standin-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    library = Path(directory, "libcuda.so.1")
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-Wl,-Bsymbolic", *flags, "-o", library, source], check=True)
    return library


def run_python(*arguments, library="standin", cwd=ROOT, **environment):
    """Runs a fresh Python. `library` is a path, "standin", or None for whatever is installed."""
    merged = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    merged.pop("RICCI_LIBCUDA", None)
    if library:
        merged["RICCI_LIBCUDA"] = str(build() if library == "standin" else library)
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=merged, cwd=cwd, capture_output=True, text=True, timeout=500)


def run_script(script, **options):
    """The standard output of a script that must succeed."""
    result = run_python("-c", script, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


class StandIn:
    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.library.standin_take_log.restype = ctypes.c_char_p

    def set(self, **knobs):
        for name, value in knobs.items():
            kind = ctypes.c_size_t if name == "capturing" else ctypes.c_int
            kind.in_dll(self.library, f"standin_{name}").value = value

    def reset(self):
        self.set(capturing=0, capture_blocks=0, countdown=0, sticky=0, **DEFAULTS)
        self.destroy_captured_graph()
        self.fail("", 0)
        self.context = 0

    def destroy_captured_graph(self):
        self.library.standin_destroy_captured_graph()

    def fail(self, function, code):
        (ctypes.c_char * 64).in_dll(self.library, "standin_failing").value = function.encode()
        self.set(failure=code)

    def fail_in_turn(self, turn, code):
        """Makes one call fail, whichever it is: the next if `turn` is 1."""
        ctypes.c_char_p.in_dll(self.library, "standin_victim").value = None
        self.set(failure=code, countdown=turn)

    def victim(self):
        """Ends `fail_in_turn`, and names the call that failed, if one did."""
        self.set(countdown=0)
        name = ctypes.c_char_p.in_dll(self.library, "standin_victim").value
        return name and name.decode()

    @property
    def capture_mode(self):
        mode = ctypes.c_int(0)
        self.library.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        return mode.value

    def expect(self, sizes):
        """Tells the driver how many bytes to log from each parameter."""
        (ctypes.c_int * 8192).in_dll(self.library, "standin_param_sizes")[: len(sizes)] = sizes
        self.set(param_count=len(sizes))

    def log(self, *calls):
        """The calls since the last look, or only those of the given kinds. Ricci's pool frees its memory first."""
        for gpu in ricci.devices():
            pool.drop_spares(gpu)
        entries = [json.loads(line) for line in self.library.standin_take_log().splitlines()]
        return [entry for entry in entries if not calls or entry["call"] in calls]

    def order(self):
        """The launches and waits since the last look, as short tuples."""
        return [
            (entry["call"], entry["stream"], *([entry["for"]] if "for" in entry else []))
            for entry in self.log("launch", "wait")
        ]

    def register(self, array, device):
        """Presents a NumPy array's memory as that of a GPU, or as pinned if `device` is -1."""
        self.library.standin_register(ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes), device)

    def forget(self, array):
        self.library.standin_forget(ctypes.c_void_p(array.ctypes.data))

    @property
    def context(self):
        """This thread's context: 0 for none, or else the GPU's index plus one."""
        value = ctypes.c_size_t()
        self.library.cuCtxGetCurrent(ctypes.byref(value))
        return value.value

    @context.setter
    def context(self, value):
        self.library.cuCtxSetCurrent(ctypes.c_size_t(value))

    def settle(self, collects=True):
        """Frees all that can be freed, and returns the number of live driver handles."""
        for gpu in ricci.devices():
            with gpu, ricci.Stream() as stream:
                # Each device makes a few handles once, and keeps them.
                self.set(capturing=stream.handle)
                array = ricci.empty(1, "int8")  # on the device's private stream
                self.set(capturing=0)
                self.destroy_captured_graph()
            with gpu:
                array.fill(0)
            with stream:
                array.fill(0)
            stream.close()
        del array
        executable.clear_cache()
        if collects:
            gc.collect(1)
        for gpu in ricci.devices() * 2:
            gpu.synchronize()
            gpu.empty_cache()
        self.log()
        return self.live

    @contextlib.contextmanager
    def keeping(self):
        """The handles that this block leaves behind are meant to stay."""
        yield
        self.allowed = self.settle()

    @property
    def live(self):
        return ctypes.c_int.in_dll(self.library, "standin_live").value
