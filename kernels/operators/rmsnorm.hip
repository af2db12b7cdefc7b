// RMS norm, one block for each group of each row. The output may be the input.

#include "common/portable.h"
#include "common/reduce.h"

constexpr int THREADS = 512;
// Loads are issued in batches of this many, since one-token steps wait on their latency.
constexpr int BATCH = 10;

KERNEL(THREADS, 1) rmsnorm(View x, View weight, View out, int groups, int width, float epsilon) {
  admit_next_kernel();
  const int row = blockIdx.x / groups, start = blockIdx.x % groups * width;
  // A thread for each 32-byte sector.
  for (int column = threadIdx.x * 8; weight && column < width; column += THREADS * 8) {
    prefetch_word(&weight(0, start + column));
  }
  await_previous_kernel();

  float values[BATCH], weights[BATCH];
  auto fetch = [&](int first) {
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const int column = first + i * THREADS;
      values[i] = column < width ? x(row, start + column) : 0.0f;
      weights[i] = weight && column < width ? weight(0, start + column) : 1.0f;
    }
  };

  float squares = 0.0f;
  for (int first = threadIdx.x; first < width; first += BATCH * THREADS) {
    fetch(first);
    UNROLL for (int i = 0; i < BATCH; ++i) squares = fmaf(values[i], values[i], squares);
  }
  const float factor = 1.0f / sqrtf(reduce_block<THREADS>(squares, Sum()) / width + epsilon);
  for (int first = threadIdx.x; first < width; first += BATCH * THREADS) {
    if (width > BATCH * THREADS) fetch(first);
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const int column = first + i * THREADS;
      if (column < width) out(row, start + column) = values[i] * factor * weights[i];
    }
  }
}
