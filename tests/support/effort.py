"""How hard the tests that race threads push."""

import os

import ricci


def turns(full, light):
    """`light` where a launch takes milliseconds: on the reference device, and under compute-sanitizer."""
    return light if ricci.device().is_reference or os.environ.get("RICCI_TEST_LIGHT") else full
