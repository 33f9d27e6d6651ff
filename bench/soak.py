"""Whether memory stays flat over ten million launches, and over 10,000 lives of each resource.

Each load first runs for a tenth of its length, or 1,000 turns, to fill pools and caches. Growth is measured after that.
Nothing else may use the GPU meanwhile. Without one, this runs a shorter soak on the reference device.
"""

from __future__ import annotations

import argparse
import gc
import os
import shutil
import subprocess
import tempfile
import time
import types
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import ROOT, has_driver, report_target

import ricci
import ricci.lang

MIB = 1 << 20
SAXPY, SIGNATURE = ROOT / "examples/saxpy.ptx", "f32 a, const f32* x, f32* y, i32 n"
BURST = 50


class Loads:
    """Each method is one turn of a load. `added` follows what the launches must have added to `y`."""

    def __init__(self) -> None:
        self.kernel = ricci.load(SAXPY).kernel("saxpy", SIGNATURE)
        self.x, self.y = ricci.array(np.ones(32, "float32")), ricci.zeros(32, "float32")
        self.replayed = self.kernel.configure(1, 32, replay=True)
        source = "fn f(y: f32[32], x: f32[32]) -> f32[32] { y + gather(x, iota(32)) }"
        self.increment = ricci.lang.loads(source, backend="ptx").f
        self.code, self.added = quickest_to_load(), 0

    def add_one(self, kernel: ricci.Kernel, x: object) -> None:
        kernel[1, 32](1.0, x, self.y, 32)
        self.added += 1

    def plain(self) -> None:
        for _ in range(BURST):
            self.add_one(self.kernel, self.x)

    def replay(self) -> None:
        for index in range(BURST):
            self.replayed(float(index % 2), self.x, self.y, 32)
        self.added += BURST // 2

    def batched(self) -> None:
        with ricci.Batch() as batch:
            for index in range(BURST):
                batch.add(self.kernel[1, 32], float((index + self.added) % 2), self.x, self.y, 32)
        self.added += BURST // 2  # odd, so every node changes each time

    def array(self) -> None:
        with ricci.empty(1024, "float32") as x:
            self.add_one(self.kernel, x.fill(1))

    def exported_array(self) -> None:
        with ricci.empty(1024, "float32") as x:
            self.add_one(self.kernel, x.fill(1))
            x.__dlpack__()

    def foreign_array(self) -> None:
        """One that names no stream, so that Ricci must hold it until the launch is over."""
        x = ricci.empty(1024, "float32").fill(1)
        interface = {**x.__cuda_array_interface__, "stream": None}
        self.add_one(self.kernel, types.SimpleNamespace(__cuda_array_interface__=interface, owner=x))

    def pinned_array(self) -> None:
        with ricci.pinned(1024, "float32") as x:
            self.add_one(self.kernel, x.fill(1))

    def stream(self) -> None:
        with ricci.Stream() as stream:
            self.add_one(self.kernel, self.x)
        stream.close()

    def event(self) -> None:
        with ricci.Event() as event:
            event.record()

    def module(self) -> None:
        with ricci.load(self.code) as module:
            self.add_one(module.kernel("saxpy", SIGNATURE), self.x)

    def tensor_map(self) -> None:
        ricci.TensorMap(ricci.empty((8, 32), "float32"), (8, 32))

    def graph(self) -> None:
        with ricci.Batch() as batch:
            batch.add(self.kernel[1, 32], 1.0, self.x, self.y, 32)
            with batch.graph() as graph:
                graph.launch()
        self.added += 1

    def metric_ring(self) -> None:
        with ricci.MetricRing(4096) as ring:
            ring.record("x", self.x[:1])
        if [record.values[0] for record in ring.drain()] != [1]:
            raise SystemExit("Wrong result: a ring's record.")

    def compiled_call(self) -> None:
        self.y = self.increment(self.y, self.x, donate=("y",) * (self.added % 2))
        self.added += 1

    def check(self) -> None:
        if (self.y.numpy() != self.added).any():
            raise SystemExit("Wrong result: the sum of the launches.")
        self.y.fill(0)
        self.added = 0


def quickest_to_load() -> bytes:
    if ricci.device().is_reference or not shutil.which("ptxas"):
        return SAXPY.read_bytes()
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["ptxas", f"-arch={ricci.device().target}", SAXPY, "-o", f"{directory}/k"], check=True)
        return Path(directory, "k").read_bytes()


def memory_in_use() -> tuple[int, int]:
    """(resident on the host, taken on the device), in bytes."""
    gc.collect()
    ricci.synchronize()
    ricci.synchronize()  # the pool gives back what the first wait freed
    free, total = ricci.device().memory_info()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"), total - free


def soak(loads: Loads, turn: Callable[[], None], turns: int, label: str) -> tuple[float, float]:
    for _ in range(max(turns // 10, 1000)):
        turn()
    loads.check()
    before, start = memory_in_use(), time.perf_counter()
    for _ in range(turns):
        turn()
    loads.check()
    host, device = ((now - then) / MIB for now, then in zip(memory_in_use(), before, strict=True))
    print(f"{label:<36}{time.perf_counter() - start:8.1f}{host:+12.2f}{device:+12.2f}", flush=True)
    return host, device


def main() -> None:
    on_gpu = has_driver()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=10_000_000 if on_gpu else 100_000)
    parser.add_argument("--lives", type=int, default=10_000 if on_gpu else 2000)
    options = parser.parse_args()
    with ricci.device(None if on_gpu else "cpu") as device:
        print(f"{device.name:<36}{'seconds':>8}{'host MiB':>12}{'device MiB':>12}")
        loads, growths = Loads(), []
        for turn, share in ((loads.plain, 0.4), (loads.replay, 0.2), (loads.batched, 0.4)):
            turns = round(options.launches * share / BURST)
            growths.append(soak(loads, turn, turns, f"{turns * BURST:,} launches, {turn.__name__}"))
        resources = [loads.array, loads.exported_array, loads.stream, loads.event, loads.graph, loads.module]
        resources += [loads.pinned_array, loads.metric_ring, loads.compiled_call] + [loads.foreign_array] * on_gpu
        resources += [loads.tensor_map] * (device.compute_capability >= (9, 0))
        for turn in resources:
            growths.append(soak(loads, turn, options.lives, f"{options.lives:,} of {turn.__name__.replace('_', ' ')}"))
    targets = [report_target("the largest growth on the host", max(host for host, _ in growths), 1, " MiB")]
    if on_gpu:
        targets += [report_target("the largest growth on the device", max(each for _, each in growths), 0, " MiB")]
    raise SystemExit(not all(target["met"] for target in targets))


if __name__ == "__main__":
    main()
