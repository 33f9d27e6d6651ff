"""The rules that turn each PTX instruction into the engine's operations, by family."""

from ricci.reference.instructions import (  # noqa: F401
    asynchronous,
    clusters,
    comparisons,
    control,
    conversions,
    floats,
    integers,
    logic,
    matrix_moves,
    memory,
    mma,
    moves,
    stack,
    synchronization,
    tensor_maps,
    textures,
    wgmma,
)
