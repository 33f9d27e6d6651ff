/* Asynchronous copies. Each is checked when it is issued, and lands only when a thread waits for it, so that a
 * missing wait gives a wrong answer here too. */
#ifndef RICCI_TRANSFERS_H
#define RICCI_TRANSFERS_H

#include "access.h"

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
    Queue* then_arrive; /* copies to land first, after which this counts as one arrival */
    uint64_t issued_before;
    uint16_t fill;
    bool to_tf32;
    size_t count, capacity;
    Piece* pieces;
};

/* Appends an empty transfer to a queue; NULL, with the machine stopped, if there is no memory. */
Transfer* ricci_issue(Warp* warp, const Op* op, Queue* queue);
bool ricci_add_piece(Warp* warp, const Op* op, Transfer* transfer, uint8_t* to, const uint8_t* from, size_t nbytes);
/* Lands the transfer that `link` points to, and frees it. */
void ricci_land(Launch* launch, Queue* queue, Transfer** link);
void ricci_land_first(Launch* launch, Queue* queue, uint64_t count);

/* Has `transfer` counted by the mbarrier at an address. It must be in that block's queue. */
bool ricci_count_on(Warp* warp, const Op* op, uint32_t lane, uint64_t address, Transfer* transfer);

#endif
