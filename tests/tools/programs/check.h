// Each of these programs checks its own results, and must pass on a GPU too.
#pragma once
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include <cuda_runtime.h>

inline int failures = 0;

#define EXPECT(condition) \
    ((condition) ? (void)0 : (void)(failures++, printf("%s:%d: not so: %s\n", __FILE__, __LINE__, #condition)))
#define OK(call) EXPECT((call) == cudaSuccess)
#define FAILS(code, call) (EXPECT((call) == code), (void)cudaGetLastError())
#define RUN(part) (part(), OK(cudaDeviceSynchronize()), OK(cudaGetLastError()), printf("%s\n", #part))

template <class T>
T* allocated(size_t count) {
    T* result = nullptr;
    OK(cudaMalloc(&result, count * sizeof(T)));
    OK(cudaMemset(result, 0, count * sizeof(T)));
    OK(cudaDeviceSynchronize());
    return result;
}

template <class T>
T fetched(const T* address) {
    T value;
    OK(cudaMemcpy(&value, address, sizeof(T), cudaMemcpyDeviceToHost));
    return value;
}
