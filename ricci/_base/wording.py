"""Phrases that several error messages share."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import FrameType

from ricci._base import host
from ricci._base.lazy import imported


def type_name(value: object) -> str:
    """The name users know a value's type by, such as `torch.Tensor` or `float`."""
    kind = type(value)
    package = str(getattr(kind, "__module__", "builtins")).partition(".")[0]
    return kind.__name__ if package == "builtins" else f"{package}.{kind.__name__}"


def with_article(noun: str) -> str:
    return f"an {noun}" if noun[:1].lower() in "aeio" else f"a {noun}"


def describe(value: object) -> str:
    """A short mention of a wrong value."""
    if value is None:
        return "None"
    if type(value) is int and value.bit_length() > 256:
        return f"an int of {value.bit_length()} bits"
    if type(value) in (bool, int, float, complex) or (type(value) is str and len(value) <= 60):
        return f"the {type(value).__name__} {value!r}"
    return with_article(type_name(value))


def printable(text: str) -> str:
    """The text with `?` for each control character, so that a file's contents cannot garble the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """A sentence naming the nearest choice, with a leading space; empty when none is near."""
    nearest = imported("difflib").get_close_matches(wrong, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def install_command(extra: str) -> str:
    """What follows "Run" in a message about a missing part."""
    if host.system() == "macOS":
        return "this on Linux or Windows, since NVIDIA has no CUDA for macOS"
    return f'`pip install "/path/to/checkout[{extra}]"`, with the path of your copy of Ricci'


def callers_level() -> int:
    """The `stacklevel` at which a warning points at the user's own line."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "ricci":
        frame, level = frame.f_back, level + 1
    return level
