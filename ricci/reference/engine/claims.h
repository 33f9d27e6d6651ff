/* Keeps a team's batches apart. A batch claims global memory before it touches it, and the claim is refused if another
 * batch has written those bytes, or if this is a write and another has read them. So no two threads ever race. */
#ifndef RICCI_CLAIMS_H
#define RICCI_CLAIMS_H

#include "machine.h"
#include "map.h"
#include "threads.h"

enum { MAX_OWNERS = 127 };

/* A byte for each granule of host memory, made page by page. A granule is as wide as the kernel's narrowest write, so
 * neighbours never conflict. */
typedef struct {
    Mutex mutex; /* for `pages` */
    Map pages;
    uint32_t granule_bits;
} Claims;

/* One worker's side. */
struct Claimant {
    Claims* claims;
    uint32_t owner; /* from 1 to MAX_OWNERS: the batch that it is running */
    bool may_be_undone;
    Map pages; /* those that it has used, so that it seldom needs the mutex */
    uint8_t* journal; /* what its writes replaced */
    size_t journal_bytes, journal_capacity;
};

/* False if it is refused, or if there is no memory. `allocation` may be NULL if its `Contents` will not change. */
bool ricci_claim(Claimant* claimant, uint8_t* host, uint64_t nbytes, bool writes, const Tree* allocation);
/* Puts back all that it has overwritten. */
void ricci_undo(Claimant* claimant);
void ricci_free_claimant(Claimant* claimant);
void ricci_free_claims(Claims* claims);

#endif
