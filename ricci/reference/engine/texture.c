/* Textures and surfaces. A handle is the address of a `Texture`, which textures.py writes. */
#include "access.h"
#include "filter.h"

enum { MAX_LEVELS = 18, CUBE_FACES = 6 };
enum { WRAP, CLAMP, MIRROR, BORDER }; /* CUaddress_mode */
enum { SIGNED, UNSIGNED, FLOATING }; /* cudaChannelFormatKind */
enum { TRAPS, CLAMPS, GIVES_ZERO }; /* what a surface access does when it is out of bounds */

static const int64_t TEXTURE_MARK = 0x6572757478655452, SURFACE_MARK = 0x6563616672755352;

typedef struct {
    int64_t address, extents[3], pitch;
} Level;

typedef struct {
    int64_t mark, rank;
    int64_t layers; /* 0 if it is not layered. A layer of cubes has six faces. */
    int64_t is_cube, is_buffer; /* a buffer is plain memory, with no addressing and no filter */
    int64_t channels, channel_bytes, kind;
    int64_t gives_fractions, is_srgb, is_normalized, is_filtered, filters_levels;
    int64_t address_modes[3], border[4];
    double level_bias, lowest_level, highest_level;
    int64_t level_count;
    Level levels[MAX_LEVELS];
} Texture;

/* The immediates of each operation here. */
typedef struct {
    int64_t space; /* always global */
    int64_t rank, is_layered, is_cube;
} Geometry;

/* An instruction may leave out axes of extent 1, as NVIDIA's own samples do. */
static bool fits(const Texture* texture, const Geometry* geometry) {
    for (int axis = geometry->rank; axis < 3; axis++)
        if (texture->levels[0].extents[axis] > 1) return false;
    return geometry->is_layered == (texture->layers > 0) && geometry->is_cube == texture->is_cube;
}

static const Texture* find(Warp* warp, const Op* op, uint32_t lane, uint64_t handle, int64_t mark) {
    const Region* region = find_in_tree(warp->worker->allocated, handle, sizeof(Texture));
    const Texture* texture = region && region->start == handle ? (const Texture*)region->host : NULL;
    const Geometry* geometry = (const Geometry*)op->immediates;
    const char* problem = NULL;
    if (!texture || texture->mark != mark) {
        problem = mark == TEXTURE_MARK ? "this is not a texture object, or it has been destroyed. Pass a live one."
                                       : "this is not a surface object, or it has been destroyed. Pass a live one.";
    } else if (geometry->rank && !fits(texture, geometry)) {
        problem = "the object has other dimensions than this instruction. Use the function for its kind of array.";
    }
    return problem ? report_misuse(warp, op, lane, problem), NULL : texture;
}

static uint64_t texel_address(const Texture* texture, const Level* level, int64_t layer, const int64_t* at) {
    int64_t row = (layer * level->extents[2] + at[2]) * level->extents[1] + at[1];
    return level->address + row * level->pitch + at[0] * texture->channels * texture->channel_bytes;
}

/* NVIDIA's compiler reads a line as a plane of one row, at y = 0. So a filter mixes in what lies above that row. */
static int axes_of(const Texture* texture) { return texture->rank == 3 ? 3 : 2; }

static double largest_integer(const Texture* texture, int64_t bytes) {
    return (double)low_bits(8 * bytes - (texture->kind == SIGNED));
}

/* Halves are filtered as halves, and integers of 8 bits as ones of 16. */
static Precision precision_of(const Texture* texture) {
    if (texture->kind != FLOATING) return (Precision){FORMAT_F32, largest_integer(texture, 2)};
    return (Precision){texture->channel_bytes == 2 ? FORMAT_F16 : FORMAT_F32, 0};
}

static uint32_t converted(const Texture* texture, uint64_t bits, int channel) {
    if (texture->kind == FLOATING) return texture->channel_bytes == 4 ? bits : bits_of_float(widened(bits, FORMAT_F16));
    Integer type = integer_type((int64_t[]){8 * texture->channel_bytes, texture->kind == SIGNED});
    int64_t number = extended(bits, type);
    if (!texture->gives_fractions) return number;
    double value = fmax((double)number / largest_integer(texture, texture->channel_bytes), -1);
    if (texture->is_srgb && channel < 3) value = value <= 0.04045 ? value / 12.92 : pow((value + 0.055) / 1.055, 2.4);
    return bits_of_float(value);
}

/* The border's colour is rounded to the texels' format. */
static uint32_t border_of(const Texture* texture, int channel) {
    double value = to_float(texture->border[channel]);
    if (texture->kind == FLOATING && texture->channel_bytes == 2)
        return converted(texture, narrowed(value, FORMAT_F16, ROUNDING_RN), channel);
    if (!texture->gives_fractions) return texture->border[channel];
    double largest = largest_integer(texture, texture->channel_bytes);
    return bits_of_float(round(fmin(fmax(value, texture->kind == SIGNED ? -1 : 0), 1) * largest) / largest);
}

/* The index that stands for one that may be out of range; -1 for the border. */
static int64_t addressed(int64_t index, int64_t extent, int64_t mode) {
    if (mode == CLAMP) return clamped(index, 0, extent - 1);
    if (mode == BORDER) return index < extent && index >= 0 ? index : -1;
    int64_t period = mode == MIRROR ? 2 * extent : extent, rest = (index % period + period) % period;
    return rest < extent ? rest : period - 1 - rest;
}

typedef struct {
    Access access;
    uint32_t lane;
    const Texture* texture;
    int64_t layer, offsets[3];
} Fetch;

static bool read_texel(Fetch* fetch, const Level* level, const int64_t* index, uint32_t* texel) {
    const Texture* texture = fetch->texture;
    int64_t at[3] = {0};
    bool is_inside = true;
    for (int axis = 0; axis < axes_of(texture); axis++) {
        at[axis] = addressed(index[axis] + fetch->offsets[axis], level->extents[axis], texture->address_modes[axis]);
        is_inside &= at[axis] >= 0;
    }
    const uint8_t* host = NULL;
    if (is_inside && !(host = locate(&fetch->access, fetch->lane, texel_address(texture, level, fetch->layer, at))))
        return false;
    for (int channel = 0; channel < 4; channel++) {
        uint64_t bits = 0;
        if (channel >= texture->channels) {
            texel[channel] = 0;
        } else if (is_inside) {
            memcpy(&bits, host + channel * texture->channel_bytes, texture->channel_bytes);
            texel[channel] = converted(texture, bits, channel);
        } else {
            texel[channel] = border_of(texture, channel);
        }
    }
    return true;
}

/* In texels. A NaN counts as 0. */
static double position_in(const Texture* texture, const Level* level, int axis, double coordinate) {
    double position = texture->is_normalized || texture->is_cube ? coordinate * level->extents[axis] : coordinate;
    return position == position ? fmin(fmax(position, -1e12), 1e12) : 0;
}

typedef struct {
    int64_t first[3]; /* of the texels around a point */
    int64_t fractions[3]; /* of the way to the second, in weight steps */
} Footprint;

static Footprint footprint(const Texture* texture, const Level* level, const double* point, bool is_filtered) {
    Footprint result = {{0}};
    for (int axis = 0; axis < axes_of(texture); axis++) {
        double position = position_in(texture, level, axis, point[axis]);
        position = is_filtered ? floor((position - 0.5) * WEIGHT_STEPS + 0.5) / WEIGHT_STEPS : floor(position);
        result.first[axis] = (int64_t)floor(position);
        result.fractions[axis] = (int64_t)((position - floor(position)) * WEIGHT_STEPS);
    }
    return result;
}

/* Adds a level's texels to each channel's sum, with weights that come to `total`. */
static bool add_level(Fetch* fetch, const Level* level, const double* point, int64_t total, double* sums) {
    const Texture* texture = fetch->texture;
    Footprint around = footprint(texture, level, point, texture->is_filtered);
    /* The position is clamped, and not only the indices, which changes how the weights round. */
    for (int axis = 0; axis < 3; axis++) {
        int64_t first = around.first[axis] + fetch->offsets[axis];
        if (texture->address_modes[axis] == CLAMP && (first < 0 || first >= level->extents[axis] - 1))
            around.fractions[axis] = 0;
    }
    for (int slice = 0; slice < axes_of(texture) - 1; slice++) {
        double values[4][QUAD];
        int64_t weights[QUAD];
        for (int corner = 0; corner < QUAD; corner++) {
            int64_t index[3] = {around.first[0] + corner % 2, around.first[1] + corner / 2, around.first[2] + slice};
            uint32_t texel[4] = {0};
            weights[corner] = corner_weight(total, around.fractions, slice * QUAD + corner);
            if (weights[corner] && !read_texel(fetch, level, index, texel)) return false;
            for (int channel = 0; channel < 4; channel++) values[channel][corner] = to_float(texel[channel]);
        }
        for (int channel = 0; channel < texture->channels; channel++)
            sums[channel] += weighted_sum(values[channel], weights, precision_of(texture));
    }
    return true;
}

static bool sample(Fetch* fetch, double detail, const double* point, uint32_t* result) {
    const Texture* texture = fetch->texture;
    detail = fmin(fmax(detail + texture->level_bias, texture->lowest_level), texture->highest_level);
    int64_t steps = (int64_t)(fmin(fmax(detail, 0), texture->level_count - 1) * WEIGHT_STEPS);
    int64_t of_next = texture->filters_levels ? steps % WEIGHT_STEPS : 0;
    const Level* level = &texture->levels[(steps + (texture->filters_levels ? 0 : WEIGHT_STEPS / 2)) / WEIGHT_STEPS];
    if (!texture->is_filtered && !of_next) {
        Footprint nearest = footprint(texture, level, point, false);
        return read_texel(fetch, level, nearest.first, result);
    }
    double sums[4] = {0};
    if (!add_level(fetch, level, point, WEIGHT_STEPS - of_next, sums)) return false;
    if (of_next && !add_level(fetch, level + 1, point, of_next, sums)) return false;
    for (int channel = 0; channel < 4; channel++) result[channel] = filtered(sums[channel], precision_of(texture));
    return true;
}

/* One channel of the four texels that a filter would mix, counter-clockwise from the lower left. */
static bool gather(Fetch* fetch, int64_t channel, const double* point, uint32_t* result) {
    Footprint around = footprint(fetch->texture, fetch->texture->levels, point, true);
    for (int corner = 0; corner < 4; corner++) {
        int64_t index[3] = {around.first[0] + (corner == 1 || corner == 2), around.first[1] + (corner < 2), 0};
        uint32_t texel[4];
        if (!read_texel(fetch, fetch->texture->levels, index, texel)) return false;
        result[corner] = texel[channel];
    }
    return true;
}

/* From 0 to 1. The GPU multiplies by the reciprocal in f32, and cuts the result off, which decides a texel's edge. */
static double face_coordinate(double minor, double major) {
    float reciprocal = 1 / (float)major, ratio = (float)minor * reciprocal;
    return ldexp(floor(ldexp(ratio + 1.0, 23)), -24);
}

/* Turns a direction into a point on a face of the cube, and returns the face's number. */
static int onto_face(double* point) {
    double x = point[0], y = point[1], z = point[2];
    int axis = fabs(z) >= fabs(x) && fabs(z) >= fabs(y) ? 2 : fabs(y) >= fabs(x);
    int face = 2 * axis + (point[axis] < 0);
    double across[] = {-z, z, x, x, x, -x}, down[] = {-y, -y, z, -z, -y, -y}, major = fabs(point[axis]);
    point[0] = face_coordinate(across[face], major), point[1] = face_coordinate(down[face], major);
    return face;
}

typedef struct {
    Geometry geometry;
    int64_t has_indices; /* integer coordinates */
    int64_t has_gradients, gathered_channel; /* -1 for `tex` */
} FetchImmediates;

enum { HANDLE = 4, LAYER, COORDINATES, OFFSETS = COORDINATES + 3, DETAIL = OFFSETS + 3 };

/* Operands: four results, then those named above. From DETAIL: the level, or the two gradients. */
HANDLER(fetch_texels) {
    const FetchImmediates* immediates = (const FetchImmediates*)op->immediates;
    EACH(lane, mask) {
        const Texture* texture = find(warp, op, lane, OPERAND(HANDLE)[lane], TEXTURE_MARK);
        if (!texture) return false;
        if (texture->is_buffer && !immediates->has_indices)
            return report_misuse(warp, op, lane, "this texture is plain memory, with no filter. Use tex1Dfetch.");
        uint64_t nbytes = texture->channels * texture->channel_bytes;
        Fetch fetch = {byte_access(warp, op, SPACE_GLOBAL, nbytes, ACCESS_KIND_LOAD), lane, texture};
        double point[3], detail = to_float(OPERAND(DETAIL)[lane]), gradients[2][3] = {{0}};
        int64_t index[3];
        uint32_t result[4];
        for (int axis = 0; axis < 3; axis++) {
            uint64_t bits = OPERAND(COORDINATES + axis)[lane];
            point[axis] = to_float(bits), index[axis] = (int32_t)bits;
            fetch.offsets[axis] = (int32_t)OPERAND(OFFSETS + axis)[lane];
            for (int which = 0; immediates->has_gradients && which < 2; which++) {
                double step = to_float(OPERAND(DETAIL + 3 * which + axis)[lane]);
                gradients[which][axis] = position_in(texture, texture->levels, axis, step);
            }
        }
        if (immediates->has_gradients) detail = level_of_gradients(gradients[0], gradients[1]);
        if (texture->layers) fetch.layer = clamped((uint32_t)OPERAND(LAYER)[lane], 0, texture->layers - 1);
        if (texture->is_cube) fetch.layer = fetch.layer * CUBE_FACES + onto_face(point);
        bool was_read = immediates->gathered_channel >= 0 ? gather(&fetch, immediates->gathered_channel, point, result)
                        : immediates->has_indices         ? read_texel(&fetch, texture->levels, index, result)
                                                          : sample(&fetch, detail, point, result);
        if (!was_read) return false;
        for (int channel = 0; channel < 4; channel++) OPERAND(channel)[lane] = result[channel];
    }
    return true;
}

typedef struct {
    Geometry geometry;
    int64_t nbytes, boundary;
} SurfaceImmediates;

/* Operands: the global address that it gives, or 0 if the access is to be skipped; the handle; the layer; three
 * coordinates, of which the first is in bytes. */
HANDLER(surface_address) {
    const SurfaceImmediates* immediates = (const SurfaceImmediates*)op->immediates;
    EACH(lane, mask) {
        const Texture* surface = find(warp, op, lane, OPERAND(1)[lane], SURFACE_MARK);
        if (!surface) return false;
        const Level* level = surface->levels;
        int64_t row_bytes = level->extents[0] * surface->channels * surface->channel_bytes, at[4];
        int64_t last[] = {(surface->layers ? surface->layers : 1) - 1,
                          (row_bytes / immediates->nbytes - 1) * immediates->nbytes, level->extents[1] - 1,
                          level->extents[2] - 1};
        bool is_inside = true;
        if ((int32_t)OPERAND(3)[lane] % immediates->nbytes)
            return report_misuse(warp, op, lane,
                                 "x is in bytes, and must be a multiple of the value's size. Scale it.");
        for (int axis = 0; axis < 4; axis++) {
            int64_t given = (int32_t)OPERAND(2 + axis)[lane];
            at[axis] = clamped(given, 0, last[axis]), is_inside &= at[axis] == given;
        }
        if (!is_inside && immediates->boundary == TRAPS)
            return report_misuse(warp, op, lane,
                                 "the coordinates are outside the surface. Check them, or pass a cudaBoundaryMode.");
        uint64_t address = texel_address(surface, level, at[0], (int64_t[]){0, at[2], at[3]}) + at[1];
        OPERAND(0)[lane] = is_inside || immediates->boundary == CLAMPS ? address : 0;
    }
    return true;
}

enum { LAYER_COUNT = 3, LEVEL_COUNT, IS_NORMALIZED }; /* queries, after those for the extents */

/* Operands: the result, the handle, the level. Immediates after the geometry: whether it is a surface; the query. */
HANDLER(query) {
    const int64_t* immediates = op->immediates + sizeof(Geometry) / sizeof(int64_t);
    EACH(lane, mask) {
        const Texture* texture = find(warp, op, lane, OPERAND(1)[lane], immediates[0] ? SURFACE_MARK : TEXTURE_MARK);
        if (!texture) return false;
        const int64_t* extents =
            texture->levels[clamped((int32_t)OPERAND(2)[lane], 0, texture->level_count - 1)].extents;
        int64_t answers[] = {extents[0],
                             extents[1],
                             extents[2],
                             [LAYER_COUNT] = texture->layers,
                             [LEVEL_COUNT] = texture->level_count,
                             [IS_NORMALIZED] = texture->is_normalized};
        OPERAND(0)[lane] = answers[immediates[1]];
    }
    return true;
}

const OpKind ricci_texture_ops[] = {
    {"tex", fetch_texels},
    {"surface_address", surface_address},
    {"texture_query", query},
    {NULL},
};
