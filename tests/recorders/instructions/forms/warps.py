"""Warp instructions, with every lane taking part."""

import numpy as np

from recorders.instructions.forms.form import table
from recorders.instructions.values import ROWS, by_warp, columns

ALL = "0xffffffff"
SHUFFLE = "shfl.sync.{up,down,bfly,idx}.b32"


def warps():
    # Each thread offers its own index, so that a result names the lane that it came from.
    index = np.arange(ROWS, dtype="<u4")
    steered = (index, *columns("lane", "clamp"))
    yield from table(SHUFFLE, "T = T lane clamp", f"$d0, $a0, $a1, $a2, {ALL}", inputs=steered)
    yield from table(SHUFFLE, "T pred = T lane clamp", f"$d0|$d1, $a0, $a1, $a2, {ALL}", note="d|p", inputs=steered)
    for control in ("1, 0x0", "5, 0x1f", "3, 0x1800", "9, 0x181f"):
        syntax = f"$d0|$d1, $a0, {control}, {ALL}"
        yield from table(SHUFFLE, "T pred = T", syntax, note=f"d|p, {control}", inputs=(index,))

    for negation, note in [("", ""), ("!", "!a")]:
        options = {"syntax": f"$d0, {negation}$a0, {ALL}", "note": note, "inputs": (by_warp("pred"),)}
        yield from table("vote.sync.{all,any,uni}.pred vote.sync.ballot.b32", "T = pred", **options)
    for kind in ("b32", "b64"):
        inputs = (by_warp(kind),)
        yield from table(f"match.{{any,all}}.sync.{kind}", "b32 = T", f"$d0, $a0, {ALL}", inputs=inputs)
        yield from table(f"match.all.sync.{kind}", "b32 pred = T", f"$d0|$d1, $a0, {ALL}", note="d|p", inputs=inputs)
    reductions = "redux.sync.{add,min,max}.{s32,u32} redux.sync.{and,or,xor}.b32"
    yield from table(reductions, "T = T", f"$d0, $a0, {ALL}", inputs=(by_warp("b32"),))
