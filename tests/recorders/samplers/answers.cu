// Prints what textures and sparse products give where NVIDIA's manuals leave the bits open. record.py runs it.
#include <cstdio>
#include <cstring>
#include <string>

constexpr int THREADS = 256, WIDTH = 7, HEIGHT = 5, DEPTH = 6;

__managed__ float4 answers[THREADS];

__host__ __device__ unsigned mixed(unsigned seed) {
    for (int round = 0; round < 3; round++) seed = (seed ^ seed >> 15) * 0x2C1B3C6D + 12345;
    return seed ^ seed >> 13;
}

// From -1 to 2. Every fourth lies on a sixteenth, where ties are.
__device__ float coordinate(int axis) {
    unsigned bits = mixed(threadIdx.x * 8 + axis);
    return threadIdx.x % 4 ? (bits % 196608) / 65536.0f - 1 : (bits % 48) / 16.0f - 1;
}

enum Shape { LINE, PLANE, VOLUME, CUBE, LEVELS, GRADIENTS, GATHER };
const char* const SHAPES[] = {"1d", "2d", "3d", "cube", "levels", "gradients", "gather"};

__global__ void sample(cudaTextureObject_t t, Shape shape, float scale) {
    float x = coordinate(0) * scale, y = coordinate(1) * scale, z = coordinate(2) * scale;
    float2 across = {coordinate(3) / 4, coordinate(4) / 4}, down = {coordinate(5) / 4, coordinate(6) / 4};
    answers[threadIdx.x] = shape == LINE        ? tex1D<float4>(t, x)
                           : shape == PLANE     ? tex2D<float4>(t, x, y)
                           : shape == VOLUME    ? tex3D<float4>(t, x, y, z)
                           : shape == CUBE      ? texCubemap<float4>(t, x - 0.5f, y - 0.5f, z - 0.5f)
                           : shape == LEVELS    ? tex2DLod<float4>(t, x, y, z + 1)
                           : shape == GRADIENTS ? tex2DGrad<float4>(t, x, y, across, down)
                                                : tex2Dgather<float4>(t, x, y, 1);
}

void print(const std::string& name) {
    cudaError_t error = cudaDeviceSynchronize();
    if (error || (error = cudaGetLastError()))
        fprintf(stderr, "%s: %s\n", name.c_str(), cudaGetErrorName(error)), exit(1);
    printf("%s:", name.c_str());
    for (int at = 0; at < 4 * THREADS; at++) printf(" %08x", ((unsigned*)answers)[at]);
    printf("\n");
}

void fill(cudaArray_t array, int bits) {
    static unsigned words[2 * WIDTH * WIDTH * DEPTH], seed;
    // Floats, and pairs of halves, of moderate size.
    for (unsigned& word : words)
        word = bits == 32 ? mixed(++seed) & 0x81FFFFFF | 0x3E000000 : mixed(++seed) & 0xBFFFBFFF;
    cudaMemcpy3DParms copy = {};
    cudaArrayGetInfo(nullptr, &copy.extent, nullptr, array);
    copy.extent.height += !copy.extent.height, copy.extent.depth += !copy.extent.depth;
    copy.srcPtr = {words, copy.extent.width * bits / 4, copy.extent.width, copy.extent.height};
    copy.dstArray = array, copy.kind = cudaMemcpyHostToDevice;
    cudaMemcpy3D(&copy);
}

void textures(Shape shape, const char* type, int bits, cudaChannelFormatKind kind) {
    cudaChannelFormatDesc format = {bits, bits, 0, 0, kind};
    cudaExtent extent = {WIDTH,
                         shape == LINE   ? 0u
                         : shape == CUBE ? WIDTH
                                         : HEIGHT,
                         shape == VOLUME || shape == CUBE ? DEPTH : 0u};
    cudaResourceDesc resource = {};
    if (shape == LEVELS || shape == GRADIENTS) {
        resource.resType = cudaResourceTypeMipmappedArray;
        cudaMallocMipmappedArray(&resource.res.mipmap.mipmap, &format, extent, 3);
        cudaArray_t array;
        for (int level = 0; level < 3; level++)
            cudaGetMipmappedArrayLevel(&array, resource.res.mipmap.mipmap, level), fill(array, bits);
    } else {
        unsigned flags = shape == CUBE ? cudaArrayCubemap : shape == GATHER ? cudaArrayTextureGather : 0;
        cudaMalloc3DArray(&resource.res.array.array, &format, extent, flags);
        fill(resource.res.array.array, bits);
    }
    for (int options = 0; options < 16; options++) {
        auto mode = cudaTextureAddressMode(options % 4);
        cudaTextureDesc description = {{mode, mode, mode}, cudaTextureFilterMode(options / 4 % 2)};
        description.readMode = cudaTextureReadMode(kind != cudaChannelFormatKindFloat);
        description.normalizedCoords = options / 8, description.borderColor[0] = 0.25f;
        description.mipmapFilterMode = description.filterMode, description.maxMipmapLevelClamp = 2;
        if (!description.normalizedCoords && shape >= CUBE && shape != GATHER) continue;
        cudaTextureObject_t texture;
        cudaCreateTextureObject(&texture, &resource, &description, nullptr);
        sample<<<1, THREADS>>>(texture, shape, description.normalizedCoords ? 1 : 8);
        const char* modes[] = {" wrap", " clamp", " mirror", " border"};
        print(std::string(SHAPES[shape]) + " " + type + modes[mode] + (description.filterMode ? " linear" : " point") +
              (description.normalizedCoords ? " normalized" : ""));
        cudaDestroyTextureObject(texture);
    }
}

// The mask keeps the elements finite.
#define SPARSE(name, types, mask, metadata, selector)                                                 \
    __global__ void name() {                                                                          \
        unsigned r[8];                                                                                \
        for (int at = 0; at < 8; at++) r[at] = mixed(threadIdx.x * 8 + at) & mask;                    \
        float4 d = {coordinate(0), coordinate(1), coordinate(2), coordinate(3)};                      \
        asm("mma.sp::ordered_metadata.sync.aligned." types                                            \
            " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9,%10,%11}, "                                        \
            "{%0,%1,%2,%3}, %12, " #selector ";"                                                      \
            : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)                                              \
            : "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(r[4]), "r"(r[5]), "r"(r[6]), "r"(r[7]), \
              "r"(__funnelshift_l(metadata, metadata, threadIdx.x * 4)));                             \
        answers[threadIdx.x] = d;                                                                     \
    }

SPARSE(sparse_f16, "m16n8k32.row.col.f32.f16.f16.f32", 0xBFFFBFFF, 0x489CDE94, 1)
SPARSE(sparse_bf16, "m16n8k32.row.col.f32.bf16.bf16.f32", 0xBFFFBFFF, 0x489CDE94, 0)
SPARSE(sparse_tf32, "m16n8k16.row.col.f32.tf32.tf32.f32", 0xBFFFFFFF, 0x44E4EE4E, 1)
SPARSE(sparse_e4m3, "m16n8k64.row.col.f32.e4m3.e4m3.f32", 0xF7F7F7F7, 0x489CDE94, 0)

int main() {
    for (int shape = LINE; shape <= GATHER; shape++) {
        textures(Shape(shape), "f32", 32, cudaChannelFormatKindFloat);
        textures(Shape(shape), "f16", 16, cudaChannelFormatKindFloat);
        textures(Shape(shape), "u8", 8, cudaChannelFormatKindUnsigned);
        textures(Shape(shape), "s16", 16, cudaChannelFormatKindSigned);
    }
#define PRODUCT(name) name<<<1, THREADS>>>(), print(#name)
    PRODUCT(sparse_f16), PRODUCT(sparse_bf16), PRODUCT(sparse_tf32), PRODUCT(sparse_e4m3);
}
