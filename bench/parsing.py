"""How long reading the signatures of a large PTX file takes, and how that grows. Needs no GPU.

Each file is one of the tests' or the examples', repeated under new names. Sizes alternate, and each figure is a median.
"""

from __future__ import annotations

import re

from common import ROOT, interleave, report_target

from ricci.ptx import source

MEGABYTE = 1_000_000
MODELS = {
    "nvcc": "tests/data/corpus/learning.ptx",
    "nvcc -G": "tests/data/corpus/debug.ptx",
    "Triton": "tests/data/corpus/t_softmax.ptx",
    "tiny kernels": "examples/saxpy.ptx",
}


def repeated(model: str, nbytes: int) -> tuple[bytes, int]:
    """PTX of about that size, and its number of kernels."""
    header, body = re.split(r"(?<=\.address_size 64)", model, maxsplit=1)
    names = re.findall(r"\.entry\s+(\w+)", body)
    marked = re.sub("|".join(sorted(names, key=len, reverse=True)), "\\g<0>_\0", body)
    copies = []
    while nbytes > 0:
        copies.append(marked.replace("\0", str(len(copies))))
        nbytes -= len(copies[-1])
    return (header + "".join(copies)).encode(), len(copies) * len(names)


def main() -> None:
    for label, path in MODELS.items():
        files = {size: repeated((ROOT / path).read_text(), size * MEGABYTE) for size in (5, 50)}

        def read(size: int, files: dict[int, tuple[bytes, int]] = files) -> None:
            data, kernels = files[size]
            if len(source.read(data)[0].entries or ()) != kernels:
                raise SystemExit("Wrong result: the number of kernels.")

        seconds = interleave({size: lambda size=size: read(size) for size in files}, lambda: None, rounds=3)
        report_target(f"50 MB, {label} ({files[50][1]:,} kernels)", seconds[50][0], 2, " s")
        report_target("  its time for each byte, over that at 5 MB", seconds[50][0] / seconds[5][0] / 10, 1.5, "x")


if __name__ == "__main__":
    main()
