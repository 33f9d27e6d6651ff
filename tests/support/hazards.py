"""The pairs of kernels in tests/data/hazards, each with one hazard and its cure, and how to launch them."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ricci

FOLDER = Path(__file__).parents[1] / "data" / "hazards"
_HEADING = re.compile(r"^// (\w+) (\d+) (\d+) ?(\w*): (.+)\nPAIR\((\w+)\)", re.MULTILINE)
_LENGTH = 4096


class Pair(NamedTuple):
    file: Path
    name: str
    kind: str
    grid: int
    block: int
    option: str
    words: str


PAIRS = {
    name: Pair(file, name, kind, int(grid), int(block), option, words)
    for file in sorted(FOLDER.glob("*.cu"))
    for kind, grid, block, option, words, name in _HEADING.findall(file.read_text())
}


@functools.cache
def module(file):
    return ricci.compile(file, arch="sm_90a")


def launch(pair, variant):
    """Runs the "bug" or the "cure" on the current device, and waits for it."""
    kernel = module(pair.file)[f"{pair.name}_{variant}"]
    a, b = ricci.array(np.arange(_LENGTH, dtype="int32")), ricci.zeros(_LENGTH, "int32")
    if pair.option == "empty":
        b = ricci.empty(_LENGTH, "int32")
    elif pair.option == "neighbours":
        a, b = a[:64], a[64:128]
    elif pair.option == "gaps":
        b = ricci.strided(np.asarray(ricci.pinned((4, 32), "int32"))[:, :30])
    launcher = functools.partial(kernel.configure, pair.grid, pair.block)
    if pair.option == "streams":
        ricci.synchronize()
        first, second = ricci.Stream(), ricci.Stream()
        launcher(stream=first)(a.ptr, b.ptr)
        launcher(stream=second)(b.ptr, a.ptr)
    else:
        launcher(cluster=pair.grid if pair.option == "cluster" else None)(a, b)
    if pair.option == "dependent":
        launcher(pdl=True)(b, a)
    ricci.synchronize()
