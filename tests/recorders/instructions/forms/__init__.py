"""Every form, by family."""

import functools

from recorders.instructions.forms import atomics, comparisons, conversions, floats, integers, warps

# Atomics come last, since a bad address would end the context and with it the rest of a recording.
FAMILIES = {
    "integer": integers.arithmetic,
    "bit_field": integers.bit_fields,
    "carry": integers.carries,
    "logic": integers.logic,
    "move": integers.moves,
    "video": integers.video,
    "f32": floats.single,
    "f64": floats.double,
    "half": floats.half,
    "approximate": floats.approximate,
    "comparison": comparisons.comparisons,
    "cvt_integer": conversions.between_integers,
    "cvt_from_integer": conversions.from_integers,
    "cvt_to_integer": conversions.to_integers,
    "cvt_float": conversions.between_floats,
    "cvt_wider_register": conversions.in_wider_registers,
    "warp": warps.warps,
    "atomic": atomics.scalar,
    "atomic_wide": atomics.wide,
}


@functools.cache
def family(name):
    return tuple(FAMILIES[name]())


def every_form():
    return [form for name in FAMILIES for form in family(name)]
