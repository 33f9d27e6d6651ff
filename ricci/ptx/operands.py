"""Reads the operands of an instruction, and initializers, with their constant expressions."""

from __future__ import annotations

import functools
import operator
import re
import struct
from collections.abc import Callable
from typing import Any

from ricci.ptx.limits import MAX_NESTING
from ricci.ptx.parser import NAME, integer
from ricci.ptx.syntax import Address, Double, Group, Indexed, Malformed, Name, Operand, Pair, Single, Vector

_REGISTER = rf"{NAME}(?:\.\w+)?"
_IS_NAME = re.compile(_REGISTER).fullmatch
_SINGLE = re.compile(r"0[fF][0-9a-fA-F]{8}")
_DOUBLE = re.compile(r"0[dD][0-9a-fA-F]{16}")
_DECIMAL = re.compile(r"(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][+-]?\d+)?")
_INTEGER = re.compile(r"(?:0[xX][0-9a-fA-F]{1,32}|0[bB][01]{1,64}|\d{1,39})U?")
_TOKEN = re.compile(rf"{_REGISTER}|{_DECIMAL.pattern}|\d\w*|\(\s*\.[su]64\s*\)|\.unified\b|<<|>>|[<>=!]=|&&|\|\||\S")
_BYTES = re.compile(r"\{[\d\s,]*\}")
_NOT_A_BYTE = re.compile(r"\b0\d|\d{4}|\d\s+\d|[{,]\s*[,}]")


class _Unsigned(int):
    """A constant of type .u64, which makes the arithmetic that it enters unsigned. Any other is .s64."""


def _typed(value: int, unsigned: bool) -> int:
    return _Unsigned(value % 2**64) if unsigned else (value + 2**63) % 2**64 - 2**63


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_LEVELS: tuple[dict[str, Callable[[Any, Any], int]], ...] = (
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
    {"<<": lambda a, b: a << (b & 63), ">>": lambda a, b: a >> (b & 63)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda a, b: a % 2**64 % (b % 2**64)},
)
_BINARY = {symbol: (level, apply) for level, row in enumerate(_LEVELS) for symbol, apply in row.items()}
_FLOAT_BINARY = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def read_operands(text: str, is_call: bool = False) -> tuple[Operand, ...]:
    if not text:
        return ()
    if "(" in text or "{" in text or ("[" in text and "," in text[text.index("[") : text.rfind("]")]):
        return _Reader(text, is_call).all()
    return tuple(_read_one(piece.strip()) for piece in text.split(","))


def read_initializer(text: str) -> Operand:
    if _BYTES.fullmatch(text) and not _NOT_A_BYTE.search(text):  # tables can be large
        return Vector(tuple(map(int, text[1:-1].split(","))))
    return _read_one.__wrapped__(text)


@functools.lru_cache(maxsize=1 << 14)
def _read_one(text: str) -> Operand:
    operands = _Reader(text).all()
    if len(operands) != 1:
        raise Malformed("expected one value.")
    return operands[0]


def value_of(number: Single | Double) -> float:
    if isinstance(number, Single):
        return float(struct.unpack("<f", number.bits.to_bytes(4, "little"))[0])
    return float(struct.unpack("<d", number.bits.to_bytes(8, "little"))[0])


def _double(value: float) -> Double:
    return Double(int.from_bytes(struct.pack("<d", value), "little"))


class _Reader:
    def __init__(self, text: str, is_call: bool = False) -> None:
        self.tokens = ["", *reversed(_TOKEN.findall(text))]
        self.is_call = is_call
        self.depth = 0

    def all(self) -> tuple[Operand, ...]:
        return self._list("")

    def _accept(self, token: str) -> bool:
        if self.tokens[-1] != token:
            return False
        if token:
            self.tokens.pop()
        return True

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            raise self._unexpected()

    def _unexpected(self) -> Malformed:
        if not self.tokens[-1]:
            return Malformed("an operand is missing or cut short.")
        return Malformed(f"did not expect {self.tokens[-1][:40]!r} here. Is a comma or a semicolon missing?")

    def _list(self, closer: str) -> tuple[Operand, ...]:
        if closer and self._accept(closer):
            return ()
        items = [self._expression()]
        while self._accept(","):
            items.append(self._expression())
        self._expect(closer)
        return tuple(items)

    def _expression(self, lowest: int = 0) -> Operand:
        left = self._term()
        while self.tokens[-1] in _BINARY and _BINARY[self.tokens[-1]][0] >= lowest:
            symbol = self.tokens.pop()
            left = _combined(left, symbol, self._expression(_BINARY[symbol][0] + 1))
        if lowest == 0 and isinstance(left, int) and self._accept("?"):
            self._descend()
            if_true = self._expression()
            self._expect(":")
            if_false = self._expression()
            self.depth -= 1
            return if_true if left else if_false
        return left

    def _descend(self) -> None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise Malformed(f"an operand is nested more than {MAX_NESTING} deep.")

    def _term(self) -> Operand:
        self._descend()
        is_cast = self.tokens[-1].startswith("(") and "64" in self.tokens[-1]
        term = self._unary() if is_cast or self.tokens[-1] in ("+", "-", "!", "~") else self._primary()
        self._accept(".unified")
        self.depth -= 1
        return term

    def _unary(self) -> Operand:
        symbol, value = self.tokens.pop(), self._term()
        if isinstance(value, int):
            result = {"-": -value, "!": int(not value), "~": ~value}.get(symbol, value)
            return _typed(result, isinstance(value, _Unsigned) if symbol in "+-" else symbol == "~" or "u" in symbol)
        if isinstance(value, Single | Double) and symbol in "+-":
            sign = 1 << (31 if isinstance(value, Single) else 63)
            return type(value)(value.bits ^ sign * (symbol == "-"))
        if isinstance(value, Name) and symbol == "!":
            return value._replace(negated=not value.negated)
        raise Malformed(f"{symbol} applies only to constants.")

    def _primary(self) -> Operand:
        if self._accept("{"):
            return Vector(self._list("}"))
        if self._accept("["):
            base, *coordinates = self._list("]") or (None,)
            if isinstance(base, Name):
                return Address(base._replace(offset=0), base.offset, tuple(coordinates))
            if isinstance(base, int) and not coordinates:
                return Address(None, base)
            raise Malformed("an address is a register or a variable, with an optional offset.")
        if self._accept("("):
            return Group(self._list(")")) if self.is_call and self.depth == 1 else self._parenthesized()
        token = self.tokens[-1]
        if _IS_NAME(token):
            return self._named(self.tokens.pop())
        if _SINGLE.fullmatch(token):
            return Single(int(self.tokens.pop()[2:], 16))
        if _DOUBLE.fullmatch(token):
            return Double(int(self.tokens.pop()[2:], 16))
        if _DECIMAL.fullmatch(token):
            return _double(float(self.tokens.pop()))
        if _INTEGER.fullmatch(token):
            number = integer(self.tokens.pop())
            number = _Unsigned(number) if token.endswith("U") or number >= 2**63 else number
            return self._masked(number) if self._accept("(") else number
        raise self._unexpected()

    def _parenthesized(self) -> Operand:
        inner = self._expression()
        self._expect(")")
        return inner

    def _masked(self, mask: int) -> Operand:
        inner = self._parenthesized()
        if isinstance(inner, Name) and mask:
            return inner._replace(byte_mask=mask)
        if isinstance(inner, int) and mask:
            return (inner & mask) // (mask & -mask)
        raise Malformed("a byte mask takes an address or an integer.")

    def _named(self, name: str) -> Operand:
        if name == "WARP_SZ":
            return 32
        if name == "generic" and self._accept("("):
            inner = self._parenthesized()
            if not isinstance(inner, Name):
                raise Malformed("generic() takes a variable.")
            return inner._replace(generic=True)
        if self._accept("["):
            element = self._expression()
            self._expect("]")
            if isinstance(element, Name):
                return Indexed(name, element)
            if not isinstance(element, int):
                raise Malformed("an array's index is a constant or a register.")
            return Name(name, element=element)
        return Name(name)


def _combined(left: Operand, symbol: str, right: Operand) -> Operand:
    try:
        if isinstance(left, int) and isinstance(right, int):
            unsigned = isinstance(left, _Unsigned) or (isinstance(right, _Unsigned) and symbol not in ("<<", ">>"))
            result = _BINARY[symbol][1](_typed(left, unsigned), _typed(right, unsigned))
            return int(result) if isinstance(result, bool) else _typed(result, unsigned or symbol == "%")
        if isinstance(left, Double) and isinstance(right, Double) and symbol in _FLOAT_BINARY:
            return _double(_FLOAT_BINARY[symbol](value_of(left), value_of(right)))
        if isinstance(left, Double) and isinstance(right, Double) and symbol in _LEVELS[5] | _LEVELS[6]:
            return int(_BINARY[symbol][1](value_of(left), value_of(right)))
    except ZeroDivisionError:
        raise Malformed("a constant expression divides by zero.") from None
    if isinstance(left, Name) and isinstance(right, int) and symbol in ("+", "-"):
        return left._replace(offset=left.offset + (right if symbol == "+" else -right))
    if isinstance(left, Name) and isinstance(right, Name) and symbol == "|":
        return Pair(left, right)
    raise Malformed(f"{symbol} applies only to constants.")
