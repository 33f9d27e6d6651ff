"""Chooses tilings. A matmul's comes from an estimate of the cycles that each one takes."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu.machine import Machine
from ricci.lang.gpu.operations import Lookup, Matmul
from ricci.lang.gpu.tma import LINE_BYTES

WARPS = 8
WGMMA_ROWS = 128  # of a wgmma tile
_STORE_COST = 3  # in instructions for each element, of an epilogue with nothing fused
_MAX_WGMMA_SPLITS = 32
_LARGE_PRODUCT = 1 << 30  # multiplications, which are worth further launches to copy an operand or to add up splits
# Each warp of a matvec has this many chunks of k in flight, for 16 columns. That is 64 KiB for a block.
MATVEC_WARPS, MATVEC_CHUNKS, MATVEC_CHUNK = 16, 4, 32
MATVEC_ROWS = 16
_MATVEC_SPARE_BYTES = 24 << 10  # of shared memory, for the sums and for padding
_SMALLEST_MATVEC = 1 << 16  # elements of the matrix
_WIDE_MATRIX = 1024
_SPLITS = (2, 4, 8, 16, 32, 64, 128)
_MAX_STAGES = 4
# Fitted to the GPT of bench/train.py on an H100: in cycles, and in bytes or multiplications for each cycle.
_LAUNCH_CYCLES = 1500  # one more in a graph
_FIRST_LOAD_CYCLES = 500
_STEP_CYCLES = 60
_INTO_SM, _OUT_OF_MEMORY, _OUT_OF_L2, _OUT_OF_SHARED = 64, 1300, 4000, 128
_FMAS_PER_CYCLE = {"exact": 80, "f32": 700, "bf16": 1400, "f16": 1400}
SEGMENT_ROUND = 2048  # indices that a block of a segment sum searches at a time
# A round waits for memory twice, about 1 us, and an SM overlaps those of several blocks. With these many rounds, the
# search takes about as long as the three more launches that atomics need.
_ROUNDS_OF_BLOCK, _ROUNDS_OF_SM = 16, 32


class Tile(NamedTuple):
    """The part of the result that one `mma.sync` block computes, and how its warps are laid out."""

    rows: int
    columns: int
    warps_m: int
    warps_n: int
    stages: int = 0  # of the `cp.async` pipeline, once the tile has been chosen for a matmul

    @property
    def warps_k(self) -> int:
        return WARPS // (self.warps_m * self.warps_n)

    def step(self, dtype: str) -> int:
        """How much of k one stage holds."""
        return max(128, 64 * self.warps_k) // DTYPES[dtype].itemsize

    def stage_bytes(self, dtype: str) -> int:
        """An upper bound on a stage's shared memory, with its padding."""
        line = self.step(dtype) * DTYPES[dtype].itemsize
        return sum(lines * line + max(lines * 16, line * 8) for lines in self[:2])

    def max_stages(self, dtype: str, machine: Machine, blocks: int) -> int:
        """Leaves room for two blocks on an SM where it can, since they hide each other's waits."""
        most, shared = (
            room // self.stage_bytes(dtype) for room in (machine.shared_bytes, machine.shared_bytes // 2 - 1024)
        )
        return min(_MAX_STAGES, shared if shared >= (2 if blocks > machine.sm_count else 4) else most)


class Tiling(NamedTuple):
    """What lowering chooses for one matmul. Only the width of a wgmma tile waits until the epilogue is known."""

    sizes: Matmul  # with the split of k
    tile: Tile | None  # None for wgmma
    row_tile: Tile | None = None  # holds whole rows, so that their reductions can fuse; None if that would not pay
    kernel: str = "mma"  # or wgmma or matvec


class WgmmaTile(NamedTuple):
    columns: int
    epilogue_warps: int
    step_cycles: int  # for one stage. Narrow tiles wait for memory, and not for the tensor cores.
    epilogue_rate: float  # in instructions for each cycle


# The widest needs 154 registers in every thread of the block, which leaves room for only 12 warps.
_WGMMA_TILES = [
    WgmmaTile(256, 3, 1024, 1.2),
    WgmmaTile(192, 7, 810, 2.8),
    WgmmaTile(128, 7, 600, 2.8),
    WgmmaTile(64, 7, 450, 2.8),
]


_TILES = [
    *(Tile(128, 128, 2, 4), Tile(128, 64, 4, 2), Tile(64, 128, 2, 4), Tile(64, 64, 2, 2), Tile(128, 16, 4, 1)),
    *(Tile(32, 256, 1, 8), Tile(32, 128, 1, 4), Tile(32, 64, 1, 2), Tile(64, 32, 2, 1), Tile(32, 32, 1, 1)),
    *(Tile(16, 256, 1, 8), Tile(16, 128, 1, 4), Tile(16, 64, 1, 2), Tile(16, 32, 1, 1), Tile(16, 16, 1, 1)),
]


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def blocks_of(matmul: Matmul, rows: int, columns: int) -> int:
    return matmul.batch * matmul.splits * ceil_div(matmul.m, rows) * ceil_div(matmul.pitch, columns)


def _cycles(matmul: Matmul, tile: Tile, dtype: str, machine: Machine) -> float:
    blocks, steps = blocks_of(matmul, tile.rows, tile.columns), ceil_div(matmul.k_per_split, tile.step(dtype))
    k, area = steps * tile.step(dtype), tile.rows * tile.columns
    line = k * DTYPES[dtype].itemsize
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
    tiles = [tile for tile in _TILES if tile.columns >= matmul.pitch or not whole_rows]
    fitting = [tile for tile in tiles if tile.max_stages(dtype, machine, 1) >= 2]
    return min(((_cycles(matmul, tile, dtype, machine), tile) for tile in fitting), default=(float("inf"), _TILES[0]))


def _with_stages(tile: Tile, matmul: Matmul, dtype: str, machine: Machine) -> Tile:
    steps = ceil_div(matmul.k_per_split, tile.step(dtype))
    assert matmul.splits == 1 or matmul.k_per_split % tile.step(dtype) == 0
    return tile._replace(stages=min(tile.max_stages(dtype, machine, blocks_of(matmul, *tile[:2])), steps + 1))


def choose(matmul: Matmul, dtype: str, machine: Machine) -> Tiling:
    matmul = _with_splits(matmul, dtype, machine)
    cycles, tile = _best(matmul, dtype, machine, False)
    tile = _with_stages(tile, matmul, dtype, machine)
    row_cycles, row_tile = _best(matmul, dtype, machine, True)
    # More rows than one wave holds go faster through a kernel of their own, which has more threads on each SM.
    if row_cycles > cycles + _LAUNCH_CYCLES or blocks_of(matmul, *row_tile[:2]) > machine.sm_count:
        return Tiling(matmul, tile)
    return Tiling(matmul, tile, _with_stages(row_tile, matmul, dtype, machine))


def suits_reduction(matmul: Matmul, dtype: str) -> bool:
    """Whether plain sums do as well as the tensor cores. Only one row times a large 16-bit matrix needs more."""
    is_wide = DTYPES[dtype].is_half and min(matmul.n, matmul.k) >= _WIDE_MATRIX
    return 1 in matmul[1:4] and not is_wide


def is_matvec(matmul: Matmul, dtype: str) -> bool:
    """Whether a few rows meet a 16-bit matrix with enough columns to share among the SMs."""
    batch, m, n, k, *_ = matmul
    return DTYPES[dtype].is_half and batch == 1 and m <= MATVEC_ROWS and k <= 16 * n and n * k >= _SMALLEST_MATVEC


def fits_matvec(matmul: Matmul, machine: Machine) -> bool:
    return 2 * matmul.m * matmul.k + _MATVEC_SPARE_BYTES <= machine.shared_bytes


def choose_matvec(matmul: Matmul, machine: Machine) -> Tiling:
    """Warps share a tile's columns, or else its k: whichever has the busiest SM wait for memory least often."""

    def turns(warps_n: int) -> int:
        waves = ceil_div(ceil_div(matmul.n, 16 * warps_n), machine.sm_count)
        return waves * ceil_div(matmul.k * warps_n, MATVEC_WARPS * MATVEC_CHUNKS * MATVEC_CHUNK)

    warps_n = min((1, 2, 4), key=turns)
    # Too few tiles would be shared unevenly among the SMs, so those are halved.
    columns = 8 if warps_n == 1 and matmul.n <= 16 * machine.sm_count else 16 * warps_n
    return Tiling(matmul._replace(k_per_split=matmul.k), Tile(matmul.m, columns, 1, warps_n), kernel="matvec")


def is_large(matmul: Matmul) -> bool:
    return math.prod(matmul[:4]) >= _LARGE_PRODUCT


def suits_wgmma(matmul: Matmul, dtype: str, machine: Machine) -> bool:
    if machine.target != "sm_90a" or (dtype == "f32" and not machine.tf32):
        return False
    if is_large(matmul):
        return min(matmul[1:4]) >= WGMMA_ROWS // 2
    fills = 2 * blocks_of(matmul, 128, 128) >= machine.sm_count
    return dtype != "f32" and min(matmul[1:4]) >= WGMMA_ROWS and fills


def _wgmma_cycles(matmul: Matmul, tile: WgmmaTile, dtype: str, machine: Machine, fused_cost: int) -> float:
    waves = ceil_div(blocks_of(matmul, WGMMA_ROWS, tile.columns), machine.sm_count)
    steps = ceil_div(matmul.k_per_split * DTYPES[dtype].itemsize, LINE_BYTES)
    multiplying = steps * tile.step_cycles + _FIRST_LOAD_CYCLES
    epilogue = WGMMA_ROWS * tile.columns // 32 * (fused_cost + _STORE_COST) / tile.epilogue_rate
    partials = _LAUNCH_CYCLES + matmul.splits * math.prod(matmul[:3]) * 8 / _OUT_OF_MEMORY if matmul.splits > 1 else 0
    return multiplying + (waves - 1) * max(multiplying, epilogue) + epilogue + partials


def wgmma_tile(matmul: Matmul, dtype: str, machine: Machine, fused_cost: int) -> WgmmaTile:
    """`fused_cost` is that of the operations after the product, in instructions for each element."""
    return min(_WGMMA_TILES, key=lambda tile: _wgmma_cycles(matmul, tile, dtype, machine, fused_cost))


def choose_wgmma(matmul: Matmul, dtype: str, machine: Machine) -> Tiling:
    """With the split of k that fills the last wave best."""
    step = LINE_BYTES // DTYPES[dtype].itemsize
    lengths = sorted({ceil_div(matmul.k, splits * step) * step for splits in range(1, _MAX_WGMMA_SPLITS + 1)})
    choices = [matmul._replace(splits=ceil_div(matmul.k, length), k_per_split=length) for length in lengths[::-1]]
    matmul = min(choices, key=lambda each: min(_wgmma_cycles(each, x, dtype, machine, 0) for x in _WGMMA_TILES))
    return Tiling(matmul, None, kernel="wgmma")


def _with_splits(matmul: Matmul, dtype: str, machine: Machine) -> Matmul:
    """Split-K: shares k between blocks, if the result alone has too few tiles to fill the GPU."""
    choices = [matmul._replace(k_per_split=matmul.k)]
    step = max(tile.step(dtype) for tile in _TILES)  # or a split's last step would run into the next split
    for splits in _SPLITS:
        k_per_split = ceil_div(matmul.k, splits * step) * step
        if k_per_split < matmul.k and blocks_of(matmul, 128, 128) < machine.sm_count:
            choices.append(matmul._replace(splits=ceil_div(matmul.k, k_per_split), k_per_split=k_per_split))
    return min(choices, key=lambda choice: _best(choice, dtype, machine, False)[0])


def suits_column_sums(blocks: int, columns: int, machine: Machine) -> bool:
    """Whether that many blocks fill the GPU. Shorter rows would leave threads idle, and longer ones overfill memory."""
    return 256 <= columns <= 8192 and 2 * blocks >= 3 * machine.sm_count


class Strips(NamedTuple):
    """How a segment sum splits a table's row among blocks."""

    width: int  # adjacent elements for each thread
    threads: int  # across one strip: a power of two, and at most a warp
    number: int


def strips_of(columns: int) -> Strips:
    width = math.gcd(columns, 4)
    threads = min(1 << (columns // width - 1).bit_length(), 32)
    return Strips(width, threads, ceil_div(columns, width * threads))


def suits_segment_sum(lookup: Lookup, size: int, machine: Machine) -> bool:
    """Whether each row of the tables, which have `size` elements, can afford to go through all its table's indices."""
    rounds, blocks = ceil_div(lookup.indices, SEGMENT_ROUND), size // lookup.width * strips_of(lookup.width).number
    return rounds <= _ROUNDS_OF_BLOCK and rounds * blocks <= _ROUNDS_OF_SM * machine.sm_count
