/* What a finished launch did to global memory, in forms that outlast its shadow. */
#ifndef RICCI_FOOTPRINTS_H
#define RICCI_FOOTPRINTS_H

#include "shadow.h"

/* Host addresses that one operation accessed. */
typedef struct {
    uint64_t start, end;
    uint64_t owner; /* the serial number of their allocation; 0 in a host array */
    uint32_t op;
    bool writes, is_strong;
    uint8_t batch; /* in a team, they are numbered in the order of their blocks */
} Touch;

typedef struct {
    Touch* touches; /* ascending and disjoint */
    size_t count;
} Footprint;

/* The last write to each byte, over many launches. A stamp's `time` is the caller's number for its launch. */
typedef struct {
    Shadow shadow;
    Map pages;
} History;

/* What is kept of the batches that one helper of a team has run. */
typedef struct {
    Footprint footprint;
    History history;
} Findings;

/* For a copy of a GPU's array: its writes are kept under the original's address, as those of a host array are. */
typedef struct {
    uint64_t owner, shift; /* a multiple of PAGE_BYTES */
} Move;

/* These three return false if there is no memory. */
bool ricci_make_footprint(const Shadow* shadow, const Map* pages, Footprint* footprint);
/* Where both have a touch, the earlier batch's stays, as it would in one shadow. */
bool ricci_merge_footprints(Footprint* footprint, const Footprint* other);
bool ricci_add_to_history(History* history, const Shadow* shadow, const Map* pages, uint32_t launch, const Move* move);
/* One of the footprint's touches that must be ordered with this one, or NULL. */
const Touch* ricci_find_conflict(const Footprint* footprint, Touch touch);
/* Its `lanes` are 0 if there was none. */
Stamp ricci_last_write(const History* history, uint64_t address, uint64_t owner);
void ricci_free_findings(Findings* findings);

#endif
