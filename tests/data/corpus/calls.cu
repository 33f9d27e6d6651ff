#include "common.cuh"

struct Summary {
  long long sum;
  short depth;
  unsigned char odd;
  float largest;
};

__device__ __noinline__ Summary join(Summary a, Summary b) {
  return {a.sum + b.sum, (short)(max(a.depth, b.depth) + 1), (unsigned char)(a.odd + b.odd), fmaxf(a.largest, b.largest)};
}

__device__ __noinline__ Summary summarize(const int* values, int count) {
  if (count == 1) return {values[0], 0, (unsigned char)(values[0] & 1), (float)values[0]};
  return join(summarize(values, count / 2), summarize(values + count / 2, count - count / 2));
}

// At most 13 values a thread, so that the recursion fits the default stack of 1 KiB.
KERNEL recursion(const int* values, long long* out, int n) {
  if (TID >= n) return;
  Summary s = summarize(values + TID, min(1 + TID % 13, n - TID));
  out += 4 * TID;
  out[0] = s.sum, out[1] = s.depth, out[2] = s.odd, out[3] = s.largest;
}

struct Shape {
  __device__ virtual int area() const { return 0; }
  __device__ virtual void grow(int) {}
};
struct Rectangle : Shape {
  int width, height;
  __device__ Rectangle(int width, int height) : width(width), height(height) {}
  __device__ int area() const override { return width * height; }
  __device__ void grow(int by) override { width += by, height += by; }
};
struct Triangle : Rectangle {
  using Rectangle::Rectangle;
  __device__ int area() const override { return width * height / 2; }
};

__device__ __noinline__ int grown_area(Shape* shape, int by) { return shape->grow(by), shape->area(); }

__device__ int difference(int a, int b) { return a - b; }
__device__ int common_divisor(int a, int b) { return b ? common_divisor(b, a % b) : a; }
__device__ int remainder_of(int a, int b) { return -a % b; }
__device__ int (*operations[3])(int, int) = {difference, common_divisor, remainder_of};

// Kinds and sizes are positive.
KERNEL indirect_calls(const int3* items, int2* out, int n) {
  if (TID >= n) return;
  int3 item = items[TID];
  Shape point;
  Rectangle rectangle(item.y, item.z);
  Triangle triangle(item.y, item.z);
  Shape* shapes[] = {&point, &rectangle, &triangle};
  out[TID] = {grown_area(shapes[item.x % 3], 2), operations[item.x / 3 % 3](item.y, item.z)};
}

// Each thread runs its own program on eight registers. An instruction is an operation, two registers and a constant.
KERNEL bytecode(const uchar4* programs, unsigned* out, int n, int length) {
  if (TID >= n) return;
  unsigned registers[8];
  for (int i = 0; i < 8; i++) registers[i] = (TID * 8 + i) * 2654435761u;
  for (int at = 0; at < length; at++) {
    uchar4 op = programs[TID * length + at];
    unsigned &a = registers[op.y % 8], b = registers[op.z % 8];
    switch (op.x) {
      case 0: a += b; break;
      case 1: a -= b; break;
      case 2: a *= b | 1; break;
      case 3: a /= op.w + 1u; break;
      case 4: a ^= b >> op.w % 32; break;
      case 5: a = (int)b >> op.w % 32; break;
      case 6: a = min((int)a, (int)b); break;
      case 7: a += __popc(b); break;
      case 8: a = (signed char)b * op.w; break;
      case 9: a = ~b; break;
      case 10: at += b & 1; break;
      case 11: a = b % (op.w + 1u); break;
      case 12: if (op.w < 64) at = length; break;
      default: a = op.w;
    }
  }
  for (int i = 0; i < 8; i++) out[TID * 8 + i] = registers[i];
}

// The median of each 5 by 5 window, and how many pixels are in its fullest band of 16 levels.
KERNEL median_filter(const unsigned char* image, uchar2* out, int width, int height) {
  int x = TID, y = blockIdx.y * blockDim.y + threadIdx.y, count = 0, fullest = 0;
  if (x >= width || y >= height) return;
  unsigned char window[25];
  short bands[16] = {};
  for (int v = max(y - 2, 0); v <= min(y + 2, height - 1); v++)
    for (int u = max(x - 2, 0); u <= min(x + 2, width - 1); u++) {
      unsigned char pixel = image[v * width + u];
      int at = count++;
      for (; at > 0 && window[at - 1] > pixel; at--) window[at] = window[at - 1];
      window[at] = pixel, fullest = max(fullest, (int)++bands[pixel / 16]);
    }
  out[y * width + x] = make_uchar2(window[count / 2], fullest);
}
