// Linear for many tokens on any target. A block takes 128 rows and 128 tokens, a quarter of a
// K-tile at a time: half its threads decode a row each, half fetch inputs, and then each sums 8 x 8
// outputs.

#include "common/portable.h"
#include "formats/packed.h"
#include "operators/linear/epilogue.h"
#include "operators/linear/split_k.h"

constexpr int THREADS = 256;
constexpr int SIDE = 128;
// A thread's 8 rows or tokens are two fours, half a side apart, so that reads do not conflict.
constexpr int HALF = SIDE / 2;
constexpr int THREADS_PER_SIDE = HALF / 4;

struct alignas(16) Slab {
  float at[QUARTER][SIDE + 4];

  DEVICE void read(int k, int position, float* eight) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const Words<4> four = *(const Words<4>*)&at[k][half * HALF + position * 4];
      UNROLL for (int i = 0; i < 4; ++i) eight[half * 4 + i] = float_of(four.at[i]);
    }
  }
};

DEVICE int spread(int position, int i) { return i / 4 * HALF + position * 4 + i % 4; }

DEVICE void decode_row(RowCursor row, int k_tile, int quarter, Slab& slab) {
  UNROLL for (int r = 0; r < RUNS_PER_K_TILE; ++r) {
    const int index = k_tile * RUNS_PER_K_TILE + r;
    const Run run = row.run(index);
    Affine affines[SEGMENTS];
    UNROLL for (int s = 0; s * SEGMENT < RUN; ++s) {
      affines[s] = row.affine(first_column(index, quarter) + s * SEGMENT);
    }
    UNROLL for (int i = 0; i < RUN; ++i) {
      slab.at[r * RUN + i][threadIdx.x] = affines[i / SEGMENT](run.level(i));
    }
  }
}

// A warp reads 8 inputs of each of 4 tokens at once, which meets every bank once.
DEVICE void fetch_inputs(View x, int first_token, int tokens, int first, int columns, Slab& slab) {
  const int thread = threadIdx.x - SIDE;
  UNROLL for (int token = thread / 8; token < SIDE; token += SIDE / 8) {
    const float* row = &x(smaller(first_token + token, tokens - 1), first);
    UNROLL for (int eighth = 0; eighth < QUARTER; eighth += 8) {
      const int k = eighth + thread % 8;
      slab.at[k][token] = first + k < columns ? row[k] : 0.0f;
    }
  }
}

KERNEL(THREADS, 2)
linear_tiled(Packed matrix, View x, Epilogue finish, int tokens, int k_tiles_per_split) {
  __shared__ Slab weights, inputs;
  Format::prepare();
  begin_kernel();
  const BlockWork work = work_of_block(matrix, tokens, k_tiles_per_split, SIDE, SIDE);
  const int row_position = threadIdx.x % THREADS_PER_SIDE;
  const int token_position = threadIdx.x / THREADS_PER_SIDE;
  const bool has_tokens = work.first_token + spread(token_position, 0) < tokens;
  const int end = smaller(work.end_k_tile * K_TILE, matrix.columns);

  float sums[8][8] = {};
  for (int first = work.first_k_tile * K_TILE; first < end; first += QUARTER) {
    if (threadIdx.x < SIDE) {
      const int quarter = first % K_TILE / QUARTER;
      decode_row(matrix.cursor(work.first_row + threadIdx.x, quarter), first / K_TILE, quarter,
                 weights);
    } else {
      fetch_inputs(x, work.first_token, tokens, first, matrix.columns, inputs);
    }
    __syncthreads();
    if (has_tokens) {
      _Pragma("unroll 8") for (int k = 0; k < QUARTER; ++k) {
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
    UNROLL for (int r = 0; r < 8; ++r) {
      const int token = work.first_token + spread(token_position, t);
      const int row = work.first_row + spread(row_position, r);
      if (token < tokens && row < matrix.rows) finish(token + work.token_shift, row, sums[t][r]);
    }
  }
}
