"""A kernel that moves one tile through a tensor map, and what that should do, stated in NumPy."""

import functools

import numpy as np

import ricci

ROOM = 16384  # bytes of shared memory
UNTOUCHED = 0xEE


def _ptx(rank, mode):
    coordinates = ", ".join(f"%c{axis}" for axis in range(rank))
    offsets = ", {" + ", ".join(f"%h{axis}" for axis in range(rank - 2)) + "}" if mode == "im2col" else ""
    copy = f"cp.async.bulk.tensor.{rank}d"
    if mode in ("tile", "im2col"):
        # The wait is bounded, so that a wrong byte count fails the test and does not hang a GPU.
        move = f"""mbarrier.arrive.expect_tx.shared.b64 _, [barrier], %bytes;
            {copy}.shared::cluster.global.{mode}.mbarrier::complete_tx::bytes
                [%tile], [%map, {{{coordinates}}}], [barrier]{offsets};
            mov.u32 %i, 0;
            WAIT: mbarrier.test_wait.parity.shared.b64 %done, [barrier], 0; @%done bra MOVED;
            nanosleep.u32 500; add.u32 %i, %i, 1; setp.lt.u32 %more, %i, 20000; @%more bra WAIT;
            st.global.u8 [%io+{ROOM}], 0;"""
    else:
        move = f"""{copy}.global.shared::cta{mode.removeprefix("store")}.bulk_group [%map, {{{coordinates}}}], [%tile];
            cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""

    def each_word(label, statement):
        return f"""mov.u32 %i, %tid.x; shl.b32 %i, %i, 4;
            {label}: cvt.u64.u32 %at, %i; add.u64 %at, %at, %io; mov.u32 %s, room; add.u32 %s, %s, %i; {statement}
            add.u32 %i, %i, 512; setp.lt.u32 %more, %i, {ROOM}; @%more bra {label};"""

    loads = [f"ld.param.b32 %c{axis}, [a+{4 * axis}];" for axis in range(5)]
    loads += [f"ld.param.b16 %h{axis}, [a+{20 + 4 * axis}];" for axis in range(3)]
    return f""".version 8.0\n.target sm_90\n.address_size 64
        .entry k(.param .align 64 .b8 map[128], .param .u64 io, .param .align 4 .b8 a[40]) {{
        .shared .align 1024 .b8 room[{ROOM}]; .shared .u64 barrier;
        .reg .b32 %c<5>, %tile, %bytes, %i, %s; .reg .b16 %h<3>; .reg .b64 %map, %io, %at, %v<2>;
        .reg .pred %more, %done, %idle;
        mov.u64 %map, map; cvta.param.u64 %map, %map; ld.param.u64 %io, [io]; {" ".join(loads)}
        ld.param.u32 %tile, [a+32]; mov.u32 %s, room; add.u32 %tile, %tile, %s; ld.param.u32 %bytes, [a+36];
        {each_word("IN", "ld.global.v2.b64 {%v0, %v1}, [%at]; st.shared.v2.b64 [%s], {%v0, %v1};")}
        mov.u32 %i, %tid.x; setp.ne.u32 %idle, %i, 0; @!%idle mbarrier.init.shared.b64 [barrier], 1;
        fence.proxy.async; bar.sync 0; @%idle bra MOVED;
        {move}
        MOVED: barrier.sync 0;
        {each_word("OUT", "ld.shared.v2.b64 {%v0, %v1}, [%s]; st.global.v2.b64 [%at], {%v0, %v1};")}
        ret; }}"""


@functools.cache
def _kernel(rank, mode):
    return ricci.load(_ptx(rank, mode)).kernel("k", "tensormap map, u8* io, bytes[40]")[1, 32]


def move(mode, tensor_map, start, nbytes=0, shared=None, offsets=(), at=0):
    """Runs one copy, and returns shared memory. `start` and `offsets` are in the array's axis order."""
    io = np.full(ROOM + 1, UNTOUCHED, "uint8")
    io[:ROOM] = UNTOUCHED if shared is None else shared
    io = ricci.array(io)
    numbers = [*(*start[::-1], 0, 0, 0, 0)[:5], *(*offsets[::-1], 0, 0, 0)[:3], at, nbytes]
    _kernel(len(start), mode)(tensor_map, io, ricci.pack("i32[10]", numbers))
    result = io.numpy()
    assert result[ROOM], "the mbarrier never completed"
    return result[:ROOM]


def positions(tile, swizzle=0, at=0):
    """Where in shared memory each byte of a tile lies."""
    row_bytes = tile.shape[-1] * tile.itemsize
    plain = at + np.arange(tile.nbytes // row_bytes)[:, None] * (swizzle or row_bytes) + np.arange(row_bytes)
    return (plain ^ (plain >> 7 & max(swizzle // 16 - 1, 0)) << 4).ravel()


def in_shared(tile, swizzle=0, at=0):
    shared = np.full(ROOM, UNTOUCHED, "uint8")
    shared[positions(tile, swizzle, at)] = np.ascontiguousarray(tile).view("uint8").ravel()
    return shared


def indices(start, box, steps=None):
    return [
        first + np.arange(0, extent, step) for first, extent, step in zip(start, box, steps or [1] * 5, strict=False)
    ]


def gathered(array, index, fill=0):
    """`array[index]`, with `fill` where an index is out of bounds."""
    index = np.broadcast_arrays(*index)
    inside = np.all([(each >= 0) & (each < extent) for each, extent in zip(index, array.shape, strict=True)], axis=0)
    result = np.full(inside.shape, fill, array.dtype)
    result[inside] = array[tuple(each[inside] for each in index)]
    return result
