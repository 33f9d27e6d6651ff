// One way to end for each first argument. Tests find lines by their comments.
#include <pthread.h>
#include <unistd.h>

#include <cassert>
#include <string>

#include "check.h"

extern "C" int cublasCreate_v2(void** handle);

__global__ void fill(int* values) {
    cudaTriggerProgrammaticLaunchCompletion();
    values[threadIdx.x] = 1;  // the store
}

__global__ void greet(int number) {
    assert(number < 10);  // the assertion
    printf("kernel %d\n", number);
}

__global__ void reverse(int* values) {
    __shared__ int tile[64];
    tile[threadIdx.x] = threadIdx.x;  // the shared store
    values[threadIdx.x] = tile[63 - threadIdx.x];  // the shared load
}

__global__ void increment(int* values) {
    if (values[threadIdx.x] != 12345) values[threadIdx.x] += 1;  // the use
}

struct Late {
    ~Late() { puts("destructor"); }
} late;

int main(int count, char** arguments) {
    std::string what = arguments[1];
    int* values;
    cudaStream_t first, second;
    cudaMalloc(&values, 64 * sizeof(int));  // the allocation
    cudaStreamCreate(&first), cudaStreamCreate(&second);
    if (what == "echo") {
        for (int at = 2; at < count; at++) printf("[%s]", arguments[at]);
        printf(" %c\n", getchar());
        greet<<<1, 1>>>(1);
        cudaDeviceSynchronize();
        fputs("to stderr\n", stderr);
        exit(42);
    }
    if (what == "overrun") fill<<<1, 65>>>(values);  // the overrun
    if (what == "_exit" || what == "_Exit" || what == "quick_exit") {
        fill<<<1, 65>>>(values);
        cudaDeviceSynchronize();
        (what == "_exit" ? _exit : what == "_Exit" ? _Exit : quick_exit)(0);
    }
    if (what == "pthread_exit") {
        pthread_t thread;
        auto work = [](void*) -> void* { return usleep(100000), greet<<<1, 1>>>(2), nullptr; };
        pthread_create(&thread, nullptr, work, nullptr);
        pthread_exit(nullptr);
    }
    if (what == "blocking") {
        fill<<<1, 65>>>(values);
        return cudaGetLastError() == cudaErrorIllegalAddress ? 7 : 0;
    }
    if (what == "freed") {
        cudaFree(values);  // the free
        fill<<<1, 1>>>(values);
    }
    if (what == "pageable") fill<<<1, 1>>>(&count);
    if (what == "assert") {
        greet<<<1, 1>>>(10);
        printf("%s", cudaGetErrorName(cudaDeviceSynchronize()));
        printf(" %s\n", cudaGetErrorName(cudaMalloc(&values, 4)));
        return 3;
    }
    if (what == "unchecked") fill<<<1, 2048>>>(values);  // the unchecked launch
    if (what == "dereference") return values[2];  // the dereference
    if (what == "cublas") cublasCreate_v2(nullptr);  // the missing call
    if (what == "stale") {
        int *managed, stale = 0;
        cudaMallocManaged(&managed, sizeof(int));
        for (int turn = 0; turn < 5; turn++) {
            *managed = 0;
            fill<<<1, 1, 0, first>>>(managed);
            cudaStreamSynchronize(second);
            stale |= !*managed;
            cudaStreamSynchronize(first);
        }
        printf("%d %d\n", stale, *managed);
    }
    if (what == "race") reverse<<<1, 64>>>(values);
    if (what == "unwritten") {
        cudaMemset2D(values, 8, 0, 4, 32);
        increment<<<1, 64>>>(values);
    }
    if (what == "streams") {
        fill<<<1, 64, 0, first>>>(values);
        cudaMemsetAsync(values, 0, 4, second);  // the second stream
        cudaStreamSynchronize(second);
    }
    if (what == "branches") {
        cudaGraph_t graph;
        cudaGraphNode_t node;
        cudaGraphExec_t executable;
        void* pointers[] = {&values};
        cudaKernelNodeParams launch = {(void*)fill, 1, 1, 0, pointers};
        cudaMemsetParams zero = {values, 0, 0, 4, 1, 1};
        cudaGraphCreate(&graph, 0);
        cudaGraphAddKernelNode(&node, graph, nullptr, 0, &launch);
        cudaGraphAddMemsetNode(&node, graph, nullptr, 0, &zero);  // the second branch
        cudaGraphInstantiate(&executable, graph);
        cudaGraphLaunch(executable, first);
    }
    if (what == "early") {
        cudaLaunchAttribute attribute = {cudaLaunchAttributeProgrammaticStreamSerialization};
        attribute.val.programmaticStreamSerializationAllowed = 1;
        cudaLaunchConfig_t config = {1, 1, 0, first, &attribute, 1};
        for (int turn = 0; turn < 5; turn++) {
            fill<<<1, 1, 0, first>>>(values);
            cudaLaunchKernelEx(&config, increment, values);  // the dependent launch
        }
    }
}
