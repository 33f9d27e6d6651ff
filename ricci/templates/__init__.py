"""Ready kernels, written as PTX in pure Python."""

from ricci.templates.clipping import clip_norm
from ricci.templates.elementwise import axpy, cast, fill, vector_add
from ricci.templates.optimizers import adam
from ricci.templates.reductions import max, sum, sum_of_squares
from ricci.templates.ring import ring_append
from ricci.templates.strided import strided_copy
from ricci.templates.template import Template
from ricci.templates.tma import tma_copy, tma_transpose

__all__ = [
    "Template",
    "adam",
    "axpy",
    "cast",
    "clip_norm",
    "fill",
    "max",
    "ring_append",
    "strided_copy",
    "sum",
    "sum_of_squares",
    "tma_copy",
    "tma_transpose",
    "vector_add",
]


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
