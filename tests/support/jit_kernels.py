"""Plain functions for `triton.jit`. Each test decorates them itself, so that it starts with empty caches."""

import triton.language as tl


def add(x, y, out, n, BLOCK: tl.constexpr = 128, SCALE: tl.constexpr = 1):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, SCALE * (tl.load(x + at, at < n) + tl.load(y + at, at < n)), at < n)


def accumulate(x, total, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= 64)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total + at, tl.load(x + at, at < n), at < n)


def fill(out, value):
    tl.store(out + tl.program_id(0), value)


def anything(a, b, c, d: tl.int64, E: tl.constexpr, f=None, G: tl.constexpr = 2):
    pass


LIMIT = SETTINGS = None  # a test sets them


def use_globals(out):
    tl.store(out, LIMIT + SETTINGS.value.step)


def fill_through_tables(tables):
    table = tl.load(tables).to(tl.pointer_type(tl.int64))
    tl.store(tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32)), 1.0)


def race(out):
    tl.store(out, tl.program_id(0))


def widen(out, half: tl.float16, brain: tl.bfloat16, single: tl.float32):
    tl.store(out, half)
    tl.store(out + 1, brain)
    tl.store(out + 2, single)
