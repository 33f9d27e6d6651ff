"""The file of recorded answers: a line of JSON and then every column, all compressed with xz.

Sibling forms mostly agree, so a column is stored as its bytewise difference from the closest earlier one. Its
elements' first bytes come first, then their second bytes, and so on.
"""

import hashlib
import json
import lzma
from collections import defaultdict
from pathlib import Path

import numpy as np

H100 = Path(__file__).parents[2] / "data/instructions/h100.xz"
CANDIDATES = 200


def digest(form):
    parts = [" ".join(form.results).encode(), *(column.tobytes() for column in form.inputs)]
    return hashlib.sha256(b"|".join(parts)).hexdigest()[:8]


def save(path, outcomes, device):
    index, chunks, earlier = {}, [], defaultdict(list)
    for form, outputs, _ in outcomes:
        layout = []
        for column in outputs:
            planes = column.view(np.uint8).reshape(form.threads, -1).T.ravel()
            alike = earlier[form.threads, column.itemsize]
            distance = _closest(planes, alike)
            chunks.append(planes - alike[-distance] if distance else planes)
            alike.append(planes)
            layout.append((column.itemsize, distance))
        index[form.name] = (digest(form), form.threads, layout)
    header = json.dumps({"device": device, "forms": index}, separators=",:").encode()
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 6, "pb": 0}]
    Path(path).write_bytes(lzma.compress(b"".join([header, b"\n", *chunks]), filters=filters))


def _closest(planes, earlier):
    """How far back the best column to subtract is, or 0 if none helps much."""
    if not earlier:
        return 0
    changes = np.count_nonzero(np.array(earlier[: -CANDIDATES - 1 : -1]) != planes, axis=1)
    return int(changes.argmin()) + 1 if 2 * changes.min() < np.count_nonzero(planes) else 0


class Recording:
    def __init__(self, path=H100):
        line, _, data = lzma.decompress(Path(path).read_bytes()).partition(b"\n")
        header = json.loads(line)
        self.device = header["device"]
        self._answers = {}
        offset, earlier = 0, defaultdict(list)
        for name, (inputs, threads, layout) in header["forms"].items():
            outputs = []
            for size, distance in layout:
                planes, alike = np.frombuffer(data, np.uint8, threads * size, offset), earlier[threads, size]
                offset += planes.size
                alike.append(planes + alike[-distance] if distance else planes)
                outputs.append(alike[-1].reshape(size, -1).T.ravel().view(f"<u{size}"))
            self._answers[name] = inputs, tuple(outputs)

    def answer(self, form):
        """The form's columns, or None if it was not recorded with its present operands."""
        inputs, outputs = self._answers.get(form.name, (None, None))
        return outputs if inputs == digest(form) else None
