"""C's printf formats."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

_CONVERSION = re.compile(r"%([-+ #0]*)(\*|\d{1,9})?(?:\.(\*|\d{0,9}))?(hh|h|ll|l|z|j|t)?([diouxXcspfFeEgGaA%])")
_MAX_WIDTH = 1 << 20


def render(template: str, next_value: Callable[[str], int | float], string_at: Callable[[int, int | None], str]) -> str:
    """`next_value` reads the next argument, given its `struct` format. Text outside conversions is copied."""

    def convert(match: re.Match[str]) -> str:
        flags, given_width, given_precision, length, kind = match.groups()
        if kind == "%":
            return "%"
        width = int(next_value("<i") if given_width == "*" else given_width or 0)
        precision = int(next_value("<i") if given_precision == "*" else given_precision or 0)
        digits = min(precision, _MAX_WIDTH) if given_precision is not None and precision >= 0 else None
        if kind in "fFeEgGaA":
            prefix, text, zero_fills = _float(next_value("<d"), kind, flags, digits)
        elif kind in "diouxX":
            bits = {"hh": 8, "h": 16, None: 32}.get(length, 64)
            prefix, text = _integer(int(next_value("<Q" if bits == 64 else "<I")), bits, kind, flags, digits)
            zero_fills = digits is None
        else:
            value, prefix, zero_fills = int(next_value("<I" if kind == "c" else "<Q")), "", False
            if kind == "s":
                text = string_at(value, digits) if value else "(null)"
            else:
                text = chr(value & 0xFF) if kind == "c" else hex(value) if value else "(nil)"
        room = min(abs(width), _MAX_WIDTH)
        if "-" in flags or width < 0:
            return (prefix + text).ljust(room)
        return (
            prefix + text.rjust(room - len(prefix), "0") if "0" in flags and zero_fills else (prefix + text).rjust(room)
        )

    return _CONVERSION.sub(convert, template)


def _sign(negative: bool, flags: str) -> str:
    return "-" if negative else "+" if "+" in flags else " " if " " in flags else ""


def _integer(word: int, bits: int, kind: str, flags: str, digits: int | None) -> tuple[str, str]:
    value, prefix = word % 2**bits, ""
    if kind in "di":
        negative = value >> (bits - 1) != 0
        value, prefix = 2**bits - value if negative else value, _sign(negative, flags)
    text = (format(value, kind if kind in "oxX" else "d") if value or digits != 0 else "").rjust(digits or 0, "0")
    if "#" in flags and kind == "o" and not text.startswith("0"):
        text = "0" + text
    return f"0{kind}" if "#" in flags and kind in "xX" and value else prefix, text


def _float(value: float, kind: str, flags: str, digits: int | None) -> tuple[str, str, bool]:
    prefix, size = _sign(math.copysign(1, value) < 0, flags), abs(value)
    if kind in "aA" and math.isfinite(size):
        prefix, text = prefix + "0x", _hexadecimal(size, digits)
    else:
        alternate = "#" if "#" in flags else ""
        text = f"%{alternate}.{6 if digits is None else digits}{kind.lower().replace('a', 'f')}" % size
    return (
        (prefix.upper(), text.upper(), math.isfinite(size)) if kind.isupper() else (prefix, text, math.isfinite(size))
    )


def _hexadecimal(size: float, digits: int | None) -> str:
    significand, exponent = size.hex()[2:].split("p")
    whole, fraction = significand.split(".")
    if digits is None:
        fraction = fraction.rstrip("0")
    elif digits < len(fraction):
        kept = format(round(int(whole + fraction, 16) / 16 ** (len(fraction) - digits)), f"0{digits + 1}x")
        whole, fraction = kept[0], kept[1:]
    fraction = fraction.ljust(digits or 0, "0")
    return f"{whole}.{fraction}p{exponent}" if fraction else f"{whole}p{exponent}"
