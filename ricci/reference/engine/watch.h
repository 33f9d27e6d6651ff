/* What the engine tells the checker. Call these only if the worker has one; `WATCH` tests that. */
#ifndef RICCI_WATCH_H
#define RICCI_WATCH_H

#include "machine.h"

#define WATCH(worker, call) ((worker)->checker ? (void)(call) : (void)0)

/* False if there is no memory. */
bool ricci_watch_start(Worker* worker, Cluster* cluster);
void ricci_watch_end(Worker* worker, Cluster* cluster);
void ricci_watch_free(Worker* worker, Cluster* cluster);

/* These run the operation too. Like a handler, they return false to stop the worker. */
bool ricci_run_watched(Warp* warp, const Op* op, uint32_t mask);
bool ricci_complete_watched(Warp* warp, const Op* op, uint32_t members);
/* For the lanes that are about to test an operation's guard. */
void ricci_check_guard(Warp* warp, const Op* op, uint32_t lanes);
/* Returns false if the access must not be made. */
bool ricci_watch_access(Checker* checker, const AccessEvent* event);

/* After a copy has got its segments, and before it moves them. */
void ricci_watch_issue(Warp* warp, const Op* op, uint32_t lane, AsyncCopy* copy);
void ricci_watch_completion(AsyncCopy* copy, bool takes_effect);
/* `kind` is an `AsyncGroup`. */
void ricci_watch_commit(Warp* warp, uint32_t lanes, int64_t kind);
void ricci_watch_wait(Warp* warp, uint32_t lanes, int64_t kind, uint64_t pending, bool reads_only);
void ricci_watch_wgmma_commit(Warp* warp);
void ricci_watch_wgmma_wait(Warp* warp, uint64_t pending);

void ricci_watch_fence(Warp* warp, const Op* op, uint32_t lanes);
void ricci_watch_warp_sync(Warp* warp, uint32_t members);
void ricci_watch_barrier_arrival(Warp* warp, uint32_t id);
void ricci_watch_barrier_release(Block* block, uint32_t id);
void ricci_watch_cluster_arrival(Warp* warp, const Op* op, uint32_t lanes);
void ricci_watch_cluster_release(Cluster* cluster);
void ricci_watch_cluster_wait(Warp* warp, uint32_t lanes);
void ricci_watch_exit(Warp* warp, const Op* op, uint32_t lanes);
void ricci_watch_grid_wait(Warp* warp, uint32_t lanes);

/* An mbarrier is known by its block and its host address. */
void ricci_watch_mbarrier_init(Block* owner, const uint8_t* host);
void ricci_watch_mbarrier_arrival(Warp* warp, const Op* op, uint32_t lane, Block* owner, const uint8_t* host);
void ricci_watch_mbarrier_signal(Block* owner, const AsyncCopy* copy);
void ricci_watch_mbarrier_phase(Block* owner, const uint8_t* host);
void ricci_watch_mbarrier_wait(Warp* warp, const Op* op, uint32_t lane, const uint8_t* host);

#endif
