"""Compares the reference device's sectors and wavefronts with Nsight Compute's, in one run of ncu.

Each pattern is a kernel with one access that the assembler cannot merge, so it must match. The kernels of the tests'
corpus show how much the assembler changes. With no GPU or no ncu, it prints only the reference device's counts.
"""

from __future__ import annotations

import argparse
import csv
import functools
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import ricci

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import corpus

_OPERATIONS = ("ld", "st", "atom", "red")
METRICS = {
    "global_requests": [f"l1tex__t_requests_pipe_lsu_mem_global_op_{each}.sum" for each in _OPERATIONS],
    "global_sectors": [f"l1tex__t_sectors_pipe_lsu_mem_global_op_{each}.sum" for each in _OPERATIONS],
    "shared_wavefronts": ["memory_l1_wavefronts_shared"],
}
FROM_CORPUS = "saxpy block_sum transpose softmax blur tiled_matmul stencil_3d t_softmax t_layernorm t_matmul_mma"
LANES = np.arange(32)
_FOUR = "{%r0, %r1, %r2, %r3}"
_SWIZZLED = 128 * (LANES % 16) + 16 * (LANES // 16 ^ LANES % 8)
# An instruction, and the offsets in bytes that its lanes are given in turn.
PATTERNS = {
    "ld.global.u32 %r0, [%global]": [4 * LANES, 4 * LANES + 4, 8 * LANES, 128 * LANES, 0 * LANES],
    "ld.global.u8 %r0, [%global]": [LANES, 33 * LANES],
    f"ld.global.v4.u32 {_FOUR}, [%global]": [16 * LANES, 48 * LANES],
    "st.global.u32 [%global], %r0": [4 * LANES, 12 * LANES],
    "red.global.add.f32 [%global], %r0": [4 * LANES],
    "ld.volatile.shared.u32 %r0, [%shared]": [4 * LANES, 0 * LANES, 8 * LANES, 128 * LANES, 132 * LANES],
    "ld.volatile.shared.v2.u32 {%r0, %r1}, [%shared]": [8 * LANES, 8 * (LANES // 2), 16 * LANES],
    f"ld.volatile.shared.v4.u32 {_FOUR}, [%shared]": [16 * LANES, 32 * LANES, 0 * LANES, _SWIZZLED],
    "st.volatile.shared.u8 [%shared], %r0": [LANES, 128 * LANES],
    "st.volatile.shared.v2.u32 [%shared], {%r0, %r1}": [8 * LANES, 8 * (LANES // 2)],
    f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {_FOUR}, [%shared]": [16 * LANES, 128 * LANES, 144 * LANES, _SWIZZLED],
    "ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%r0, %r1}, [%shared]": [64 * LANES, _SWIZZLED],
    f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [%shared], {_FOUR}": [128 * LANES, _SWIZZLED],
}
# The load of the offsets and the store of the result add 2 requests and 8 sectors to each.
KERNEL = """.version 8.0\n.target sm_90\n.address_size 64
.extern .shared .align 128 .b8 tile[];
.visible .entry pattern(.param .u64 memory) {
    .reg .b32 %r<4>, %shared; .reg .b64 %base, %own, %global;
    ld.param.u64 %base, [memory]; mov.u32 %r0, %tid.x; mad.wide.u32 %own, %r0, 4, %base; ld.global.u32 %r1, [%own];
    mov.u32 %shared, tile; add.u32 %shared, %shared, %r1;
    mad.wide.u32 %global, %r1, 1, %base; add.u64 %global, %global, 256; mov.u32 %r2, %r0; mov.u32 %r3, %r1;
    INSTRUCTION;
    lop3.b32 %r0, %r0, %r1, %r2, 0x96; add.u32 %r0, %r0, %r3; st.global.u32 [%own+128], %r0; ret;
}"""


def run_pattern(instruction: str, offsets: np.ndarray) -> None:
    memory = ricci.array(np.pad(offsets.astype("int32"), (0, 2048)))
    ricci.load(KERNEL.replace("INSTRUCTION", instruction))["pattern"].configure(1, 32, shared=8192)(memory)
    memory.numpy()


def run_from_corpus(name: str) -> None:
    case = corpus.CASES[name]
    corpus.check(case, ricci.load(corpus.DIRECTORY / case["ptx"]))


def cases(whole_corpus: bool) -> dict[str, Callable[[], None]]:
    """Each makes one launch."""
    found: dict[str, Callable[[], None]] = {}
    for instruction, layouts in PATTERNS.items():
        for offsets in layouts:
            name = f"{instruction.split()[0]} at {', '.join(map(str, offsets[[0, 1, 8]]))}"
            found[name] = functools.partial(run_pattern, instruction, offsets)
    names = corpus.CASES if whole_corpus else FROM_CORPUS.split()
    return found | {name: functools.partial(run_from_corpus, name) for name in names}


def counted(run: Callable[[], None]) -> list[int]:
    with ricci.device("cpu"), ricci.profile(counters=True) as profile:
        run()
    return [getattr(profile.counters(), count) for count in METRICS]


def measured(count: int) -> list[list[int]]:
    metrics = ",".join(metric for each in METRICS.values() for metric in each)
    command = ["ncu", "--csv", "--clock-control", "none", "--print-units", "base", "--metrics", metrics]
    result = subprocess.run([*command, sys.executable, *sys.argv, "--run"], capture_output=True, text=True)
    launches: dict[str, dict[str, int]] = {}
    for row in csv.DictReader(line for line in result.stdout.splitlines() if line.startswith('"')):
        value = row["Metric Value"].replace(",", "").partition(" ")[0]
        launches.setdefault(row["ID"], {})[row["Metric Name"]] = 0 if value == "n/a" else int(float(value))
    if len(launches) != count:
        printed = result.stdout[-2000:] + result.stderr[-2000:]
        raise SystemExit(f"ncu measured {len(launches)} launches of {count}:\n{printed}")
    return [[sum(each.get(metric, 0) for metric in group) for group in METRICS.values()] for each in launches.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", action="store_true", help="all of the corpus, and not only ten of its kernels")
    parser.add_argument("--run", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    chosen = cases(options.corpus)
    if options.run:
        for run in chosen.values():
            run()
        return
    ours = [counted(run) for run in chosen.values()]
    has_gpu = bool(ricci.devices()) and shutil.which("ncu")
    theirs = measured(len(ours)) if has_gpu else [[] for _ in ours]
    print("A pattern has the offsets of lanes 0, 1 and 8.")
    print("Requests, sectors and wavefronts: on the reference device, and by Nsight Compute if there is a GPU.")
    for name, own, other in zip(chosen, ours, theirs, strict=True):
        print(f"{name:<64} {own!s:<24} {'the same' if own == other else other or ''}")
    if has_gpu:
        print(f"{sum(own == other for own, other in zip(ours, theirs, strict=True))} of {len(ours)} are the same.")


if __name__ == "__main__":
    main()
