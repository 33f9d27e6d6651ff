"""Reads and checks launch shapes, for which the driver would say only "invalid value"."""

from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_CheckExact
from cpython.number cimport PyIndex_Check, PyNumber_Index
from libc.limits cimport LLONG_MAX
from libc.string cimport memset

from ricci._core.device.device cimport Active, Device
from ricci._driver cimport (
    CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
    CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
    CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
)

from ricci._base.values import flag
from ricci._base.wording import describe
from ricci.errors import ArgumentError

cdef enum:
    MAX_THREADS = 1024
    PORTABLE_CLUSTER = 8

# The same on every GPU that CUDA 12 supports.
cdef long long[3] GRID_LIMITS = [2**31 - 1, 65535, 65535]
cdef long long[3] BLOCK_LIMITS = [1024, 1024, 64]
cdef long long[3] CLUSTER_LIMITS = [1024, 1024, 1024]


cdef inline bint counts_clusters(Function function) noexcept:
    """A fatbin's code for older GPUs has no clusters."""
    return function.grid_counts_clusters and function.cluster[0]


cdef inline long long clamped(object value) except? -1:
    cdef int overflow = 0
    cdef long long number = PyLong_AsLongLongAndOverflow(value, &overflow)
    return number if not overflow else overflow * LLONG_MAX


cdef inline bint is_integer(object value) except -1:
    # Arrays have __index__ too, and reading one from a GPU would wait for it.
    return PyLong_CheckExact(value) or (
        PyIndex_Check(value) and not isinstance(value, bool) and not hasattr(value, "__len__")
    )


cdef long long read_count(object value, long long highest, str what, str name) except -1:
    if not is_integer(value) or not 0 <= clamped(PyNumber_Index(value)) <= highest:
        raise ArgumentError(f"{name}: {what} must be an integer from 0 to {highest:,}; got {describe(value)}.")
    return value


cdef bint read_flag(object value, str what, str name) except -1:
    return value is not False and (value is True or flag(value, f"{name}: {what}"))


cdef inline int read_axis(
    object value, int axis, unsigned* dims, long long lowest, long long* limits, str what, str name
) except -1:
    if not is_integer(value):
        hint = " Round up with (n + block - 1) // block, or use kernel.over(n)." if what == "grid" else ""
        raise ArgumentError(f"{name}: the {what} is 1 to 3 integers; got {describe(value)}.{hint}")
    cdef long long extent = clamped(value)
    if not lowest <= extent <= limits[axis]:
        hint = " Put the long axis in x." if what == "grid" and axis and extent > 0 else ""
        given = describe(value) if extent in (LLONG_MAX, -LLONG_MAX) else f"{extent:,}"
        raise ArgumentError(
            f"{name}: {what} {'xyz'[axis]} is {given}, but must be from {lowest} to {limits[axis]:,}.{hint}"
        )
    dims[axis] = extent
    return 0


cdef int read_dims(object value, unsigned* dims, long long lowest, long long* limits, str what, str name) except -1:
    cdef int axis
    dims[0] = dims[1] = dims[2] = 1
    if not isinstance(value, (tuple, list)):
        return read_axis(value, 0, dims, lowest, limits, what, name)
    cdef tuple extents = tuple(value)
    if not 1 <= len(extents) <= 3:
        raise ArgumentError(f"{name}: the {what} is 1 to 3 integers; got {len(extents)}.")
    for axis in range(len(extents)):
        read_axis(extents[axis], axis, dims, lowest, limits, what, name)
    return 0


cdef tuple as_tuple(unsigned* dims):
    return dims[0], dims[1], dims[2]


cdef inline bint same_dims(unsigned* first, unsigned* second) noexcept:
    return first[0] == second[0] and first[1] == second[1] and first[2] == second[2]


cdef int read_grid(object value, Shape* shape, str name) except -1:
    return read_dims(value, shape.grid, 0, GRID_LIMITS, "grid", name)


cdef int read_block(object value, BlockRule* rule, Shape* shape, str name) except -1:
    """None means the block that the kernel requires."""
    if value is None:
        if not rule.required[0]:
            raise ArgumentError(
                f"{name} does not fix its block size. Give one: kernel[grid, block], or kernel.over(n)."
            )
        shape.block = rule.required
        return 0
    read_dims(value, shape.block, 1, BLOCK_LIMITS, "block", name)
    if rule.required[0] and not same_dims(rule.required, shape.block):
        raise ArgumentError(
            f"{name} requires the block {as_tuple(rule.required)} (.reqntid), but got {as_tuple(shape.block)}. "
            "Leave it out: kernel[grid], or kernel[(x, y),] for a grid of two axes."
        )
    cdef unsigned limit = min(rule.max_threads or MAX_THREADS, <unsigned>MAX_THREADS)
    if volume(shape.block) > limit:
        source = "a block" if limit == MAX_THREADS else "this kernel (.maxntid, from __launch_bounds__)"
        raise ArgumentError(
            f"{name}: the block {as_tuple(shape.block)} has {volume(shape.block):,} threads, "
            f"but the limit for {source} is {limit:,}. Use a smaller block."
        )
    return 0


cdef int read_cluster(object value, Shape* shape, str name) except -1:
    return read_dims(value, shape.cluster, 1, CLUSTER_LIMITS, "cluster", name)


cdef object default_block(object size, BlockRule* rule):
    """For `over`. A warp lies along x, where accesses are most likely to coalesce."""
    cdef unsigned threads = min(rule.max_threads or 256, 256u)
    cdef Py_ssize_t axes = len(size) if isinstance(size, (tuple, list)) else 1
    if axes < 2 or threads < 64:
        return threads
    return [32, threads // 32] if axes == 2 or threads < 128 else [32, threads // 64, 2]


cdef int cover(object size, Shape* shape, str name) except -1:
    """Gives a shape that has its block and its cluster the smallest grid with `size` threads."""
    cdef int axis
    if not isinstance(size, (tuple, list)):
        shape.grid[1], shape.grid[2] = shape.cluster[1] or 1, shape.cluster[2] or 1
        return cover_axis(size, 0, volume(shape.block), shape, "n", name)
    cdef tuple extents = tuple(size)
    if not 1 <= len(extents) <= 3:
        raise ArgumentError(f"{name}: n is 1 to 3 integers; got {len(extents)}.")
    for axis, extent in enumerate(extents + (1,) * (3 - len(extents))):
        cover_axis(extent, axis, shape.block[axis], shape, f"n along {'xyz'[axis]}", name)
    return 0


cdef inline int cover_axis(object size, int axis, long long threads, Shape* shape, str what, str name) except -1:
    cdef long long together = shape.cluster[axis] or 1
    threads *= together
    cdef long long count = read_count(size, GRID_LIMITS[axis] // together * threads, what, name)
    shape.grid[axis] = (count + threads - 1) // threads * together
    return 0


cdef int check_grid_divides(Shape* shape, unsigned* cluster, str name) except -1:
    if shape.grid[0] % cluster[0] or shape.grid[1] % cluster[1] or shape.grid[2] % cluster[2]:
        raise ArgumentError(
            f"{name}: the grid {as_tuple(shape.grid)} is not a multiple of the cluster {as_tuple(cluster)}. "
            "The grid counts blocks: round each axis up."
        )
    return 0


cdef int check_grid_of_clusters(Shape* shape, unsigned* cluster, str name) except -1:
    cdef int axis
    if shape.cluster[0]:
        raise ArgumentError(
            f"{name} has its clusters compiled in, and its grid counts them (.blocksareclusters). Leave cluster= out."
        )
    for axis in range(3):
        if shape.grid[axis] > GRID_LIMITS[axis] // cluster[axis]:
            raise ArgumentError(
                f"{name}: grid {'xyz'[axis]} is {shape.grid[axis]:,}, but it counts clusters of {cluster[axis]} "
                f"blocks (.blocksareclusters), so the limit is {GRID_LIMITS[axis] // cluster[axis]:,}. "
                "Use a smaller grid."
            )
    return 0


cdef int check_on_device(Shape* shape, Function function, str name) except -1:
    """The checks and opt-ins that need the compiled kernel."""
    cdef unsigned threads = volume(shape.block)
    if threads > <unsigned>function.max_threads:
        raise ArgumentError(
            f"{name}: the block has {threads:,} threads, but with {function.registers} registers each, this "
            f"kernel runs at most {function.max_threads:,} on {function.device}. Use a smaller block, or "
            "compile it with __launch_bounds__."
        )
    function.allow_shared(shape.shared, name)
    if function.clustered or shape.cluster[0]:
        check_cluster(shape, function, name)
    if shape.cooperative:
        check_cooperative(shape, function, name)
    if shape.pdl and function.device.compute_capability < (9, 0):
        device = function.device
        raise ArgumentError(f"{name}: pdl needs sm_90, but {device} is {device.target}. Leave it off.")
    return 0


cdef int check_cluster(Shape* shape, Function function, str name) except -1:
    cdef Device device = function.device
    cdef CUlaunchConfig config
    cdef CUlaunchAttribute[MAX_ATTRIBUTES] attributes
    cdef int most = 0
    cdef unsigned* cluster = &function.cluster[0] if function.cluster[0] else &shape.cluster[0]
    if not function.clustered and not device.attribute("cluster_launch"):
        raise ArgumentError(f"{name}: clusters need sm_90, but {device} is {device.target}. Leave cluster= out.")
    if not cluster[0]:
        raise ArgumentError(f"{name} must run in clusters (.explicitcluster). Use configure(..., cluster=).")
    if shape.cluster[0] and not same_dims(shape.cluster, cluster):
        raise ArgumentError(
            f"{name} requires the cluster {as_tuple(cluster)}, but got {as_tuple(shape.cluster)}. Leave it out."
        )
    if counts_clusters(function):
        check_grid_of_clusters(shape, cluster, name)
    else:
        check_grid_divides(shape, cluster, name)
    # Whether a cluster fits depends on each block's threads and shared memory.
    cdef unsigned* known = function.cluster_known_to_fit
    if volume(cluster) <= known[0] and volume(shape.block) <= known[1] and shape.shared <= known[2]:
        return 0
    fill_config(shape, NULL, &config, attributes)
    config.numAttrs = 0
    if counts_clusters(function):  # a grid that is valid whichever way this query counts it
        config.gridDimX, config.gridDimY, config.gridDimZ = cluster[0], cluster[1], cluster[2]
    doing = f"Checking the cluster of {name}"
    with Active(device):
        if volume(cluster) > PORTABLE_CLUSTER:
            opt_in = CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            with nogil:
                code = device.api.cuFuncSetAttribute(function.handle, opt_in, 1)
            device.check(code, doing)
        with nogil:
            code = device.api.cuOccupancyMaxPotentialClusterSize(&most, function.handle, &config)
        device.check(code, doing)
    if volume(cluster) > <unsigned>most:
        raise ArgumentError(
            f"{name}: the cluster {as_tuple(cluster)} has {volume(cluster):,} blocks, but {device} runs at "
            f"most {most} of this kernel's in one. Use a smaller cluster."
        )
    known[0], known[1], known[2] = volume(cluster), volume(shape.block), shape.shared
    return 0


cdef int check_cooperative(Shape* shape, Function function, str name) except -1:
    cdef Device device = function.device
    if not device.attribute("cooperative_launch"):
        raise ArgumentError(f"{name}: {device} has no cooperative launches. Split the kernel at its grid barrier.")
    blocks = <unsigned long long>shape.grid[0] * shape.grid[1] * shape.grid[2]
    if counts_clusters(function):
        blocks *= volume(function.cluster)
    each = function.resident_blocks(volume(shape.block), shape.shared)
    if blocks > <unsigned long long>each * device.sm_count:
        raise ArgumentError(
            f"{name}: a cooperative grid must be resident all at once. It has {blocks:,} blocks, but {device} "
            f"holds {each * device.sm_count:,} ({each} on each of {device.sm_count} SMs). Use a smaller grid."
        )
    return 0


cdef void fill_config(
    Shape* shape, CUstream stream, CUlaunchConfig* config, CUlaunchAttribute* attributes
) noexcept nogil:
    cdef CUlaunchAttribute* attribute = attributes
    memset(attributes, 0, MAX_ATTRIBUTES * sizeof(CUlaunchAttribute))
    if shape.cluster[0]:
        attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        attribute.value.clusterDim.x = shape.cluster[0]
        attribute.value.clusterDim.y = shape.cluster[1]
        attribute.value.clusterDim.z = shape.cluster[2]
        attribute += 1
    if shape.cooperative:
        attribute.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attribute.value.cooperative = 1
        attribute += 1
    if shape.pdl:
        attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attribute += 1
    config.gridDimX, config.gridDimY, config.gridDimZ = shape.grid[0], shape.grid[1], shape.grid[2]
    config.blockDimX, config.blockDimY, config.blockDimZ = shape.block[0], shape.block[1], shape.block[2]
    config.sharedMemBytes = shape.shared
    config.hStream = stream
    config.attrs = attributes
    config.numAttrs = attribute - attributes
