// A whole CUDA program. `ricci exec examples/histogram.cu -- 10000` runs it with no GPU.
// Delete a __syncthreads(), or the cudaMemset, to see how Ricci names the mistake.
#include <cstdio>
#include <cstdlib>
#include <vector>

constexpr int BINS = 64;

__global__ void histogram(const int* values, int count, int* totals) {
    __shared__ int bins[BINS];
    bins[threadIdx.x] = 0;
    __syncthreads();
    for (int at = blockIdx.x * BINS + threadIdx.x; at < count; at += gridDim.x * BINS) atomicAdd(&bins[values[at]], 1);
    __syncthreads();
    atomicAdd(&totals[threadIdx.x], bins[threadIdx.x]);
}

int main(int argc, char** argv) {
    std::vector<int> values(argc > 1 ? atoi(argv[1]) : 1000), expected(BINS), totals(BINS);
    for (int& value : values) expected[value = rand() % BINS]++;

    int *device_values, *device_totals;
    cudaMalloc(&device_values, values.size() * sizeof(int));
    cudaMalloc(&device_totals, BINS * sizeof(int));
    cudaMemcpy(device_values, values.data(), values.size() * sizeof(int), cudaMemcpyHostToDevice);
    cudaMemset(device_totals, 0, BINS * sizeof(int));
    histogram<<<8, BINS>>>(device_values, values.size(), device_totals);
    cudaMemcpy(totals.data(), device_totals, BINS * sizeof(int), cudaMemcpyDeviceToHost);

    printf("%zu values: %s\n", values.size(), totals == expected ? "right" : "wrong");
    return totals != expected;
}
