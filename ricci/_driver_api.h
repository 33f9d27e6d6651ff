/* The table of driver entry points that every device points to.
 *
 * Each is fetched at a pinned version and typed by NVIDIA's own typedef for that version, so a
 * newer driver cannot hand back a different prototype and the compiler checks every call. */
#ifndef RICCI_DRIVER_API_H
#define RICCI_DRIVER_API_H

#include <stddef.h>

#include <cuda.h>
#include <cudaTypedefs.h>

#define RICCI_ENTRY_POINTS(X)                            \
    X(cuInit, 2000)                                      \
    X(cuDriverGetVersion, 2020)                          \
    X(cuGetErrorName, 6000)                              \
    X(cuGetErrorString, 6000)                            \
    X(cuDeviceGetCount, 2000)                            \
    X(cuDeviceGet, 2000)                                 \
    X(cuDeviceGetName, 2000)                             \
    X(cuDeviceGetAttribute, 2000)                        \
    X(cuDeviceTotalMem, 3020)                            \
    X(cuDevicePrimaryCtxRetain, 7000)                    \
    X(cuDevicePrimaryCtxGetState, 7000)                  \
    X(cuCtxGetCurrent, 4000)                             \
    X(cuCtxSetCurrent, 4000)                             \
    X(cuCtxGetDevice, 2000)                              \
    X(cuCtxSynchronize, 2000)                            \
    X(cuCtxRecordEvent, 12050)                           \
    X(cuCtxWaitEvent, 12050)                             \
    X(cuMemGetInfo, 3020)                                \
    X(cuMemAlloc, 3020)                                  \
    X(cuMemFree, 3020)                                   \
    X(cuMemAllocAsync, 11020)                            \
    X(cuMemFreeAsync, 11020)                             \
    X(cuMemHostAlloc, 2020)                              \
    X(cuMemFreeHost, 2000)                               \
    X(cuMemHostGetDevicePointer, 3020)                   \
    X(cuPointerGetAttributes, 7000)                      \
    X(cuMemcpyHtoDAsync, 3020)                           \
    X(cuMemcpyDtoHAsync, 3020)                           \
    X(cuMemcpyAsync, 4000)                               \
    X(cuMemsetD8Async, 3020)                             \
    X(cuMemsetD16Async, 3020)                            \
    X(cuMemsetD32Async, 3020)                            \
    X(cuStreamCreateWithPriority, 5050)                  \
    X(cuStreamDestroy, 4000)                             \
    X(cuStreamSynchronize, 2000)                         \
    X(cuStreamQuery, 2000)                               \
    X(cuStreamGetId, 12000)                              \
    X(cuStreamGetCtx, 9020)                              \
    X(cuStreamGetGreenCtx, 12040)                        \
    X(cuStreamWaitEvent, 3020)                           \
    X(cuStreamIsCapturing, 10000)                        \
    X(cuStreamGetCaptureInfo, 11030)                     \
    X(cuStreamBeginCapture, 10010)                       \
    X(cuStreamEndCapture, 10000)                         \
    X(cuStreamUpdateCaptureDependencies, 11030)          \
    X(cuThreadExchangeStreamCaptureMode, 10010)          \
    X(cuEventCreate, 2000)                               \
    X(cuEventDestroy, 4000)                              \
    X(cuEventRecord, 2000)                               \
    X(cuEventQuery, 2000)                                \
    X(cuEventSynchronize, 2000)                          \
    X(cuEventElapsedTime, 2000)                          \
    X(cuLibraryLoadData, 12000)                          \
    X(cuLibraryUnload, 12000)                            \
    X(cuLibraryGetKernel, 12000)                         \
    X(cuLibraryGetGlobal, 12000)                         \
    X(cuLibraryGetKernelCount, 12040)                    \
    X(cuLibraryEnumerateKernels, 12040)                  \
    X(cuKernelGetFunction, 12000)                        \
    X(cuKernelGetName, 12030)                            \
    X(cuKernelGetParamInfo, 12040)                       \
    X(cuFuncGetName, 12030)                              \
    X(cuFuncGetParamInfo, 12040)                         \
    X(cuFuncGetAttribute, 2020)                          \
    X(cuFuncSetAttribute, 9000)                          \
    X(cuOccupancyMaxActiveBlocksPerMultiprocessor, 6050) \
    X(cuOccupancyMaxPotentialClusterSize, 11070)         \
    X(cuLaunchKernel, 4000)                              \
    X(cuLaunchKernelEx, 11060)                           \
    X(cuGraphCreate, 10000)                              \
    X(cuGraphAddKernelNode, 12000)                       \
    X(cuGraphAddChildGraphNode, 10000)                   \
    X(cuGraphAddDependencies, 12030)                     \
    X(cuGraphKernelNodeSetAttribute, 11000)              \
    X(cuGraphInstantiateWithFlags, 11040)                \
    X(cuGraphExecKernelNodeSetParams, 12000)             \
    X(cuGraphLaunch, 10000)                              \
    X(cuGraphExecDestroy, 10000)                         \
    X(cuGraphDestroy, 10000)                             \
    X(cuUserObjectCreate, 11030)                         \
    X(cuUserObjectRelease, 11030)                        \
    X(cuGraphRetainUserObject, 11030)                    \
    X(cuArray3DCreate, 3020)                             \
    X(cuArrayDestroy, 2000)                              \
    X(cuMemcpy3DAsync, 3020)                             \
    X(cuTexObjectCreate, 5000)                           \
    X(cuTexObjectDestroy, 5000)                          \
    X(cuTensorMapEncodeTiled, 12000)                     \
    X(cuTensorMapEncodeIm2col, 12000)                    \
    X(cuTensorMapReplaceAddress, 12000)

#define RICCI_FIELD(name, version) PFN_##name##_v##version name;
typedef struct {
    RICCI_ENTRY_POINTS(RICCI_FIELD)
} RicciApi;

typedef struct {
    const char* name;
    int version;
    size_t offset;
} RicciEntryPoint;

#define RICCI_ROW(name, version) {#name, version, offsetof(RicciApi, name)},
static inline const RicciEntryPoint* ricci_entry_points(void) {
    static const RicciEntryPoint rows[] = {RICCI_ENTRY_POINTS(RICCI_ROW){NULL, 0, 0}};
    return rows;
}

#endif
