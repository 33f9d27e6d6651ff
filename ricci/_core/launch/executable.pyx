"""CUDA graphs of kernel launches, and a bounded cache of them.

Giving a graph new arguments and launching it costs the host less than launching its kernels does. Launches of one
graph wait for each other even across streams, so the cache keeps one for each stream.
"""

cimport cython
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memset

from ricci._core.device.device cimport Active
from ricci._core.launch.library cimport SERIAL_SHIFT, set_unload_listener
from ricci._core.launch.sequence cimport Node, point_at_parameters
from ricci._core.launch.shape cimport MAX_ATTRIBUTES, fill_config
from ricci._driver cimport (
    CUDA_KERNEL_NODE_PARAMS,
    CUDA_SUCCESS,
    CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC,
    CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
    CU_STREAM_CAPTURE_MODE_RELAXED,
    Api,
    CUgraphEdgeData,
    CUlaunchAttribute,
    CUlaunchConfig,
    abandoned,
    set_capture_mode,
)

cdef enum:
    MAX_GRAPHS = 256
    MAX_NODES = 1 << 15  # in all of them together
    MAX_MISSES = 4096
    # An evicted sequence must miss this often before it gets a graph again, or too many would evict each other in turn.
    MISSES_AFTER_EVICTION = 32

cdef dict cache = {}
cdef dict misses_before_graph = {}  # for each sequence without a graph, how many more misses make one
cdef uint64_t clock = 0


@cython.final
@cython.no_gc
cdef class Executable:
    """A `CUgraphExec` of kernel nodes, which form a chain unless their sequence has `waits`."""

    def __cinit__(self, Sequence sequence not None):
        self.current = sequence.copy()
        self.current.functions = self.current.with_variables = None
        self.nodes = <CUgraphNode*>calloc(2 * sequence.count + 1, sizeof(CUgraphNode))  # then one node's predecessors
        self.pointers = <void**>calloc(sequence.most_parameters + 1, sizeof(void*))
        if self.nodes == NULL or self.pointers == NULL:
            raise MemoryError

    def __dealloc__(self):
        if self.current is not None:
            self.destroy()
        free(self.nodes)
        free(self.pointers)

    cdef void destroy(self) noexcept:
        """Launches under way still finish."""
        cdef Api* api = self.current.device.api
        handle, graph = self.handle, self.graph
        self.handle, self.graph = NULL, NULL
        if graph != NULL and not abandoned():
            with nogil:
                mode = set_capture_mode(api, CU_STREAM_CAPTURE_MODE_RELAXED)
                if handle != NULL:
                    api.cuGraphExecDestroy(handle)
                api.cuGraphDestroy(graph)
                set_capture_mode(api, mode)

    cdef CUresult build(self) noexcept:
        """The device must be `Active`."""
        cdef Api* api = self.current.device.api
        cdef CUresult code
        cdef Py_ssize_t index
        cdef bint starts_early
        with nogil:
            code = api.cuGraphCreate(&self.graph, 0)
        for index in range(self.current.count):
            if code == CUDA_SUCCESS:
                count = list_predecessors(self, index)
                starts_early = may_start_early(self.current, index)
                with nogil:
                    code = add_node(self, api, index, 0 if starts_early else count)
                    if starts_early and code == CUDA_SUCCESS:
                        code = add_programmatic_edge(self, api, index)
        if code == CUDA_SUCCESS:
            with nogil:
                code = api.cuGraphInstantiateWithFlags(&self.handle, self.graph, 0)
        if code != CUDA_SUCCESS:
            self.handle = NULL
            self.destroy()
        return code

    cdef bint launch(self, Sequence wanted, CUstream stream, long long times, str name) except -1:
        """Makes the nodes those of `wanted`, unless that is None, and launches.

        Returns False, with nothing launched, if the caller must launch plainly.
        """
        global clock
        cdef Api* api = self.current.device.api
        cdef CUresult code = CUDA_SUCCESS
        cdef bint updated = True
        if self.busy or self.handle == NULL:
            return False
        clock += 1
        self.busy, self.last_used = True, clock
        with nogil:
            if wanted is not None:
                updated = update(self, api, wanted)
            while updated and times and code == CUDA_SUCCESS:
                code = api.cuGraphLaunch(self.handle, stream)
                times -= 1
        self.busy = False
        if not updated:
            self.destroy()
        elif code != CUDA_SUCCESS:
            raise self.current.device.driver.error(code, f"Launching {name}")
        return updated


cdef inline void describe(Node* node, char* arena, void** pointers, CUDA_KERNEL_NODE_PARAMS* params) noexcept nogil:
    memset(params, 0, sizeof(CUDA_KERNEL_NODE_PARAMS))
    point_at_parameters(node, arena, pointers)
    params.func, params.sharedMemBytes, params.kernelParams = node.handle, node.shape.shared, pointers
    params.gridDimX, params.gridDimY, params.gridDimZ = node.shape.grid[0], node.shape.grid[1], node.shape.grid[2]
    params.blockDimX, params.blockDimY, params.blockDimZ = node.shape.block[0], node.shape.block[1], node.shape.block[2]


cdef size_t list_predecessors(Executable self, Py_ssize_t index) noexcept:
    cdef size_t count = 0
    cdef Py_ssize_t earlier
    for earlier in {index - 1} if self.current.waits is None else set(self.current.waits[index]):
        if 0 <= earlier < index:
            self.nodes[self.current.count + count] = self.nodes[earlier]
            count += 1
    return count


cdef bint may_start_early(Sequence sequence, Py_ssize_t index) noexcept:
    """For a `pdl` launch after a kernel in a chain. Any other gets a plain edge, which is always correct."""
    if not (index and sequence.nodes[index].shape.pdl and sequence.nodes[index - 1].handle != NULL):
        return False
    return sequence.waits is None and "cuGraphAddDependencies" not in sequence.device.driver.missing


cdef CUresult add_programmatic_edge(Executable self, Api* api, Py_ssize_t index) noexcept nogil:
    cdef CUgraphEdgeData edge
    memset(&edge, 0, sizeof(edge))
    edge.from_port, edge.type = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
    return api.cuGraphAddDependencies(self.graph, &self.nodes[index - 1], &self.nodes[index], &edge, 1)


cdef CUresult add_node(Executable self, Api* api, Py_ssize_t index, size_t predecessors) noexcept nogil:
    cdef CUDA_KERNEL_NODE_PARAMS params
    cdef CUlaunchConfig config
    cdef CUlaunchAttribute[MAX_ATTRIBUTES] attributes
    cdef Shape shape = self.current.nodes[index].shape
    cdef unsigned which
    cdef CUgraphNode* before = &self.nodes[self.current.count] if predecessors else NULL
    if self.current.nodes[index].handle == NULL:
        child = (<Function>self.current.nodes[index].function).subgraph.graph
        return api.cuGraphAddChildGraphNode(&self.nodes[index], self.graph, before, predecessors, child)
    describe(&self.current.nodes[index], self.current.arena, self.pointers, &params)
    cdef CUresult code = api.cuGraphAddKernelNode(&self.nodes[index], self.graph, before, predecessors, &params)
    shape.pdl = False  # a graph has that on an edge
    fill_config(&shape, NULL, &config, attributes)
    for which in range(config.numAttrs):
        if code == CUDA_SUCCESS:
            code = api.cuGraphKernelNodeSetAttribute(self.nodes[index], attributes[which].id, &attributes[which].value)
    return code


cdef inline bint copy_words(char* target, char* source, size_t nbytes) noexcept nogil:
    """Returns whether any differed. Parameters are too few for the C library's calls to pay."""
    cdef uint64_t difference = 0
    cdef size_t index
    for index in range(nbytes >> 3):
        difference |= (<uint64_t*>target)[index] ^ (<uint64_t*>source)[index]
        (<uint64_t*>target)[index] = (<uint64_t*>source)[index]
    return difference != 0


cdef inline bint update(Executable self, Api* api, Sequence wanted) noexcept nogil:
    """Tells the driver about the nodes that differ."""
    cdef CUDA_KERNEL_NODE_PARAMS params
    cdef Py_ssize_t index
    cdef Node* held
    cdef Node* node
    for index in range(wanted.count):
        held, node = &self.current.nodes[index], &wanted.nodes[index]
        if not (
            copy_words(self.current.arena + held.offset, wanted.arena + node.offset, node.nbytes)
            or memcmp(&held.shape, &node.shape, sizeof(Shape))
        ):
            continue
        held.shape = node.shape
        describe(held, self.current.arena, self.pointers, &params)
        if api.cuGraphExecKernelNodeSetParams(self.handle, self.nodes[index], &params) != CUDA_SUCCESS:
            return False
    return True


cdef Executable cached(Sequence sequence, CUstream stream, bint at_first_sight):
    """The graph for these kernels on this stream; None if making one would not pay, or failed."""
    cdef Executable found
    key = (sequence.digest ^ <size_t>stream * 0x100000001B3ULL) >> 4
    found = cache.get(key)
    if found is not None and found.handle != NULL and found.stream == stream and found.current.same_kernels(sequence):
        return found
    if sequence.count > MAX_NODES // 4:
        return None
    needed = misses_before_graph.pop(key, 0 if at_first_sight and found is None else 1)
    if len(misses_before_graph) >= MAX_MISSES:
        misses_before_graph.clear()
    if needed:
        misses_before_graph[key] = needed - 1
        return None
    found = Executable(sequence)
    found.stream = stream
    with Active(sequence.device):
        if found.build() != CUDA_SUCCESS:
            misses_before_graph[key] = MAX_MISSES
            return None
    found.last_used = clock
    cache.pop(key, None)
    make_room(sequence.count)
    cache[key] = found
    return found


cdef int make_room(Py_ssize_t nodes) except -1:
    cdef Executable each, oldest
    while cache:
        oldest_key, oldest, total = None, None, nodes
        for key, each in list(cache.items()):
            total += each.current.count
            if oldest is None or each.last_used < oldest.last_used:
                oldest_key, oldest = key, each
        if len(cache) < MAX_GRAPHS and total <= MAX_NODES:
            break
        evict(oldest_key)
        misses_before_graph[oldest_key] = MISSES_AFTER_EVICTION
    return 0


cdef int evict(object key) except -1:
    cdef Executable gone = cache.pop(key, None)
    # A launcher may still point to it, and must not keep the driver's graph alive.
    if gone is not None and not gone.busy:
        gone.destroy()
        gone.wanted = None
    return 0


cdef Executable replayer(Function function, Layout layout, str name, Shape* shape, CUstream stream, void** pointers):
    """The graph of one launch, with room for its next arguments."""
    cdef Sequence sequence = Sequence(function.device)
    sequence.append(function, layout, name, shape, pointers)
    cdef Executable found = cached(sequence, stream, True)
    if found is not None and found.wanted is None:
        found.wanted, sequence.functions, sequence.with_variables = sequence, None, None
    return found


cdef int forget_library(uint64_t key) except -1:
    """Drops the graphs with a kernel of the code that is about to be unloaded."""
    cdef Executable each
    cdef Py_ssize_t index
    for cache_key, each in list(cache.items()):
        for index in range(each.current.count):
            if not (each.current.nodes[index].key ^ key) >> <int>SERIAL_SHIFT:
                evict(cache_key)
                break
    return 0


set_unload_listener(forget_library)


@cython.final
cdef class BorrowedHandle:
    """Drops the graphs of a borrowed function when it goes, since the owner may then reuse the handle."""

    cdef uint64_t key

    def __cinit__(self, Function function not None):
        self.key = function.key

    def __dealloc__(self):
        if self.key and not abandoned():
            forget_library(self.key)


def clear_cache():
    for key in list(cache):
        evict(key)
    misses_before_graph.clear()
