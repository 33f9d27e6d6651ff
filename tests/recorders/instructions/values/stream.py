"""Random choices that no library's version can change."""

import zlib

MASK = 2**64 - 1


class Stream:
    """SplitMix64, seeded by a name."""

    def __init__(self, name):
        self.state = zlib.crc32(name.encode())

    def bits(self, count):
        self.state = mixed = self.state + 0x9E3779B97F4A7C15 & MASK
        mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 & MASK
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB & MASK
        return (mixed ^ mixed >> 31) >> 64 - count

    def pick(self, choices):
        return choices[self.bits(32) % len(choices)]
