/* Asynchronous copies. Each is checked when it is issued, and completes only when a thread waits for it, so that a
 * missing wait gives a wrong answer here too. */
#ifndef RICCI_ASYNC_COPY_H
#define RICCI_ASYNC_COPY_H

#include "access.h"
#include "reduction.h"

typedef struct {
    uint8_t* to;
    const uint8_t* from; /* NULL to write the copy's `fill` */
    size_t nbytes;
} Segment;

struct AsyncCopy {
    AsyncCopy* next;
    uint64_t group; /* the number of commits before it */
    uint8_t* barrier; /* the mbarrier that counts its bytes */
    uint64_t nbytes;
    const Block* source; /* the block whose shared memory it reads, if it writes to another block */
    CopyQueue* then_arrive; /* for cp.async.mbarrier.arrive: the thread's queue, which this arrival waits for */
    uint64_t issued_before; /* how many copies of that queue it waits for */
    uint8_t values[16]; /* the source of st.async and red.async */
    Reduction reduction; /* with `bits` 0 for a plain copy */
    uint16_t fill;
    bool to_tf32;
    uintptr_t lowest, highest; /* bounds of what the segments write */
    size_t count;
    /* Set only in a checked launch: who issued it, and what its mbarrier learns when it completes. */
    Warp* warp;
    const Op* op;
    uint32_t lane;
    const Tree* allocation; /* of its end in global memory */
    struct Clock* clock;
    /* Kept when the copy is reused. */
    size_t capacity;
    Segment* segments;
};

/* Appends an empty copy to a queue; NULL, with the worker stopped, if there is no memory. */
AsyncCopy* ricci_issue(Warp* warp, const Op* op, CopyQueue* queue);
bool ricci_add_segment(Warp* warp, const Op* op, AsyncCopy* copy, uint8_t* to, const uint8_t* from, size_t nbytes);
/* Completes the copy that `link` points to, and frees it. With a NULL `worker`, it is dropped instead. */
void ricci_complete(Worker* worker, CopyQueue* queue, AsyncCopy** link);
void ricci_complete_first(Worker* worker, CopyQueue* queue, uint64_t count);

/* Whether a copy that has not completed will write this byte. */
bool ricci_will_write(const CopyQueue* queue, const uint8_t* host);

/* Issues a copy into `target`'s shared memory, which the mbarrier at a shared or generic address counts. */
AsyncCopy* ricci_issue_with_mbarrier(Warp* warp, const Op* op, uint32_t lane, uint64_t barrier, const Block* target);

static inline AccessKind destination_kind(bool reduces) {
    return reduces ? ACCESS_KIND_COPY_REDUCE : ACCESS_KIND_COPY_WRITE;
}

/* Loops over the blocks that a multicast mask names, or over the warp's own block. */
#define EACH_RANK(each, warp, multicasts, ranks) EACH(each, multicasts ? (uint16_t)(ranks) : 1u << (warp)->block->rank)

#endif
