"""The reference device on one core and on all, beside Triton's interpreter. Every result is checked.

Each contender runs in a process of its own, and they take turns. No GPU is used.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import ROOT, report_target


class Case(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    constants: dict[str, int]
    dtype: str
    shape: tuple[int, ...]
    inputs: int
    expected: Callable[..., np.ndarray]


class Times(NamedTuple):
    wall: float
    cpu: float


def softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)  # type: ignore[no-any-return]


def attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    return softmax(q @ k.swapaxes(1, 2) * q.shape[-1] ** -0.5) @ v  # type: ignore[no-any-return]


def cases(scale: int) -> dict[str, Case]:
    n, rows, heads = 512 * scale, 1024 * scale**3, scale**3
    tiles = (n // 64, n // 64), {"N": n, "TILE": 64, "STEP": 32}
    by_head = (16, heads), {"N": 1024, "TILE": 64, "WIDTH": 64}
    return {
        "matmul f16": Case("matmul", *tiles, "float16", (n, n), 2, np.matmul),
        "matmul f32": Case("matmul", *tiles, "float32", (n, n), 2, np.matmul),
        "softmax": Case("softmax", (rows,), {"N": 2048}, "float32", (rows, 2048), 1, softmax),
        "attention": Case("attention", *by_head, "float16", (heads, 1024, 64), 3, attention),
    }


def compile_all(folder: Path, scale: int) -> None:
    import cores_kernels
    import triton
    from triton.backends.compiler import GPUTarget

    for name, case in cases(scale).items():
        function, pointers = getattr(cores_kernels, case.kernel), range(case.inputs + 1)
        types = {function.arg_names[at]: f"*fp{case.dtype[-2:]}" for at in pointers}
        aligned = {(at,): [["tt.divisibility", 16]] for at in pointers}
        signature = types | dict.fromkeys(case.constants, "constexpr")
        source = triton.compiler.ASTSource(function, signature, case.constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32))
        (folder / name).write_text(json.dumps([compiled.asm["ptx"], compiled.metadata.shared]))


def timed(launch: Callable[..., object], *args: object, **constants: int) -> Times:
    start = time.perf_counter(), time.process_time()
    launch(*args, **constants)
    return Times(time.perf_counter() - start[0], time.process_time() - start[1])


def time_on_ricci(file: Path, case: Case, arrays: list[np.ndarray], is_checked: bool) -> Times:
    import ricci

    ptx, shared = json.loads(file.read_text())
    with ricci.device("cpu"), ricci.sanitize() if is_checked else contextlib.nullcontext():
        kernel = ricci.load(ptx)[case.kernel]
        arguments = *arrays, *[0] * (len(kernel.params) - len(arrays))  # Triton adds pointers to scratch memory
        kernel.configure(1, 128, shared=shared)(*arguments)
        return timed(kernel.configure(case.grid, 128, shared=shared), *arguments)


def time_on_interpreter(case: Case, arrays: list[np.ndarray]) -> Times:
    import cores_kernels
    import torch

    function, tensors = getattr(cores_kernels, case.kernel), list(map(torch.from_numpy, arrays))
    function[1,](*tensors, **case.constants)
    return timed(function[case.grid], *tensors, **case.constants)


def run_all(folder: Path, options: argparse.Namespace) -> dict[str, Times]:
    seconds = {}
    for name, case in cases(options.scale).items():
        inputs = np.random.default_rng(0).standard_normal((case.inputs, *case.shape), "float32").astype(case.dtype)
        arrays = [*inputs, np.full_like(inputs[0], np.nan)]
        if "TRITON_INTERPRET" in os.environ:
            seconds[name] = time_on_interpreter(case, arrays)
        else:
            seconds[name] = time_on_ricci(folder / name, case, arrays, options.checked)
        wanted = case.expected(*inputs.astype("float32"))
        np.testing.assert_allclose(arrays[-1], wanted, rtol=2e-3, atol=1e-3 * abs(wanted).mean() * case.inputs**2)
    return seconds


def compare(folder: str, options: argparse.Namespace) -> None:
    cores = len(os.sched_getaffinity(0))
    contenders: dict[str, dict[str, str]] = {
        "one core": {"RICCI_WORKERS": "1", "PYTHONPATH": str(ROOT)},
        "all cores": {"RICCI_WORKERS": str(cores), "PYTHONPATH": str(ROOT)},
        **({} if options.no_interpreter else {"interpreter": {"TRITON_INTERPRET": "1"}}),
        **({"baseline": {"RICCI_WORKERS": "1", "PYTHONPATH": options.baseline}} if options.baseline else {}),
    }
    rounds: dict[str, list[Any]] = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name, variables in contenders.items():
            command = [sys.executable, __file__, *sys.argv[1:], "--run", folder]
            environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", **variables}
            rounds[name].append(json.loads(subprocess.check_output(command, env=environment)))
    print(f"Seconds of wall time (and of CPU time), the least of {options.rounds} rounds, with {cores} cores.")
    for case in cases(options.scale):
        best = {name: Times(*np.min([each[case] for each in results], axis=0)) for name, results in rounds.items()}
        print(f"{case}: " + ", ".join(f"{name} {wall:.3f} ({cpu:.3f})" for name, (wall, cpu) in best.items()))
        if cores >= 16:
            gain = best["one core"].wall / best["all cores"].wall
            report_target(f"{case}, {cores} cores over one", gain, 10, "x", at_least=True)
        if options.baseline:
            gain = best["baseline"].cpu / best["one core"].cpu
            report_target(f"{case}, one core over the baseline", gain, 1.5, "x", at_least=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", help="a built checkout of an earlier Ricci, to compare with on one core")
    parser.add_argument("--checked", action="store_true", help="run inside ricci.sanitize()")
    parser.add_argument("--no-interpreter", action="store_true", help="leave out Triton's, which takes a minute")
    parser.add_argument("--scale", type=int, default=2, help="the work grows with its cube")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--run", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        print(json.dumps(run_all(options.run, options)))
        return
    with tempfile.TemporaryDirectory() as folder:
        compile_all(Path(folder), options.scale)
        compare(folder, options)


if __name__ == "__main__":
    main()
