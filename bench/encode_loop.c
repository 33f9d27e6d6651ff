/* The driver's own cost of encoding a 2-D map, and of replacing its address. */
#include <stdint.h>

typedef int (*Encode)(void*, int, unsigned, void*, const uint64_t*, const uint64_t*, const unsigned*, const unsigned*,
                      int, int, int, int);

void encode_loop(Encode encode, void* map, void* address, uint64_t side, unsigned tile, int promotion, int count) {
    const uint64_t extents[] = {side, side}, strides[] = {2 * side};
    const unsigned box[] = {tile, tile}, steps[] = {1, 1};
    while (count--) encode(map, 6, 2, address, extents, strides, box, steps, 0, 0, promotion, 0);
}

void replace_loop(int (*replace)(void*, void*), void* map, void* address, int count) {
    while (count--) replace(map, address);
}
