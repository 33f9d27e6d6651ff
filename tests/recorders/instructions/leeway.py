"""Where an answer may differ from the recorded one."""

import math
import re

import numpy as np

from recorders.instructions.formats import FLOATS, split, storage


def _angle(x):
    # Beyond 100 pi the ISA promises nothing, so any sine will do.
    return np.select([abs(x) <= 2 * math.pi, abs(x) <= 100 * math.pi], [2**-20.5, 2**-14.7], 2)


def _logarithm(x):
    return np.where((x > 0.5) & (x < 2), 2**-22, 0)


# The PTX ISA's largest errors. The first match holds. An absolute error is a function of the first operand.
ERRORS = {
    # Those two places may lie on either side of where flushing starts.
    r"div\.(approx|full)\.ftz": {"ulps": 2, "absolute": lambda x: 2**-126},
    r"div\.(approx|full)": {"ulps": 2},
    r"rcp\.approx.*\.f32": {"ulps": 1},
    r"sqrt\.approx": {"relative": 2**-23},
    r"rsqrt\.approx.*\.f32": {"relative": 2**-22.9},
    r"(sin|cos)\.approx": {"absolute": _angle},
    r"lg2\.approx": {"relative": 2**-22, "absolute": _logarithm},
    r"ex2\.approx.*\.f32": {"ulps": 2},
    r"ex2\.approx\.f16": {"relative": 2**-9.9, "absolute": lambda x: 2**-24},  # no relative bound can hold near 0
    r"ex2\.approx\.ftz\.bf16": {"relative": 2**-7},
    r"tanh\.approx\.f32": {"relative": 2**-11},
    r"tanh\.approx\.f16": {"absolute": lambda x: 2**-10.987},
    r"tanh\.approx\.bf16": {"absolute": lambda x: 2**-8},
    # The ISA gives no figure for these. The first two compute only the upper word, so its last place is allowed.
    r"(rcp|rsqrt)\.approx\.ftz\.f64": {"ulps": 2**32, "exact_bits": 2**32 - 1},
    r"rsqrt\.approx\.f64": {"ulps": 2},
}


def _either_nan(form, got, want):
    f64 = FLOATS["f64"]
    payload = np.uint64(f64.quiet - 1)
    nans = [np.isnan(f64.decode(column)) for column in form.inputs]
    inherited = [nan & ((column ^ got) & payload == 0) for nan, column in zip(nans, form.inputs, strict=True)]
    both = np.isnan(f64.decode(got)) & np.isnan(f64.decode(want))
    return both & (np.sum(nans, axis=0) > 1) & np.any(inherited, axis=0)


# What the ISA leaves open. Each rule gives the rows in which the form's last result is acceptable all the same.
UNSPECIFIED = {
    # Which payload survives among several NaNs turns on the operand order that ptxas picks.
    r"(add|sub|mul|fma|mad|div|min|max|atom|red)\..*f64": _either_nan,
}


def _special(values):
    return ~np.isfinite(values) | (values == 0)


def _within(form, got, want, ulps=0, relative=0, absolute=lambda x: 0, exact_bits=0):
    element, lanes = split(form.results[0])
    kind = FLOATS[element]
    got, want, *inputs = (column.view(storage(element)) for column in (got, want, *form.inputs))
    ours, theirs, *operands = map(kind.decode, (got, want, *inputs))
    with np.errstate(all="ignore"):
        size, floor = np.maximum(abs(ours), abs(theirs)), absolute(operands[0])
        # The error is measured from the true value, which a correct answer misses by up to half a place.
        allowed = np.maximum(floor, relative * size) + (ulps + 0.5) * kind.ulp(size)
        close = abs(ours - theirs) <= np.maximum(allowed, kind.ulp(size))
    close &= np.isfinite(size) & ~np.any([_special(each) for each in operands], axis=0)
    # Under an absolute bound a zero is no special value: sin(pi) may or may not be one.
    close &= (np.asarray(floor) > 0) | ~(_special(ours) | _special(theirs))
    close &= (got ^ want) & got.dtype.type(exact_bits) == 0
    return (close | (got == want)).reshape(-1, lanes).all(axis=1)


def acceptable(form, got, want):
    """For each row, whether all of its results will do."""
    good = [ours == theirs for ours, theirs in zip(got, want, strict=True)]
    if not np.all(good):
        if error := next((each for pattern, each in ERRORS.items() if re.match(pattern, form.name)), None):
            good[0] = _within(form, got[0], want[0], **error)
        for pattern, rule in UNSPECIFIED.items():
            if re.match(pattern, form.name):
                good[-1] |= rule(form, got[-1], want[-1])
    return np.all(good, axis=0)
