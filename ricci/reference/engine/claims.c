#include "claims.h"

#include <stdatomic.h>

/* A granule's byte is one of these, or else twice its owner, plus 1 once that has written it. */
enum { UNCLAIMED, READ_BY_MANY };
enum { PAGE_GRANULES = 1 << 13, WORD_GRANULES = 8, FILL_BYTES = 8, MIN_JOURNAL_BYTES = 1 << 16 };
static const uint64_t EVERY_BYTE = UINT64_MAX / 255;

typedef _Atomic(uint64_t) Word;

/* In a journal, this follows the old bytes and, if it has `contents`, their marks. */
typedef struct {
    uint8_t* host;
    Contents* contents;
    uint64_t offset, nbytes;
    uint64_t period; /* how many of the bytes are kept; the rest repeat them */
} Entry;

static Word* page_at(Claimant* claimant, uint64_t key) {
    Word* page = map_get(&claimant->pages, key);
    void** own = page ? NULL : map_place(&claimant->pages, key);
    if (!own) return page;
    Claims* claims = claimant->claims;
    void* fresh = calloc(PAGE_GRANULES, 1); /* outside the mutex, since it may fault pages in */
    ricci_lock(&claims->mutex);
    void** place = map_place(&claims->pages, key);
    if (place && !*place) *place = fresh, fresh = NULL;
    *own = place ? *place : NULL;
    ricci_unlock(&claims->mutex);
    free(fresh);
    return *own;
}

/* The low bytes that `mask` covers, after this claim on them; 0 if it is refused. */
static inline uint64_t claimed(uint64_t old, uint64_t mask, uint64_t claim) {
    bool are_alike = old == ((old & 255) * EVERY_BYTE & mask);
    uint64_t result = 0;
    for (int shift = 0; shift < 64 && mask >> shift; shift += 8) {
        uint64_t state = old >> shift & 255;
        if (state == UNCLAIMED || state >> 1 == claim >> 1) state |= claim;
        else if (claim & 1 || (state & 1 && state != READ_BY_MANY)) return 0;
        else state = READ_BY_MANY;
        if (are_alike) return state * EVERY_BYTE & mask;
        result |= state << shift;
    }
    return result;
}

static size_t bytes_before(const Entry* entry) { return entry->period + (entry->contents ? entry->nbytes / 8 + 1 : 0); }

static bool record(Claimant* claimant, uint8_t* host, uint64_t nbytes, const Tree* allocation) {
    /* Results mostly go into memory that holds zeros, poison or a fill. */
    bool repeats = nbytes > FILL_BYTES && !memcmp(host, host + FILL_BYTES, nbytes - FILL_BYTES);
    Entry entry = {host, NULL, 0, nbytes, repeats ? FILL_BYTES : nbytes};
    if (allocation && allocation->contents->is_tracked)
        entry.contents = allocation->contents, entry.offset = (uintptr_t)host - allocation->region.host;
    size_t end = claimant->journal_bytes + bytes_before(&entry) + sizeof(Entry);
    if (end > claimant->journal_capacity) {
        uint8_t* larger = realloc(claimant->journal, 2 * end + MIN_JOURNAL_BYTES);
        if (!larger) return false;
        claimant->journal = larger, claimant->journal_capacity = 2 * end + MIN_JOURNAL_BYTES;
    }
    uint8_t* old = claimant->journal + claimant->journal_bytes;
    memcpy(old, host, entry.period);
    if (entry.contents)
        memset(old + entry.period, 0, nbytes / 8 + 1),
            copy_marks(&(Contents){.written = old + entry.period}, 0, entry.contents, entry.offset, nbytes);
    memcpy(claimant->journal + end - sizeof(Entry), &entry, sizeof(Entry));
    claimant->journal_bytes = end;
    return true;
}

bool ricci_claim(Claimant* claimant, uint8_t* host, uint64_t nbytes, bool writes, const Tree* allocation) {
    uint32_t bits = claimant->claims->granule_bits;
    uint64_t start = (uintptr_t)host, claim = 2 * claimant->owner + writes;
    bool is_recorded = writes && claimant->may_be_undone, is_new = false;
    /* Only the first write to a granule is recorded, so that must cover it. */
    if (is_recorded && (start | nbytes) & low_bits(bits)) return false;
    Word* page = NULL;
    for (uint64_t at = start >> bits, end = (start + nbytes + low_bits(bits)) >> bits; at < end; at = (at | 7) + 1) {
        if ((!page || at % PAGE_GRANULES == 0) && !(page = page_at(claimant, at / PAGE_GRANULES + 1))) return false;
        Word* word = &page[at % PAGE_GRANULES / WORD_GRANULES];
        uint32_t shift = at % WORD_GRANULES * 8;
        uint64_t mask = low_bits(8 * (end - at)) << shift >> shift;
        uint64_t old = atomic_load_explicit(word, memory_order_relaxed), change;
        do {
            uint64_t before = old >> shift & mask, after = claimed(before, mask, claim);
            if (!after) return false;
            change = (before ^ after) << shift;
        } while (change && !atomic_compare_exchange_weak_explicit(word, &old, old ^ change, memory_order_relaxed,
                                                                  memory_order_relaxed));
        is_new |= change != 0;
    }
    return !is_recorded || !is_new || record(claimant, host, nbytes, allocation);
}

void ricci_undo(Claimant* claimant) {
    while (claimant->journal_bytes) {
        Entry entry;
        memcpy(&entry, claimant->journal + claimant->journal_bytes - sizeof(Entry), sizeof(Entry));
        claimant->journal_bytes -= sizeof(Entry) + bytes_before(&entry);
        uint8_t* old = claimant->journal + claimant->journal_bytes;
        for (uint64_t at = 0; at < entry.nbytes; at += entry.period)
            memcpy(entry.host + at, old, entry.nbytes - at < entry.period ? entry.nbytes - at : entry.period);
        if (entry.contents)
            copy_marks(entry.contents, entry.offset, &(Contents){.written = old + entry.period}, 0, entry.nbytes);
    }
}

void ricci_free_claimant(Claimant* claimant) { map_clear(&claimant->pages), free(claimant->journal); }

void ricci_free_claims(Claims* claims) {
    EACH_ENTRY(entry, &claims->pages) free(entry->value);
    map_clear(&claims->pages), ricci_free_mutex(&claims->mutex);
}
