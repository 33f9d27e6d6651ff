/* The arithmetic of an H100's texture filter, as tests/data/samplers/h100.npz shows it. */
#ifndef RICCI_FILTER_H
#define RICCI_FILTER_H

#include "formats.h"

enum { WEIGHT_STEPS = 256 }; /* weights, positions and levels have 8 fraction bits */
enum { QUAD = 4, GUARD_BITS = 4 };

/* What a filter computes in. */
typedef struct {
    Format format; /* of floats */
    double steps; /* how many make 1, for integers that are read as fractions; 0 for floats */
} Precision;

/* The part of `total` for one of the eight texels around a point, which has a bit in `corner` for each axis.
 *
 * The total is split along z, x and then y, and each split is rounded, so the parts add up to it. A tie favours the
 * second texel, except in the split along y at the first x. */
static inline int64_t corner_weight(int64_t total, const int64_t* fractions, int corner) {
    static const int order[] = {2, 0, 1};
    for (int step = 0; step < 3; step++) {
        int axis = order[step], favours_first = axis == 1 && !(corner & 1);
        int64_t second = (total * fractions[axis] + WEIGHT_STEPS / 2 - favours_first) / WEIGHT_STEPS;
        total = corner >> axis & 1 ? second : total - second;
    }
    return total;
}

/* One channel of a square of texels, times their weights. Those without weight must be 0. Floats are aligned to the
 * largest exponent, cut off a few bits below its last place, and added without error. */
static inline double weighted_sum(const double* values, const int64_t* weights, Precision precision) {
    double largest = 0, sum = 0;
    for (int at = 0; at < QUAD; at++)
        if (isfinite(values[at])) largest = fmax(largest, fabs(values[at]));
    int lowest = 1 - bias(precision.format), top = largest ? ilogb(largest) : lowest;
    double unit = ldexp(1, (top < lowest ? lowest : top) - FORMATS[precision.format].fraction_bits - GUARD_BITS);
    for (int at = 0; at < QUAD; at++)
        sum += weights[at] * (precision.steps ? round(values[at] * precision.steps) : trunc(values[at] / unit) * unit);
    return sum;
}

/* The f32 that a read gives for the total of its weighted sums. */
static inline uint32_t filtered(double sum, Precision precision) {
    double mean = sum / WEIGHT_STEPS;
    if (precision.steps) return single_result(floor(mean + 0.5) / precision.steps);
    return single_result(widened(narrowed(mean, precision.format, ROUNDING_RNA), precision.format));
}

/* The GPU takes no square root. The factor of the smallest part is a guess, since only planes were recorded. */
static inline double rough_length(const double* vector) {
    double x = fabs(vector[0]), y = fabs(vector[1]), z = fabs(vector[2]), low = fmin(x, y), high = fmax(x, y);
    return fmax(high, z) + fmax(low, fmin(high, z)) * 11 / 32 + fmin(low, z) / 4;
}

/* The level for two gradients, in texels: that of the longest side or diagonal of their parallelogram, with a diagonal
 * scaled by about 1 / sqrt(2). The GPU keeps fewer bits on the way, so its level may be one step away. */
static inline double level_of_gradients(const double* across, const double* down) {
    double sum[3], difference[3];
    for (int axis = 0; axis < 3; axis++)
        sum[axis] = across[axis] + down[axis], difference[axis] = across[axis] - down[axis];
    double side = fmax(rough_length(across), rough_length(down));
    return log2(fmax(side, fmax(rough_length(sum), rough_length(difference)) * 11 / 16));
}

#endif
