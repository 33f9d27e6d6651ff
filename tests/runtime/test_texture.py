import copy
import gc

import numpy as np
import pytest
from support.echo import echo_ptx
from support.kernels import from_cuda

import ricci

SOURCE = """KERNEL k(cudaTextureObject_t t, const float* at, {0}* out) {{
    at += 3 * threadIdx.x;
    out[threadIdx.x] = {1};
}}"""


def sampled(texture, points, type="float", dtype="float32", channels=1):
    points = np.array(points, "float32").reshape(len(points), -1)
    rank = points.shape[1]
    kernel = from_cuda(SOURCE.format(type, f"tex{rank}D<{type}>(t, {', '.join(f'at[{n}]' for n in range(rank))})"))
    out = ricci.zeros((len(points), channels), dtype)
    kernel[1, len(points)](texture, ricci.array(np.pad(points, [(0, 0), (0, 3 - rank)])), out)
    return out.numpy().squeeze()


@pytest.mark.parametrize(
    ("address", "mode"), [("clamp", "edge"), ("border", "constant"), ("wrap", "wrap"), ("mirror", "symmetric")]
)
def test_a_linear_filter_is_numpys_interpolation_of_the_padded_array(device, address, mode):
    values, positions = np.array([3, 40, 8, 16], "float32"), np.arange(-40, 72) / 8
    expected = np.interp(positions, np.arange(-8, 12) + 0.5, np.pad(values, 8, mode))
    assert (sampled(ricci.Texture(values, "linear", address, True), positions / 4) == expected).all()


def test_the_last_axis_is_x(device):
    values = np.arange(48, dtype="int16").reshape(2, 3, 8)[..., ::2] - 20
    indices = np.argwhere(np.ones(values.shape))
    assert (sampled(ricci.Texture(values), indices[:, ::-1] + 0.5, "int", "int32") == values.ravel()).all()


def test_one_row_reads_as_a_line(device):
    assert sampled(ricci.Texture(np.float32([[2, 4]]), "linear"), [1]) == 3


def test_channels_read_as_floats(device):
    image = np.random.default_rng(0).integers(0, 256, (2, 3, 4), "uint8")
    texture = ricci.Texture(ricci.array(image), channels=4, as_float=True)
    assert (texture.shape, texture.dtype, texture.device) == (image.shape, "uint8", device)
    np.testing.assert_allclose(
        sampled(texture, [(2, 0), (0, 1)], "float4", channels=4), image[[0, 1], [2, 0]] / 255, 1e-6
    )


def test_a_graph_and_a_struct_keep_their_texture(device):
    kernel = from_cuda("""struct Table { cudaTextureObject_t values; float at; };
        KERNEL k(Table table, cudaTextureObject_t t, float* out) {
            *out = tex1D<float>(table.values, table.at) + tex1D<float>(t, 0);
        }""")
    out, batch = ricci.zeros(1, "float32"), ricci.Batch()
    table = ricci.pack("u64 values, f32 at", ricci.Texture(np.float32([1, 2])), 1.0)
    batch.add(kernel[1, 1], table, ricci.Texture(np.float16([30])), out)
    graph = batch.graph()
    del table
    gc.collect(0)
    ricci.synchronize()
    graph.launch()
    assert out.numpy() == 32


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (np.ones(2), {}, "the array is float64"),
        (np.ones(2, "int32"), {"filter": "linear"}, "Convert it to float32"),
        (np.ones(2, "uint8"), {"filter": "linear"}, "Pass as_float=True"),
        (np.ones(2, "float32"), {"as_float": True}, "integers of 8 or 16 bits"),
        (np.ones(2, "float32"), {"filter": "cubic"}, "Use one of point, linear"),
        (np.ones(2, "float32"), {"address": "wrap"}, "Pass normalized=True"),
        (np.ones((2, 3), "float32"), {"channels": 3}, "pad RGB to four"),
        (np.ones((2, 3), "float32"), {"channels": 4}, "a last axis for the 4 channels"),
        (np.ones((), "float32"), {}, "one to three axes"),
        (np.ones((0, 2), "float32"), {}, "must be from 1 to"),
        (np.ones(131073, "uint8"), {}, "must be from 1 to"),
    ],
)
def test_what_a_gpu_cannot_do_is_refused(reference, array, options, message):
    with pytest.raises(ricci.ArgumentError, match=message):
        ricci.Texture(array, **options)


def test_misuse_is_named(reference):
    texture = ricci.Texture(np.ones((2, 2), "float32"))
    with pytest.raises(ricci.CudaError, match="has other dimensions"):
        sampled(texture, [0])
    with pytest.raises(ricci.CudaError, match="not a texture object"):
        sampled(ricci.zeros(1000, "uint8").ptr, [0])
    with pytest.raises(ricci.ArgumentError, match="ricci.Texture"):
        from_cuda("KERNEL k(float* x) {}")[1, 1](texture)
    with pytest.raises(ricci.ArgumentError, match="cannot be copied"):
        copy.copy(texture)
    with pytest.raises(ricci.ArgumentError, match="never changes"):
        texture.__init__(np.ones(3, "uint8"))
    assert (texture.shape, texture.dtype) == ((2, 2), "float32")


def test_a_line_has_no_border_above_it(standin):
    """An H100 reads a line at y = 0, where a linear filter would give such a border half of the weight."""
    with ricci.device(0):
        standin.log()
        ricci.Texture(np.ones(4, "float32"), "linear", "border")
        (made,) = standin.log("texture")
    assert made["description"][:2] == [3, 1]


def test_what_a_gpus_driver_is_given(standin):
    with ricci.device(0):
        standin.log()
        texture = ricci.Texture(np.ones((3, 5, 2), "int16"), "linear", "mirror", True, channels=2, as_float=True)
        array, made = standin.log("array", "texture")
    assert (array["extents"], array["format"], made["description"]) == ([5, 3, 0], [9, 2, 0], [2, 2, 2, 1, 2])
    kernel = ricci.load(echo_ptx(["u64", "u64"], "sample")).kernel("sample", "u64 texture, f32* out")
    with ricci.device(1), pytest.raises(ricci.ArgumentError, match="Move them to one device"):
        kernel[1, 1](texture, ricci.zeros(1, "float32"))
    for _ in range(3):
        kernel[1, 1](texture, None)
    del texture
    assert {"call": "destroy texture"} not in standin.log()
    ricci.device(0).synchronize()
    assert {"call": "destroy texture"} in standin.log()
