"""Writes cutile_sm90.cubin. Needs `pip install "cuda-tile[tileiras]"` (1.9.0 was used), and no GPU."""

from pathlib import Path

import cuda.tile as ct
from cuda.tile.compilation import ArrayConstraint, CallingConvention, KernelSignature, ScalarConstraint, export_kernel


@ct.kernel
def axpy(a, x, y, out, tile: ct.Constant[int]):
    index = (ct.bid(0), ct.bid(1))
    result = a * ct.load(x, index, (tile, tile)) + ct.load(y, index, (tile, tile))
    ct.store(out, index, result)


def matrix(index_dtype, **assumptions):
    return ArrayConstraint(
        ct.float32,
        2,
        index_dtype=index_dtype,
        stride_lower_bound_incl=0,
        alias_groups=(),
        may_alias_internally=False,
        **assumptions,
    )


def signature(array):
    parameters = [ScalarConstraint(ct.float32), array, array, array, 16]
    return KernelSignature(parameters, CallingConvention.cutile_python_v1())


if __name__ == "__main__":
    aligned = matrix(
        ct.int32,
        stride_constant=(None, 1),
        stride_divisible_by=(4, 1),
        shape_divisible_by=(1, 4),
        base_addr_divisible_by=16,
    )
    signatures = [signature(aligned), signature(matrix(ct.int64))]
    path = Path(__file__).parents[1] / "data/foreign/cutile_sm90.cubin"
    export_kernel(axpy, signatures, str(path), gpu_code="sm_90", output_format="cubin")
