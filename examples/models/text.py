"""The text that the language models here train on: Python's own language reference, as bytes."""

from pydoc_data.topics import topics

import numpy as np

BYTES = np.frombuffer("\n".join(topics.values()).encode(), "uint8").astype("int64")


def batch(step, rows, length):
    """Rows of `length + 1` bytes. They depend only on the step, so a resumed run gets the same."""
    starts = np.random.default_rng(step).integers(len(BYTES) - length, size=(rows, 1))
    return BYTES[starts + np.arange(length + 1)]
