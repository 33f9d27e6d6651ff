/* How an atomic, or a copy that reduces, combines a value with what is in memory. */
#ifndef RICCI_REDUCTION_H
#define RICCI_REDUCTION_H

#include "machine.h"

/* Laid over an operation's immediates. */
typedef struct {
    int64_t operation, bits, is_signed, format, flags;
} Reduction;

uint64_t ricci_reduced(uint64_t old, uint64_t value, const Reduction* how, Space space);

#endif
