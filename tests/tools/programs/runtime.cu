// Right uses of the runtime.
#include <cooperative_groups.h>
#include <cuda.h>
#include <cudaTypedefs.h>

#include <atomic>
#include <thread>

#include "check.h"

namespace cg = cooperative_groups;

__device__ int counter = 5;
__constant__ float weights[4];
__managed__ int shared_with_host = 7;
__device__ int table[2] = {8, 9}, *table_address = table;

// Appends a decimal digit, so that the result shows the order of the launches.
__global__ void append(int* number, int digit) { *number = *number * 10 + digit; }
__global__ void add(int* sum, const int* a, const int* b) { *sum = *a + *b; }
__global__ void use_symbols(float* out) { *out = weights[1] + weights[3] + counter++ + shared_with_host++; }

struct Early {
    int* number = allocated<int>(1);
    Early() {
        OK(cudaDeviceSetLimit(cudaLimitMallocHeapSize, 64 << 20));  // which must come before any launch
        append<<<1, 1>>>(number, 4);
        OK(cudaDeviceSynchronize());
    }
} early;

void constructors() { EXPECT(fetched(early.number) == 4); }

void memory() {
    int *managed, *pinned, *mapped, *pooled;
    OK(cudaMallocManaged(&managed, 4));
    OK(cudaHostAlloc(&pinned, 4, cudaHostAllocMapped));
    alignas(4096) static int registered[4][1024] = {{}, {4}, {}, {}};
    for (auto page : registered) OK(cudaHostRegister(page, 4096, cudaHostRegisterMapped));
    for (auto page : registered) append<<<1, 1>>>(page, 0);
    OK(cudaHostGetDevicePointer(&mapped, registered[1], 0));
    OK(cudaMallocAsync(&pooled, 4, 0));
    *managed = 1, *pinned = 2;
    OK(cudaMemPrefetchAsync(managed, 4, {cudaMemLocationTypeDevice, 0}, 0));
    add<<<1, 1>>>(pooled, managed, pinned);
    add<<<1, 1>>>(managed, pooled, mapped);
    OK(cudaFreeAsync(pooled, 0));
    OK(cudaDeviceSynchronize());
    EXPECT(*managed == 43);
    int* device = allocated<int>(2);
    void* pointers[] = {&managed, pinned, device + 1, managed};
    for (int type = 0; type < 4; type++) {
        cudaPointerAttributes found;
        OK(cudaPointerGetAttributes(&found, pointers[type]));
        EXPECT(found.type == type);
    }
    for (auto page : registered) OK(cudaHostUnregister(page));
    OK(cudaFreeHost(pinned));
    OK(cudaFree(managed));
    OK(cudaFree(device));
    OK(cudaFree(nullptr));
}

void boxes() {
    char host[2][3][5], back[2][2][3];
    for (int at = 0; at < 30; at++) (&host[0][0][0])[at] = at;
    cudaPitchedPtr device;
    OK(cudaMalloc3D(&device, {5, 3, 2}));
    OK(cudaMemcpy2D(device.ptr, device.pitch, host, 5, 5, 6, cudaMemcpyHostToDevice));
    OK(cudaMemcpy2D(device.ptr, 0, host, 0, 5, 1, cudaMemcpyHostToDevice));  // One row needs no pitch.
    OK(cudaMemset2D((char*)device.ptr + 4, device.pitch, 99, 1, 5));
    cudaMemcpy3DParms copy = {};
    copy.srcPtr = device, copy.srcPos = {2, 1, 0}, copy.dstPtr = {back, 3, 3, 2};
    copy.extent = {3, 2, 2}, copy.kind = cudaMemcpyDefault;
    OK(cudaMemcpy3D(&copy));
    const char expected[] = {7, 8, 99, 12, 13, 99, 22, 23, 99, 27, 28, 29};
    EXPECT(!memcmp(back, expected, sizeof(back)));
}

void symbols() {
    const float values[] = {1, 2, 3};
    float* out = allocated<float>(1);
    OK(cudaMemcpyToSymbol(weights, values, sizeof(values), sizeof(float)));
    shared_with_host += 100;
    use_symbols<<<1, 1>>>(out);
    EXPECT(fetched(out) == 1 + 3 + 5 + 107 && shared_with_host == 108);
    int value, *address;
    size_t nbytes;
    OK(cudaGetSymbolAddress((void**)&address, counter));
    append<<<1, 1>>>(address, 1);
    OK(cudaMemcpyFromSymbol(&value, counter, 4));
    OK(cudaGetSymbolSize(&nbytes, weights));
    EXPECT(value == 61 && nbytes == 16);
    OK(cudaMemcpyFromSymbol(&address, table_address, sizeof(address)));
    EXPECT(fetched(address + 1) == 9);
}

void streams() {
    cudaStream_t first, second, blocking;
    cudaEvent_t start, event;
    OK(cudaStreamCreateWithFlags(&first, cudaStreamNonBlocking));
    OK(cudaStreamCreateWithPriority(&second, cudaStreamNonBlocking, -1));
    OK(cudaStreamCreate(&blocking));
    OK(cudaEventCreate(&start));
    OK(cudaEventCreate(&event));
    int *number = allocated<int>(1), *seen, pageable = 1;
    OK(cudaMallocHost(&seen, 4));
    OK(cudaEventRecord(start, first));
    OK(cudaMemcpyAsync(number, &pageable, 4, cudaMemcpyHostToDevice, first));
    pageable = 9;
    append<<<1, 1, 0, first>>>(number, 2);
    OK(cudaEventRecord(event, first));
    OK(cudaStreamWaitEvent(second, event));
    append<<<1, 1, 0, second>>>(number, 3);
    OK(cudaMemcpyAsync(seen, number, 4, cudaMemcpyDeviceToHost, second));
    OK(cudaLaunchHostFunc(second, [](void* data) { *(int*)data += 1000; }, seen));
    while (cudaStreamQuery(second) == cudaErrorNotReady) continue;
    float milliseconds = -1;
    OK(cudaEventElapsedTime(&milliseconds, start, event));
    EXPECT(*seen == 1123 && milliseconds > 0);
    // Interleaved columns do not overlap.
    int* columns = allocated<int>(4);
    OK(cudaMemset2DAsync(columns, 8, 1, 4, 2, first));
    OK(cudaMemset2DAsync(columns + 1, 8, 0, 4, 2, second));
    // The default stream and a blocking one wait for each other, even if that has been destroyed.
    append<<<1, 1>>>(number, 4);
    append<<<1, 1, 0, blocking>>>(number, 5);
    OK(cudaStreamDestroy(blocking));
    EXPECT(fetched(number) == 12345);
}

void threads() {
    int* numbers = allocated<int>(4);
    std::vector<std::thread> all;
    for (int each = 0; each < 4; each++)
        all.emplace_back([=] {
            for (int digit = 1; digit <= 5; digit++) append<<<1, 1, 0, cudaStreamPerThread>>>(numbers + each, digit);
            OK(cudaStreamSynchronize(cudaStreamPerThread));
        });
    for (auto& each : all) each.join();
    for (int each = 0; each < 4; each++) EXPECT(fetched(numbers + each) == 12345);
    // Work runs even if the host waits for it by other means.
    cudaStream_t first, second;
    OK(cudaStreamCreate(&first));
    OK(cudaStreamCreate(&second));
    append<<<1, 1, 0, first>>>(numbers, 6);
    std::atomic<bool> called{false};
    auto callback = [](cudaStream_t, cudaError_t error, void* data) { *(std::atomic<bool>*)data = !error; };
    OK(cudaStreamAddCallback(first, callback, &called, 0));
    while (!called) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    append<<<1, 1, 0, second>>>(numbers, 7);
    EXPECT(fetched(numbers) == 1234567);
    // And work may wait for the host.
    OK(cudaLaunchHostFunc(
        first,
        [](void* data) {
            while (*(std::atomic<bool>*)data) std::this_thread::yield();
        },
        &called));
    EXPECT(cudaStreamQuery(first) == cudaErrorNotReady);
    called = false;
    OK(cudaStreamSynchronize(first));
}

cudaGraph_t captured(cudaStream_t stream, int* numbers, int digit) {
    cudaStream_t side;
    cudaEvent_t event;
    cudaGraph_t graph;
    int* scratch;
    OK(cudaStreamCreate(&side));
    OK(cudaEventCreate(&event));
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(cudaEventRecord(event, stream));
    OK(cudaStreamWaitEvent(side, event));
    append<<<1, 1, 0, stream>>>(numbers, 1);
    append<<<1, 1, 0, side>>>(numbers + 1, abs(digit));
    OK(cudaEventRecord(event, side));
    OK(cudaStreamWaitEvent(stream, event));
    if (digit < 0) {
        OK(cudaMallocAsync(&scratch, 4, stream));
        add<<<1, 1, 0, stream>>>(scratch, numbers, numbers + 1);
        OK(cudaMemcpyAsync(numbers + 2, scratch, 4, cudaMemcpyDeviceToDevice, stream));
        OK(cudaFreeAsync(scratch, stream));
    } else {
        add<<<1, 1, 0, stream>>>(numbers + 2, numbers, numbers + 1);
    }
    OK(cudaStreamEndCapture(stream, &graph));
    return graph;
}

void capture() {
    cudaStream_t stream;
    cudaGraphExec_t executable;
    cudaGraphExecUpdateResultInfo info;
    size_t nodes, edges;
    int* numbers = allocated<int>(3);
    OK(cudaStreamCreate(&stream));
    cudaGraph_t graph = captured(stream, numbers, 2);
    OK(cudaGraphGetNodes(graph, nullptr, &nodes));
    OK(cudaGraphGetEdges(graph, nullptr, nullptr, nullptr, &edges));
    EXPECT(nodes == 3 && edges == 2 && fetched(numbers) == 0);
    OK(cudaGraphInstantiate(&executable, graph));
    OK(cudaGraphDestroy(graph));
    OK(cudaGraphLaunch(executable, stream));
    OK(cudaGraphExecUpdate(executable, captured(stream, numbers, 3), &info));
    OK(cudaGraphLaunch(executable, stream));
    EXPECT(fetched(numbers + 2) == 11 + 23);
    graph = captured(stream, numbers, -4);
    FAILS(cudaErrorGraphExecUpdateFailure, cudaGraphExecUpdate(executable, graph, &info));
    OK(cudaGraphInstantiate(&executable, graph));
    for (int turn = 0; turn < 2; turn++) OK(cudaGraphLaunch(executable, stream));
    EXPECT(fetched(numbers + 2) == 1111 + 2344);
}

void nodes() {
    int *number = allocated<int>(1), digit = 1, result = 0;
    void* arguments[] = {&number, &digit};
    cudaGraph_t graph, child;
    cudaGraphNode_t fill, kernel, inner, nested, copy;
    cudaGraphExec_t executable;
    cudaKernelNodeParams launch = {(void*)append, 1, 1, 0, arguments}, read;
    OK(cudaGraphCreate(&graph, 0));
    OK(cudaGraphCreate(&child, 0));
    OK(cudaGraphAddKernelNode(&kernel, graph, nullptr, 0, &launch));
    cudaGraphNodeParams filling = {cudaGraphNodeTypeMemset};
    filling.memset = {number, 0, 300, 4, 1, 1};
    OK(cudaGraphAddNode(&fill, graph, nullptr, nullptr, 0, &filling));
    OK(cudaGraphAddDependencies(graph, &fill, &kernel, nullptr, 1));
    digit = 2;
    OK(cudaGraphAddKernelNode(&inner, child, nullptr, 0, &launch));
    OK(cudaGraphAddChildGraphNode(&nested, graph, &kernel, 1, child));
    OK(cudaGraphAddMemcpyNode1D(&copy, graph, &nested, 1, &result, number, 4, cudaMemcpyDeviceToHost));
    OK(cudaGraphKernelNodeGetParams(kernel, &read));
    EXPECT(read.gridDim.x == 1 && *(int*)read.kernelParams[1] == 1);
    OK(cudaGraphInstantiate(&executable, graph));
    for (int expected : {30012, 30072, 3002}) {
        OK(cudaGraphLaunch(executable, 0));
        OK(cudaStreamSynchronize(0));
        EXPECT(result == expected);
        digit = 7;
        OK(cudaGraphExecKernelNodeSetParams(executable, kernel, &launch));
        OK(cudaGraphNodeSetEnabled(executable, kernel, expected == 30012));
    }
}

__global__ void read_neighbour(int* out) {
    extern __shared__ int large[];
    large[20000] = blockIdx.x;
    auto cluster = cg::this_cluster();
    cluster.sync();
    out[blockIdx.x] = *cluster.map_shared_rank(large + 20000, cluster.block_rank() ^ 1);
    cluster.sync();
}

__global__ void rotate(int* values) {
    values[blockIdx.x] = blockIdx.x;
    cg::this_grid().sync();
    values[gridDim.x + blockIdx.x] = values[(blockIdx.x + 1) % gridDim.x];
}

__global__ void after_the_last(int* number) {
    cudaGridDependencySynchronize();
    *number += 1;
}

void attributes() {
    int* values = allocated<int>(8);
    cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {2, 1, 1};
    cudaLaunchConfig_t config = {4, 1, 100000, 0, &attribute, 1};
    cudaFuncAttributes found;
    OK(cudaFuncSetAttribute(read_neighbour, cudaFuncAttributeMaxDynamicSharedMemorySize, 100000));
    OK(cudaFuncGetAttributes(&found, read_neighbour));
    EXPECT(found.maxDynamicSharedSizeBytes == 100000 && found.ptxVersion == 90 && found.maxThreadsPerBlock == 1024);
    OK(cudaLaunchKernelEx(&config, read_neighbour, values));
    EXPECT(fetched(values) == 1 && fetched(values + 3) == 2);
    void* arguments[] = {&values};
    OK(cudaLaunchCooperativeKernel((void*)rotate, 4, 1, arguments));
    attribute = {cudaLaunchAttributeProgrammaticStreamSerialization};
    attribute.val.programmaticStreamSerializationAllowed = 1;
    config = {1, 1, 0, 0, &attribute, 1};
    OK(cudaLaunchKernelEx(&config, after_the_last, values + 6));
    EXPECT(fetched(values + 6) == 4 && fetched(values + 7) == 0);
}

__global__ void take_from_heap(int* succeeded) {
    void* block = malloc(20 << 20);
    *succeeded = block != nullptr;
    free(block);
}

void queries() {
    int count, blocks, threads;
    size_t unused, total;
    cudaDeviceProp properties;
    OK(cudaGetDeviceCount(&count));
    OK(cudaGetDeviceProperties(&properties, 0));
    OK(cudaMemGetInfo(&unused, &total));
    OK(cudaOccupancyMaxPotentialBlockSize(&blocks, &threads, append));
    EXPECT(count >= 1 && properties.major == 9 && properties.sharedMemPerBlockOptin == 232448);
    EXPECT(0 < unused && unused <= total && total == properties.totalGlobalMem);
    EXPECT(blocks * threads == 2048 * properties.multiProcessorCount);
    EXPECT(!strcmp(cudaGetErrorName(cudaErrorNotReady), "cudaErrorNotReady"));
    EXPECT(!strcmp(cudaGetErrorString(cudaErrorMemoryAllocation), "out of memory"));
    int* succeeded = allocated<int>(1);
    take_from_heap<<<1, 1>>>(succeeded);
    EXPECT(fetched(succeeded));
}

__global__ void store_tile(const __grid_constant__ CUtensorMap map) {
    __shared__ alignas(128) int tile[2][4];
    for (int at = 0; at < 8; at++) tile[at / 4][at % 4] = at;
    asm volatile(
        "fence.proxy.async; cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {4, 1}], [%1];"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::"l"(&map),
        "r"((unsigned)__cvta_generic_to_shared(tile))
        : "memory");
}

void tensor_maps() {
    PFN_cuTensorMapEncodeTiled_v12000 encode;
    OK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void**)&encode, 12000, cudaEnableDefault));
    int* matrix = allocated<int>(3 * 8);
    CUtensorMap map;
    cuuint64_t extents[] = {8, 3}, strides[] = {36};
    cuuint32_t box[] = {4, 2}, steps[] = {1, 1};
    for (CUresult expected : {CUDA_ERROR_INVALID_VALUE, CUDA_SUCCESS}) {
        EXPECT(encode(&map, CU_TENSOR_MAP_DATA_TYPE_INT32, 2, matrix, extents, strides, box, steps, {}, {}, {}, {}) ==
               expected);
        strides[0] = 32;
    }
    store_tile<<<1, 1>>>(map);
    EXPECT(fetched(matrix + 2 * 8 + 5) == 5 && fetched(matrix + 2 * 8 + 3) == 0);
}

void reset() {
    int value;
    OK(cudaDeviceReset());
    OK(cudaMemcpyFromSymbol(&value, counter, 4));
    EXPECT(value == 5);
    int* number = allocated<int>(1);
    append<<<1, 1>>>(number, 3);
    EXPECT(fetched(number) == 3);
}

int main() {
    RUN(queries), RUN(constructors), RUN(memory), RUN(boxes), RUN(symbols), RUN(streams), RUN(threads);
    RUN(capture), RUN(nodes), RUN(attributes), RUN(tensor_maps), RUN(reset);
    return failures;
}
