"""The reference driver's entry points for code and launches, which Python carries out, and the whole table."""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport strcmp, strlen

from ricci._driver cimport (
    CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
    CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
    CUDA_ERROR_NOT_FOUND,
    CUDA_SUCCESS,
    Api,
    CUdeviceptr,
    CUdriverProcAddressQueryResult,
    CUfunction,
    CUfunction_attribute,
    CUkernel,
    CUlaunchAttribute,
    CUlaunchConfig,
    CUlibrary,
    CUresult,
    CUstream,
    EntryPoint,
    cuuint64_t,
    entry_points,
)
from ricci.reference.driver.device_calls cimport fill_device_calls
from ricci.reference.driver.graph_calls cimport fill_graph_calls
from ricci.reference.driver.handles cimport object_of, drop_handle, failed, handle_of, read_arguments
from ricci.reference.driver.tensor_map_calls cimport fill_tensor_map_calls
from ricci.reference.driver.texture_calls cimport fill_texture_calls

from ricci.reference import hardware
from ricci.reference.checks.streams import Submission
from ricci.reference.run.launch import launch
from ricci.reference.shape import Shape
from ricci.reference.driver.library import LARGEST_CLUSTER, Library

cdef extern from *:
    """
    /* Each model is a driver of its own. These two entry points take nothing that says which, so each has a copy. */
    static CUresult (*ricci_load)(int, CUlibrary*, const void*);
    #define RICCI_MODEL(n) \\
        static CUresult ricci_get_##n(CUdevice* device, int ordinal) { return *device = n, CUDA_SUCCESS; } \\
        static CUresult ricci_load_##n(CUlibrary* library, const void* code, CUjit_option* a, void** b, unsigned c, \\
                                       CUlibraryOption* d, void** e, unsigned f) { \\
            return ricci_load(n, library, code); \\
        }
    RICCI_MODEL(0) RICCI_MODEL(1) RICCI_MODEL(2) RICCI_MODEL(3) RICCI_MODEL(4) RICCI_MODEL(5)
    #define RICCI_USE(n) if (model == n) api->cuDeviceGet = ricci_get_##n, api->cuLibraryLoadData = ricci_load_##n;
    static void ricci_use_model(RicciApi* api, int model) {
        RICCI_USE(0) RICCI_USE(1) RICCI_USE(2) RICCI_USE(3) RICCI_USE(4) RICCI_USE(5)
    }
    """
    CUresult (*load_for_model "ricci_load")(int, CUlibrary*, const void*) noexcept nogil
    void use_model "ricci_use_model"(Api* api, int model)


cdef list models = list(hardware.MODELS.values())
cdef uint32_t FATBIN_MAGIC = 0xBA55ED50
cdef Api api


cdef bytes read_image(const char* code):
    cdef size_t length = strlen(code)
    if length >= 4 and (<const uint32_t*>code)[0] == FATBIN_MAGIC:
        length = (<const unsigned short*>code)[3] + (<const uint64_t*>code)[1]
    return code[:length]


cdef CUresult load(int model, CUlibrary* library, const void* code) noexcept with gil:
    try:
        library[0] = <CUlibrary>handle_of(Library(read_image(<const char*>code), models[model]))
    except BaseException as error:
        return failed(error)
    return CUDA_SUCCESS


cdef CUresult unload(CUlibrary library) noexcept with gil:
    loaded = drop_handle(library)
    for kernel in loaded.kernels.values():
        drop_handle(<void*>kernel)
    loaded.module.storage.clear()
    return CUDA_SUCCESS


cdef CUresult find_kernel(CUkernel* kernel, CUlibrary library, const char* name) noexcept with gil:
    try:
        found = object_of(library).kernel(name.decode())
        if found is None:
            return CUDA_ERROR_NOT_FOUND
        kernel[0] = <CUkernel>handle_of(found)
    except BaseException as error:
        return failed(error)
    return CUDA_SUCCESS


cdef CUresult find_variable(
    CUdeviceptr* address, size_t* nbytes, CUlibrary library, const char* name
) noexcept with gil:
    try:
        found = object_of(library).variable(name.decode())
        if found is None:
            return CUDA_ERROR_NOT_FOUND
        address[0], nbytes[0] = found.host, found.nbytes
    except BaseException as error:
        return failed(error)
    return CUDA_SUCCESS


cdef CUresult function_of(CUfunction* function, CUkernel kernel) noexcept nogil:
    function[0] = <CUfunction>kernel
    return CUDA_SUCCESS


cdef CUresult get_attribute(int* value, CUfunction_attribute attribute, CUfunction function) noexcept with gil:
    try:
        value[0] = object_of(function).attributes.get(attribute, 0)
    except BaseException as error:
        return failed(error)
    return CUDA_SUCCESS


cdef CUresult set_attribute(CUfunction function, CUfunction_attribute attribute, int value) noexcept nogil:
    return CUDA_SUCCESS  # these opt in to more shared memory or larger clusters, which are always allowed here


cdef CUresult occupancy(int* blocks, CUfunction function, int threads, size_t shared) noexcept with gil:
    try:
        blocks[0] = object_of(function).blocks_per_sm(threads, shared)
    except BaseException as error:
        return failed(error)
    return CUDA_SUCCESS


cdef CUresult largest_cluster(int* blocks, CUfunction function, const CUlaunchConfig* config) noexcept with gil:
    blocks[0] = LARGEST_CLUSTER
    return CUDA_SUCCESS


cdef CUresult launch_with_config(
    const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra
) noexcept with gil:
    cdef CUlaunchAttribute attribute
    try:
        kernel = object_of(function)
        cluster, cooperative, is_dependent = kernel.required_cluster, False, False
        for attribute in config.attrs[:config.numAttrs]:
            if attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
                cluster = attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z
            elif attribute.id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
                cooperative = attribute.value.cooperative != 0
            elif attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
                is_dependent = attribute.value.programmaticStreamSerializationAllowed != 0
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        block = config.blockDimX, config.blockDimY, config.blockDimZ
        arguments = read_arguments(kernel, parameters)
        submission = Submission(<size_t>config.hStream, is_dependent, True)
        launch(kernel, Shape(grid, block, config.sharedMemBytes, cluster, cooperative), arguments, submission)
    except BaseException as error:
        return failed(error)
    return CUDA_SUCCESS


cdef CUresult launch_plainly(
    CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
    unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
    CUstream stream, void** parameters, void** extra
) noexcept nogil:
    cdef CUlaunchConfig config
    config.gridDimX, config.gridDimY, config.gridDimZ = grid_x, grid_y, grid_z
    config.blockDimX, config.blockDimY, config.blockDimZ = block_x, block_y, block_z
    config.sharedMemBytes, config.hStream, config.attrs, config.numAttrs = shared, stream, NULL, 0
    return launch_with_config(&config, function, parameters, extra)


cdef CUresult get_proc_address(
    const char* name, void** function, int version, cuuint64_t flags, CUdriverProcAddressQueryResult* status
) noexcept nogil:
    cdef const EntryPoint* entry = entry_points()
    while entry.name != NULL and strcmp(entry.name, name):
        entry += 1
    function[0] = (<void**>(<char*>&api + entry.offset))[0] if entry.name != NULL else NULL
    return CUDA_SUCCESS


fill_device_calls(&api)
fill_graph_calls(&api)
fill_tensor_map_calls(&api)
fill_texture_calls(&api)
load_for_model = load
api.cuLibraryUnload = unload
api.cuLibraryGetKernel = find_kernel
api.cuLibraryGetGlobal = find_variable
api.cuKernelGetFunction = function_of
api.cuFuncGetAttribute = get_attribute
api.cuFuncSetAttribute = set_attribute
api.cuOccupancyMaxActiveBlocksPerMultiprocessor = occupancy
api.cuOccupancyMaxPotentialClusterSize = largest_cluster
api.cuLaunchKernel = launch_plainly
api.cuLaunchKernelEx = launch_with_config


def entry_points_of(str target):
    """The address of a `cuGetProcAddress` for this model's driver, which holds until the next call."""
    use_model(&api, list(hardware.MODELS).index(target))
    return <size_t>get_proc_address
