// Only reads memory, to show how fast that can be. A task is `vectors` of it.

#include "cpu/kernel.h"

// Several streams keep more loads in flight than one.
constexpr int STREAMS = 4, PREFETCHED_VECTORS = 32;

struct Stream {
  const Bits* memory;
  i64 vectors;

  DEVICE void run(i64 task, Floats* scratch) const {
    const i64 length = vectors / STREAMS;
    Bits seen = 0;
    for (i64 i = task * vectors; i < task * vectors + length; ++i) {
      UNROLL for (int stream = 0; stream < STREAMS; ++stream) {
        __builtin_prefetch(memory + i + stream * length + PREFETCHED_VECTORS);
        seen |= memory[i + stream * length];
      }
    }
    *(volatile Bits*)scratch = seen;
  }
};
KERNEL(stream, Stream)
