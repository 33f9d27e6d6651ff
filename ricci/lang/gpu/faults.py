"""Where kernels report an index that is out of range, and the error that it becomes."""

from __future__ import annotations

import numpy as np

import ricci
from ricci._shelf import wait_for_stream
from ricci.lang.evaluate import out_of_range
from ricci.lang.ssa import Program


class Faults:
    def __init__(self, name: str, program: Program) -> None:
        self.name, self.nodes = name, program.nodes
        # One more than the node's position, the index, and its position. The host reads it without waiting.
        self.record = ricci.pinned(4, "int32")
        self.words = np.asarray(self.record).data

    def wait(self) -> None:
        """Raises for the call that has just been made, unless it is only being captured."""
        wait_for_stream(self.record.device)
        self.check(is_prompt=True)

    def check(self, is_prompt: bool = False) -> None:
        """Raises once for whatever has been reported. `is_prompt` if only the call at hand can have done that."""
        if not self.words[0]:
            return
        wait_for_stream(self.record.device)  # or the same kernel could report again
        node, index, position, _ = self.words.tolist()
        self.words[0] = 0
        if node:
            lookup = self.nodes[node - 1]
            place = [int(each) for each in np.unravel_index(position, lookup.inputs[1].shape)]
            when = "" if is_prompt else f"\nThis was in an earlier call of {self.name}, whose results are not valid."
            raise out_of_range(lookup, index, place, when)
