"""Checks of the two rings, which the tests and the benchmark share."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ricci

CASES = [(256, 3, 0), (256, 127, 11), (257, 129, 255), (512, 0, 42)]  # size, count, starting offset
ID = 0xFEDC_BA98_7654_3210
GUARD = 8


class AppendCase:
    """A ring, its offset and the values in one pinned array, with other words around each."""

    def __init__(self, size, count, start):
        self.size, self.count = size, count
        self.offset_at, self.values_at = size + 2 * GUARD, size + 3 * GUARD
        self.memory = ricci.pinned(self.values_at + count + GUARD, "uint64")
        self.expected = np.random.default_rng(size + count).integers(0, 2**64, self.memory.shape, "uint64")
        self.expected[self.offset_at] = start
        self.memory.copy_from(self.expected)
        ring, offset = self.memory[GUARD : GUARD + size], self.memory[self.offset_at : self.offset_at + 1]
        self.args = ring, offset, size, ID, self.memory[self.values_at : self.values_at + count], count

    def check(self, appends=1):
        """Compares every word with what that many more appends should leave."""
        words = [ID, *self.expected[self.values_at : self.values_at + self.count].tolist()]
        start, total = int(self.expected[self.offset_at]), appends * len(words)
        for index in range(max(total - self.size, 0), total):
            self.expected[GUARD + (start + index) % self.size] = words[index % len(words)]
        self.expected[self.offset_at] = (start + total) % self.size
        np.testing.assert_array_equal(self.memory.numpy(), self.expected)


def flood(ring, sent, batch=None):
    """Sends numbered records while another thread drains and checks them. Returns how many arrived."""
    table = np.random.default_rng(0).integers(-(2**63), 2**63, (251, 5))
    # Mostly scalars. The longer records need a fence, and shift where the others fall.
    expected = [row if index % 10 == 0 else row[:1] for index, row in enumerate(table)]
    arrays, contents = [ricci.array(each) for each in expected], [each.tobytes() for each in expected]
    is_over = False

    def receive():
        received, last, is_last_pass = 0, -1, False
        while not is_last_pass:
            is_last_pass = is_over
            for name, step, values in ring.drain():
                assert name == "flood" and step > last and values.tobytes() == contents[step % 251], step
                received, last = received + 1, step
            time.sleep(0.002)
        return received

    with ThreadPoolExecutor(1) as pool:
        receiver = pool.submit(receive)
        try:
            for step in range(sent):
                ring.record("flood", arrays[step % 251], step, batch)
                if batch is not None and (step % 251 == 250 or step == sent - 1):
                    batch.submit()
            ring.device.synchronize()
        finally:
            is_over = True
        return receiver.result()
