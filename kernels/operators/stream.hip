// Reads a buffer and does nothing else: the measure of bandwidth, and the way to empty the cache.

#include "common/portable.h"

constexpr int THREADS = 256;
constexpr int LOADS = 4;

// A store that depends on every word keeps the compiler from dropping the loads.
KERNEL(THREADS, 1) stream(const Words<4>* buffer, u32 unlikely, u32* sink) {
  begin_kernel();
  buffer += (i64)blockIdx.x * THREADS * LOADS + threadIdx.x;
  u32 folded = 0;
  UNROLL for (int i = 0; i < LOADS; ++i) {
    const Words<4> loaded = load_once(buffer + i * THREADS, ANY_TIME);
    folded ^= loaded.at[0] ^ loaded.at[1] ^ loaded.at[2] ^ loaded.at[3];
  }
  if (folded == unlikely) *sink = folded;
}
