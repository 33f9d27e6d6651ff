"""The reference device's memory: host buffers, and the tree of them that accesses are checked against.

A change makes a new tree that shares most nodes with the old one, so a running kernel keeps its own at no cost.
Finalizers free memory at any moment, so nothing here runs Python code or the collector while the tree is changing.
"""

import os

cimport cython
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset


cdef extern from "reference/engine/regions.h":
    ctypedef struct Region:
        uint64_t start, end, host

    enum:
        POISON

    ctypedef struct Contents:
        uint64_t serial
        bint is_tracked
        unsigned char* written

    ctypedef struct Tree:
        Region region
        const Tree* lower
        const Tree* higher
        Contents* contents

    const Region* find_in_tree(const Tree* tree, uint64_t address, uint64_t nbytes)
    const Tree* find_node(const Tree* tree, uint64_t address, uint64_t nbytes)
    void mark_written(Contents* contents, uint64_t offset, uint64_t nbytes)
    void copy_marks(Contents* to, uint64_t target, const Contents* source, uint64_t offset, uint64_t nbytes)


cdef enum:
    ALIGNMENT = 512
    # Unused bytes on both sides, so that an overrun is caught before it reaches the next buffer.
    MIN_MARGIN = 1 << 10
    MAX_MARGIN = 1 << 20
    # New arrays hold NaNs, so that reading what was never written shows. Huge ones stay untouched instead.
    MAX_POISONED_BYTES = 1 << 28

cdef Node root = None
cdef uint64_t in_use = 0, total = 0, last_priority = 0, last_serial = 0


@cython.final
@cython.no_gc
cdef class Buffer:
    cdef void* storage
    cdef uint64_t start, nbytes, host
    cdef object owner  # of the bytes, if `storage` is not
    cdef uint64_t priority  # higher is nearer the root
    cdef Contents contents

    def __dealloc__(self):
        free(self.storage)
        free(self.contents.written)


@cython.final
@cython.no_gc
cdef class Node:
    """A node of an immutable treap of buffers."""

    cdef Tree tree
    cdef Buffer buffer
    cdef Node lower, higher


cdef inline const Tree* tree_of(Node node) noexcept:
    return NULL if node is None else &node.tree


cdef Node new_node(Node lower, Buffer buffer, Node higher):
    cdef Node node = Node.__new__(Node)
    node.lower, node.buffer, node.higher = lower, buffer, higher
    node.tree.region = Region(buffer.start, buffer.start + buffer.nbytes, buffer.host)
    node.tree.lower, node.tree.higher = tree_of(lower), tree_of(higher)
    node.tree.contents = &buffer.contents
    return node


cdef Node below(Node node, uint64_t address):
    if node is None:
        return None
    if node.buffer.start >= address:
        return below(node.lower, address)
    return new_node(node.lower, node.buffer, below(node.higher, address))


cdef Node above(Node node, uint64_t address):
    if node is None:
        return None
    if node.buffer.start <= address:
        return above(node.higher, address)
    return new_node(above(node.lower, address), node.buffer, node.higher)


cdef Node joined(Node lower, Node higher):
    if lower is None or higher is None:
        return higher if lower is None else lower
    if lower.buffer.priority > higher.buffer.priority:
        return new_node(lower.lower, lower.buffer, joined(lower.higher, higher))
    return new_node(joined(lower, higher.lower), higher.buffer, higher.higher)


cdef uint64_t next_priority() noexcept:
    """Knuth's linear congruential generator."""
    global last_priority
    last_priority = last_priority * 6364136223846793005ULL + 1442695040888963407ULL
    return last_priority


cdef uint64_t capacity() except? 0:
    global total
    if not total:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 1 << 36
    return total


cdef uint64_t bytes_in_use() noexcept:
    return in_use


cdef uint64_t new_buffer(uint64_t nbytes, uint64_t alignment, bint poisoned) except? 0:
    """The address; 0 if there is no room."""
    if nbytes > capacity() - in_use:
        return 0
    cdef Buffer buffer = Buffer.__new__(Buffer)
    cdef uint64_t margin = min(max(nbytes, <uint64_t>MIN_MARGIN), <uint64_t>MAX_MARGIN)
    alignment = max(alignment, <uint64_t>ALIGNMENT)
    poisoned = poisoned and nbytes <= MAX_POISONED_BYTES
    cdef uint64_t room = nbytes + 2 * margin + alignment
    buffer.storage = malloc(room) if poisoned else calloc(room, 1)
    if buffer.storage == NULL:
        return 0
    buffer.start, buffer.nbytes = (<uint64_t>buffer.storage + margin + alignment - 1) & ~(alignment - 1), nbytes
    buffer.host = buffer.start
    return insert(buffer, poisoned)


cdef uint64_t insert(Buffer buffer, bint poisoned) except? 0:
    global in_use, last_serial, root
    if poisoned:
        memset(<void*>buffer.host, POISON, buffer.nbytes)
        buffer.contents.written = <unsigned char*>calloc(buffer.nbytes // 8 + 1, 1)
    last_serial += 1
    buffer.contents.serial, buffer.contents.is_tracked = last_serial, buffer.contents.written != NULL
    buffer.priority = next_priority()
    root = joined(joined(below(root, buffer.start), new_node(None, buffer, None)), above(root, buffer.start))
    in_use += buffer.nbytes
    return buffer.start


cdef bint drop_buffer(uint64_t address) except -1:
    global in_use, root
    cdef const Region* region = find_in_tree(tree_of(root), address, 1)  # not the buffer that ends here
    if region == NULL:
        region = find_in_tree(tree_of(root), address, 0)
    if region == NULL or region.start != address:
        return False
    cdef uint64_t nbytes = region.end - address
    root = joined(below(root, address), above(root, address))
    in_use -= nbytes
    return True


cdef bint is_allocated(uint64_t address, uint64_t nbytes) except -1:
    return find_in_tree(tree_of(root), address, nbytes) != NULL


@cython.final
cdef class MemoryRange:
    """Zeroed memory that is freed with this object, so that Ctrl-C cannot leak it. With no room, `address` is 0."""

    cdef readonly uint64_t address, nbytes
    cdef bint is_initialized

    def __cinit__(self, uint64_t nbytes, uint64_t alignment=1):
        self.address, self.nbytes = new_buffer(nbytes, alignment, False), nbytes

    def __dealloc__(self):
        drop_buffer(self.address)

    def initialize(self, bytes data not None):
        """Only the first call writes, since a kernel may have run by the second."""
        if not is_allocated(self.address, len(data)):
            raise ValueError("the data is longer than the block")
        if not self.is_initialized:
            memcpy(<void*>self.address, <const char*>data, len(data))
        self.is_initialized = True


def map_memory(uint64_t address, uint64_t nbytes, uint64_t host, owner, bint is_unwritten=False):
    """Lets kernels reach the bytes at `host`, which `owner` keeps alive, at an address that no other buffer has."""
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.start, buffer.nbytes, buffer.host, buffer.owner = address, nbytes, host, owner
    insert(buffer, is_unwritten and nbytes <= MAX_POISONED_BYTES)


cpdef void note_write(uint64_t address, uint64_t nbytes) noexcept:
    """Marks bytes as written. Those outside the device's memory always count as written."""
    cdef const Tree* node = find_node(tree_of(root), address, nbytes)
    if node != NULL and nbytes == node.region.end - node.region.start:
        node.contents.is_tracked = False
    elif node != NULL:
        mark_written(node.contents, address - node.region.start, nbytes)


cpdef void note_copy(uint64_t target, uint64_t source, uint64_t nbytes) noexcept:
    """Marks the target's bytes as written where the source's are."""
    cdef const Tree* to = find_node(tree_of(root), target, nbytes)
    cdef const Tree* origin = find_node(tree_of(root), source, nbytes)
    if to == NULL or origin == NULL or not (to.contents.is_tracked and origin.contents.is_tracked):
        note_write(target, nbytes)
    else:
        copy_marks(to.contents, target - to.region.start, origin.contents, source - origin.region.start, nbytes)


cpdef void stop_tracking(uint64_t address) noexcept:
    """From now on, every byte of the buffer at this address counts as written."""
    cdef const Tree* node = find_node(tree_of(root), address, 1)
    if node != NULL:
        node.contents.is_tracked = False


def stop_tracking_arguments(list arguments, list arrays):
    """For a launch whose writes nobody follows. It spares each `LentArray` that the kernel only reads."""
    cdef bytes data
    cdef const Tree* node
    cdef uint64_t word
    cdef Py_ssize_t at
    for data in arguments:
        for at in range(0, len(data) - 7, 8):
            memcpy(&word, <const char*>data + at, 8)
            node = find_node(tree_of(root), word, 1)
            if node != NULL and node.contents.is_tracked:
                given = [each.written for each in arrays if node.region.start <= each.start < node.region.end]
                node.contents.is_tracked = len(given) != 0 and not any(given)


def locate(uint64_t address):
    """The host address of a byte, and its buffer's serial number, start and end. Outside the buffers those are 0."""
    cdef const Tree* node = find_node(tree_of(root), address, 1)
    if node == NULL:
        return address, 0, 0, 0
    return node.region.host + address - node.region.start, node.contents.serial, node.region.start, node.region.end


def unmap_memory(uint64_t address):
    drop_buffer(address)


@cython.final
cdef class Snapshot:
    """The buffers that exist now. They stay alive while the snapshot does, even if they are freed."""

    cdef Node root

    def __cinit__(self):
        self.root = root

    @property
    def tree(self):
        """The address of the engine's `Tree`."""
        return <size_t>tree_of(self.root)

    def holding(self, uint64_t address):
        """The start and end of the buffer that this byte is in, or None."""
        cdef const Region* region = find_in_tree(tree_of(self.root), address, 1)
        return None if region == NULL else (region.start, region.end)

    def address_of(self, uint64_t host):
        """The address at which kernels reach a host address."""
        cdef Node node
        unvisited = [self.root]
        for node in unvisited:
            if node is not None:
                if host - node.buffer.host < node.buffer.nbytes:
                    return host - node.buffer.host + node.buffer.start
                unvisited += node.lower, node.higher
        return host

    def around(self, uint64_t address):
        """The (start, end) of the buffers on the search path, which include the nearest on each side."""
        cdef Node node = self.root
        found = []
        while node is not None:
            found.append((node.tree.region.start, node.tree.region.end))
            node = node.lower if address < node.buffer.start else node.higher
        return found
