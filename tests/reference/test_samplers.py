"""Textures and sparse products, against what tests/recorders/samplers/answers.cu printed on an H100."""

import numpy as np
import pytest
from recorders.samplers import record
from support import toolkit

SPANS = {"f32": 4, "f16": 4, "u8": 1, "s16": 2}  # from the lowest texel to the highest


@pytest.fixture(scope="module")
def cases():
    """The reference device's words and the H100's, by name."""
    toolkit.find("nvcc")
    ours = record.on_reference_device()
    with np.load(record.RECORDING) as h100:
        assert sorted(ours) == sorted(h100)
        return {name: (ours[name], h100[name]) for name in ours}


def test_all_but_gradients_give_the_recorded_bits(cases):
    differing = [name for name, (ours, h100) in cases.items() if (ours != h100).any()]
    assert [name for name in differing if not name.startswith("gradients")] == []


def test_gradients_choose_a_level_within_one_step(cases):
    """A step is 1/256 of a level. Without a filter, it shows only in the few reads that it takes to the next level."""
    for name in (name for name in cases if name.startswith("gradients")):
        ours, h100 = cases[name]
        differing_reads = (ours != h100).reshape(-1, 4).any(1).sum()  # of 256
        if "point" in name:
            assert differing_reads <= 3, name
        else:
            assert differing_reads <= 87, name
            assert abs(ours.view("float32") - h100.view("float32")).max() <= SPANS[name.split()[1]] / 256, name
