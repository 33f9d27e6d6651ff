"""Emits the arithmetic of indices, and computes each part only once.

An index has 32 bits unless its range needs 64, so only tensors beyond 2^32 elements pay for those.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ricci.lang.gpu.indices import ZERO, Atom, Index, variable
from ricci.ptx.builder import Address, Builder, Register, Symbol

_MAX_OFFSET = 1 << 23  # that fits in an instruction


def _type(index: Index) -> str:
    return "u64" if index.upper_bound >> 32 else "u32"


class Positions:
    def __init__(self, code: Builder) -> None:
        self.code = code
        self.known: dict[Any, Any] = {}  # what is in registers at this point of the code

    @contextlib.contextmanager
    def branch(self) -> Iterator[None]:
        """Surrounds code that may be skipped: the registers that it computes are forgotten afterwards."""
        outside = dict(self.known)
        yield
        self.known = outside

    @contextlib.contextmanager
    def when(self, condition: Register | None) -> Iterator[None]:
        with self.branch(), contextlib.nullcontext() if condition is None else self.code.if_(condition):
            yield

    @contextlib.contextmanager
    def repeat(self, count: int) -> Iterator[Index]:
        """A loop of `count` iterations, which yields its counter."""
        if count == 1:
            yield ZERO
            return
        counter = self.code.constant("u32", 0, "turn")
        with self.branch(), self.code.loop() as end:
            yield self.variable(counter, count)
            self.code.emit("add.u32", counter, counter, 1)
            self.code.emit("bra", end, when=self.code.compute("setp.ge.u32", counter, count))

    def variable(self, register: Register, extent: int) -> Index:
        """An index for a register that is known to be below `extent`."""
        index = variable(extent)
        self.known[index.terms] = register
        return index

    def number(self, index: Index) -> Register | int:
        if not index.terms:
            return index.constant
        if index not in self.known:
            total = self._as(type := _type(index), self._sum(index.terms))
            self.known[index] = self.code.compute(f"add.{type}", total, index.constant) if index.constant else total
        number: Register = self.known[index]
        return number

    def register(self, index: Index) -> Register:
        number = self.number(index)
        return self.code.constant(_type(index), number) if isinstance(number, int) else number

    def is_below(self, index: Index, limit: int) -> Register | None:
        """A predicate for `index < limit`, or None if that always holds."""
        if index.upper_bound < limit:
            return None
        if (key := (index, "<", limit)) not in self.known:
            self.known[key] = self.code.compute(f"setp.lt.{_type(index)}", self.number(index), limit)
        test: Register = self.known[key]
        return test

    def both(self, first: Register | None, second: Register | None) -> Register | None:
        return self.code.compute("and.pred", first, second) if first and second else first or second

    def address(self, base: Register, index: Index, itemsize: int) -> Address:
        """The address of an element in global memory."""
        offset = index.constant * itemsize % _MAX_OFFSET
        rest = Index(index.terms, index.constant - offset // itemsize)
        if (key := (base, rest, itemsize)) not in self.known:
            opcode = "mad.wide.u32" if _type(rest) == "u32" else "mad.lo.u64"
            self.known[key] = base if rest == ZERO else self.code.compute(opcode, self.register(rest), itemsize, base)
        return Address(self.known[key], offset)

    def shared(self, base: Symbol, offset: Index) -> Address:
        if base not in self.known:
            self.known[base] = self.code.compute("mov.u32", base)
        if (key := (base, offset.terms)) not in self.known:
            self.known[key] = self.code.compute("add.u32", self.known[base], self.number(Index(offset.terms)))
        return Address(self.known[key], offset.constant)

    def _as(self, type: str, number: Register) -> Register:
        held = f"u{number.type.bits}"
        return number if held == type else self.code.compute(f"cvt.{type}.{held}", number)

    def _sum(self, terms: tuple[tuple[Atom, int], ...]) -> Register:
        if terms not in self.known:
            (atom, factor), type = terms[-1], _type(Index(terms))
            if len(terms) > 1:
                last, earlier = (self._as(type, self._sum(each)) for each in (((atom, 1),), terms[:-1]))
                total = self.code.compute(f"mad.lo.{type}", last, factor, earlier)
            elif factor > 1:
                total = self.code.compute(f"mul.lo.{type}", self._as(type, self._sum(((atom, 1),))), factor)
            else:
                total = self._as(type, self._derived(atom))
            self.known[terms] = total
        result: Register = self.known[terms]
        return result

    def _derived(self, atom: Atom) -> Register:
        assert atom.operand is not None
        operand, number, type = self.number(atom.operand), atom.number, _type(atom.operand)
        if atom.kind == "minimum":
            return self.code.compute(f"min.{type}", operand, number)
        if number & number - 1 and not atom.operand.upper_bound >> 31:
            # ptxas would divide by a constant as by a variable. This reciprocal is exact below 2^31.
            shift = number.bit_length() - 1
            scaled = self.code.compute("mul.hi.u32", operand, (1 << 32 + shift) // number + 1)
            quotient = self.code.compute("shr.u32", scaled, shift)
            return quotient if atom.kind == "quotient" else self.code.compute("mad.lo.s32", quotient, -number, operand)
        if number & number - 1:
            return self.code.compute(f"{'div' if atom.kind == 'quotient' else 'rem'}.{type}", operand, number)
        if atom.kind == "quotient":
            return self.code.compute(f"shr.{type}", operand, number.bit_length() - 1)
        return self.code.compute(f"and.b{type[1:]}", operand, number - 1)
