/* Which bytes of an allocation have been written. */
#ifndef RICCI_CONTENTS_H
#define RICCI_CONTENTS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* A NaN in every float type, so that reading what was never written shows even when nothing is checked. */
enum { POISON = 0xFF };

typedef struct {
    uint64_t serial; /* never reused, unlike an address */
    bool is_tracked; /* if not, all its bytes count as written */
    uint8_t* written; /* a bit for each byte */
} Contents;

/* Two threads may write to neighbouring bytes, whose marks share a byte. */
static inline _Atomic(uint8_t)* marks_at(const Contents* contents, uint64_t offset) {
    return (_Atomic(uint8_t)*)&contents->written[offset / 8];
}

static inline uint8_t marks_around(const Contents* contents, uint64_t offset) {
    return atomic_load_explicit(marks_at(contents, offset), memory_order_relaxed);
}

static inline void set_marks(Contents* contents, uint64_t offset, uint8_t bits, bool written) {
    uint8_t wrong = (marks_around(contents, offset) ^ (written ? 0xFF : 0)) & bits;
    if (wrong) atomic_fetch_xor_explicit(marks_at(contents, offset), wrong, memory_order_relaxed);
}

static inline bool is_written(const Contents* contents, uint64_t offset) {
    return marks_around(contents, offset) >> offset % 8 & 1;
}

static inline void mark_byte(Contents* contents, uint64_t offset, bool written) {
    set_marks(contents, offset, (uint8_t)(1 << offset % 8), written);
}

static inline void mark_written(Contents* contents, uint64_t offset, uint64_t nbytes) {
    uint64_t end = offset + nbytes;
    if (!contents->is_tracked) return;
    if (offset % 8 + nbytes <= 8) {
        set_marks(contents, offset, (uint8_t)(((1 << nbytes) - 1) << offset % 8), true);
        return;
    }
    for (; offset % 8; offset++) mark_byte(contents, offset, true);
    for (; end % 8; end--) mark_byte(contents, end - 1, true);
    memset(contents->written + offset / 8, 0xFF, (end - offset) / 8);
}

/* For a copy of bytes. */
static inline void copy_marks(Contents* to, uint64_t target, const Contents* from, uint64_t source, uint64_t nbytes) {
    uint64_t whole = (target | source) % 8 ? 0 : nbytes / 8;
    memmove(to->written + target / 8, from->written + source / 8, whole);
    for (uint64_t at = 8 * whole; at < nbytes; at++) mark_byte(to, target + at, is_written(from, source + at));
}

#endif
