"""Turns the bytes of a source file into text."""

import codecs

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or a one-byte code page."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return _decode_wide(data, encoding)
    if len(data) >= 4 and (data[0] == 0) != (data[1] == 0):
        return _decode_wide(data, "utf-16-le" if data[0] else "utf-16-be")
    return data.decode("utf-8", "replace")


def _decode_wide(data: bytes, encoding: str) -> str:
    # A one-byte NUL after wide text is not a character; the incremental decoder leaves it unread.
    return codecs.getincrementaldecoder(encoding)("replace").decode(data)
