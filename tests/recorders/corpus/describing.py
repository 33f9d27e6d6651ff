"""How a launch is described for record.py. Each case is a function that gets a seeded generator."""

import dataclasses
import re
import zlib
from pathlib import Path

import numpy as np

LAUNCHES = {}
# One unit in the last place, for a result that can land on either side of a rounding boundary.
F16_ULP, BF16_ULP = 2.0**-10, 2.0**-7


class Argument:
    """An array with keys of its own in cases.json."""

    def __init__(self, array, **options):
        self.array, self.options = array, options


@dataclasses.dataclass
class Launch:
    ptx: str
    grid: list
    block: list
    args: list
    # What NumPy expects in the arguments at these positions.
    meaning: dict
    tolerance: float = 0
    shared: int = 0
    cooperative: bool = False
    symbols: dict = dataclasses.field(default_factory=dict)
    slack: float = 0  # how far from `meaning` a result may be, where that is more than its tolerance suggests
    cluster: list | None = None
    entry: str | None = None  # if it is not the case's name


def case(function, name=None):
    LAUNCHES[name or function.__name__] = function
    return function


def build(name):
    with np.errstate(all="ignore"):
        return LAUNCHES[name](np.random.default_rng(zlib.crc32(name.encode())))


def triton(name, programs, args, meaning, tolerance=0):
    ptx = Path(__file__).with_name(f"{name}.ptx").read_text()
    threads, shared = (int(re.search(rf"{key} (\d+)", ptx)[1]) for key in (r"\.reqntid", "Dynamic shared bytes:"))
    each = re.search(r"Scratch bytes: (\d+)", ptx)
    scratch = Argument(np.zeros(programs * int(each[1]), "u1"), unchecked=True) if each else np.uint64(0)
    args, entry = [*args, scratch, np.uint64(0)], re.search(r"\.entry (\w+)", ptx)[1]
    return Launch(f"{name}.ptx", [programs], [threads], args, meaning, tolerance, shared, entry=entry)


def normal(rng, shape, dtype="f4", scale=1, mean=0):
    return rng.normal(mean, scale, shape).astype(dtype)


def bits(rng, shape, dtype="u4"):
    return rng.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def blank(shape, dtype="f4"):
    """An output. It is not zero, so that a missing store of zero shows."""
    return np.full(shape, 77).astype(dtype)
