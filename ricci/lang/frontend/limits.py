"""Limits that keep any source from exhausting the stack, the memory or the user. See docs/reference/limits.md."""

SOURCE_BYTES = 4 << 20
NESTING = 100  # of expressions, and of calls and loops once they are inlined
TYPE_NESTING = 32
TYPE_PARTS = 10_000
AXES = 16
EXTENT = 2**31 - 1
ELEMENTS = 2**40
OPERATIONS = 200_000  # in one function, inlined, unrolled and differentiated
STEPS = 2_000_000  # with all that computes nothing: turns of loops, calls, literals, reshapes and parts of structs
