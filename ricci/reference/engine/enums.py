"""The numbers that Python and the C engine share.

setup.py turns this file into `enums.h`, in which `Space.SHARED` is `SPACE_SHARED`, and `SPACE_COUNT` counts the
members. So the file must import nothing from Ricci. A member that stands for a PTX modifier is named after it.
"""

from __future__ import annotations

from enum import IntEnum

# A generic address is either a host address, or a space's number at this bit plus a 32-bit offset.
WINDOW_SHIFT = 56
# The first bytes of a block's shared memory are reserved, as on a GPU, and start as zeros for cooperative groups.
RESERVED_SHARED_BYTES = 1024
# In place of a `Format`, for an integer type.
NOT_A_FLOAT = -1
# In place of an `AtomicOp`, for a tensor copy that does not reduce.
NO_REDUCTION = -1
# The bits of a lane's number, and of an element's index within one lane's part of a matrix.
LANE_BITS = 5
INDEX_BITS = 7
# The gaps of a strided view are checked if it has at most so many axes that leave one.
MAX_STRIDED_AXES = 6


# Memory


class Space(IntEnum):
    GENERIC = 0
    GLOBAL = 1
    SHARED = 2  # the block's own
    LOCAL = 3
    CONST = 4
    PARAM = 5
    CLUSTER = 6  # the shared memory of any block in the cluster

    @property
    def window(self) -> int:
        """The base of this space's window in the generic address space."""
        return (Space.SHARED if self == Space.CLUSTER else self) << WINDOW_SHIFT if self > Space.GLOBAL else 0


class MemoryOrder(IntEnum):
    """PTX's `.sem`."""

    WEAK, VOLATILE, RELAXED, ACQUIRE, RELEASE, ACQ_REL, SC = range(7)


class ThreadScope(IntEnum):
    """PTX's `.scope`. Each includes the threads of those before it."""

    NONE, CTA, CLUSTER, GPU, SYS = range(5)


class Proxy(IntEnum):
    GENERIC = 0
    ASYNC = 1  # bulk and tensor copies, and `wgmma`
    TENSORMAP = 2
    ALIAS = 3
    READONLY = 4  # ld.global.nc


class Fence(IntEnum):
    NONE = 0
    THREAD = 1  # `fence` and `membar`
    PROXY = 2  # between the generic proxy and another
    MBARRIER_INIT = 3
    WGMMA = 4


class AccessKind(IntEnum):
    """What an instruction does to the bytes at one address. Those from STORE on need writable memory."""

    LOAD = 0
    COPY_READ = 1  # the source of an asynchronous copy
    TENSOR_MAP_READ = 2  # a tensor copy's descriptor
    WGMMA_READ = 3  # an operand in shared memory
    STORE = 4  # also mbarrier.init and mbarrier.inval
    ATOMIC = 5
    COPY_WRITE = 6  # the destination of an asynchronous copy, or of st.async
    COPY_REDUCE = 7  # the same for cp.reduce and red.async
    MBARRIER_ARRIVE = 8  # also expect_tx and complete_tx
    MBARRIER_TEST = 9
    MBARRIER_SIGNAL = 10  # the mbarrier that a copy will signal when it completes


class TableKind(IntEnum):
    """The tables of valid memory that a launch has, besides the device's allocations."""

    LENT = 0  # host arrays among the arguments
    LENT_READ_ONLY = 1
    SHARED = 2
    CONST = 3
    PARAM = 4
    LOCAL = 5


class AtomicOp(IntEnum):
    """`redux` takes those up to XOR, and `cp.reduce` those up to DEC."""

    ADD, MIN, MAX, AND, OR, XOR, INC, DEC, EXCH, CAS = range(10)


class TensorMapField(IntEnum):
    GLOBAL_ADDRESS, RANK, BOX_DIM, GLOBAL_DIM, GLOBAL_STRIDE, ELEMENT_STRIDE = range(6)
    ELEMTYPE, INTERLEAVE_LAYOUT, SWIZZLE_MODE, FILL_MODE = range(6, 10)


# Arithmetic


class Format(IntEnum):
    F16, BF16, F32, F64, TF32, E4M3, E5M2 = range(7)


class Rounding(IntEnum):
    RN = 0  # to nearest, ties to even
    RZ = 1  # toward zero
    RM = 2  # toward minus infinity
    RP = 3  # toward plus infinity
    RNA = 4  # to nearest, ties away from zero


class Flag(IntEnum):
    """Bits that modify an arithmetic operation."""

    FTZ = 1  # flush subnormals to zero
    FTZ_SOURCE = 2  # the same for the source of a conversion
    NOFTZ = 4
    SAT = 8
    SATFINITE = 16
    RELU = 32
    KEEP_NAN = 64  # .NaN
    XORSIGN = 128
    OOB = 256  # the result is 0 if an operand is the NaN that a tensor copy fills with
    PAIR = 512  # each register holds two 16-bit values


class Sparsity(IntEnum):
    """Of a matrix product's A."""

    DENSE = 0
    SPARSE = 1
    ORDERED = 2  # sparse, with each chunk's indices in ascending order


class Outcome(IntEnum):
    """A comparison is the set of these bits for which it holds."""

    LESS, EQUAL, GREATER, UNORDERED = 1, 2, 4, 8


class FloatClass(IntEnum):
    """`testp` tests for a set of these bits."""

    ZERO, SUBNORMAL, NORMAL, INFINITE, NAN = 1, 2, 4, 8, 16


class SimdOp(IntEnum):
    ADD, SUB, AVRG, ABSDIFF, MIN, MAX, SET = range(7)


class SimdResult(IntEnum):
    WRAP, SATURATE, ACCUMULATE = range(3)


class Accumulation(IntEnum):
    """How a tensor core adds its products."""

    ALIGNED_SUM, FUSED_CHAIN, INTEGER_SUM, POPC_AND, POPC_XOR = range(5)


# Synchronization


class BarrierMode(IntEnum):
    ARRIVE, SYNC = range(2)
    POPC, AND, OR = range(2, 5)  # of barrier.red
    WARPGROUP = 5  # the barrier that `wgmma` implies


class ShuffleMode(IntEnum):
    UP, DOWN, BFLY, IDX = range(4)


class VoteMode(IntEnum):
    BALLOT, ALL, ANY, UNI = range(4)


class Arrival(IntEnum):
    """Bits that modify an arrival at an mbarrier."""

    DROP, NO_COMPLETE = 1, 2


class AsyncGroup(IntEnum):
    """Each thread commits and waits for these two kinds of copy separately."""

    CP_ASYNC, BULK = range(2)


# Running


class Reason(IntEnum):
    """Why the engine returned to Python."""

    FINISHED = 0
    PAUSED = 1  # so that signals can be handled
    REQUESTED = 2  # by the `stop` operation: a system call, a trap or a bad branch target
    OUT_OF_BOUNDS = 3
    MISALIGNED = 4
    READ_ONLY = 5
    DEADLOCK = 6
    BAD_BARRIER = 7
    NOT_A_MEMBER = 8
    BAD_JUMP = 9
    NO_MEMORY = 10
    PARTIAL_WARP = 11
    MISUSE = 12  # with a message that explains it
    STUCK_ON_MBARRIER = 13
    LIVELOCK = 14
    HOOK = 15  # the access hook returned false
    HAZARD = 16  # the checker found one of a kind that stops the launch
    BAD_SYNC = 17  # a MISUSE of a barrier
    TOO_EARLY = 18  # a MISUSE of memory or registers that another unit may still be using, or not yet have set up


class Count(IntEnum):
    """What a profile counts for each operation."""

    INSTRUCTIONS, LANES = range(2)
    GLOBAL_BYTES, GLOBAL_REQUESTS, GLOBAL_SECTORS, IDEAL_SECTORS = range(2, 6)
    SHARED_BYTES, SHARED_WAVEFRONTS, IDEAL_WAVEFRONTS = range(6, 9)


# Checking


class HazardKind(IntEnum):
    RACE, UNINITIALIZED, SYNC, STREAM, BOUNDS, NAN = range(6)


class Problem(IntEnum):
    """What is wrong, more exactly than a hazard's kind says. The comments give the hazard's `detail`, if any."""

    # Races
    UNORDERED = 0
    NOT_ACQUIRED = 1
    NARROW_ATOMIC = 2
    NO_PROXY_FENCE = 3
    NONCOHERENT = 4
    BEFORE_GRID_WAIT = 5  # the index of the earlier work
    # Synchronization: the barrier's number
    DIFFERENT_BARRIERS = 6
    SKIPPED_BARRIER = 7
    BARRIER_COUNT = 8
    # Where an unwritten value was used
    IN_RESULT = 9
    IN_ADDRESS = 10
    IN_BRANCH = 11
    # The rest
    OTHER_STREAM = 12  # the index of the earlier work
    OUTSIDE_EXTENT = 13  # the index of the extent
    NAN = 14  # how many operands it gives
    # Races with the end of a block, which frees its shared memory
    EXIT_DURING_COPY = 15
    EXIT_DURING_VISIT = 16


class Agent(IntEnum):
    """What makes an access. Each has its own times in a clock, because each is waited for in its own way."""

    THREAD = 0
    CP_ASYNC = 1
    BULK_READ = 2  # a bulk store, reading its source
    BULK_WRITE = 3
    WGMMA = 4
    MBARRIER_COPY = 5  # a copy that signals an mbarrier
    # Only in clocks:
    BLOCK = 6  # all of a block's threads at once
    PREVIOUS_GRID = 7


class Producer(IntEnum):
    """The compiler of a kernel, where its way of loading needs a rule of its own; see races.c."""

    OTHER, TRITON, LANGUAGE = range(3)


class Flow(IntEnum):
    """How an operation's results depend on its sources. Those up to REARRANGE only compute, and those from there
    to ASYNC_COPY access memory.
    """

    MIX = 0  # every bit may depend on every bit
    MOVE = 1
    ADD = 2  # this and the next three carry only upward
    SUBTRACT = 3
    MULTIPLY = 4
    MULTIPLY_ADD = 5
    AND = 6
    OR = 7
    BITWISE = 8
    SELECT = 9
    REARRANGE = 10  # it moves its sources' bits, in a way that its other operands decide
    LOAD = 11
    STORE = 12
    ATOMIC = 13
    LOAD_MATRIX = 14
    STORE_MATRIX = 15
    FRAGMENT = 16  # wmma.load and wmma.store
    COPY = 17  # from memory to memory, at once
    ASYNC_COPY = 18
    SHUFFLE = 19
    ACROSS_LANES = 20
    BALLOT = 21
    MMA = 22
    WGMMA = 23
    JUMP = 24
    LEAVE = 25  # an exit, or a return from a function
    REQUEST = 26
    OPAQUE = 27  # its results, and what it writes, count as defined
