// Each PAIR is two kernels: NAME_bug has one hazard, and NAME_cure has none. The comment above it gives the kind, the
// grid and the block, any options of tests/support/hazards.py, and after the colon, words that the report must have.
// Unless an option says otherwise, `a` holds 0, 1, 2, ... and `b` holds zeros, 4,096 of each.
#define PAIR(name)                                                                  \
    template <bool BUG> __device__ __forceinline__ void name(int* a, int* b);      \
    extern "C" __global__ void name##_bug(int* a, int* b) { name<true>(a, b); }    \
    extern "C" __global__ void name##_cure(int* a, int* b) { name<false>(a, b); }  \
    template <bool BUG> __device__ __forceinline__ void name(int* a, int* b)

#define T ((int)threadIdx.x)
#define B ((int)blockIdx.x)
#define ALL 0xffffffffu
#define PTX(...) asm volatile(__VA_ARGS__ : "memory")
#define RUN(text) asm volatile(text ::: "memory")

__device__ inline unsigned at(const void* shared) { return __cvta_generic_to_shared(shared); }
__device__ inline int load_relaxed(int* p) { int v; PTX("ld.relaxed.gpu.s32 %0, [%1];" : "=r"(v) : "l"(p)); return v; }
__device__ inline int load_acquire(int* p) { int v; PTX("ld.acquire.gpu.s32 %0, [%1];" : "=r"(v) : "l"(p)); return v; }
__device__ inline void store_relaxed(int* p, int v) { PTX("st.relaxed.gpu.s32 [%0], %1;" :: "l"(p), "r"(v)); }
__device__ inline void store_release(int* p, int v) { PTX("st.release.gpu.s32 [%0], %1;" :: "l"(p), "r"(v)); }
__device__ inline void named_sync(int id, int count) { PTX("bar.sync %0, %1;" :: "r"(id), "r"(count)); }
__device__ inline void named_arrive(int id, int count) { PTX("bar.arrive %0, %1;" :: "r"(id), "r"(count)); }
__device__ inline void cluster_sync() { RUN("barrier.cluster.arrive; barrier.cluster.wait;"); }
__device__ inline void proxy_fence() { RUN("fence.proxy.async;"); }

typedef unsigned long long Mbarrier;
__device__ inline void init(Mbarrier* m, int count) {
    PTX("mbarrier.init.shared.b64 [%0], %1;" :: "r"(at(m)), "r"(count));
}
__device__ inline void arrive(Mbarrier* m) { PTX("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(at(m))); }
__device__ inline void expect(Mbarrier* m, int bytes) {
    PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(at(m)), "r"(bytes));
}
__device__ inline void wait(Mbarrier* m, int parity) {
    PTX("{.reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra W;}" :: "r"(at(m)), "r"(parity));
}

__device__ inline void copy_async(int* to, int* from) {
    PTX("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(at(to)), "l"(from));
}
__device__ inline void bulk_load(int* to, int* from, int bytes, Mbarrier* m) {
    PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
        :: "r"(at(to)), "l"(from), "r"(bytes), "r"(at(m)));
}
__device__ inline void bulk_store(int* to, int* from, int bytes) {
    PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
        :: "l"(to), "r"(at(from)), "r"(bytes));
}

// Starts a product of ones with the 16 x 8 halves in `tile`, which has 256 bytes.
__device__ inline void start_product(float (&d)[4], int* tile) {
    unsigned long long descriptor = (at(tile) & 0x3ffff) >> 4 | 8 << 16;
    PTX("wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 "
        "{%0, %1, %2, %3}, {%4, %4, %4, %4}, %5, 0, 1, 1, 0; wgmma.commit_group.sync.aligned;"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(0x3c003c00), "l"(descriptor));
}
__device__ inline void finish_product(float (&d)[4]) {
    PTX("wgmma.wait_group.sync.aligned 0;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) :);
}
