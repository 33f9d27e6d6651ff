"""How hard the tests that race threads push, and how long they wait."""

import os
import time

import ricci


def turns(full, light):
    """`light` where a launch takes milliseconds: on the reference device, and under compute-sanitizer."""
    return light if ricci.device().is_reference or os.environ.get("RICCI_TEST_LIGHT") else full


def eventually(condition):
    """Whether it holds after some waits for the device. The driver reports a graph's end on a thread of its own."""
    for _ in range(1000):
        ricci.synchronize()
        if condition():
            return True
        time.sleep(0.005)
    return False
