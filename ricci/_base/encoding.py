"""Turns the bytes of a source file into text."""

import codecs
import json


def decode(data: bytes) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32. A one-byte code page keeps its ASCII."""
    # An incremental decoder leaves a last incomplete character unread, such as C's one-byte NUL after UTF-16.
    return codecs.getincrementaldecoder(json.detect_encoding(data))("replace").decode(data)
