/* Stands in for NCCL beside the stand-in driver. It logs its calls, and a sum is one launch that does nothing. */

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef WITH_HEADER /* so that the compiler compares each prototype with NVIDIA's */
#include <nccl.h>
_Static_assert(ncclInt8 == 0 && ncclUint8 == 1 && ncclInt32 == 2 && ncclInt64 == 4 && ncclFloat32 == 7, "types");
_Static_assert(ncclSum == 0 && ncclInProgress == 7 && sizeof(ncclUniqueId) == 128, "constants");
#else
typedef struct { char internal[128]; } ncclUniqueId;
typedef int ncclResult_t, ncclDataType_t, ncclRedOp_t;
typedef void *ncclComm_t, *cudaStream_t;
#endif

/* Tests read and write these. */
char mock_log[1 << 16];
int mock_join_result, mock_async_result;

#define NOTE(...) snprintf(mock_log + strlen(mock_log), sizeof mock_log - strlen(mock_log), __VA_ARGS__)

static void* driver(const char* name) { return dlsym(dlopen(getenv("RICCI_LIBCUDA"), RTLD_NOW), name); }

const char* ncclGetErrorString(ncclResult_t result) { return result == 5 ? "invalid usage" : "remote error"; }
const char* ncclGetLastError(ncclComm_t comm) { return "said the mock"; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) { return *state = mock_async_result, 0; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    for (int at = 0; at < 128; at++) id->internal[at] = 2 * at;
    return NOTE("id\n"), 0;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
    size_t context;
    ((int (*)(size_t*))driver("cuCtxGetCurrent"))(&context);
    for (int at = 0; at < 128; at++)
        if (id.internal[at] != (char)(2 * at)) return 4;
    *comm = (ncclComm_t)mock_log;
    return NOTE("join %d of %d on GPU %d\n", rank, size, (int)context - 1), mock_join_result;
}

ncclResult_t ncclAllReduce(const void* source, void* target, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t comm, cudaStream_t stream) {
    static struct { void* next; char name[32]; } kernels[256];
    static unsigned char made;
    if (source != target || operation || comm != (ncclComm_t)mock_log) return 4;
    snprintf(kernels[++made].name, 32, "nccl_%zu", count);
    NOTE("sum %zu of type %d\n", count, type);
    return ((int (*)(void*, int, int, int, int, int, int, int, void*, void*, void*))driver("cuLaunchKernel"))(
        &kernels[made], 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL);
}
