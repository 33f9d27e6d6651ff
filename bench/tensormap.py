"""Host time to make one 2-D tensor map: Ricci against C, ctypes, cuda.bindings, cuda.core and Triton.

Each makes the same map of a float16 torch tensor, with a 64x64 box; Triton always adds 128-byte L2 promotion.
They run interleaved in one process pinned to two cores, in bursts of 200. Each figure is the median of 151 rounds.
"""

from __future__ import annotations

import ctypes
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from common import BURST, ROOT, RawDriver, burst_of, compile_c, has_driver, interleave, pin_to_two_cores, report_target

import ricci

SIDE, TILE = 1024, 64
FLOAT16, PROMOTION_128 = 6, 2

RICCI, REBIND = "Ricci TensorMap(tensor, box), checked", "Ricci map.rebind(tensor), checked"
UNSEEN = "Ricci TensorMap, a new layout every time, checked"
WITH_OPTIONS = "Ricci TensorMap with two keywords, checked"
CTYPES, TRITON = "ctypes, from a tensor", "Triton fill_tma_descriptor, from integers"

# A statement to time, its names, and how to get the map's bytes from its value.
Contender = tuple[str, str, dict[str, Any], Callable[[Any], bytes]]


def aligned_buffer() -> Any:
    room = (ctypes.c_char * 256)()
    return (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 128)


def of_ricci(tensor: Any, other: Any) -> Iterator[Contender]:
    names = {"TensorMap": ricci.TensorMap, "x": tensor}
    yield RICCI, f"TensorMap(x, ({TILE}, {TILE}))", names, bytes
    yield WITH_OPTIONS, f"TensorMap(x, ({TILE}, {TILE}), swizzle=0, l2_promotion=128)", names, bytes
    first = ricci.TensorMap(other, (TILE, TILE))
    yield REBIND, "first.rebind(x)", {"first": first, "x": tensor}, bytes
    lists = f"({SIDE}, {SIDE}), ({2 * SIDE},), ({TILE}, {TILE}), (1, 1)"
    raw = f"create({FLOAT16}, 2, address, {lists}, 0, 0, 0, 0)"
    names = {"create": ricci.create_tensor_map, "address": tensor.data_ptr()}
    yield "Ricci create_tensor_map, from integers, checked", raw, names, bytes


def of_ctypes(tensor: Any, driver: RawDriver) -> Iterator[Contender]:
    target = aligned_buffer()  # reused, which spares it an allocation that the others pay for
    lists = f"Wide(*x.shape[::-1]), Wide(2 * x.stride(0)), Narrow({TILE}, {TILE}), Narrow(1, 1)"
    statement = f"encode(target, {FLOAT16}, 2, c_void_p(x.data_ptr()), {lists}, 0, 0, 0, 0)"
    names = {"encode": driver.library.cuTensorMapEncodeTiled, "target": target, "x": tensor}
    names |= {"Wide": ctypes.c_uint64 * 2, "Narrow": ctypes.c_uint32 * 2, "c_void_p": ctypes.c_void_p}
    yield CTYPES, statement, names, lambda _: bytes(target)


def in_object(value: Any, address: int) -> bytes:
    """The map inside an extension's object, which starts with the array's address."""
    memory = ctypes.string_at(id(value), type(value).__basicsize__)
    return memory[memory.index(address.to_bytes(8, "little")) :][:128]


def of_peers(tensor: Any) -> Iterator[Contender]:
    address = tensor.data_ptr()
    if importlib.util.find_spec("triton"):
        import triton

        names = {"fill": triton.runtime.driver.active.utils.fill_tma_descriptor, "address": address}
        names |= {"box": [TILE, TILE], "shape": [SIDE, SIDE], "strides": [SIDE, 1]}
        statement = f"fill(address, 0, 2, {FLOAT16}, box, shape, strides, 0)"
        yield TRITON, statement, names, lambda value: in_object(value, address)
    if importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"):
        from cuda.bindings import driver

        wide, narrow = driver.cuuint64_t, driver.cuuint32_t
        arguments = [driver.CUtensorMapDataType(FLOAT16), 2, address, [wide(SIDE)] * 2, [wide(2 * SIDE)]]
        arguments += [[narrow(TILE)] * 2, [narrow(1)] * 2, driver.CUtensorMapInterleave(0)]
        arguments += [driver.CUtensorMapSwizzle(0), driver.CUtensorMapL2promotion(0)]
        names = {"encode": driver.cuTensorMapEncodeTiled, "arguments": (*arguments, driver.CUtensorMapFloatOOBfill(0))}
        yield (
            "cuda.bindings, from prepared lists",
            "encode(*arguments)",
            names,
            lambda v: ctypes.string_at(v[1].getPtr(), 128),
        )
    if importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.core"):
        from cuda.core.utils import StridedMemoryView

        names = {"view": StridedMemoryView.from_dlpack, "x": tensor}
        statement = f"view(x, stream_ptr=-1).as_tensor_map(({TILE}, {TILE}))"
        yield "cuda.core, from a tensor", statement, names, lambda value: in_object(value, address)


def main() -> None:
    if not has_driver() or not importlib.util.find_spec("torch") or ricci.device().compute_capability < (9, 0):
        print("This needs PyTorch and a GPU of sm_90 or newer. Nothing was measured.")
        return
    import torch

    tensor, other = torch.randn(2, SIDE, SIDE, dtype=torch.float16, device="cuda")
    pin_to_two_cores()
    driver, loops, target = (
        RawDriver("libcuda.so.1"),
        ctypes.CDLL(compile_c(ROOT / "bench/encode_loop.c")),
        aligned_buffer(),
    )
    encode, replace = (
        ctypes.c_void_p(driver.address(f"cuTensorMap{name}", 12000)) for name in ("EncodeTiled", "ReplaceAddress")
    )
    address = ctypes.c_void_p(tensor.data_ptr())
    bursts: dict[str, Callable[[], object]] = {
        "C": lambda: loops.encode_loop(encode, target, address, ctypes.c_uint64(SIDE), TILE, 0, BURST),
        "C, replacing the address": lambda: loops.replace_loop(replace, target, address, BURST),
    }
    expected = {}
    for promoted in (False, True):
        loops.encode_loop(encode, target, address, ctypes.c_uint64(SIDE), TILE, PROMOTION_128 * promoted, 1)
        expected[promoted] = bytes(target)
    for name, statement, names, read in (*of_ricci(tensor, other), *of_ctypes(tensor, driver), *of_peers(tensor)):
        if read(eval(statement, dict(names))) != expected[name in (TRITON, WITH_OPTIONS)]:
            raise SystemExit(f"{name} made a different map.")
        bursts[name] = burst_of(statement, [], **names)
    # Ricci remembers the layouts that it has seen lately. These are too many for that.
    boxes = itertools.cycle([[(rows, 8 * columns) for rows in range(1, BURST + 1)] for columns in range(1, 9)])
    unseen = "for box in next(boxes): TensorMap(x, box)"
    bursts[UNSEEN] = burst_of(unseen, [], 1, boxes=boxes, TensorMap=ricci.TensorMap, x=tensor)
    times = {name: time / BURST * 1e9 for name, (time, _) in interleave(bursts, lambda: None, 151).items()}
    print(f"{ricci.device().name}. Every map equals the one made from C.\n")
    for name, time in sorted(times.items(), key=lambda item: item[1]):
        print(f"{name:<52}{time:>8,.0f} ns")
    print()
    for peer, limit in ((CTYPES, 10), (TRITON, 1.5)):
        if peer in times:
            report_target(f"{peer}, over Ricci", times[peer] / times[RICCI], limit, "x", at_least=True)
    report_target("rebind, over a new map", times[REBIND] / times[RICCI], 1, "x")


if __name__ == "__main__":
    main()
