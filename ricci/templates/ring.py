"""Appends to a ring of 64-bit words."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from typing import Any

from ricci._base.wording import counted, describe
from ricci._core.memory.transfer import Found
from ricci.dtypes import BY_NAME, Element
from ricci.errors import ArgumentError
from ricci.ptx.builder import Address, Builder
from ricci.runtime.overlap import overlap
from ricci.templates.elements import element_for
from ricci.templates.template import BoundCall, Template

_ARGUMENTS = ("ring", "offset", "size", "id", "values", "count")
_WORDS = (BY_NAME["int64"], BY_NAME["uint64"])
_MAX_THREADS = 256


def ring_append(dtype: object = "uint64") -> Template:
    """Makes a kernel that appends `id` and then `count` values to a ring.

    They go to `ring[offset[0]]` and onwards, wrapping at `size`, and `offset[0]` moves past them.

    Parameters
    ----------
    dtype : dtype or str
        uint64 or int64.

    Returns
    -------
    Template
        Call it with `(ring, offset, size, id, values, count)`.
    """
    return _ring_append(element_for("ring_append", dtype, _WORDS))


class RingAppend(Template):
    def __init__(self, element: Element) -> None:
        word = element.short
        types = (f"{word}*", f"{word}*", "u64", word, f"const {word}*", "u64")
        super().__init__(
            _build_kernel(), [f"{type} {name}" for type, name in zip(types, _ARGUMENTS, strict=True)], _ARGUMENTS
        )
        self._element = element

    def _bind(self, *args: Any) -> BoundCall:
        given = dict(zip(_ARGUMENTS, args, strict=True))
        arrays = {name: self._find(name, given[name], self._element) for name in ("ring", "offset", "values")}
        if math.prod(arrays["offset"].shape) != 1:
            raise ArgumentError(f"ring_append: offset has shape {arrays['offset'].shape}. Pass an array of one word.")
        _check_words("size", given["size"], 1, "ring", arrays["ring"])
        _check_words("count", given["count"], 0, "values", arrays["values"])
        for written, other in itertools.combinations(arrays, 2):
            if overlap(arrays[written], arrays[other]):
                raise self._overlap_error(written, other)
        return self.kernel[1, min(int(given["count"]) + 1, _MAX_THREADS)], *args


_ring_append = functools.cache(RingAppend)


def _check_words(name: str, value: Any, lowest: int, array_name: str, array: Found) -> None:
    words = math.prod(array.shape)
    if not isinstance(value, numbers.Integral) or not lowest <= int(value) <= words:
        raise ArgumentError(
            f"ring_append: {name} is {describe(value)}, and {array_name} has {counted(words, 'word')}. "
            f"Pass an integer from {lowest} to that length."
        )


def _build_kernel() -> Builder:
    k = Builder("ring_append")
    ring, offset, size, id, values, count = (
        k.compute("ld.param.u64", Address(k.parameter(name, "u64")), name=name) for name in _ARGUMENTS
    )
    ring, offset, values = (k.compute("cvta.to.global.u64", pointer) for pointer in (ring, offset, values))
    k.comment("One block does it all, so that a barrier can put the offset last.")
    for axis in "xyz":
        k.emit("ret", when=k.compute("setp.ne.u32", k.special(f"ctaid.{axis}"), 0))
    k.emit("ret", when=k.compute("setp.eq.u64", size, 0))
    thread, threads = (k.compute("cvt.u64.u32", k.special(name)) for name in ("tid.x", "ntid.x"))
    start = k.compute("rem.u64", k.compute("ld.volatile.global.u64", Address(offset)), size, name="start")
    words = k.compute("add.u64", count, 1, name="words")

    k.comment("Words that this append would itself overwrite are skipped.")
    skipped = k.compute("sub.u64", words, k.compute("min.u64", words, size))
    with k.for_("u64", k.compute("add.u64", skipped, thread), words, threads) as index:
        word = k.compute("mov.u64", id, name="word")
        source = Address(k.compute("mad.lo.u64", k.compute("sub.u64", index, 1), 8, values))
        k.emit("ld.global.u64", word, source, when=k.compute("setp.ne.u64", index, 0))
        position = k.compute("rem.u64", k.compute("add.u64", start, index), size)
        k.emit("st.global.u64", Address(k.compute("mad.lo.u64", position, 8, ring)), word)

    k.comment("A host that sees the new offset sees the words too.")
    k.emit("bar.sync", 0)
    with k.if_(k.compute("setp.eq.u64", thread, 0)):
        end = k.compute("rem.u64", k.compute("add.u64", start, words), size, name="end")
        k.emit("membar.sys")
        k.emit("st.volatile.global.u64", Address(offset), end)
    return k
