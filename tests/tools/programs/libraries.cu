// CUB and Thrust, which choose their kernels by what the runtime says of the device.
#include <algorithm>
#include <numeric>

#include <cub/device/device_scan.cuh>
#include <thrust/device_vector.h>

#include "check.h"

void scan() {
    std::vector<int> values(20011), sums(values.size());
    std::generate(values.begin(), values.end(), [] { return rand() % 1000; });
    thrust::device_vector<int> in(values), out(values.size());
    size_t nbytes;
    OK(cub::DeviceScan::InclusiveSum(nullptr, nbytes, in.data().get(), out.data().get(), values.size()));
    thrust::device_vector<char> scratch(nbytes);
    OK(cub::DeviceScan::InclusiveSum(scratch.data().get(), nbytes, in.data().get(), out.data().get(), values.size()));
    thrust::copy(out.begin(), out.end(), sums.begin());
    std::partial_sum(values.begin(), values.end(), values.begin());
    EXPECT(sums == values);
}

int main() {
    RUN(scan);
    return failures;
}
