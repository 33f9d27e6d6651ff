/* Vector clocks: for every agent, the time up to which its accesses are known to have happened.
 *
 * A launch can have millions of agents, and a chain of releases hands all of them on. So a clock is an immutable radix
 * tree that shares its nodes with others, and merging two costs only as much as they differ. A leaf holds the times of
 * 32 agents, such as a warp's lanes, under one key. NULL is the clock that knows nothing. */
#ifndef RICCI_CLOCK_H
#define RICCI_CLOCK_H

#include "machine.h"

enum { CLOCK_DIGIT_BITS = 4, CLOCK_CHILDREN = 1 << CLOCK_DIGIT_BITS, REMEMBERED_MERGES = 256 };

/* A clock's root has one tree for each: all that is known, and the parts of it that have passed a proxy fence. */
typedef enum { VIEW_KNOWN, VIEW_ASYNC_SHARED, VIEW_ASYNC_GLOBAL, VIEW_TENSOR_MAP } ClockView;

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
/* Adds all that `other` knows to one view. */
void ricci_fence_clock(ClockPool* pool, Clock** clock, ClockView view, Clock* other);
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
