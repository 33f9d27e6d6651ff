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

    ctypedef struct Tree:
        Region region
        const Tree* lower
        const Tree* higher

    const Region* find_in_tree(const Tree* tree, uint64_t address, uint64_t nbytes)


cdef enum:
    ALIGNMENT = 512
    # Unused bytes on both sides, so that an overrun is caught before it reaches the next buffer.
    MIN_MARGIN = 1 << 10
    MAX_MARGIN = 1 << 20
    # New arrays hold NaNs, so that reading what was never written shows. Huge ones stay untouched instead.
    POISON = 0xFF
    MAX_POISONED_BYTES = 1 << 28

cdef Node root = None
cdef uint64_t in_use = 0, total = 0, last_priority = 0


@cython.final
@cython.no_gc
cdef class Buffer:
    cdef void* storage
    cdef uint64_t start, nbytes, host
    cdef object owner  # of the bytes, if `storage` is not
    cdef uint64_t priority  # higher is nearer the root

    def __dealloc__(self):
        free(self.storage)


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
    if poisoned:
        memset(<void*>buffer.start, POISON, nbytes)
    buffer.host = buffer.start
    return insert(buffer)


cdef uint64_t insert(Buffer buffer) except? 0:
    global in_use, root
    buffer.priority = next_priority()
    root = joined(joined(below(root, buffer.start), new_node(None, buffer, None)), above(root, buffer.start))
    in_use += buffer.nbytes
    return buffer.start


cdef bint drop_buffer(uint64_t address) except -1:
    global in_use, root
    cdef const Region* region = find_in_tree(tree_of(root), address, 0)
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


def map_memory(uint64_t address, uint64_t nbytes, uint64_t host, owner):
    """Lets kernels reach the bytes at `host`, which `owner` keeps alive, at an address that no other buffer has."""
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.start, buffer.nbytes, buffer.host, buffer.owner = address, nbytes, host, owner
    insert(buffer)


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

    def around(self, uint64_t address):
        """The (start, end) of the buffers on the search path, which include the nearest on each side."""
        cdef Node node = self.root
        found = []
        while node is not None:
            found.append((node.tree.region.start, node.tree.region.end))
            node = node.lower if address < node.buffer.start else node.higher
        return found
