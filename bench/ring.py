"""The metric ring: the cost of a record, logging in a training step, a flood of records, and `ring_append`.

Contenders run interleaved in one process pinned to two cores. Each figure is a median, and each result is checked.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from common import (
    BURST,
    ROOT,
    RawDriver,
    burst_of,
    compile_c,
    has_driver,
    interleave,
    pin_to_two_cores,
    report_target,
)
from launch_cases import C_LOOP, Case

import ricci
from ricci import templates

sys.path.append(str(ROOT / "tests"))
from support.rings import CASES, AppendCase, flood

STEPS = 20
NAMES = ["loss", *(f"row {index}" for index in range(9))]
SILENT, ITEM, RING, BATCHED = "no logging", ".item()", "the ring", "the ring, in a batch"


def require(condition: bool, what: str) -> None:
    if not condition:
        raise SystemExit(f"Wrong result: {what}.")


def record_cost(torch: Any, rounds: int = 151) -> None:
    driver, loops = RawDriver("libcuda.so.1"), ctypes.CDLL(compile_c(ROOT / "bench/launch_loop.c"))
    case, loss = Case(4, driver, loops.launch_loop, None), torch.full((), 0.25, device="cuda")
    sent = 2 * (rounds + 3) * BURST
    with ricci.MetricRing(32 * sent) as ring:
        bursts = {
            C_LOOP: case.bursts[C_LOOP, "integers"],
            "record(name, scalar)": burst_of("ring.record('loss', a0)", [loss], ring=ring),
            "record(name, scalar, step=step)": burst_of("ring.record('loss', a0, step=_)", [loss], ring=ring),
        }
        interleave(bursts, ricci.synchronize, 3)
        seconds = interleave(bursts, ricci.synchronize, rounds)
    require([record.values.item() for record in ring.drain()] == [0.25] * sent, "the recorded scalars")
    for name, (host, done) in seconds.items():
        print(f"{name:<34}{host / BURST * 1e9:7,.0f} ns on the host, {done / BURST * 1e9:7,.0f} ns to completion")
    for name in list(bursts)[1:]:
        report_target(name, seconds[name][0] / seconds[C_LOOP][0], 1.3, "x C")


class Training:
    """Two wide layers. Every way of logging computes the same ten metrics."""

    def __init__(self, torch: Any, width: int = 4096, rows: int = 3072, device: str = "cuda") -> None:
        torch.manual_seed(0)
        self.torch, options = torch, {"device": device, "dtype": torch.bfloat16}
        first, second = (torch.nn.Linear(width, width, bias=False, **options) for _ in range(2))
        self.model = torch.nn.Sequential(first, torch.nn.ReLU(), second)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.inputs, self.targets = (torch.randn(rows, width, **options) for _ in range(2))
        self.ring, self.advance = ricci.MetricRing(), self.step

    def capture(self) -> None:
        """From now on the step is one CUDA graph, which leaves the host almost idle. Logging stays outside it."""
        graph, side = self.torch.cuda.CUDAGraph(), self.torch.cuda.Stream()
        self.torch.cuda.synchronize()
        with self.torch.cuda.stream(side):
            self.step()
        with self.torch.cuda.graph(graph, stream=side):
            metrics = self.step()
        self.advance = lambda: graph.replay() or metrics

    def step(self) -> list[Any]:
        outputs = self.model(self.inputs)
        loss = self.torch.nn.functional.mse_loss(outputs, self.targets)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return [loss.detach(), *outputs.detach()[: len(NAMES) - 1].float().mean(1)]

    def run(self, way: str, kept: list[Any] | None = None) -> list[tuple[str, int | None, Any]]:
        logged: list[Any] = []
        batch = ricci.Batch() if way == BATCHED else None
        for step in range(STEPS):
            metrics = list(zip(NAMES, self.advance(), strict=True))
            if way == ITEM:
                logged += [(name, step, value.item()) for name, value in metrics]
            elif way != SILENT:
                for name, value in metrics:
                    self.ring.record(name, value, step, batch)
                if batch is not None:
                    batch.submit()
                logged += self.ring.drain()
            if kept is not None:
                kept += [(name, step, value.clone()) for name, value in metrics]
        return logged

    def check(self, way: str) -> None:
        kept: list[Any] = []
        self.ring.drain(wait=True)
        logged = self.run(way, kept) + self.ring.drain(wait=True)
        expected = [(name, step, value.item()) for name, step, value in kept]
        require([(name, step, float(value)) for name, step, value in logged] == expected, f"the log of {way}")


def training_step(training: Training, manner: str, rounds: int = 21) -> None:
    bursts = {way: lambda way=way: training.run(way) for way in (SILENT, ITEM, RING, BATCHED)}
    interleave(bursts, ricci.synchronize, 2)
    seconds = interleave(bursts, ricci.synchronize, rounds)
    for way in (ITEM, RING, BATCHED):
        training.check(way)
    require(training.ring.dropped == 0, "records were dropped in training")
    print(f"\nA training step with {len(NAMES)} metrics, {manner}")
    for way, (host, done) in seconds.items():
        ratio = done / seconds[SILENT][1]
        print(f"{way:<34}{host / STEPS * 1e6:7,.0f} us on the host, {done / STEPS * 1e6:7,.0f} us in all, {ratio:.3f}x")
    report_target(f"{manner}, with {BATCHED}", seconds[BATCHED][1] / seconds[SILENT][1], 1.05, f"x {SILENT}")


def many_records(sent: int) -> None:
    with ricci.MetricRing(overflow="drop") as ring:
        start = time.perf_counter()
        received = flood(ring, sent, ricci.Batch())
        elapsed = time.perf_counter() - start
    print(f"\n{sent:,} records in {elapsed:.1f} s: {received:,} received, exact and in order; {ring.dropped:,} dropped")
    report_target("records neither received nor dropped", abs(sent - received - ring.dropped), 0, "")


def append_times(has_triton: bool, repeats: int = 500, rounds: int = 5) -> None:
    binders: dict[str, Callable[..., tuple[Any, ...]]] = {"ring_append": templates.ring_append().bind}
    if has_triton:
        from support import triton_ring

        borrowed, _compiled = triton_ring.borrow()
        binders["Triton"] = lambda *args: (borrowed, *args, None, None)
    print(f"\n{'us to append (size, count, offset)':<36}" + "".join(f"{name:>14}" for name in binders))
    start, end = ricci.Event(), ricci.Event()
    for shape in CASES:
        case = AppendCase(*shape)
        times: dict[str, list[float]] = {name: [] for name in binders}
        for _ in range(rounds):
            for name, bind in binders.items():
                launcher, *args = bind(*case.args)
                start.record()
                launcher.repeat(repeats, *args)
                end.record()
                end.synchronize()
                times[name].append(start.elapsed_ms(end) * 1e3 / repeats)
                case.check(repeats)
        print(f"{shape!s:<36}" + "".join(f"{statistics.median(each):14.2f}" for each in times.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000, help="how many the flood sends")
    options = parser.parse_args()
    if options.records < 1:
        parser.error("--records is 1 or more")
    torch = importlib.import_module("torch") if has_driver() and importlib.util.find_spec("torch") else None
    if torch is None or not torch.cuda.is_available():
        print("The ring's benchmark needs an NVIDIA GPU and PyTorch with CUDA.")
        return
    print(f"{ricci.device().name}\n")
    training = Training(torch)
    pin_to_two_cores()
    record_cost(torch)
    training_step(training, "eager")
    with torch.autograd.set_multithreading_enabled(False):
        training_step(training, "eager, without autograd's thread")
    training.capture()
    training_step(training, "captured")
    many_records(options.records)
    append_times(has_triton=importlib.util.find_spec("triton") is not None)


if __name__ == "__main__":
    main()
