# cython: binding=False
"""Python's handle on the C engine."""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free

from ricci.reference.engine.accesses import from_numbers
from ricci.reference.engine.enums import Reason


cdef extern from "reference/engine/counters.h":
    pass


cdef extern from "reference/engine/checker.h" nogil:
    enum:
        WARP_SIZE, BARRIERS, TABLE_KIND_COUNT

    ctypedef bint bool

    ctypedef enum AccessKind:
        ACCESS_KIND_LOAD

    ctypedef enum Space:
        SPACE_GENERIC

    ctypedef enum StopReason "Reason":
        REASON_PAUSED

    ctypedef struct Lanes:
        pass

    ctypedef struct OpKind:
        const char* name

    ctypedef struct CSemantics "Semantics":
        uint8_t order, scope, proxy, fence, fenced_space

    ctypedef struct Op:
        OpKind kind
        const int64_t* slots
        const int64_t* immediates
        int64_t slot_count, guard
        bint guarded, guard_negated
        CSemantics semantics

    ctypedef struct Region:
        pass

    ctypedef struct Table:
        const Region* regions
        size_t count

    ctypedef struct Counters:
        void* totals
        const void* moves_in_bulk
        Table skews

    ctypedef struct Tree:
        pass

    ctypedef struct Barrier:
        uint32_t arrived, expected

    ctypedef struct Block:
        Warp* warps
        uint32_t[3] index
        uint32_t live_warps
        Barrier[BARRIERS] barriers

    ctypedef struct FailedWait:
        int64_t arrivals, bytes

    ctypedef struct Warp:
        Block* block
        FailedWait failed_wait
        uint32_t number, live

    ctypedef struct Stop:
        Warp* warp
        const Op* op
        uint32_t lanes
        Space space
        uint64_t address, nbytes, alignment
        bint write
        const char* message

    ctypedef struct CProgram "Program":
        const Op* ops
        Lanes* constants
        uint64_t op_count, entry, register_count, constant_count, local_bytes, shared_bytes, max_resident
        uint64_t cluster_count
        bint cooperative
        uint32_t[3] grid
        uint32_t[3] block
        uint32_t[3] cluster
        uint32_t warps_per_block
        Table[TABLE_KIND_COUNT] tables

    ctypedef struct CLocation "Location":
        Space space
        uint32_t rank
        uint64_t address

    ctypedef struct AccessEvent:
        const Warp* warp
        const Op* op
        AccessKind kind
        CSemantics semantics
        uint64_t nbytes
        uint32_t lanes
        CLocation[WARP_SIZE] locations

    ctypedef bool (*AccessHook)(void* context, const AccessEvent* event) noexcept

    ctypedef struct Party:
        uint32_t op, block, thread
        int agent
        bint writes

    ctypedef struct Hazard:
        int problem
        Party earlier, later
        int space
        uint32_t rank
        uint64_t address, nbytes, detail
        double[3] operands

    ctypedef struct OpFacts:
        pass

    ctypedef struct Extent:
        pass

    ctypedef struct Touch:
        uint64_t start, end, owner
        uint32_t op
        bint writes, is_strong
        uint8_t batch

    ctypedef struct CFootprint "Footprint":
        Touch* touches
        size_t count

    ctypedef struct EarlierWork:
        CFootprint footprint
        bint is_previous_grid, was_heard

    ctypedef struct Stamp:
        uint32_t warp, time, lanes, op

    ctypedef struct Shadow:
        pass

    ctypedef struct Map:
        pass

    ctypedef struct Move:
        uint64_t owner, shift

    ctypedef struct CHistory "History":
        Shadow shadow
        Map pages

    ctypedef struct CChecker "Checker":
        const OpFacts* facts
        const uint64_t* register_masks
        const Extent* extents
        Table host_arrays
        EarlierWork* earlier
        uint32_t enabled, fatal, extent_count, earlier_count, hazard_count
        bint has_observers, specializes_warps, acquires_widely, must_stop, has_deferred, keeps_history
        int[2] extents_in_use
        int producer
        Hazard deferred
        const CProgram* program
        Hazard* hazards

    ctypedef struct CWorker "Worker":
        const CProgram* program
        const Tree* allocated
        AccessHook hook
        void* hook_context
        CChecker* checker
        Counters* counters
        uint64_t random, steps, started, helped
        bint stays_alone
        Stop stop

    ctypedef struct Access:
        pass

    const OpKind** ricci_op_tables
    void ricci_prepare(CProgram* program, const uint64_t* constants)
    void ricci_begin(CWorker* worker, const CProgram* program)
    StopReason ricci_resume(CWorker* worker, uint64_t steps)
    void ricci_end(CWorker* worker)
    void ricci_free_checker(CChecker* checker)
    void ricci_forget_allocations(CChecker* checker)
    bool ricci_footprint_of(const CChecker* checker, CFootprint* footprint)
    const Touch* ricci_find_conflict(const CFootprint* footprint, Touch touch)
    bool ricci_add_writes(CHistory* history, const CChecker* checker, uint32_t launch, Move* move)
    Stamp ricci_last_write(const CHistory* history, uint64_t address, uint64_t owner)
    uint32_t last_thread(Stamp stamp)
    uint32_t block_of(Stamp stamp)
    void ricci_forget(Shadow* shadow, Map* pages, uint64_t address, uint64_t nbytes)
    void ricci_free_shadow(Shadow* shadow, Map* pages)
    uint64_t* slot(const Warp* warp, int64_t index)
    const Op* waited_at(const Warp* warp, int lane)
    Access byte_access(Warp* warp, const Op* op, Space space, uint64_t nbytes, AccessKind kind)
    uint8_t* ricci_locate(Access* access, uint32_t lane, uint64_t address)


cdef extern from "reference/engine/team.h" nogil:
    void ricci_recruit(CWorker* leader, uint32_t count, uint32_t granule_bits)


cdef dict list_operations():
    cdef const OpKind* kind
    cdef int table = 0
    found = {}
    while ricci_op_tables[table] != NULL:
        kind = ricci_op_tables[table]
        while kind.name != NULL:
            found[kind.name.decode()] = <size_t>kind
            kind += 1
        table += 1
    return found


OPERATIONS = list_operations()
cdef dict reasons = {each.value: each for each in Reason}


# The words that start each operation in `Code`.
cdef struct Header:
    int64_t kind  # a value of OPERATIONS
    int64_t guarding  # 0 for none, 1 for @p, 2 for @!p
    int64_t guard, slot_count, immediate_count
    int64_t order, scope, proxy, fence, fenced_space


cdef enum:
    HEADER_WORDS = 10


@cython.final
cdef class Code:
    """A kernel's operations, each given as a `Header`, its slots and its immediates."""

    cdef Op* ops
    cdef const int64_t[::1] words
    cdef size_t count, register_count

    def __cinit__(self, const int64_t[::1] words not None, int64_t register_count, int64_t constant_count):
        cdef Py_ssize_t at = 0
        cdef Op* op
        cdef const Header* header
        self.words, self.register_count = words, register_count
        self.ops = <Op*>calloc(words.shape[0] // HEADER_WORDS, sizeof(Op))
        if self.ops == NULL:
            raise MemoryError
        while at < words.shape[0]:
            op, header = &self.ops[self.count], <const Header*>&words[at]
            op.kind = (<const OpKind*><size_t>header.kind)[0]
            op.guarded, op.guard_negated, op.guard = header.guarding != 0, header.guarding == 2, header.guard
            op.semantics = CSemantics(header.order, header.scope, header.proxy, header.fence, header.fenced_space)
            op.slot_count, op.slots = header.slot_count, <const int64_t*>(header + 1)
            op.immediates = op.slots + op.slot_count
            for index in range(op.slot_count):
                if not -constant_count <= op.slots[index] < register_count:
                    raise ValueError(f"{op.kind.name.decode()} names a slot that does not exist")
            at += HEADER_WORDS + header.slot_count + header.immediate_count
            self.count += 1

    def __dealloc__(self):
        free(self.ops)


@cython.final
cdef class Program:
    """One launch's code, shape and memory map, which never change. `tables` maps each `TableKind` to its regions."""

    cdef CProgram program
    cdef Code code
    cdef dict tables

    def __cinit__(
        self, Code code not None, entry, const uint64_t[::1] constants not None, *, grid, block, cluster,
        local_bytes, shared_bytes, cooperative, max_resident, tables,
    ):
        cdef CProgram* program = &self.program
        cdef Py_ssize_t index
        cdef bytes regions
        cdef uint64_t* lanes = <uint64_t*>calloc(constants.shape[0], WARP_SIZE * sizeof(uint64_t))
        if lanes == NULL:
            raise MemoryError
        program.constants, program.constant_count = <Lanes*>lanes, constants.shape[0]
        self.code, self.tables = code, dict(tables)
        for index in range(TABLE_KIND_COUNT):
            regions = self.tables[index]
            program.tables[index].regions = <const Region*><const char*>regions
            program.tables[index].count = len(regions) // sizeof(Region)
        program.ops, program.op_count, program.register_count = code.ops, code.count, code.register_count
        program.entry, program.local_bytes, program.shared_bytes = entry, local_bytes, shared_bytes
        program.grid, program.block, program.cluster = grid, block, cluster
        program.cooperative, program.max_resident = cooperative, max_resident
        ricci_prepare(program, &constants[0])

    def __dealloc__(self):
        free(self.program.constants)


@cython.final
cdef class Footprint:
    """The global memory that a launch or a copy touched. Each of `ranges` is (host start, end, owner, writes)."""

    cdef CFootprint footprint

    def __cinit__(self, ranges=()):
        self.footprint.touches = <Touch*>calloc(len(ranges) + 1, sizeof(Touch))
        if self.footprint.touches == NULL:
            raise MemoryError
        for start, end, owner, writes in sorted(ranges):
            self.footprint.touches[self.footprint.count] = Touch(start, end, owner, 0, writes, False, 0)
            self.footprint.count += 1

    def __dealloc__(self):
        free(self.footprint.touches)

    def conflict(self, start, end, owner, writes):
        """The (host address, operation, whether it wrote) of an access that this one must be ordered with, or None."""
        cdef const Touch* found = ricci_find_conflict(&self.footprint, Touch(start, end, owner, 0, writes, False, 0))
        return None if found == NULL else (max(found.start, start), found.op, found.writes)


@cython.final
cdef class Checker:
    """Looks for hazards in one launch. `enabled` and `fatal` have a bit for each `HazardKind`.

    `earlier` has a `Footprint` for each launch or copy that may still be running, and whether it is the previous grid.
    """

    cdef CChecker checker
    cdef const int64_t[::1] facts
    cdef const uint64_t[::1] register_masks
    cdef bytes extents, host_arrays
    cdef list earlier
    cdef EarlierWork* works

    def __cinit__(
        self, flows, *, uint32_t enabled, uint32_t fatal, bytes extents, bytes host_arrays, earlier, keeps_history
    ):
        cdef CChecker* checker = &self.checker
        cdef Footprint footprint
        self.facts, self.register_masks, self.extents = flows.facts, flows.register_masks, extents
        checker.facts, checker.register_masks = <const OpFacts*>&self.facts[0], &self.register_masks[0]
        checker.has_observers, checker.specializes_warps = flows.has_observers, flows.specializes_warps
        checker.enabled, checker.fatal, checker.producer = enabled, fatal, flows.producer
        checker.extents, checker.extent_count = <const Extent*><const char*>extents, len(extents) // sizeof(Extent)
        checker.acquires_widely, checker.keeps_history = flows.acquires_widely, keeps_history
        self.host_arrays = host_arrays
        checker.host_arrays = Table(<const Region*><const char*>host_arrays, len(host_arrays) // sizeof(Region))
        self.earlier = list(earlier)
        checker.earlier = self.works = <EarlierWork*>calloc(len(self.earlier) + 1, sizeof(EarlierWork))
        if self.works == NULL:
            raise MemoryError
        for footprint, is_previous_grid in self.earlier:
            self.works[checker.earlier_count] = EarlierWork(footprint.footprint, is_previous_grid, False)
            checker.earlier_count += 1

    def __dealloc__(self):
        ricci_free_checker(&self.checker)
        free(self.works)

    @property
    def warnings(self):
        """The hazards that did not stop the launch, as dicts."""
        return [self.checker.hazards[index] for index in range(self.checker.hazard_count - self.checker.must_stop)]

    @property
    def fatal(self):
        """The hazard that did, or None."""
        if self.checker.must_stop:
            return self.checker.hazards[self.checker.hazard_count - 1]
        return self.checker.deferred if self.checker.has_deferred else <object>None

    @property
    def knows_pointer(self):
        """Whether the last access went through a pointer that was followed from an array or a variable."""
        return self.checker.extents_in_use[0] > 0 or self.checker.extents_in_use[1] > 0

    def footprint(self):
        cdef Footprint made = Footprint()
        if not ricci_footprint_of(&self.checker, &made.footprint):
            raise MemoryError
        return made


@cython.final
cdef class History:
    """The last write to each byte of global memory, by host address."""

    cdef CHistory history

    def __dealloc__(self):
        ricci_free_shadow(&self.history.shadow, &self.history.pages)

    def add(self, Checker checker not None, uint32_t launch, owner=None, uint64_t shift=0):
        """With an `owner`, it takes only that allocation's writes, at their host address plus `shift`."""
        cdef Move move = Move(owner or 0, shift)
        if not ricci_add_writes(&self.history, &checker.checker, launch, &move if owner else NULL):
            raise MemoryError

    def forget(self, uint64_t address, uint64_t nbytes):
        ricci_forget(&self.history.shadow, &self.history.pages, address, nbytes)

    def find(self, uint64_t address, uint64_t owner):
        """(launch, operation, block, thread), or None."""
        cdef Stamp stamp = ricci_last_write(&self.history, address, owner)
        return (stamp.time, stamp.op, block_of(stamp), last_thread(stamp)) if stamp.lanes else None


@cython.final
@cython.no_gc_clear  # `ricci_end` reads the program
cdef class Worker:
    """Runs a program's clusters. After `resume`, the other methods describe the warp that stopped it.

    `on_access` is called with each `MemoryAccess`. If it raises, the access is not made, and `resume` raises too.
    """

    cdef CWorker worker
    cdef Program program
    cdef Checker checker
    cdef Counters counters
    cdef uint64_t[::1] totals
    cdef bytes moves_in_bulk, skews
    cdef object on_access, hook_error

    def __cinit__(self, Program program not None, on_access=None):
        self.program, self.on_access = program, on_access
        ricci_begin(&self.worker, &program.program)
        if on_access is not None:
            self.worker.hook, self.worker.hook_context = call_on_access, <void*>self

    def __dealloc__(self):
        ricci_end(&self.worker)

    def close(self):
        """Frees the threads' memory now, because a traceback may keep this object alive."""
        ricci_end(&self.worker)
        self.worker.program, self.worker.stop.warp, self.program = NULL, NULL, None
        if self.checker is not None:
            ricci_free_checker(&self.checker.checker)

    def check_with(self, Checker checker not None, uint64_t random):
        """Call it before the first `resume`. Unless `random` is 0, it seeds a shuffled schedule."""
        self.checker, self.worker.checker, self.worker.random = checker, &checker.checker, random
        checker.checker.program = self.worker.program

    def count_into(self, uint64_t[::1] totals not None, bytes moves_in_bulk not None, bytes skews not None):
        """`totals` has each `Count` of each operation, and `moves_in_bulk` a byte for each; see counters.h."""
        self.totals, self.moves_in_bulk, self.worker.counters = totals, moves_in_bulk, &self.counters
        self.counters.totals = <void*>&totals[0]
        self.counters.moves_in_bulk = <const void*><const char*>moves_in_bulk
        self.skews, self.counters.skews = skews, Table(<const Region*><const char*>skews, len(skews) // sizeof(Region))

    def set_allocated(self, size_t tree):
        """Takes the address of a `Tree`, which the caller keeps alive."""
        self.worker.allocated = <const Tree*>tree
        if self.checker is not None:
            ricci_forget_allocations(&self.checker.checker)

    def resume(self, uint64_t steps):
        """Runs until it stops, or pauses after about so many operations."""
        cdef StopReason reason
        if self.program is None:
            raise RuntimeError("the worker is closed")
        with nogil:
            reason = ricci_resume(&self.worker, steps)
        self.raise_hook_error()
        return reasons[reason]

    def recruit(self, uint32_t count, uint32_t granule_bits):
        """Gives it up to `count` helpers in all; see team.h."""
        if self.program is None:
            raise RuntimeError("the worker is closed")
        ricci_recruit(&self.worker, count, granule_bits)

    @property
    def steps_left(self):
        """The operations of the clusters that it has not started, if they are like those that it has."""
        cdef object left = 0 if self.program is None else self.program.program.cluster_count - self.worker.started
        return left * self.worker.steps // max(self.worker.started, 1)

    @property
    def helped(self):
        """How many clusters its helpers ran: 0 if their work was undone, and None if it has had no team that ended."""
        return self.worker.helped if self.worker.stays_alone else <object>None

    cdef raise_hook_error(self):
        error, self.hook_error = self.hook_error, None
        if error is not None:
            raise error

    cdef Warp* stopped(self) except NULL:
        if self.worker.stop.warp == NULL:
            raise RuntimeError("no warp has stopped")
        return self.worker.stop.warp

    @property
    def op_index(self):
        self.stopped()
        return self.worker.stop.op - self.worker.program.ops

    @property
    def block_index(self):
        return tuple(self.stopped().block.index)

    @property
    def threads(self):
        """Their numbers within the block."""
        first = self.stopped().number * WARP_SIZE
        return [first + lane for lane in range(WARP_SIZE) if self.worker.stop.lanes >> lane & 1]

    @property
    def access(self):
        """(space, address, bytes, alignment, whether it wrote) of the access that was refused last."""
        cdef Stop* stop = &self.worker.stop
        return stop.space, stop.address, stop.nbytes, stop.alignment, stop.write

    @property
    def message(self):
        return self.worker.stop.message.decode() if self.worker.stop.message else ""

    @property
    def missing(self):
        """The arrivals and the bytes that the mbarrier which it waits for still lacks."""
        return self.stopped().failed_wait.arrivals, self.stopped().failed_wait.bytes

    def value(self, size_t thread, int64_t index):
        return slot(&self.stopped().block.warps[thread // WARP_SIZE], index)[thread % WARP_SIZE]

    def set_value(self, size_t thread, int64_t index, uint64_t value):
        slot(self.stopped(), index)[thread % WARP_SIZE] = value

    def read(self, size_t thread, uint64_t address, uint64_t nbytes):
        """Bytes at a generic address. If the thread may not read them: None, and it alone is the one that stopped."""
        cdef Access access = byte_access(self.stopped(), self.worker.stop.op, SPACE_GENERIC, nbytes, ACCESS_KIND_LOAD)
        cdef uint8_t* host = ricci_locate(&access, thread % WARP_SIZE, address)
        self.raise_hook_error()
        return None if host == NULL else host[:nbytes]

    def waits(self):
        """In a deadlock, the index of the operation at which each live thread of the block waits."""
        cdef Warp* warps = self.stopped().block.warps
        cdef int number, lane
        found = {}
        for number in range(<int>self.worker.program.warps_per_block):
            for lane in range(WARP_SIZE):
                if warps[number].live >> lane & 1:
                    found[number * WARP_SIZE + lane] = waited_at(&warps[number], lane) - self.worker.program.ops
        return found


cdef bool call_on_access(void* context, const AccessEvent* event) noexcept with gil:
    cdef Worker worker = <Worker>context
    cdef const CLocation* at
    cdef uint32_t lane
    try:
        locations = []
        for lane in range(WARP_SIZE):
            if event.lanes >> lane & 1:
                at = &event.locations[lane]
                locations.append((event.warp.number * WARP_SIZE + lane, at.space, at.rank, at.address))
        op_index, block = event.op - worker.worker.program.ops, tuple(event.warp.block.index)
        worker.on_access(from_numbers(op_index, block, event.kind, event.semantics, event.nbytes, locations))
    except BaseException as error:
        worker.hook_error = error
        return False
    return True
