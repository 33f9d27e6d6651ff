"""Operands for matrix instructions, in styles that each bring out one part of the arithmetic."""

import zlib

import numpy as np

from recorders.instructions.formats import FLOATS

STYLES = ("whole", "zeros", "sparse", "usual", "wide", "tiny", "faint", "huge", "edges", "bits")
WIDTHS = {"b1": 8, "s4": 8, "u4": 8, "s8": 8, "u8": 8, "e4m3": 8, "e5m2": 8, "f16": 16, "bf16": 16, "f64": 64}


def random_words(name, count):
    """SplitMix64, so that no library's version can change them."""
    mixed = zlib.crc32(name.encode()) + np.arange(1, count + 1, dtype="u8") * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ mixed >> np.uint64(31)


def pick(name, count, choices):
    return np.array(choices, "u8")[random_words(name, count) % np.uint64(len(choices))]


def operand(name, role, kind, style, nbytes):
    """The bytes of A, B or C. Types of under a byte are filled a byte at a time."""
    width = WIDTHS.get(kind, 32)
    count, name = nbytes * 8 // width, f"{name} {role} {style}"
    if style == "bits":
        bits = random_words(name, count)
    elif kind in FLOATS:
        bits = _floats(name, count, role, FLOATS["f32" if kind == "tf32" else kind], style)
    else:
        bits = _integers(name, count, width, style)
    return bits.astype(f"<u{width // 8}").view("u1")


def _integers(name, count, width, style):
    top = 1 << width - 1
    if style in ("huge", "edges"):
        return pick(name, count, [0, 1, top - 1, top, top + 1, 2 * top - 1, top - 99, top + 99, 0x77, 0x88])
    return random_words(name, count) >> np.uint64(64 - (2 if style == "whole" else min(width, 24)))


def _floats(name, count, role, form, style):
    bias, top = 1 - form.lowest_exponent, (1 << form.exponent) - 2

    def with_exponents(low, high):
        fields = pick(f"{name} exponent", count, range(max(low, 0), min(high, top) + 1))
        rest = random_words(name, count) & np.uint64(form.sign | (1 << form.mantissa) - 1)
        return rest | fields << np.uint64(form.mantissa)

    def one_in(chance, rare, common):
        return np.where(pick(f"{name} chance", count, range(chance)) == 0, rare, common)

    def among(*numbers):
        return pick(f"{name} among", count, [form.encode(sign * each) for each in numbers for sign in (1.0, -1.0)])

    usual, wide = with_exponents(bias - 2, bias + 2), with_exponents(bias - 13, bias + 6)
    if style == "whole":
        return among(0, 1, 2, 3)
    if style == "zeros":  # most sums are of negative zeros alone
        return one_in(32, among(0, 1), np.uint64(form.sign * (role != "b")))
    if style == "sparse":
        return wide if role != "a" else one_in(6, wide, np.uint64(0))
    if style == "tiny":
        return usual if role == "b" else with_exponents(0, 1)
    if style == "faint":  # products below the smallest normal number
        return one_in(2, with_exponents(0, 2), among(0)) if role == "c" else with_exponents(bias // 2 - 8, bias // 2)
    if style == "huge":
        return with_exponents(bias - 4, bias) if role == "b" else with_exponents(top - 2, top)
    if style == "edges":
        specials = [form.infinity, form.infinity | form.sign, form.infinity + 1, form.sign - 1]
        return one_in(
            24, pick(f"{name} special", count, specials), among(0, 0, 1, 1, 1.5, form.tiny, form.normal, form.largest)
        )
    return usual if style == "usual" else wide
