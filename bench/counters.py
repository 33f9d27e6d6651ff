"""Compares the reference device's sectors and wavefronts with Nsight Compute's, on the kernels of the tests' corpus."""

from __future__ import annotations

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import ricci

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import corpus

_OPERATIONS = ("ld", "st", "atom", "red")
METRICS = {
    "global_requests": [f"l1tex__t_requests_pipe_lsu_mem_global_op_{each}.sum" for each in _OPERATIONS],
    "global_sectors": [f"l1tex__t_sectors_pipe_lsu_mem_global_op_{each}.sum" for each in _OPERATIONS],
    "shared_wavefronts": ["memory_l1_wavefronts_shared"],
}


def run(name: str) -> None:
    case = corpus.CASES[name]
    corpus.check(case, ricci.load(corpus.DIRECTORY / case["ptx"]))


def counted(name: str) -> list[int]:
    with ricci.device("cpu"), ricci.profile(counters=True) as profile:
        run(name)
    return [getattr(profile.counters(), count) for count in METRICS]


def measured() -> list[list[int]]:
    """Each case is one launch, so they come in the cases' order."""
    metrics = ",".join(metric for each in METRICS.values() for metric in each)
    command = ["ncu", "--csv", "--clock-control", "none", "--print-units", "base", "--metrics", metrics]
    lines = subprocess.run([*command, sys.executable, __file__, "--run"], capture_output=True, text=True).stdout
    launches: dict[str, dict[str, int]] = {}
    for row in csv.DictReader(line for line in lines.splitlines() if line.startswith('"')):
        value = row["Metric Value"].replace(",", "")
        launches.setdefault(row["ID"], {})[row["Metric Name"]] = 0 if value == "n/a" else int(float(value))
    if len(launches) != len(corpus.CASES):
        raise SystemExit(f"ncu measured {len(launches)} launches of {len(corpus.CASES)}:\n{lines[-2000:]}")
    return [[sum(each.get(metric, 0) for metric in group) for group in METRICS.values()] for each in launches.values()]


def main() -> None:
    if sys.argv[1:] == ["--run"]:
        for name in corpus.CASES:
            run(name)
        return
    ours = [counted(name) for name in corpus.CASES]
    has_gpu = bool(ricci.devices()) and shutil.which("ncu")
    theirs = measured() if has_gpu else [[] for _ in ours]
    print("Requests, sectors and wavefronts: on the reference device, and by Nsight Compute if there is a GPU.")
    for name, own, other in zip(corpus.CASES, ours, theirs, strict=True):
        print(f"{name:<28} {own!s:<28} {'the same' if own == other else other or ''}")
    if has_gpu:
        print(f"{sum(own == other for own, other in zip(ours, theirs, strict=True))} of {len(ours)} are the same.")


if __name__ == "__main__":
    main()
