// Mamba's projection of δ and its scan, for one token of each sequence. The four threads of a
// channel hold its row of the matrix, a quarter each.

#include "common/portable.h"
#include "common/activations.h"
#include "common/reduce.h"
#include "formats/packed.h"
#include "operators/scan/operands.h"

constexpr int LANES = QUARTERS;
constexpr bool SHARED_DECAY = false;

#include "operators/scan/channel_step.h"

constexpr int MOST_K_TILES = 2;
constexpr int THREADS = MOST_K_TILES * K_TILE;
constexpr int CHANNELS = THREADS / LANES;

// Narrow codes leave registers for the next kernel to start in.
KERNEL(THREADS, BITS <= 4 ? 4 : 1)
linear_and_scan(Packed matrix, View x, View bias, Operands operands) {
  // The padding keeps the quarters in different banks.
  alignas(16) __shared__ float inputs[MOST_K_TILES][QUARTERS][QUARTER + 4];
  admit_next_kernel();
  Format::prepare();
  const u32 blocks = ceil_div(matrix.rows, CHANNELS), sequence = blockIdx.x / blocks;
  const u32 wanted = blockIdx.x % blocks * CHANNELS + threadIdx.x / LANES;
  const u32 channel = smaller<u32>(wanted, matrix.rows - 1), quarter = threadIdx.x % LANES;
  const RowCursor row = matrix.cursor(channel, quarter);
  // A single K-tile is taken twice, the second time with inputs of zero.
  Run runs[MOST_K_TILES][RUNS_PER_K_TILE];
  Affine affines[MOST_K_TILES][SEGMENTS];
  UNROLL for (int i = 0; i < MOST_K_TILES; ++i) {
    const u32 first = smaller(i, matrix.k_tiles - 1) * RUNS_PER_K_TILE;
    UNROLL for (int r = 0; r < RUNS_PER_K_TILE; ++r) {
      runs[i][r] = row.run(first + r, BEFORE_NEXT_WAIT);
    }
    UNROLL for (int s = 0; s < SEGMENTS; ++s) {
      affines[i][s] = row.affine(first_column(first, quarter) + s * SEGMENT);
    }
  }
  const float start = bias ? bias(0, channel) : 0.0f;
  ChannelStep step(operands, sequence, channel, wanted == channel);
  await_previous_kernel();

  step.read_activations();
  const int column = threadIdx.x;
  inputs[column / K_TILE][column / QUARTER % QUARTERS][column % QUARTER] =
      column < matrix.columns ? *x.address(sequence, column) : 0.0f;
  __syncthreads();
  float sums[4] = {};
  UNROLL for (int i = 0; i < MOST_K_TILES * QUARTER; ++i) {
    const int k_tile = i / QUARTER, at = i % QUARTER;
    const float weight = affines[k_tile][at / SEGMENT](runs[k_tile][at / RUN].level(at % RUN));
    sums[i % 4] = fmaf(weight, inputs[k_tile][quarter][at], sums[i % 4]);
  }
  const float delta = reduce_lanes<LANES>(sums[0] + sums[1] + (sums[2] + sums[3]), Sum()) + start;
  if (wanted == channel && quarter == 0) step.raw_delta() = delta;
  step.finish(delta);
}
