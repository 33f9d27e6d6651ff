"""`ring_append`, and the same kernel in Triton."""

import numpy as np
import pytest
from support import toolkit
from support.rings import CASES, AppendCase

import ricci
from ricci import templates


@pytest.mark.parametrize("machine", ["sm_75", "sm_90", "sm_120"])
def test_ptxas_assembles_it(machine):
    assert ".target sm_50\n" in templates.ring_append().ptx
    assert toolkit.ptxas(templates.ring_append().ptx, machine).startswith(b"\x7fELF")


@pytest.mark.parametrize("shape", [*CASES, (1, 0, 0), (5, 4, 3), (7, 600, 6), (1000, 700, 999)], ids=str)
def test_it_appends_and_leaves_all_other_words(device, shape):
    case = AppendCase(*shape)
    templates.ring_append()(*case.args)
    case.check()
    launcher, *args = templates.ring_append().bind(*case.args)
    launcher.repeat(5, *args)
    case.check(5)


def test_the_kernel_takes_any_launch_shape(device):
    case = AppendCase(*CASES[2])
    for grid, block in ((1, 1), (3, 33), ((2, 2, 2), 1024)):
        templates.ring_append().kernel[grid, block](*case.args)
        case.check()


def test_signed_words_in_device_memory_and_an_offset_past_the_end(device):
    ring, offset = ricci.zeros(4, "int64"), ricci.array(np.array([7], "int64"))
    templates.ring_append("int64")(ring, offset, 4, -1, ricci.array(np.array([-2, -3], "int64")), 2)
    assert (ring.numpy().tolist(), offset.numpy().tolist()) == ([-2, -3, 0, -1], [2])


def test_refusals(device):
    case = AppendCase(*CASES[0])
    for position, wrong, message in (
        (0, ricci.zeros(256, "float64"), "expected uint64"),
        (1, ricci.zeros(2, "uint64"), "one word"),
        (1, case.args[0][:1], "ring overlaps offset"),
        (2, 0, "size is the int 0"),
        (2, 257, "ring has 256 words"),
        (3, 1.5, "id"),
        (4, None, "expected an array"),
        (5, 4, "values has 3 words"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            templates.ring_append()(*case.args[:position], wrong, *case.args[position + 1 :])
    with pytest.raises(ricci.ArgumentError, match="no float32 form"):
        templates.ring_append("float32")
    case.check(0)


@pytest.mark.gpu
def test_the_triton_kernel_through_its_handle(torch):
    pytest.importorskip("triton")
    from support import triton_ring

    with ricci.device(torch.cuda.current_device()):
        launcher, _compiled = triton_ring.borrow()
        for shape in CASES:
            case = AppendCase(*shape)
            launcher(*case.args, None, None)
            case.check()
            launcher.repeat(5, *case.args, None, None)
            case.check(5)
