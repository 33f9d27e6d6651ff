/* The memory that a kernel may touch. */
#ifndef RICCI_REGIONS_H
#define RICCI_REGIONS_H

#include <stddef.h>
#include <stdint.h>

#include "contents.h"

typedef struct {
    uint64_t start, end;
    /* Where `start` really is. For shared and local memory, an offset into the block's or the thread's. */
    uint64_t host;
} Region;

typedef struct {
    const Region* regions; /* ascending and disjoint */
    size_t count;
} Table;

/* A binary search tree of disjoint regions, which never changes. NULL is the empty one. */
typedef struct Tree {
    Region region;
    const struct Tree *lower, *higher;
    Contents* contents;
} Tree;

/* The node that holds all of these bytes, or NULL. */
static inline const Tree* find_node(const Tree* tree, uint64_t address, uint64_t nbytes) {
    while (tree && (address < tree->region.start || address + (nbytes != 0) > tree->region.end))
        tree = address < tree->region.start ? tree->lower : tree->higher;
    return tree && nbytes <= tree->region.end - address ? tree : NULL;
}

static inline const Region* find_in_tree(const Tree* tree, uint64_t address, uint64_t nbytes) {
    return (tree = find_node(tree, address, nbytes)) ? &tree->region : NULL;
}

#endif
