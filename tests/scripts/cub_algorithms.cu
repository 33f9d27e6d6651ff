// CUB's block and device algorithms, on sizes that fill no tile. None may be reported as a hazard:
//     ricci exec tests/scripts/cub_algorithms.cu --extended-lambda
#include <algorithm>
#include <numeric>

#include <cub/cub.cuh>

#include "../tools/programs/check.h"

using Ints = std::vector<int>;
constexpr int THREADS = 128, ITEMS = 4, TILE = THREADS * ITEMS, COUNT = 20011, BINS = 64;

struct Less {
    __host__ __device__ bool operator()(int a, int b) const { return a < b; }
};
struct Minus {
    __host__ __device__ int operator()(int a, int b) const { return a - b; }
};
struct IsOdd {
    __host__ __device__ bool operator()(int a) const { return a & 1; }
};

int* unwritten(size_t count) {
    int* device;
    OK(cudaMalloc(&device, count * sizeof(int)));
    return device;
}

int* upload(const Ints& values) {
    int* device = unwritten(values.size());
    OK(cudaMemcpy(device, values.data(), values.size() * sizeof(int), cudaMemcpyHostToDevice));
    return device;
}

bool holds(const int* device, const Ints& wanted) {
    Ints found(wanted.size());
    OK(cudaMemcpy(found.data(), device, found.size() * sizeof(int), cudaMemcpyDeviceToHost));
    return found == wanted;
}

struct Case {
    Ints values, sorted, sums, counts = Ints(BINS);
    int *in, *out;

    explicit Case(int count) : values(count), sums(count) {
        std::generate(values.begin(), values.end(), [] { return rand() % BINS; });
        sorted = values, std::sort(sorted.begin(), sorted.end());
        std::partial_sum(values.begin(), values.end(), sums.begin());
        for (int each : values) counts[each]++;
        in = upload(values), out = unwritten(count);
    }
};

// Runs the statements on a tile in `items`, with `block` as the algorithm.
#define IN_A_BLOCK(wanted, Algorithm, ...)                                                         \
    {                                                                                              \
        Case c(TILE);                                                                              \
        on_tile<Algorithm><<<1, THREADS>>>(c.in, c.out, [] __device__(Algorithm block, int(&items)[ITEMS], int* out) { \
            __VA_ARGS__;                                                                           \
        });                                                                                        \
        EXPECT(holds(c.out, wanted));                                                              \
    }

template <typename Algorithm, typename Body>
__global__ void on_tile(const int* in, int* out, Body body) {
    using Load = cub::BlockLoad<int, THREADS, ITEMS, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
    __shared__ union {
        typename Load::TempStorage load;
        typename Algorithm::TempStorage own;
    } storage;
    int items[ITEMS];
    Load(storage.load).Load(in, items);
    __syncthreads();
    body(Algorithm(storage.own), items, out);
}

#define STORE cub::StoreDirectBlocked(threadIdx.x, out, items)

template <cub::BlockScanAlgorithm how>
void block_scan() {
    using Scan = cub::BlockScan<int, THREADS, how>;
    IN_A_BLOCK(c.sums, Scan, block.InclusiveSum(items, items), STORE)
}

template <cub::BlockReduceAlgorithm how>
void block_reduce() {
    using Reduce = cub::BlockReduce<int, THREADS, how>;
    IN_A_BLOCK({c.sums.back()}, Reduce, int sum = block.Sum(items); if (!threadIdx.x) *out = sum)
}

template <cub::BlockHistogramAlgorithm how>
void block_histogram() {
    using Histogram = cub::BlockHistogram<int, THREADS, ITEMS, BINS, how>;
    IN_A_BLOCK(c.counts, Histogram, __shared__ int bins[BINS]; block.Histogram(items, bins); __syncthreads();
               if (threadIdx.x < BINS) out[threadIdx.x] = bins[threadIdx.x])
}

Ints differences(Ints values) { return std::adjacent_difference(values.begin(), values.end(), values.begin()), values; }

void block_algorithms() {
    block_scan<cub::BLOCK_SCAN_RAKING>(), block_scan<cub::BLOCK_SCAN_RAKING_MEMOIZE>();
    block_scan<cub::BLOCK_SCAN_WARP_SCANS>();
    block_reduce<cub::BLOCK_REDUCE_RAKING>(), block_reduce<cub::BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY>();
    block_reduce<cub::BLOCK_REDUCE_WARP_REDUCTIONS>();
    block_histogram<cub::BLOCK_HISTO_SORT>(), block_histogram<cub::BLOCK_HISTO_ATOMIC>();
    using Radix = cub::BlockRadixSort<int, THREADS, ITEMS>;
    using Merge = cub::BlockMergeSort<int, THREADS, ITEMS>;
    using Exchange = cub::BlockExchange<int, THREADS, ITEMS>;
    using Difference = cub::BlockAdjacentDifference<int, THREADS>;
    using Store = cub::BlockStore<int, THREADS, ITEMS, cub::BLOCK_STORE_WARP_TRANSPOSE_TIMESLICED>;
    IN_A_BLOCK(c.sorted, Radix, block.Sort(items), STORE)
    IN_A_BLOCK(c.sorted, Merge, block.Sort(items, Less()), STORE)
    IN_A_BLOCK(c.values, Exchange, block.BlockedToStriped(items, items);
               cub::StoreDirectStriped<THREADS>(threadIdx.x, out, items))
    IN_A_BLOCK(differences(c.values), Difference, block.SubtractLeft(items, items, Minus()), STORE)
    IN_A_BLOCK(c.values, Store, block.Store(out, items))
}

// The first call asks how much scratch memory the second needs.
#define ON_THE_DEVICE(wanted, function, ...)                                \
    {                                                                       \
        size_t nbytes = 0;                                                  \
        c.out = unwritten(COUNT);                                           \
        OK(cub::function(nullptr, nbytes, __VA_ARGS__));                    \
        OK(cub::function(unwritten(nbytes / 4 + 1), nbytes, __VA_ARGS__));  \
        EXPECT(holds(c.out, wanted));                                       \
    }

void device_algorithms() {
    Case c(COUNT);
    Ints odd, keys(BINS), ends = {0, 3, 700, COUNT}, in_segments = c.values, segment_sums;
    std::copy_if(c.values.begin(), c.values.end(), std::back_inserter(odd), IsOdd());
    std::iota(keys.begin(), keys.end(), 0);
    for (int at = 0; at < 3; at++) {
        auto first = in_segments.begin() + ends[at], last = in_segments.begin() + ends[at + 1];
        std::sort(first, last), segment_sums.push_back(std::accumulate(first, last, 0));
    }
    int *sorted = upload(c.sorted), *offsets = upload(ends), *spare = unwritten(COUNT), *found = unwritten(1);
    ON_THE_DEVICE({c.sums.back()}, DeviceReduce::Sum, c.in, c.out, COUNT)
    ON_THE_DEVICE(c.sums, DeviceScan::InclusiveSum, c.in, c.out, COUNT)
    ON_THE_DEVICE(c.sorted, DeviceRadixSort::SortKeys, c.in, c.out, COUNT)
    ON_THE_DEVICE(c.sorted, DeviceMergeSort::SortKeysCopy, c.in, c.out, COUNT, Less())
    ON_THE_DEVICE(odd, DeviceSelect::If, c.in, c.out, found, COUNT, IsOdd())
    ON_THE_DEVICE(odd, DevicePartition::If, c.in, c.out, found, COUNT, IsOdd())
    ON_THE_DEVICE(keys, DeviceSelect::Unique, sorted, c.out, found, COUNT)
    ON_THE_DEVICE(c.counts, DeviceRunLengthEncode::Encode, sorted, spare, c.out, found, COUNT)
    ON_THE_DEVICE(c.counts, DeviceHistogram::HistogramEven, c.in, c.out, BINS + 1, 0, BINS, COUNT)
    ON_THE_DEVICE(differences(c.values), DeviceAdjacentDifference::SubtractLeftCopy, c.in, c.out, COUNT, Minus())
    ON_THE_DEVICE(segment_sums, DeviceSegmentedReduce::Sum, c.in, c.out, 3, offsets, offsets + 1)
    ON_THE_DEVICE(in_segments, DeviceSegmentedSort::SortKeys, c.in, c.out, COUNT, 3, offsets, offsets + 1)
}

int main() {
    RUN(block_algorithms);
    RUN(device_algorithms);
    return failures;
}
