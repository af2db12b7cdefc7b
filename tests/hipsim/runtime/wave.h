// Operations in which the lanes of one wave take part together.
#pragma once

#include "../device/thread.h"
#include "hip.h"

enum { MAX_WAVE_SIZE = 64 };
typedef uint64_t LaneMask;

static inline LaneMask first_lanes(uint32_t count) { return ~0ull >> (MAX_WAVE_SIZE - count); }

// The lanes at the earliest operation that any lane waits for; see retarget/convergence.py.
LaneMask next_lanes_to_release(Thread* lanes, uint32_t count);

// These return NULL, or what the kernel did wrong. The second is in matrix.c.
const char* perform_wave_operation(Thread* lanes, LaneMask active);
const char* multiply_accumulate(Thread* lanes, Wait instruction);
