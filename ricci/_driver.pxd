from libc.stdint cimport uint32_t, uint64_t


cdef extern from "cuda.h" nogil:
    ctypedef int CUdevice
    ctypedef unsigned long long CUdeviceptr
    ctypedef uint32_t cuuint32_t
    ctypedef uint64_t cuuint64_t

    cdef struct CUctx_st
    cdef struct CUevent_st
    cdef struct CUfunc_st
    cdef struct CUgraph_st
    cdef struct CUgraphExec_st
    cdef struct CUgraphNode_st
    cdef struct CUgreenCtx_st
    cdef struct CUkern_st
    cdef struct CUlib_st
    cdef struct CUstream_st
    cdef struct CUuserObject_st
    ctypedef CUctx_st* CUcontext
    ctypedef CUevent_st* CUevent
    ctypedef CUfunc_st* CUfunction
    ctypedef CUgraph_st* CUgraph
    ctypedef CUgraphExec_st* CUgraphExec
    ctypedef CUgraphNode_st* CUgraphNode
    ctypedef CUgreenCtx_st* CUgreenCtx
    ctypedef CUkern_st* CUkernel
    ctypedef CUlib_st* CUlibrary
    ctypedef CUstream_st* CUstream
    ctypedef CUuserObject_st* CUuserObject
    ctypedef void (*CUhostFn)(void* data) noexcept

    ctypedef enum CUresult:
        CUDA_SUCCESS
        CUDA_ERROR_INVALID_VALUE
        CUDA_ERROR_OUT_OF_MEMORY
        CUDA_ERROR_STUB_LIBRARY
        CUDA_ERROR_NO_DEVICE
        CUDA_ERROR_NOT_FOUND
        CUDA_ERROR_NOT_READY
        CUDA_ERROR_NOT_SUPPORTED
        CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
        CUDA_ERROR_UNKNOWN

    ctypedef enum CUdevice_attribute:
        pass

    ctypedef enum CUdriverProcAddressQueryResult:
        pass

    ctypedef enum CUfunction_attribute:
        CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
        CU_FUNC_ATTRIBUTE_NUM_REGS
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET
        CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH
        CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT
        CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH
        CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED

    ctypedef enum CUpointer_attribute:
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL

    ctypedef enum CUmemorytype:
        CU_MEMORYTYPE_HOST
        CU_MEMORYTYPE_ARRAY

    ctypedef enum CUjit_option:
        CU_JIT_ERROR_LOG_BUFFER
        CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES

    ctypedef enum CUlibraryOption:
        pass

    ctypedef enum CUstreamCaptureStatus:
        CU_STREAM_CAPTURE_STATUS_NONE
        CU_STREAM_CAPTURE_STATUS_ACTIVE

    ctypedef enum CUstreamCaptureMode:
        CU_STREAM_CAPTURE_MODE_GLOBAL
        CU_STREAM_CAPTURE_MODE_RELAXED

    enum:
        CU_EVENT_DISABLE_TIMING
        CU_MEMHOSTALLOC_DEVICEMAP
        CU_MEMHOSTALLOC_PORTABLE
        CU_MEMHOSTALLOC_WRITECOMBINED
        CU_STREAM_NON_BLOCKING
        CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        CU_STREAM_SET_CAPTURE_DEPENDENCIES

    ctypedef enum CUlaunchAttributeID:
        CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION

    ctypedef struct CUclusterDim:  # anonymous in the header
        unsigned x, y, z

    ctypedef union CUlaunchAttributeValue:
        int cooperative
        CUclusterDim clusterDim
        int programmaticStreamSerializationAllowed

    ctypedef struct CUlaunchAttribute:
        CUlaunchAttributeID id
        CUlaunchAttributeValue value

    ctypedef struct CUlaunchConfig:
        unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes
        CUstream hStream
        CUlaunchAttribute* attrs
        unsigned numAttrs

    ctypedef struct CUDA_KERNEL_NODE_PARAMS:
        CUfunction func
        unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes
        void** kernelParams

    ctypedef struct CUgraphEdgeData:
        unsigned char from_port, type

    enum:
        CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC

    cdef struct CUarray_st
    ctypedef CUarray_st* CUarray
    ctypedef unsigned long long CUtexObject

    ctypedef enum CUarray_format:
        pass

    ctypedef enum CUaddress_mode:
        pass

    ctypedef enum CUfilter_mode:
        pass

    ctypedef struct CUDA_ARRAY3D_DESCRIPTOR:
        size_t Width, Height, Depth
        CUarray_format Format
        unsigned NumChannels, Flags

    ctypedef struct CUDA_MEMCPY3D:
        CUmemorytype srcMemoryType, dstMemoryType
        const void* srcHost
        CUarray dstArray
        size_t srcPitch, srcHeight, WidthInBytes, Height, Depth

    ctypedef struct CUDA_RESOURCE_DESC:
        CUarray array "res.array.hArray"

    ctypedef struct CUDA_RESOURCE_VIEW_DESC:
        pass

    ctypedef struct CUDA_TEXTURE_DESC:
        CUaddress_mode[3] addressMode
        CUfilter_mode filterMode
        unsigned flags

    ctypedef struct CUtensorMap:
        pass

    ctypedef enum CUtensorMapDataType:
        pass

    ctypedef enum CUtensorMapInterleave:
        pass

    ctypedef enum CUtensorMapSwizzle:
        pass

    ctypedef enum CUtensorMapL2promotion:
        pass

    ctypedef enum CUtensorMapFloatOOBfill:
        pass


cdef extern from "_driver_api.h" nogil:
    # The functions of cuda.h. Nothing links against libcuda, so they are called through this table.
    ctypedef struct Api "RicciApi":
        CUresult cuInit(unsigned flags) nogil
        CUresult cuDriverGetVersion(int* version) nogil
        CUresult cuGetErrorName(CUresult code, const char** name) nogil
        CUresult cuGetErrorString(CUresult code, const char** text) nogil

        CUresult cuDeviceGetCount(int* count) nogil
        CUresult cuDeviceGet(CUdevice* device, int ordinal) nogil
        CUresult cuDeviceGetName(char* name, int length, CUdevice device) nogil
        CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) nogil
        CUresult cuDeviceTotalMem(size_t* nbytes, CUdevice device) nogil
        CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) nogil
        CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) nogil
        CUresult cuCtxGetCurrent(CUcontext* context) nogil
        CUresult cuCtxSetCurrent(CUcontext context) nogil
        CUresult cuCtxGetDevice(CUdevice* device) nogil
        CUresult cuCtxSynchronize() nogil
        CUresult cuCtxRecordEvent(CUcontext context, CUevent event) nogil
        CUresult cuCtxWaitEvent(CUcontext context, CUevent event) nogil

        CUresult cuMemGetInfo(size_t* free, size_t* total) nogil
        CUresult cuMemAlloc(CUdeviceptr* address, size_t nbytes) nogil
        CUresult cuMemFree(CUdeviceptr address) nogil
        CUresult cuMemAllocAsync(CUdeviceptr* address, size_t nbytes, CUstream stream) nogil
        CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) nogil
        CUresult cuMemHostAlloc(void** host, size_t nbytes, unsigned flags) nogil
        CUresult cuMemFreeHost(void* host) nogil
        CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* host, unsigned flags) nogil
        CUresult cuPointerGetAttributes(
            unsigned count, CUpointer_attribute* attributes, void** values, CUdeviceptr address) nogil
        CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t nbytes, CUstream stream) nogil
        CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t nbytes, CUstream stream) nogil
        CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t nbytes, CUstream stream) nogil
        CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t count, CUstream stream) nogil
        CUresult cuMemsetD16Async(CUdeviceptr target, unsigned short value, size_t count, CUstream stream) nogil
        CUresult cuMemsetD32Async(CUdeviceptr target, unsigned value, size_t count, CUstream stream) nogil

        CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) nogil
        CUresult cuStreamDestroy(CUstream stream) nogil
        CUresult cuStreamSynchronize(CUstream stream) nogil
        CUresult cuStreamQuery(CUstream stream) nogil
        CUresult cuStreamGetId(CUstream stream, unsigned long long* number) nogil
        CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) nogil
        CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx* context) nogil
        CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) nogil
        CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) nogil
        CUresult cuStreamGetCaptureInfo(
            CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* capture, CUgraph* graph,
            const CUgraphNode** dependencies, size_t* count) nogil
        CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) nogil
        CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) nogil
        CUresult cuStreamUpdateCaptureDependencies(
            CUstream stream, CUgraphNode* dependencies, size_t count, unsigned flags) nogil
        CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) nogil
        CUresult cuEventCreate(CUevent* event, unsigned flags) nogil
        CUresult cuEventDestroy(CUevent event) nogil
        CUresult cuEventRecord(CUevent event, CUstream stream) nogil
        CUresult cuEventQuery(CUevent event) nogil
        CUresult cuEventSynchronize(CUevent event) nogil
        CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) nogil

        CUresult cuLibraryLoadData(
            CUlibrary* library, const void* code, CUjit_option* jit_options, void** jit_values,
            unsigned jit_count, CUlibraryOption* options, void** values, unsigned count) nogil
        CUresult cuLibraryUnload(CUlibrary library) nogil
        CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) nogil
        CUresult cuLibraryGetGlobal(CUdeviceptr* address, size_t* nbytes, CUlibrary library, const char* name) nogil
        CUresult cuLibraryGetKernelCount(unsigned* count, CUlibrary library) nogil
        CUresult cuLibraryEnumerateKernels(CUkernel* kernels, unsigned count, CUlibrary library) nogil
        CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) nogil
        CUresult cuKernelGetName(const char** name, CUkernel kernel) nogil
        CUresult cuKernelGetParamInfo(CUkernel kernel, size_t index, size_t* offset, size_t* size) nogil
        CUresult cuFuncGetName(const char** name, CUfunction function) nogil
        CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* offset, size_t* size) nogil
        CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) nogil
        CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) nogil
        CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(
            int* blocks, CUfunction function, int threads, size_t shared) nogil
        CUresult cuOccupancyMaxPotentialClusterSize(
            int* blocks, CUfunction function, const CUlaunchConfig* config) nogil

        CUresult cuLaunchKernel(
            CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
            unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
            CUstream stream, void** parameters, void** extra) nogil
        CUresult cuLaunchKernelEx(
            const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) nogil

        CUresult cuGraphCreate(CUgraph* graph, unsigned flags) nogil
        CUresult cuGraphAddKernelNode(
            CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies, size_t count,
            const CUDA_KERNEL_NODE_PARAMS* params) nogil
        CUresult cuGraphAddChildGraphNode(
            CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies, size_t count, CUgraph child) nogil
        CUresult cuGraphAddDependencies(
            CUgraph graph, const CUgraphNode* earlier, const CUgraphNode* later, const CUgraphEdgeData* edges,
            size_t count) nogil
        CUresult cuGraphKernelNodeSetAttribute(
            CUgraphNode node, CUlaunchAttributeID attribute, const CUlaunchAttributeValue* value) nogil
        CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) nogil
        CUresult cuGraphExecKernelNodeSetParams(
            CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* params) nogil
        CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) nogil
        CUresult cuGraphExecDestroy(CUgraphExec executable) nogil
        CUresult cuGraphDestroy(CUgraph graph) nogil
        CUresult cuUserObjectCreate(
            CUuserObject* handle, void* data, CUhostFn destroy, unsigned references, unsigned flags) nogil
        CUresult cuUserObjectRelease(CUuserObject handle, unsigned references) nogil
        CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject handle, unsigned references, unsigned flags) nogil

        CUresult cuArray3DCreate(CUarray* array, const CUDA_ARRAY3D_DESCRIPTOR* shape) nogil
        CUresult cuArrayDestroy(CUarray array) nogil
        CUresult cuMemcpy3DAsync(const CUDA_MEMCPY3D* copy, CUstream stream) nogil
        CUresult cuTexObjectCreate(
            CUtexObject* texture, const CUDA_RESOURCE_DESC* resource, const CUDA_TEXTURE_DESC* description,
            const CUDA_RESOURCE_VIEW_DESC* view) nogil
        CUresult cuTexObjectDestroy(CUtexObject texture) nogil
        CUresult cuTensorMapEncodeTiled(
            CUtensorMap* map, CUtensorMapDataType data_type, cuuint32_t rank, void* address,
            const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
            const cuuint32_t* element_strides, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
            CUtensorMapL2promotion l2_promotion, CUtensorMapFloatOOBfill fill) nogil
        CUresult cuTensorMapEncodeIm2col(
            CUtensorMap* map, CUtensorMapDataType data_type, cuuint32_t rank, void* address,
            const cuuint64_t* extents, const cuuint64_t* strides, const int* lower_corner, const int* upper_corner,
            cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* element_strides,
            CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion l2_promotion,
            CUtensorMapFloatOOBfill fill) nogil
        CUresult cuTensorMapReplaceAddress(CUtensorMap* map, void* address) nogil

    ctypedef struct EntryPoint "RicciEntryPoint":
        const char* name
        int version
        size_t offset

    const EntryPoint* entry_points "ricci_entry_points"()

    ctypedef CUresult (*GetProcAddress "PFN_cuGetProcAddress_v12000")(
        const char* name, void** function, int version, cuuint64_t flags,
        CUdriverProcAddressQueryResult* status)


cdef class Driver:
    cdef Api api
    cdef readonly str path
    cdef readonly tuple version
    cdef int release  # the version as the driver gives it, such as 13010
    cdef readonly frozenset missing
    # Capabilities. Code above the seam asks for these, and never for the kind of driver.
    cdef public bint is_synchronous  # work is over when its call returns, so nothing is ordered, held or captured
    cdef public bint uses_host_memory  # its device memory is the host's, which the CPU can read in place
    cdef public bint wants_extents  # each launch lends it the bounds of its arrays, to check accesses against
    cdef public bint runs_machine_code  # it compiles PTX, and loads cubins, for the architecture of each device

    cdef int check(self, CUresult code, str doing) except -1


cdef bint abandoned() noexcept nogil


cdef inline CUstreamCaptureMode set_capture_mode(Api* api, CUstreamCaptureMode mode) noexcept nogil:
    """Returns the mode before. In the relaxed one, this thread's calls do not invalidate anyone's capture."""
    return mode if api.cuThreadExchangeStreamCaptureMode(&mode) == CUDA_SUCCESS else CU_STREAM_CAPTURE_MODE_GLOBAL


cdef inline bint is_known_uncaptured(Api* api, CUstream stream) noexcept nogil:
    """For a fast path, which leaves any other answer to the general one."""
    cdef CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE
    return stream == NULL or (
        api.cuStreamIsCapturing(stream, &status) == CUDA_SUCCESS and status == CU_STREAM_CAPTURE_STATUS_NONE
    )
