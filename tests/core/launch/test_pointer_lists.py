"""A list of arrays for a pointer to pointers."""

import pickle

import numpy as np
import pytest
from support.kernels import from_cuda

import ricci

SOURCE = """KERNEL k(const float* const* sources, float** targets, int n) {
    if (targets[blockIdx.x]) targets[blockIdx.x][threadIdx.x] = sources[blockIdx.x][threadIdx.x] + n;
}"""
IN_STRUCT = """struct Lists { const float** sources; float** targets; };
KERNEL k(Lists lists) { lists.targets[blockIdx.x][threadIdx.x] = 2 * lists.sources[blockIdx.x][threadIdx.x]; }"""


def arrays(count):
    return [ricci.array(np.full(4, at, "float32")) for at in range(count)]


@pytest.mark.parametrize("way", ["launch", "batch", "capture"])
def test_a_list_becomes_a_table_of_addresses(device, way):
    kernel, sources, targets = from_cuda(SOURCE), arrays(70), arrays(70)
    assert [each.type for each in kernel.params] == ["const f32* const*", "f32**", "i32"]
    arguments = tuple(reversed(sources)), [*targets[:-1], None], 100
    if way == "launch":
        kernel[70, 4](*arguments)
    elif way == "batch":
        with ricci.Batch() as batch:
            batch.add(kernel[70, 4], *arguments)
    else:
        with ricci.capture() as graph:
            kernel[70, 4](*arguments)
        with pytest.raises(ricci.ArgumentError, match="addresses of a list of arrays are frozen"):
            graph.replace(targets[0], arrays(1)[0])
        del arguments, sources
        graph.launch()
    assert [each.numpy()[3] for each in targets] == [*(169 - at for at in range(69)), 69]


def test_each_item_is_checked(device):
    launcher, good = from_cuda(SOURCE)[2, 4], arrays(2)
    for wrong, message in (
        ([good[0], ricci.zeros(4, "int32")], r"argument 1 .*an item.*int32"),
        ([good[0], 1.5], "an item: expected an array"),
        ([good], "an item: expected an array"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            launcher(wrong, good, 1)
    assert good[1].numpy()[0] == 1


def test_a_plain_pointer_refuses_a_list_with_the_remedy(echo):
    echo(["u64"]).refuses(r"declare a pointer to pointers, such as f32\*\*", [ricci.zeros(1, "float32")])


def test_only_the_written_tensors_count_as_changed(reference, torch):
    sources, targets = [torch.ones(4)], [torch.zeros(4)]
    from_cuda(SOURCE)[1, 4](sources, targets, 1)
    assert (sources[0]._version, targets[0]._version, targets[0].tolist()) == (0, 1, [2] * 4)


def test_a_struct_may_hold_lists(reference, torch):
    sources, targets = [np.full(4, 3, "float32")], [torch.zeros(4)]
    struct = ricci.pack("const f32** sources, f32 **targets", sources, targets)
    from_cuda(IN_STRUCT)[1, 4](struct)
    assert (targets[0].tolist(), targets[0]._version) == ([6] * 4, 1)
    assert len(bytes(pickle.loads(pickle.dumps(struct)))) == 16
    targets[0].data = torch.zeros(4)
    with pytest.raises(ricci.ArgumentError, match="item 0 of this list has moved"):
        from_cuda(IN_STRUCT)[1, 4](struct)
