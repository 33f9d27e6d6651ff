// Textures and surfaces. The expected values follow the programming guide's formulas.
#include <cuda_fp16.h>

#include <cmath>

#include "check.h"

template <class Function>
__global__ void evaluate(Function function, float4* out) {
    *out = function();
}

// Runs an expression of `t` on the device.
#define ON_DEVICE(...) (evaluate<<<1, 1>>>([=] __device__() -> float4 { __VA_ARGS__; }, out), fetched(out))
#define X(...) ON_DEVICE(return {(float)(__VA_ARGS__)}).x

template <class T>
cudaArray_t filled(std::vector<T> values, cudaExtent extent, unsigned flags = 0, cudaArray_t array = nullptr,
                   cudaChannelFormatDesc format = cudaCreateChannelDesc<T>()) {
    if (!array) OK(cudaMalloc3DArray(&array, &format, extent, flags));
    cudaMemcpy3DParms copy = {};
    copy.extent = {extent.width, extent.height ? extent.height : 1, extent.depth ? extent.depth : 1};
    copy.srcPtr = {values.data(), extent.width * sizeof(T), extent.width, copy.extent.height};
    copy.dstArray = array, copy.kind = cudaMemcpyHostToDevice;
    OK(cudaMemcpy3D(&copy));
    return array;
}

cudaResourceDesc of(cudaArray_t array) {
    cudaResourceDesc resource = {cudaResourceTypeArray};
    resource.res.array.array = array;
    return resource;
}

cudaTextureObject_t texture(cudaResourceDesc resource, cudaTextureAddressMode mode = cudaAddressModeClamp,
                            bool filters = false, bool is_normalized = false, bool gives_fractions = false) {
    cudaTextureDesc description = {
        {mode, mode, mode}, cudaTextureFilterMode(filters), cudaTextureReadMode(gives_fractions)};
    description.normalizedCoords = is_normalized, description.borderColor[0] = -5;
    description.mipmapFilterMode = description.filterMode, description.maxMipmapLevelClamp = 9;
    cudaTextureObject_t result;
    OK(cudaCreateTextureObject(&result, &resource, &description, nullptr));
    return result;
}

void addressing() {
    float4* out = allocated<float4>(1);
    auto line = of(filled<float>({10, 20, 30, 40}, {4}));
    float beyond[] = {20, 40, 30, -5}, before[] = {40, 10, 10, -5};  // to wrap, clamp, mirror, and use the border
    for (int mode = 0; mode < 4; mode++) {
        auto t = texture(line, cudaTextureAddressMode(mode), false, true);
        EXPECT(X(tex1D<float>(t, 1.3f)) == beyond[mode] && X(tex1D<float>(t, -0.1f)) == before[mode]);
        OK(cudaDestroyTextureObject(t));
    }
    auto t = texture(line, cudaAddressModeWrap);
    EXPECT(X(tex1D<float>(t, 5)) == 40);
}

void filters() {
    float4* out = allocated<float4>(1);
    auto t = texture(of(filled<float>({0, 256}, {2})), cudaAddressModeClamp, true);
    EXPECT(X(tex1D<float>(t, 0.75f)) == 64 && X(tex1D<float>(t, 0.6f)) == 26 && X(tex1D<float>(t, 9)) == 256);
    t = texture(of(filled<float>({0, 4, 8, 12, 16, 20, 24, 28}, {2, 2, 2})), cudaAddressModeClamp, true);
    EXPECT(X(tex3D<float>(t, 0.75f, 1, 1.25f)) == 1 + 4 + 12);
    t = texture(of(filled<int>({1, 2, 3, 4}, {2, 2}, cudaArrayTextureGather)));
    float4 four = ON_DEVICE(int4 v = tex2Dgather<int4>(t, 1, 1); return make_float4(v.x, v.y, v.z, v.w));
    EXPECT(four.x == 3 && four.y == 4 && four.z == 2 && four.w == 1);
}

void formats() {
    float4* out = allocated<float4>(1);
    auto bytes = of(filled<char2>({{-128, 127}}, {1}));
    auto t = texture(bytes);
    EXPECT(X(tex1D<char2>(t, 0).x) == -128);
    t = texture(bytes, cudaAddressModeClamp, false, false, true);
    EXPECT(X(tex1D<float2>(t, 0).x) == -1 && X(tex1D<float2>(t, 0).y) == 1);
    t = texture(of(filled<unsigned short>({0x3E00}, {1}, 0, nullptr, cudaCreateChannelDescHalf())));
    EXPECT(X(tex1D<float>(t, 0)) == 1.5f);
}

void layers_and_levels() {
    float4* out = allocated<float4>(1);
    auto t = texture(of(filled<float>({1, 2, 3, 4, 5, 6}, {2, 0, 3}, cudaArrayLayered)));
    EXPECT(X(tex1DLayered<float>(t, 1, 1)) == 4 && X(tex1DLayered<float>(t, 0, 7)) == 5);
    std::vector<float> faces(24);
    for (int at = 0; at < 24; at++) faces[at] = at;
    t = texture(of(filled(faces, {2, 2, 6}, cudaArrayCubemap)), cudaAddressModeClamp, false, true);
    EXPECT(X(texCubemap<float>(t, 2, 1, -1)) == 1 && X(texCubemap<float>(t, 1, -2, -1)) == 15);
    cudaResourceDesc resource = {cudaResourceTypeMipmappedArray};
    auto format = cudaCreateChannelDesc<float>();
    OK(cudaMallocMipmappedArray(&resource.res.mipmap.mipmap, &format, {4, 4}, 3));
    for (size_t level = 0; level < 3; level++) {
        cudaArray_t array;
        OK(cudaGetMipmappedArrayLevel(&array, resource.res.mipmap.mipmap, level));
        filled(std::vector<float>(16, 8 * level), {4u >> level, 4u >> level}, 0, array);
    }
    t = texture(resource, cudaAddressModeClamp, true, true);
    EXPECT(X(tex2DLod<float>(t, 0.5f, 0.5f, 1.5f)) == 12 && X(tex2DGrad<float>(t, 0, 0, {0.5f, 0}, {0, 0.25f})) == 8);
}

void plain_memory() {
    float4* out = allocated<float4>(1);
    int values[16] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10}, *device = allocated<int>(16);
    OK(cudaMemcpy(device, values, sizeof(values), cudaMemcpyHostToDevice));
    cudaResourceDesc resource = {cudaResourceTypeLinear};
    resource.res.linear = {device, cudaCreateChannelDesc<int>(), 3 * sizeof(int)};
    auto t = texture(resource);
    EXPECT(X(tex1Dfetch<int>(t, 2)) == 3 && X(tex1Dfetch<int>(t, 3)) == 0);
    resource.resType = cudaResourceTypePitch2D;
    resource.res.pitch2D = {device, cudaCreateChannelDesc<int>(), 2, 2, 32};
    t = texture(resource);
    EXPECT(X(tex2D<int>(t, 5, 1)) == 10);
}

void surfaces() {
    float4* out = allocated<float4>(1);
    cudaArray_t array = filled<int>({1, 2, 3, 4}, {2, 2}, cudaArraySurfaceLoadStore);
    cudaResourceDesc resource = of(array);
    cudaSurfaceObject_t t;
    OK(cudaCreateSurfaceObject(&t, &resource));
    EXPECT(X(surf2Dwrite(7, t, 4, 0), surf2Dwrite(8, t, 8, 0, cudaBoundaryModeZero), surf2Dread<int>(t, 0, 1)) == 3);
    EXPECT(X(surf2Dread<int>(t, 40, 0, cudaBoundaryModeClamp)) == 7);
    EXPECT(X(surf2Dread<int>(t, 0, -1, cudaBoundaryModeZero)) == 0);
    float4 sizes = ON_DEVICE(
        int width;
        asm volatile("sured.b.add.2d.u32.trap [%1, {4, 1}], 5; suq.width.b32 %0, [%1];" : "=r"(width) : "l"(t));
        return {(float)width});
    int back[4];
    OK(cudaMemcpy2DFromArray(back, 8, array, 0, 0, 8, 2, cudaMemcpyDeviceToHost));
    EXPECT(sizes.x == 2 && back[1] == 7 && back[2] == 3 && back[3] == 9);
    OK(cudaDestroySurfaceObject(t));
    OK(cudaFreeArray(array));
}

int main() {
    RUN(addressing), RUN(filters), RUN(formats), RUN(layers_and_levels), RUN(plain_memory), RUN(surfaces);
    return failures;
}
