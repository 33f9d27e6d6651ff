/* The part of the stand-in that needs CUDA's own headers, or that Python cannot do. It is compiled on first use. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

cudaError_t cudaRuntimeGetVersion(int* version) { return version ? (*version = CUDART_VERSION, 0) : 1; }
cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }
CUresult cuDriverGetVersion(int* version) { return (CUresult)cudaRuntimeGetVersion(version); }

struct cudaChannelFormatDesc cudaCreateChannelDesc(int x, int y, int z, int w, enum cudaChannelFormatKind kind) {
    return (struct cudaChannelFormatDesc){x, y, z, w, kind};
}

static int attribute(enum cudaDeviceAttr which) {
    int value = 0;
    cudaDeviceGetAttribute(&value, which, 0);
    return value;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* p, int device) {
    if (!p) return cudaErrorInvalidValue;
    int unused;
    cudaError_t error = cudaDeviceGetAttribute(&unused, cudaDevAttrWarpSize, device);
    if (error) return error;
    memset(p, 0, sizeof(*p));
    cuDeviceGetName(p->name, sizeof(p->name), 0);
    cuDeviceTotalMem(&p->totalGlobalMem, 0);
#define SET(field, name) p->field = attribute(cudaDevAttr##name)
    SET(sharedMemPerBlock, MaxSharedMemoryPerBlock);
    SET(regsPerBlock, MaxRegistersPerBlock);
    SET(warpSize, WarpSize);
    SET(memPitch, MaxPitch);
    SET(maxThreadsPerBlock, MaxThreadsPerBlock);
    SET(maxThreadsDim[0], MaxBlockDimX), SET(maxThreadsDim[1], MaxBlockDimY), SET(maxThreadsDim[2], MaxBlockDimZ);
    SET(maxGridSize[0], MaxGridDimX), SET(maxGridSize[1], MaxGridDimY), SET(maxGridSize[2], MaxGridDimZ);
    SET(totalConstMem, TotalConstantMemory);
    SET(major, ComputeCapabilityMajor), SET(minor, ComputeCapabilityMinor);
    SET(textureAlignment, TextureAlignment), SET(texturePitchAlignment, TexturePitchAlignment);
    SET(surfaceAlignment, SurfaceAlignment);
#define SET_2(field, name, second) SET(field[0], name##Width), SET(field[1], name##second)
#define SET_3(field, name, third) SET_2(field, name, Height), SET(field[2], name##third)
#define SET_EXTENTS(Kind)                                                                         \
    SET(max##Kind##1D, Max##Kind##1DWidth), SET_2(max##Kind##2D, Max##Kind##2D, Height);          \
    SET_3(max##Kind##3D, Max##Kind##3D, Depth), SET(max##Kind##Cubemap, Max##Kind##CubemapWidth); \
    SET_2(max##Kind##1DLayered, Max##Kind##1DLayered, Layers);                                    \
    SET_3(max##Kind##2DLayered, Max##Kind##2DLayered, Layers);                                    \
    SET_2(max##Kind##CubemapLayered, Max##Kind##CubemapLayered, Layers)
    SET_EXTENTS(Texture);
    SET_EXTENTS(Surface);
    SET_3(maxTexture2DLinear, MaxTexture2DLinear, Pitch), SET_2(maxTexture2DGather, MaxTexture2DGather, Height);
    SET(maxTexture1DMipmap, MaxTexture1DMipmappedWidth), SET_2(maxTexture2DMipmap, MaxTexture2DMipmapped, Height);
    SET(multiProcessorCount, MultiProcessorCount);
    SET(integrated, Integrated);
    SET(canMapHostMemory, CanMapHostMemory);
    SET(concurrentKernels, ConcurrentKernels);
    SET(asyncEngineCount, AsyncEngineCount);
    SET(unifiedAddressing, UnifiedAddressing);
    SET(memoryBusWidth, GlobalMemoryBusWidth);
    SET(l2CacheSize, L2CacheSize);
    SET(persistingL2CacheMaxSize, MaxPersistingL2CacheSize);
    SET(maxThreadsPerMultiProcessor, MaxThreadsPerMultiProcessor);
    SET(streamPrioritiesSupported, StreamPrioritiesSupported);
    SET(globalL1CacheSupported, GlobalL1CacheSupported), SET(localL1CacheSupported, LocalL1CacheSupported);
    SET(sharedMemPerMultiprocessor, MaxSharedMemoryPerMultiprocessor);
    SET(regsPerMultiprocessor, MaxRegistersPerMultiprocessor);
    SET(managedMemory, ManagedMemory), SET(concurrentManagedAccess, ConcurrentManagedAccess);
    SET(computePreemptionSupported, ComputePreemptionSupported);
    SET(canUseHostPointerForRegisteredMem, CanUseHostPointerForRegisteredMem);
    SET(cooperativeLaunch, CooperativeLaunch);
    SET(sharedMemPerBlockOptin, MaxSharedMemoryPerBlockOptin);
    SET(maxBlocksPerMultiProcessor, MaxBlocksPerMultiprocessor);
    SET(accessPolicyMaxWindowSize, MaxAccessPolicyWindowSize);
    SET(reservedSharedMemPerBlock, ReservedSharedMemoryPerBlock);
    SET(hostRegisterSupported, HostRegisterSupported);
    SET(memoryPoolsSupported, MemoryPoolsSupported);
    SET(clusterLaunch, ClusterLaunch);
    return cudaSuccess;
}

static void (*explain_crash)(void* address);
static void (*end_main_thread)(void);
static const int* has_failed;

/* The linker sends the program's calls here. A signal handler may make the first three, so they run no Python. */
static int final_status(int status) { return status & 255 ? status : *has_failed; }
void __wrap__exit(int status) { _exit(final_status(status)); }
void __wrap__Exit(int status) { _Exit(final_status(status)); }
void __wrap_quick_exit(int status) { quick_exit(final_status(status)); }

void __wrap_pthread_exit(void* result) {
    if (syscall(SYS_gettid) == getpid()) end_main_thread();
    pthread_exit(result);
}

static void on_crash(int signal, siginfo_t* info, void* context) {
    alarm(20); /* The crash may have left a lock held that the explanation needs. */
    explain_crash(info->si_addr);
    raise(signal);
}

/* Calls `explain` before a bad access ends the process, and `finish` after the program's own exit handlers. */
void ricci_watch(void (*explain)(void*), void (*finish)(int status, void*), void (*end_main)(void), const int* failed) {
    static char stack[1 << 20]; /* for a crash that is an overflow of the main thread's own */
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof(stack)}, NULL);
    explain_crash = explain, end_main_thread = end_main, has_failed = failed;
    struct sigaction action = {.sa_sigaction = on_crash, .sa_flags = SA_SIGINFO | SA_RESETHAND | SA_ONSTACK};
    sigaction(SIGSEGV, &action, NULL);
    on_exit(finish, NULL);
}
