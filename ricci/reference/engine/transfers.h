/* Asynchronous copies. Each is checked when it is issued, and lands only when a thread waits for it, so that a
 * missing wait gives a wrong answer here too. */
#ifndef RICCI_TRANSFERS_H
#define RICCI_TRANSFERS_H

#include "access.h"
#include "reduction.h"

typedef struct {
    uint8_t* to;
    const uint8_t* from; /* NULL to fill */
    size_t nbytes;
} Piece;

struct Transfer {
    Transfer* following;
    uint64_t group; /* the number of commits before it */
    uint8_t* barrier; /* the mbarrier that counts its bytes */
    uint64_t nbytes;
    const Block* source; /* if it reads shared memory for another block */
    Queue* then_arrive; /* copies to land first, after which this counts as one arrival */
    uint64_t issued_before;
    uint8_t values[16]; /* of a store from registers */
    Reduction reduction; /* with `bits` 0 for a plain copy */
    uint16_t fill;
    bool to_tf32;
    uintptr_t lowest, highest; /* bounds of what the pieces write */
    size_t count, capacity;
    Piece* pieces;
};

/* Appends an empty transfer to a queue; NULL, with the machine stopped, if there is no memory. */
Transfer* ricci_issue(Warp* warp, const Op* op, Queue* queue);
bool ricci_add_piece(Warp* warp, const Op* op, Transfer* transfer, uint8_t* to, const uint8_t* from, size_t nbytes);
/* Lands the transfer that `link` points to, and frees it. */
void ricci_land(Launch* launch, Queue* queue, Transfer** link);
void ricci_land_first(Launch* launch, Queue* queue, uint64_t count);

/* Whether a copy that has not landed will write this byte. */
bool ricci_will_write(const Queue* queue, const uint8_t* host);

/* Issues a transfer into `target`'s shared memory, which the mbarrier at a shared or generic address counts. */
Transfer* ricci_issue_counted(Warp* warp, const Op* op, uint32_t lane, uint64_t barrier, const Block* target);

/* Loops over the blocks that a multicast mask names, as `rank`. */
#define EACH_RANK(each, warp, multicasts, ranks) EACH(each, multicasts ? (uint16_t)(ranks) : 1u << (warp)->block->rank)

#endif
