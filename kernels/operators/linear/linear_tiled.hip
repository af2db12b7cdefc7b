// Linear for many tokens on any target. A block takes 128 rows and 128 tokens, and each thread
// sums 8 x 8 of their outputs. The order of a dot product is free, so a step takes a strip of 8
// columns from each of two neighbouring quarters, which gives every thread one row's strip to
// decode:
//
//     |<-------- quarter 0 -------->|<-------- quarter 1 -------->|<-------- quarter 2 ...
//     | step 0 |   1  |   2  |   3  | step 0 |   1  |   2  |   3  | step 4 |   5  ...
//
// The next step's loads are in flight while a step is summed.

#define BY_EXPERT 0

#include "common/portable.h"
#include "formats/packed.h"
#include "operators/linear/epilogue.h"
#include "operators/linear/experts.h"
#include "operators/linear/split_k.h"

constexpr int THREADS = 256;
constexpr int SIDE = 128;
constexpr int STRIP = 8, STRIPS = THREADS / SIDE;
constexpr int STEPS_PER_QUARTER = QUARTER / STRIP, STEPS_PER_RUN = RUN / STRIP;
constexpr int STEPS_PER_K_TILE = K_TILE / STRIPS / STRIP;
// A thread's 8 rows or tokens are two fours, half a side apart, so that reads do not conflict.
constexpr int HALF = SIDE / 2;
constexpr int THREADS_PER_SIDE = HALF / 4;

struct alignas(16) Slab {
  float at[STRIPS * STRIP][SIDE + 4];

  DEVICE void read(int k, int position, float* eight) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const Words<4> four = *(const Words<4>*)&at[k][half * HALF + position * 4];
      UNROLL for (int i = 0; i < 4; ++i) eight[half * 4 + i] = float_of(four.at[i]);
    }
  }
};

DEVICE int spread(int position, int i) { return i / 4 * HALF + position * 4 + i % 4; }

DEVICE u32 strip_column(u32 step, u32 strip) {
  return (step / STEPS_PER_QUARTER * STRIPS + strip) * QUARTER + step % STEPS_PER_QUARTER * STRIP;
}

// A warp takes a strip of each of 4 tokens at once, which meets every bank once.
DEVICE int input_token(int i) { return i * (SIDE / STRIP) + threadIdx.x % SIDE / STRIP; }

// One thread's share of a step, on its way from memory to the slabs.
struct Fetched {
  Run run;
  Scaling::Stored scales;
  float inputs[STRIP];
  bool is_padding;

  DEVICE void fetch_weights(const Packed& matrix, int row, u32 step) {
    const u32 column = strip_column(step, threadIdx.x / SIDE);
    const RowCursor cursor = matrix.cursor(row, column % K_TILE / QUARTER);
    if (step % STEPS_PER_RUN == 0) {
      run = cursor.run(column / K_TILE * RUNS_PER_K_TILE + column % QUARTER / RUN);
    }
    if (step % (SEGMENT / STRIP) == 0) scales = cursor.stored_scales(column);
  }

  // A place outside is read from the edge, so that no branch parts the loads.
  DEVICE void fetch_inputs(View x, int first_token, int tokens, int columns, u32 step) {
    const int column = strip_column(step, threadIdx.x / SIDE) + threadIdx.x % STRIP;
    is_padding = column >= columns;
    UNROLL for (int i = 0; i < STRIP; ++i) {
      inputs[i] =
          x(smaller(first_token + input_token(i), tokens - 1), smaller(column, columns - 1));
    }
  }

  DEVICE void store(u32 step, Slab& weight_slab, Slab& input_slab) const {
    const int first = threadIdx.x / SIDE * STRIP;
    const Affine affine = Scaling::decode(scales);
    // A copy for each part of the run, because a decoder needs a constant place.
    UNROLL for (int part = 0; part < STEPS_PER_RUN; ++part) {
      if (part != step % STEPS_PER_RUN) continue;
      UNROLL for (int i = 0; i < STRIP; ++i) {
        weight_slab.at[first + i][threadIdx.x % SIDE] = affine(run.level(part * STRIP + i));
      }
    }
    UNROLL for (int i = 0; i < STRIP; ++i) {
      input_slab.at[first + threadIdx.x % STRIP][input_token(i)] = is_padding ? 0.0f : inputs[i];
    }
  }
};

KERNEL(THREADS, 2)
linear_tiled(Packed matrix, View x, Epilogue finish, Experts, int tokens, int k_tiles_per_split) {
  __shared__ Slab weights, inputs;
  Format::prepare();
  begin_kernel();
  const BlockWork work = work_of_block(matrix, tokens, k_tiles_per_split, SIDE, SIDE);
  const int row_position = threadIdx.x % THREADS_PER_SIDE;
  const int token_position = threadIdx.x / THREADS_PER_SIDE;
  const bool has_tokens = work.first_token + spread(token_position, 0) < tokens;
  const u32 end = smaller(work.end_k_tile * K_TILE, matrix.columns);

  Fetched next;
  auto fetch = [&](u32 step) {
    next.fetch_weights(matrix, work.first_row + threadIdx.x % SIDE, step);
    next.fetch_inputs(x, work.first_token, tokens, matrix.columns, step);
  };
  fetch(work.first_k_tile * STEPS_PER_K_TILE);

  float sums[8][8] = {};
  for (u32 step = work.first_k_tile * STEPS_PER_K_TILE; strip_column(step, 0) < end; ++step) {
    next.store(step, weights, inputs);
    __syncthreads();
    if (strip_column(step + 1, 0) < end) fetch(step + 1);
    if (has_tokens) {
      _Pragma("unroll 2") for (int k = 0; k < STRIPS * STRIP; ++k) {
        float weight[8], input[8];
        weights.read(k, row_position, weight);
        inputs.read(k, token_position, input);
        UNROLL for (int t = 0; t < 8; ++t) {
          UNROLL for (int r = 0; r < 8; ++r) sums[t][r] = fmaf(weight[r], input[t], sums[t][r]);
        }
      }
    }
    __syncthreads();
  }

  UNROLL for (int t = 0; t < 8; ++t) {
    const int token = work.first_token + spread(token_position, t);
    auto place_of = [&](int r) -> Place {
      return {token, work.first_row + spread(row_position, r)};
    };
    if (token < tokens) finish.below(work.token_shift)(sums[t], place_of, {token, matrix.rows - 1});
  }
}
