"""Integer operands. Lists of edges start with the most telling, since only the first few are crossed."""

from recorders.instructions.formats import FLOATS

POSITIONS = [0, 1, 31, 32, 33, 256, 64, 16, 63, 15, 0xFFFFFFFF, 255, 8, 65, 17, 257, 7, 0x80000000, 24, 0x10001, 48]
SEGMENTS = [32 - size << 8 for size in (32, 16, 8, 4, 2, 1)]

# Operands that steer an instruction: each is 32 bits wide, and has its edges and its ordinary values.
CONTROLS = {
    "position": (POSITIONS, range(66)),
    "bit": ([0, 31, 1, 16, 30, 15], range(32)),
    "offset": ([0, 1, -1, 2, -2, 32, -32, 31, -31], range(-16, 17)),
    "selector": ([0x3210, 0x7654, 0xBA98, 0xFEDC, 0x0123, 0xFFFF4C81, 1, 2, 3], range(1 << 16)),
    "lane": ([0, 1, 31, 16, 2, 32, -1, 33], range(32)),
    "clamp": (
        [segment | clamp for segment in SEGMENTS for clamp in (31, 0)] + [0xFFFFE0FF, 0x0A15],
        [segment << 8 | clamp for segment in range(32) for clamp in range(32)],
    ),
}


def edges(bits):
    top, half = 1 << bits - 1, 1 << bits // 2
    values = [0, -1, top, top - 1, 1, 0x7F80FF01807F01FE, 2, -2, top + 1, half, half - 1, -7, 3, top - 2, half // 2]
    values += [0x5555555555555555, 0x80017FFF8000FF80, 0x7FFF80007FFF8000, 0x8080808080808080, 0x7F7F7F7F7F7F7F7F]
    for power in (7, 8, 15, 16, 23, 24, 31, 32):
        values += [sign * (1 << power) + step for sign in (1, -1) for step in (-1, 0, 1)]
    return list(dict.fromkeys(value % (1 << bits) for value in values))


def ordinary(bits, stream):
    """Half are short, so that quotients and leading-bit counts vary."""
    length = bits if stream.bits(1) else stream.pick(range(1, bits))
    return stream.bits(length) * stream.pick((1, -1))


def boundaries(bits, target):
    """Integers at and beside the ties of a float type."""
    if target not in FLOATS:
        return []
    mantissa = FLOATS[target].mantissa
    points = [65504, 65520] if target == "f16" else []
    for top in sorted({mantissa + 1, mantissa + 2, 15, 31, 40, bits - 2, bits - 1}):
        if mantissa < top < bits:
            half = 1 << top - mantissa - 1
            points += [(1 << top) + half, (1 << top) + 3 * half, (2 << top) - half]
    return [sign * (point + step) for point in points for step in (-1, 0, 1) for sign in (1, -1)]
