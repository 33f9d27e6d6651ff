// Calls that fail. The comment after each is part of what `ricci exec` says about its line.
#include "check.h"

__device__ int variable;

__global__ void nothing() {}
__global__ void __launch_bounds__(64) bounded() {}
__global__ void __cluster_dims__(2) paired() {}

#define LAUNCH_FAILS(code, ...) (__VA_ARGS__, FAILS(code, cudaGetLastError()))

void memory() {
    int host[8], *device = allocated<int>(4), *pinned, *huge;
    OK(cudaMallocHost(&pinned, 4));
    FAILS(cudaErrorMemoryAllocation, cudaMalloc(&huge, 1ull << 50));  // 1,125,899,906,842,624 bytes are wanted
    FAILS(cudaErrorInvalidValue, cudaMalloc((void**)nullptr, 4));  // is a null pointer
    FAILS(cudaErrorInvalidValue, cudaMemcpy(device, host, 20, cudaMemcpyDefault));  // end 4 bytes past the end
    FAILS(cudaErrorInvalidValue, cudaMemcpy(host, device, 4, cudaMemcpyHostToDevice));  // need cudaMemcpyDeviceToHost
    FAILS(cudaErrorInvalidPitchValue, cudaMemcpy2D(device, 2, host, 4, 4, 2, cudaMemcpyDefault));  // pitch is 2 bytes
    FAILS(cudaErrorInvalidValue, cudaMemset(host, 0, 4));  // Use memset
    FAILS(cudaErrorInvalidSymbol, cudaMemcpyToSymbol("variable", host, 4));  // no quotes
    FAILS(cudaErrorInvalidValue, cudaMemcpyToSymbol(variable, host, 8));  // past the end of the variable variable
    FAILS(cudaErrorInvalidValue, cudaFree(device + 1));  // 4 bytes into the memory of cudaMalloc at
    FAILS(cudaErrorInvalidValue, cudaFree(pinned));  // Use cudaFreeHost
    FAILS(cudaErrorHostMemoryNotRegistered, cudaHostUnregister(host));  // is not memory that CUDA gave
    OK(cudaFree(device));
    FAILS(cudaErrorInvalidValue, cudaFree(device));  // is freed a second time
    FAILS(cudaErrorInvalidValue, cudaMemcpy(device, host, 4, cudaMemcpyHostToDevice));  // (freed by cudaFree at
}

void launches() {
    // Releases of CUDA differ in their codes for a wrong shape.
    nothing<<<0, 1>>>();  // grid x is 0
    EXPECT(cudaGetLastError());
    nothing<<<1, dim3(64, 32)>>>();  // has 2,048 threads, but the limit is 1,024
    EXPECT(cudaPeekAtLastError() && cudaGetLastError() && !cudaGetLastError());
    bounded<<<1, 128>>>();  // from __launch_bounds__
    EXPECT(cudaGetLastError());
    LAUNCH_FAILS(cudaErrorInvalidValue, nothing<<<1, 1, 50000>>>());  // Ask for more with cudaFuncSetAttribute
    LAUNCH_FAILS(cudaErrorInvalidClusterSize, paired<<<3, 1>>>());  // not a multiple of the cluster (2, 1, 1)
    FAILS(cudaErrorCooperativeLaunchTooLarge, cudaLaunchCooperativeKernel((void*)nothing, 9999, 32, 0));  // resident
    FAILS(cudaErrorInvalidDevice, cudaSetDevice(99));  // there is no device 99
}

void events() {
    cudaEvent_t event;
    float milliseconds;
    OK(cudaEventCreate(&event));
    FAILS(cudaErrorInvalidResourceHandle, cudaEventElapsedTime(&milliseconds, event, event));  // has not been recorded
}

void captures() {
    cudaStream_t stream, side;
    cudaEvent_t event;
    cudaGraph_t graph;
    int* device;
    OK(cudaStreamCreate(&stream));
    OK(cudaStreamCreate(&side));
    OK(cudaEventCreate(&event));
    for (int mistake = 0; mistake < 3; mistake++) {
        OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        if (mistake == 0) FAILS(cudaErrorStreamCaptureUnsupported, cudaMalloc(&device, 4));  // would not repeat this
        if (mistake == 1) FAILS(cudaErrorStreamCaptureUnsupported, cudaStreamSynchronize(stream));  // does not run
        if (mistake == 2) LAUNCH_FAILS(cudaErrorStreamCaptureImplicit, nothing<<<1, 1>>>());  // the default stream
        FAILS(cudaErrorStreamCaptureInvalidated, cudaStreamEndCapture(stream, &graph));  // spoiled the capture
    }
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(cudaEventRecord(event, stream));
    OK(cudaStreamWaitEvent(side, event));
    nothing<<<1, 1, 0, side>>>();
    FAILS(cudaErrorStreamCaptureUnjoined, cudaStreamEndCapture(stream, &graph));  // has not waited for its work
}

int main() {
    RUN(memory), RUN(launches), RUN(events), RUN(captures);
    return failures;
}
