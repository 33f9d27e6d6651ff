/* Shares a launch among several threads, with the outcome that it has on one.
 *
 * The launch's own worker, the leader, runs the clusters in order from the first, just as it would alone. Helpers run
 * batches of them ahead of time, from the last, and their writes can be undone. If a batch touches what another writes,
 * if blocks seem to wait for each other, or if any worker stops, the team disbands: the helpers' work is undone, and
 * the leader goes on alone. So every fault, printf and hazard comes from the leader. */
#ifndef RICCI_TEAM_H
#define RICCI_TEAM_H

#include "access.h"

/* Gives a paused worker up to `count` helpers in all, or as many as can be had. No write to global memory should be
 * narrower than a granule. */
void ricci_recruit(Worker* leader, uint32_t count, uint32_t granule_bits);
/* Its threads end before it returns, so there are none to lose in a fork. */
Reason ricci_run_team(Worker* leader);
/* Ends the worker's team, and undoes the helpers' work. Returns whether this worker goes on: only the leader does. */
bool ricci_disband(Worker* worker);
/* Claims some global memory for an access. Like a handler, it returns false to stop the worker. */
bool ricci_claim_access(const Access* access, uint64_t address, uint8_t* host, uint64_t nbytes);

#endif
