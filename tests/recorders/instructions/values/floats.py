"""Float operands, as bits. Lists of edges start with the most telling, since only the first few are crossed."""

import math

from recorders.instructions.formats import FLOATS, width


def edges(kind):
    one, sign, infinity = kind.encode(1), kind.sign, kind.infinity
    normal, quiet_nan = kind.encode(kind.normal), infinity | kind.quiet
    values = [0, sign, sign | one, infinity, quiet_nan | 0x15, 1, sign | infinity | 0x2A, sign | infinity, one]
    values += [infinity - 1, sign | normal - 1, normal, sign | infinity - 1, sign | quiet_nan, one + 1, one - 1]
    values += [kind.encode(0.5), kind.encode(-3), infinity | 1, infinity | kind.quiet >> 1, sign - 1, normal + 1]
    values += [2, 3, kind.quiet, kind.encode(2), kind.encode(4), kind.encode(1.5), kind.encode(1 / kind.normal)]
    return list(dict.fromkeys(values + [value ^ sign for value in values]))


def significand(kind, stream):
    return 1 + stream.bits(kind.mantissa) * kind.epsilon


def ordinary(kind, stream):
    """Most are of like size, so that sums round; the rest are any bits at all."""
    if not stream.bits(3):
        return stream.bits(1 + kind.exponent + kind.mantissa)
    return kind.encode(math.ldexp(significand(kind, stream), stream.pick(range(-6, 7))) * stream.pick((1, -1)))


def boundaries(kind, target):
    """Values at and beside those where a conversion to `target`, or a function of one operand, changes its answer."""
    if target is None:
        low = kind.lowest_exponent
        points = [math.pi * turns for turns in (0.5, 1, 2, 100)] + [9, 0.25, 1 / kind.normal, kind.epsilon]
        points += [-low, 2 - low, kind.mantissa - low, kind.mantissa - low + 1]
    elif target not in FLOATS:
        top = 2.0 ** (width(target) - 1)
        points = [0.5, 1.5, 2.5, 3.5, 1 / kind.epsilon - 0.5, 1 / kind.epsilon, 2 / kind.epsilon]
        points += [top - 1, top - 0.5, top, top + 0.5, top + 1, 2 * top - 1, 2 * top - 0.5, 2 * top]
    elif FLOATS[target] == kind:
        return boundaries(kind, "s32")
    elif target == "f64":
        return []
    else:
        to = FLOATS[target]
        last = float(to.ulp(to.largest))
        points = [1 + to.epsilon * steps for steps in (0.5, 1, 1.5)] + [1 - to.epsilon / 4, 2 - to.epsilon / 2]
        points += [to.tiny * steps for steps in (0.5, 1, 1.5, 2.5)]
        points += [to.normal - to.tiny * steps for steps in (0, 0.25, 0.5, 1)]
        points += [to.largest + last * steps for steps in (0, 0.5, 1)]
    return [
        max(kind.encode(point) + step, 0) | sign for point in points for step in (-1, 0, 1) for sign in (0, kind.sign)
    ]


def hard_pairs(kind, stream):
    """Sums, products and quotients that tie, cancel, or land at either end of the range."""
    u, tiny, normal, largest = kind.epsilon, kind.tiny, kind.normal, kind.largest
    last = float(kind.ulp(largest))
    sums = [(1, u / 2), (1 + u, u / 2), (1, u / 2 * (1 + u)), (1, -u / 4), (1, -u / 4 * (1 + u)), (1 + u, -1)]
    sums += [(largest, last / 2), (largest, last / 2 * (1 - u)), (normal, -tiny), (normal + tiny, -normal)]
    products = [(1 + u, 1.5), (1 + 3 * u, 1.5), (normal + tiny, 1 - u), (normal - tiny, 1 + u), (3 * tiny, 0.5)]
    products += [(tiny, 0.5 + u / 2), (2 * normal - tiny, 0.5), (largest / 2, 2)]
    quotients = [(3 * tiny, 2), (tiny, 2), (2 * normal - tiny, 2), (1, 2 / normal)]
    pairs = [(kind.encode(sign * a), kind.encode(sign * b)) for a, b in sums for sign in (1, -1)]
    pairs += [(kind.encode(sign * a), kind.encode(b)) for a, b in products + quotients for sign in (1, -1)]
    for target, scale in [(normal, math.sqrt(normal))] * 8 + [(largest, 1 / math.sqrt(normal))] * 3:
        a = significand(kind, stream) * scale * stream.pick((1, -1))
        pairs += [(kind.encode(a), kind.encode(b) + step) for b in (target / a, a / target) for step in (0, 1)]
    return pairs


def hard_triples(kind, stream):
    """Cases where rounding a * b + c twice, or through a wider type, gives another answer."""
    u, tiny, normal, largest = kind.epsilon, kind.tiny, kind.normal, kind.largest
    root = math.sqrt(normal)
    # The product is a tie, which only the addend breaks.
    cases = [(1 + odd * u, 1.5, c) for odd in (1, 3) for c in (0, tiny, normal)]
    cases += [(256 + 256 * odd * u, 96, normal) for odd in (1, 3)]
    # The product falls just short of half the addend's last place.
    cases += [(1 + u, (1 - u) * u / 2, c) for c in (1, 1 + u, 2 - u)]
    cases += [
        ((1 + u) * root * 16, (1 - u) * root * u / 32, c) for c in (0, tiny, normal - tiny, normal, normal + tiny)
    ]
    cases += [(1 + u, (1 - u) * float(kind.ulp(largest)) / 2, largest)]
    # The product alone overflows, underflows or sits at the smallest normal.
    cases += [(largest, 2, largest), (largest, largest, largest), (normal, normal, 0), (normal, normal, normal)]
    cases += [(normal, 1 - u / 2, 0), (normal + tiny, 1 - u, 0), (root, root * u / 4, normal), (1.5, normal, normal)]
    triples = [
        (kind.encode(a * first), kind.encode(b), kind.encode(c * second))
        for a, b, c in cases
        for first in (1.0, -1.0)
        for second in (1.0, -1.0)
    ]
    # Cancellation leaves the product's low bits.
    for scale in [1] * 12 + [root * 2] * 6:
        a, b = significand(kind, stream) * scale, significand(kind, stream) * scale
        triples.append((kind.encode(a), kind.encode(b), kind.encode(-a * b) + stream.bits(1)))
    # In 16 bits this is 0x7ff7, the NaN that .oob looks for.
    marked, one = kind.sign - 9, kind.encode(1)
    triples += [(marked, one, one), (one, marked, one), (one, one, marked), (kind.sign | marked, one, one)]
    # An invalid product meets a NaN or an infinity.
    return triples + [(kind.infinity, b, c) for b in (0, kind.encode(1)) for c in edges(kind)[6:8]]
