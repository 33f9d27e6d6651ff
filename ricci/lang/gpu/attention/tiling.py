"""Every choice of tile for attention, and the attributes of its flat operations.

A block *owns* some rows of one side, and *streams* tiles of the other side past them. The keys' gradient owns keys,
and every other kernel owns queries.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ricci.lang.gpu.indices import View, through, variable
from ricci.lang.gpu.machine import Machine
from ricci.lang.gpu.tiling import ceil_div
from ricci.lang.ir.attention_formula import Formula
from ricci.lang.ir.attention_terms import ONE

# The positions of the inputs. A gradient has the result's gradient, and then three statistics of each query.
QUERIES, KEYS, VALUES, UPSTREAM = range(4)
STATISTICS = slice(4, 7)

FEW_QUERIES = 16  # up to these many, the keys are split among warps and blocks
SHORTEST_FOR_WGMMA = 64  # of the longer side
WIDEST_WITH_BOTH_GRADIENTS = 128  # beyond it, the keys' and the values' gradients do not both fit in registers
BOX = 64  # elements in the 128 bytes that TMA swizzles together
_MMA_TILE_ELEMENTS = 2048
_STEPS = (128, 64, 32, 16)
# Of a thread, for the operands and results of wgmma. Dropout needs more for itself, as a bias does in a gradient.
_SUM_REGISTERS, _SUM_REGISTERS_WITH_FORMULA = 192, 160
_MAX_STAGES = 4
_BARRIER_BYTES = 256
_SPLIT_WARPS = 8
_SPLIT_TILE_ELEMENTS = 4096  # of keys and values, which one warp loads at a time
_ROUNDS_OF_A_LAUNCH = 4  # a warp loads these many tiles, one after another, in the time that combining splits takes
_MAX_SPLITS = 32


class Tile(NamedTuple):
    rows: int  # that a block owns
    step: int  # rows in a tile of the streamed side
    stages: int = 0  # for wgmma: of the streamed tiles
    own_stages: int = 0
    is_pingpong: bool = False  # whether warpgroups start their products in turn, so that their softmaxes alternate


class TileLimit(NamedTuple):
    """The largest wgmma tile that a kernel may have. It is made smaller until it fits."""

    rows: int  # 64 for each warpgroup
    step: int
    stages: int
    is_pingpong: bool


WGMMA_LIMITS = {  # bench/attention.py times others
    "attention": TileLimit(128, 128, _MAX_STAGES, True),
    "query_gradient": TileLimit(128, 128, _MAX_STAGES, False),
    "key_gradient": TileLimit(128, 128, _MAX_STAGES, False),
}


class Split(NamedTuple):
    """How the keys are shared out for few queries."""

    heads: int  # neighbouring ones that have the same keys, whose queries are the rows of one product
    warps: int
    blocks: int


class Operand(NamedTuple):
    """How to find the element of an input that belongs to a score, or to a tile."""

    position: int
    batch: tuple[View, ...]
    row: int  # strides
    column: int


class Attention(NamedTuple):
    batch: int
    queries: int
    keys: int
    key_width: int
    value_width: int
    formula: Formula
    skips_queries: bool = False  # see the primitive
    gives_keys: bool = False  # which gradients a key owner gives
    gives_values: bool = False
    tile: Tile = Tile(0, 0)
    split: Split = Split(1, 1, 1)
    operands: tuple[Operand, ...] = ()  # the formula's
    extremes: tuple[tuple[tuple[int, str], Operand], ...] = ()  # of operands in each tile, by number and reduction

    @property
    def owns_keys(self) -> bool:
        return self.gives_keys or self.gives_values

    @property
    def own(self) -> int:
        return self.keys if self.owns_keys else self.queries

    @property
    def streamed(self) -> int:
        return self.queries if self.owns_keys else self.keys

    def width(self, position: int) -> int:
        return self.key_width if position in (QUERIES, KEYS) else self.value_width

    def length(self, position: int) -> int:
        return self.keys if position in (KEYS, VALUES) else self.queries


def padded(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def for_mma(sizes: Attention) -> Tile:
    width = max(1 << (max(sizes.key_width, sizes.value_width) - 1).bit_length(), 32)
    step = min(max(_MMA_TILE_ELEMENTS // width, 16), padded(sizes.streamed, 16))
    return Tile(64 if width <= 128 else 32, step)  # the smallest GPUs have no room for 64 wide rows


def wgmma_inputs(kind: str, sizes: Attention) -> tuple[list[int], list[list[int]]]:
    """The positions of the inputs that a block owns, and of those in each ring that it streams through."""
    if kind == "attention":
        return [QUERIES], [[KEYS], [VALUES]]
    if kind == "query_gradient":
        return [QUERIES, UPSTREAM], [[KEYS, VALUES]]
    return [KEYS, VALUES] if sizes.gives_keys else [KEYS], [[QUERIES, UPSTREAM]]


def for_wgmma(kind: str, sizes: Attention, machine: Machine) -> Tile:
    """The largest tile that fits in registers, and of which two stages fit in shared memory."""
    limit, (own, rings) = WGMMA_LIMITS[kind], wgmma_inputs(kind, sizes)
    widths = [padded(sizes.width(position), BOX) for position in range(4)]
    result_columns = {
        "attention": widths[VALUES],
        "query_gradient": widths[QUERIES],
        "key_gradient": widths[KEYS] * sizes.gives_keys + widths[VALUES] * sizes.gives_values,
    }[kind]
    is_light = sizes.formula.is_plain or (kind == "attention" and sizes.formula.factor is ONE)
    budget = _SUM_REGISTERS if is_light else _SUM_REGISTERS_WITH_FORMULA
    streamed_row_bytes = 2 * sum(widths[at] for ring in rings for at in ring) + 3 * 4 * sizes.owns_keys
    fills_half_the_sms = 2 * sizes.batch * ceil_div(sizes.own, limit.rows) > machine.sm_count
    for rows in range(min(limit.rows, padded(sizes.own, 64)) if fills_half_the_sms else 64, 0, -64):
        own_bytes = 2 * rows * sum(widths[position] for position in own)
        room = machine.shared_bytes - _BARRIER_BYTES - own_bytes
        for step in _STEPS:
            # A thread holds half a register for each column of an f32 tile, and a quarter once it is packed.
            registers = result_columns // 2 + (step * 3 // 4 if kind == "attention" and is_light else step)
            registers += 64 * (rows > 128)  # three warpgroups have fewer each
            stage_bytes = step * streamed_row_bytes
            is_useful = step <= limit.step and step < max(2 * sizes.streamed, 32)
            if is_useful and registers <= budget and room >= 2 * stage_bytes:
                own_stages = 2 if room - own_bytes >= 2 * stage_bytes else 1
                stages = min((room - own_bytes * (own_stages - 1)) // stage_bytes, limit.stages)
                return Tile(rows, step, stages, own_stages, limit.is_pingpong and rows > 64)
    raise AssertionError(f"no tile fits {sizes}")


def for_few_queries(sizes: Attention, heads: int, machine: Machine) -> tuple[Tile, Split]:
    step = 32 if 32 * (sizes.key_width + sizes.value_width) <= _SPLIT_TILE_ELEMENTS else 16
    tiles, units = ceil_div(sizes.keys, step), sizes.batch // heads * ceil_div(heads * sizes.queries, 16)
    warps = min(tiles, _SPLIT_WARPS if sizes.value_width <= 128 else _SPLIT_WARPS // 2)
    rounds = ceil_div(tiles, warps)
    blocks = max(min(machine.sm_count // units, rounds, _MAX_SPLITS), 1)
    pays = rounds - ceil_div(rounds, blocks) >= _ROUNDS_OF_A_LAUNCH
    return Tile(sizes.queries, step), Split(heads, warps, blocks if pays else 1)


class Strides(NamedTuple):
    """Matrices as TMA sees them, in elements. Each starts at a multiple of `unit`, so heads may lie in any order."""

    pitch: int
    unit: int


def strides_for_tma(chain: Sequence[View], batch: int, rows: int, width: int) -> Strides | None:
    """None unless the rows are contiguous, evenly spaced, and aligned to 16 bytes."""
    head, row, column = map(variable, (batch, rows, width))
    index = through(chain, (head * rows + row) * width + column)
    factors = dict(index.terms)
    pitch = factors.pop(row.terms[0][0], 0) if row.terms else width
    if factors.pop(column.terms[0][0], 0) != 1 or any(atom.age >= (row + column).terms[0][0].age for atom in factors):
        return None
    unit = math.gcd(index.constant, *factors.values()) or rows * pitch
    return Strides(pitch, unit) if pitch >= width and not (pitch | unit) % 8 else None
