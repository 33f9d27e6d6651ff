#include "clock.h"

#include <stdlib.h>
#include <string.h>

enum { ROOT_SHIFT = 60, NODES_PER_CHUNK = 128 };

struct ClockChunk {
    ClockChunk* next;
    Clock nodes[NODES_PER_CHUNK];
};

static Clock* held(Clock* node) {
    if (node) node->references++;
    return node;
}

static void drop(ClockPool* pool, Clock* node) {
    if (!node || --node->references) return;
    for (int digit = 0; node->shift && digit < CLOCK_CHILDREN; digit++)
        if (node->children[digit]) drop(pool, node->children[digit]);
    node->children[0] = pool->unused, pool->unused = node;
}

/* Its children or times are left for the caller to set. */
static Clock* new_node(ClockPool* pool, uint32_t shift, uint64_t key) {
    if (!pool->unused) {
        ClockChunk* chunk = malloc(sizeof(ClockChunk));
        if (!chunk) return pool->failed = true, NULL;
        chunk->next = pool->chunks, pool->chunks = chunk;
        for (Clock* each = chunk->nodes; each < chunk->nodes + NODES_PER_CHUNK; each++)
            each->children[0] = pool->unused, pool->unused = each;
    }
    Clock* node = pool->unused;
    pool->unused = node->children[0];
    node->references = 1, node->shift = shift, node->key = key >> shift << shift, node->serial = ++pool->serials;
    return node;
}

/* A node like `model`, which may be NULL, with one child replaced. It takes over the reference to `child`. */
static Clock* with_child(ClockPool* pool, Clock* model, uint32_t shift, uint64_t key, uint32_t digit, Clock* child) {
    if (model && model->children[digit] == child) return drop(pool, child), held(model);
    Clock* node = new_node(pool, shift, key);
    if (!node) return held(model);
    for (uint32_t each = 0; each < CLOCK_CHILDREN; each++)
        node->children[each] = each == digit ? child : model ? held(model->children[each]) : NULL;
    return node;
}

static Clock* merged(ClockPool* pool, Clock* a, Clock* b);

/* For two nodes with the same keys. Where the result equals one of them, it is that one, so that sharing lasts. */
static Clock* merged_peers(ClockPool* pool, Clock* a, Clock* b) {
    Clock* node = new_node(pool, a->shift, a->key);
    if (!node) return held(a);
    for (int lane = 0; !a->shift && lane < WARP_SIZE; lane++)
        node->times[lane] = a->times[lane] > b->times[lane] ? a->times[lane] : b->times[lane];
    for (int digit = 0; a->shift && digit < CLOCK_CHILDREN; digit++) {
        Clock *first = a->children[digit], *second = b->children[digit];
        node->children[digit] = first == second ? held(first) : merged(pool, first, second);
    }
    size_t size = a->shift ? sizeof(node->children) : sizeof(node->times);
    Clock* same = !memcmp(node->times, a->times, size) ? a : !memcmp(node->times, b->times, size) ? b : NULL;
    return same ? drop(pool, node), held(same) : node;
}

static Clock* merged(ClockPool* pool, Clock* a, Clock* b) {
    if (!a || !b || a == b) return held(a ? a : b);
    if (a->shift < b->shift) return merged(pool, b, a);
    if ((a->key ^ b->key) >> a->shift) {
        uint32_t shift = (bit_length(a->key ^ b->key) + CLOCK_DIGIT_BITS - 1) / CLOCK_DIGIT_BITS * CLOCK_DIGIT_BITS;
        Clock* node = new_node(pool, shift, a->key);
        if (!node) return held(a);
        memset(node->children, 0, sizeof(node->children));
        node->children[clock_digit(node, a->key)] = held(a), node->children[clock_digit(node, b->key)] = held(b);
        return node;
    }
    if (a->shift > b->shift) {
        uint32_t digit = clock_digit(a, b->key);
        return with_child(pool, a, a->shift, a->key, digit, merged(pool, a->children[digit], b));
    }
    if (!a->shift) return merged_peers(pool, a, b);
    /* After a barrier, many threads merge the same two trees. */
    size_t entry = (a->serial * 31 + b->serial) % REMEMBERED_MERGES;
    if (pool->merges[entry].first != a->serial || pool->merges[entry].second != b->serial) {
        Clock* result = merged_peers(pool, a, b);
        drop(pool, pool->merges[entry].result);
        pool->merges[entry].first = a->serial, pool->merges[entry].second = b->serial;
        pool->merges[entry].result = result;
    }
    return held(pool->merges[entry].result);
}

static void replace(ClockPool* pool, Clock** clock, Clock* fresh) { drop(pool, *clock), *clock = fresh; }

static void add_to_view(ClockPool* pool, Clock** clock, ClockView view, Clock* tree) {
    Clock* child = merged(pool, *clock ? (*clock)->children[view] : NULL, tree);
    if (*clock && (*clock)->references == 1) {
        /* Nobody else has this root. A new serial number keeps remembered merges from matching it. */
        if (child != (*clock)->children[view]) (*clock)->serial = ++pool->serials;
        replace(pool, &(*clock)->children[view], child);
    } else {
        replace(pool, clock, with_child(pool, *clock, ROOT_SHIFT, 0, view, child));
    }
}

void ricci_assign_clock(ClockPool* pool, Clock** clock, Clock* other) { replace(pool, clock, held(other)); }

void ricci_merge_clock(ClockPool* pool, Clock** clock, Clock* other) {
    if (other && other != *clock) replace(pool, clock, merged(pool, *clock, other));
}

void ricci_advance_clock(ClockPool* pool, Clock** clock, uint64_t key, uint32_t lanes, uint32_t time) {
    Clock* leaf = time ? new_node(pool, 0, key) : NULL;
    if (!leaf) return;
    for (int lane = 0; lane < WARP_SIZE; lane++) leaf->times[lane] = lanes >> lane & 1 ? time : 0;
    add_to_view(pool, clock, VIEW_KNOWN, leaf);
    drop(pool, leaf);
}

void ricci_merge_view(ClockPool* pool, Clock** clock, ClockView view, const Clock* other, ClockView others_view) {
    if (other && other->children[others_view]) add_to_view(pool, clock, view, other->children[others_view]);
}

void ricci_free_clocks(ClockPool* pool) {
    while (pool->chunks) {
        ClockChunk* chunk = pool->chunks;
        pool->chunks = chunk->next;
        free(chunk);
    }
}
