/* Vector clocks: for every agent, the time up to which its accesses are known to have happened.
 *
 * A launch can have millions of agents, and a chain of releases hands all of them on. So a clock is an immutable radix
 * tree that shares its nodes with others, and merging two costs only as much as they differ. A leaf holds the times of
 * 32 agents, such as a warp's lanes, under one key. NULL is the clock that knows nothing. */
#ifndef RICCI_CLOCK_H
#define RICCI_CLOCK_H

#include "machine.h"

enum { CLOCK_DIGIT_BITS = 4, CLOCK_CHILDREN = 1 << CLOCK_DIGIT_BITS, REMEMBERED_MERGES = 256 };

/* The scopes at which a release is kept. */
enum { IN_BLOCK, IN_CLUSTER, IN_GRID, LEVELS };

/* A clock's root has a tree for each of these. */
typedef enum {
    VIEW_KNOWN, /* what happens before */
    /* What has passed a proxy fence. */
    VIEW_ASYNC_SHARED,
    VIEW_ASYNC_GLOBAL,
    VIEW_TENSOR_MAP,
    /* For each level: what has passed a fence, so that a relaxed write releases it. */
    VIEW_FENCED,
    /* For each level: what a relaxed read has seen released, so that a fence acquires it. */
    VIEW_OBSERVED = VIEW_FENCED + LEVELS,
} ClockView;

typedef struct Clock Clock;
struct Clock {
    uint32_t references;
    uint32_t shift; /* how many low bits vary among the keys below; 0 in a leaf */
    uint64_t key, serial;
    union {
        Clock* children[CLOCK_CHILDREN];
        uint32_t times[WARP_SIZE];
    };
};

typedef struct ClockChunk ClockChunk;

/* Owns the nodes. If it runs out of memory, it sets `failed`, and clocks stop growing. */
typedef struct {
    ClockChunk* chunks;
    Clock* unused;
    uint64_t serials;
    bool failed;
    struct {
        uint64_t first, second;
        Clock* result;
    } merges[REMEMBERED_MERGES];
} ClockPool;

/* Each of these replaces the reference in `*clock`. */
void ricci_assign_clock(ClockPool* pool, Clock** clock, Clock* other);
void ricci_merge_clock(ClockPool* pool, Clock** clock, Clock* other);
void ricci_advance_clock(ClockPool* pool, Clock** clock, uint64_t key, uint32_t lanes, uint32_t time);
void ricci_merge_view(ClockPool* pool, Clock** clock, ClockView view, const Clock* other, ClockView others_view);
void ricci_free_clocks(ClockPool* pool);

static inline uint32_t clock_digit(const Clock* node, uint64_t key) {
    return key >> (node->shift - CLOCK_DIGIT_BITS) & (CLOCK_CHILDREN - 1);
}

/* The 32 times under a key, or NULL if none is known. */
static inline const uint32_t* times_in(const Clock* clock, ClockView view, uint64_t key) {
    const Clock* node = clock ? clock->children[view] : NULL;
    while (node && node->shift) node = node->children[clock_digit(node, key)];
    return node && node->key == key ? node->times : NULL;
}

#endif
