"""Chooses how a matrix product is cut up, from an estimate of the cycles that each way takes."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ricci.lang.gpu.machine import Machine
from ricci.lang.gpu.operations import ITEM_BYTES, Matmul

WARPS = 8
_SPLITS = (2, 4, 8, 16, 32, 64, 128)
_MAX_STAGES = 4
# Fitted to the GPT of bench/train.py on an H100: in cycles, and in bytes or multiplications for each cycle.
_LAUNCH_CYCLES = 1500  # one more in a graph
_FIRST_LOAD_CYCLES = 500
_STEP_CYCLES = 60
_INTO_SM, _OUT_OF_L2, _OUT_OF_SHARED = 64, 4000, 128
_FMAS_PER_CYCLE = {"exact": 80, "f32": 700, "bf16": 1400}


class Tile(NamedTuple):
    """What one block makes. Its warps are laid along the rows, the columns and the depth."""

    rows: int
    columns: int
    warps_m: int
    warps_n: int

    @property
    def warps_k(self) -> int:
        return WARPS // (self.warps_m * self.warps_n)

    def step(self, dtype: str) -> int:
        """The depth that it loads at a time."""
        return max(128, 64 * self.warps_k) // ITEM_BYTES[dtype]

    def stage_bytes(self, dtype: str) -> int:
        """At most, with padding."""
        line = self.step(dtype) * ITEM_BYTES[dtype]
        return sum(lines * line + max(lines * 16, line * 8) for lines in self[:2])

    def stages(self, dtype: str, machine: Machine, blocks: int) -> int:
        """Two blocks on an SM hide each other's waits, so they leave room for that wherever they can."""
        most, shared = (
            room // self.stage_bytes(dtype) for room in (machine.shared_bytes, machine.shared_bytes // 2 - 1024)
        )
        return min(_MAX_STAGES, shared if shared >= (2 if blocks > machine.sm_count else 4) else most)


_TILES = [
    *(Tile(128, 128, 2, 4), Tile(128, 64, 4, 2), Tile(64, 128, 2, 4), Tile(64, 64, 2, 2), Tile(128, 16, 4, 1)),
    *(Tile(32, 256, 1, 8), Tile(32, 128, 1, 4), Tile(32, 64, 1, 2), Tile(64, 32, 2, 1), Tile(32, 32, 1, 1)),
    *(Tile(16, 256, 1, 8), Tile(16, 128, 1, 4), Tile(16, 64, 1, 2), Tile(16, 32, 1, 1), Tile(16, 16, 1, 1)),
]


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def blocks_of(matmul: Matmul, rows: int, columns: int) -> int:
    return matmul.batch * matmul.splits * ceil_div(matmul.m, rows) * ceil_div(matmul.n, columns)


def _cycles(matmul: Matmul, tile: Tile, dtype: str, machine: Machine) -> float:
    blocks, steps = blocks_of(matmul, tile.rows, tile.columns), ceil_div(matmul.k_per_split, tile.step(dtype))
    k, area = steps * tile.step(dtype), tile.rows * tile.columns
    line = k * ITEM_BYTES[dtype]
    loaded = (min(tile.rows, matmul.m) + min(tile.columns, matmul.n)) * line
    shared = (tile.rows * (tile.warps_n + 1) + tile.columns * (tile.warps_m + 1)) * line
    rate = _FMAS_PER_CYCLE["exact" if dtype == "f32" and not machine.tf32 else dtype]
    block = max(loaded / _INTO_SM, shared / _OUT_OF_SHARED, area * k / rate) + steps * _STEP_CYCLES
    block += area * (tile.warps_k * 8 / _OUT_OF_SHARED + 4 / _INTO_SM)
    waves = ceil_div(blocks, machine.sm_count)
    cycles = max(waves * block, blocks * loaded / _OUT_OF_L2) + ceil_div(waves, 2) * _FIRST_LOAD_CYCLES
    return cycles + (_LAUNCH_CYCLES + blocks * area * 8 / _OUT_OF_L2 if matmul.splits > 1 else 0)


@functools.lru_cache(maxsize=1024)
def _best(matmul: Matmul, dtype: str, machine: Machine, whole_rows: bool) -> tuple[float, Tile]:
    tiles = [tile for tile in _TILES if tile.columns >= matmul.n * whole_rows]
    fitting = [tile for tile in tiles if tile.stages(dtype, machine, 1) >= 2]
    return min(((_cycles(matmul, tile, dtype, machine), tile) for tile in fitting), default=(float("inf"), _TILES[0]))


def best_tile(matmul: Matmul, dtype: str, machine: Machine, whole_rows: bool) -> Tile:
    return _best(matmul, dtype, machine, whole_rows)[1]


def can_hold_rows(matmul: Matmul, dtype: str, machine: Machine) -> bool:
    """Whether tiles of whole rows cost less than the kernel that they would spare."""
    cycles, tile = _best(matmul, dtype, machine, True)
    if suits_wgmma(matmul, dtype, machine) or blocks_of(matmul, tile.rows, tile.columns) > machine.sm_count:
        return False  # many rows go faster through a kernel with more threads on each SM
    return cycles <= _best(matmul, dtype, machine, False)[0] + _LAUNCH_CYCLES


def suits_wgmma(matmul: Matmul, dtype: str, machine: Machine) -> bool:
    is_large = min(matmul.m, matmul.n, matmul.k) >= 128
    fills = 2 * blocks_of(matmul, 128, 128) >= machine.sm_count
    return machine.target == "sm_90a" and dtype == "bf16" and is_large and fills and matmul.splits == 1


def with_splits(matmul: Matmul, dtype: str, machine: Machine) -> Matmul:
    """Splits the depth between blocks, if the result alone has too few tiles to fill the GPU."""
    choices = [matmul._replace(k_per_split=matmul.k)]
    step = max(tile.step(dtype) for tile in _TILES)  # or a split's last step would run into the next split
    for splits in () if suits_wgmma(matmul, dtype, machine) else _SPLITS:
        k_per_split = ceil_div(matmul.k, splits * step) * step
        if k_per_split < matmul.k and blocks_of(matmul, 128, 128) < machine.sm_count:
            choices.append(matmul._replace(splits=ceil_div(matmul.k, k_per_split), k_per_split=k_per_split))
    return min(choices, key=lambda choice: _best(choice, dtype, machine, False)[0])
