/* Counts what a kernel's addresses decide: the sectors that it asks of global memory, and the turns that its accesses
 * take in shared memory. */
#ifndef RICCI_COUNTERS_H
#define RICCI_COUNTERS_H

#include "access.h"

/* The lanes of one request to one space. Some instructions make an event for each lane, so they are gathered here. */
typedef struct {
    uint32_t lanes;
    uint64_t nbytes, addresses[WARP_SIZE];
    bool is_load;
} Request;

struct Counters {
    uint64_t (*totals)[COUNT_COUNT]; /* for each operation */
    const bool* moves_in_bulk; /* for each operation: its requests are not a warp's, so only its bytes are counted */
    Table skews; /* NumPy's arrays. Each `host` is how far the start of its memory lies into a sector. */
    Request global, shared;
};

void ricci_count_access(Counters* counters, const AccessEvent* event);
/* After an operation has run. */
void ricci_count_operation(Warp* warp, const Op* op, uint32_t mask);

#endif
