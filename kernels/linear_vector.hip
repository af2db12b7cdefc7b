// Linear for a few tokens, bound by reading the weights. A block takes one token and ROW_TILES
// tiles. Its teams take the steps in turn, a thread to a slot, and fetch one run ahead.

// clang-format off
#include "portable.h"
#include "packed.h"
#include "epilogue.h"
// clang-format on

constexpr int BLOCK_ROWS = ROW_TILES * TILE_ROWS;
// Keeps the four quarters in different banks.
constexpr int QUARTER_STRIDE = QUARTER + 4;
// Scaling a sum is cheaper than scaling each weight, but a wide level times an input can overflow.
constexpr bool SCALE_SUMS = Format::SCALED && BITS <= NARROW_BITS;

struct alignas(16) Four {
  float at[4];
};

struct Fetched {
  Run runs[ROW_TILES];
  Affine affines[ROW_TILES][SEGMENTS];
};

DEVICE void accumulate(const Fetched& weights, int run, const float* inputs, float* sums) {
  constexpr int SPAN = RUN < SEGMENT ? RUN : SEGMENT;
  UNROLL for (int first = 0; first < RUN; first += SPAN) {
    const int segment = (run * RUN + first) / SEGMENT;
    float partial[ROW_TILES] = {}, input_sum = 0.0f;
    UNROLL for (int i = first; i < first + SPAN; i += 4) {
      const Four four = *(const Four*)(inputs + run * RUN + i);
      UNROLL for (int j = 0; j < 4; ++j) {
        input_sum += four.at[j];
        UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
          const Run& codes = weights.runs[tile];
          const Affine affine = weights.affines[tile][segment];
          const float weight =
              SCALE_SUMS ? codes.centred(i + j, affine.zero()) : affine(codes.level(i + j));
          partial[tile] = fmaf(weight, four.at[j], partial[tile]);
        }
      }
    }
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      const Affine affine = weights.affines[tile][segment];
      sums[tile] = SCALE_SUMS ? affine.add_scaled(sums[tile], partial[tile], input_sum)
                              : sums[tile] + partial[tile];
    }
  }
}

KERNEL(MOST_TEAMS* TEAM, 1)
linear_vector(Packed matrix, View x, Epilogue finish, int tokens, int fits_cache) {
  alignas(16) __shared__ float staged[MOST_TEAMS][QUARTERS * QUARTER_STRIDE];
  __shared__ float team_sums[MOST_TEAMS][BLOCK_ROWS];
  const int team = threadIdx.x / TEAM, lane = threadIdx.x % TEAM, quarter = lane % QUARTERS;
  const int teams = blockDim.x / TEAM;
  const int token = blockIdx.x % tokens, first_row = blockIdx.x / tokens * BLOCK_ROWS;

  Cursor rows[ROW_TILES];
  UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
    rows[tile] = matrix.cursor(first_row + tile * TILE_ROWS + lane / QUARTERS, quarter);
  }
  Fetched next;
  auto fetch_weights = [&](int step, int run) {
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      next.runs[tile] = rows[tile].run(step * RUNS_A_STEP + run);
      UNROLL for (int s = 0; s < SEGMENTS && run == 0; ++s) {
        const int column = step * STEP + quarter * QUARTER + s * SEGMENT;
        next.affines[tile][s] = rows[tile].affine(column);
      }
    }
  };
  float next_inputs[QUARTERS];
  const float* inputs = opaque(x.address(token, lane));
  auto fetch_inputs = [&](u32 step) {
    const float* start = inputs + step * STEP;
    const int left = matrix.columns - step * STEP - lane;
    UNROLL for (int q = 0; q < QUARTERS; ++q) {
      next_inputs[q] = q * QUARTER < left ? start[q * QUARTER] : 0.0f;
    }
  };

  admit_next_kernel();
  if (team < matrix.steps) fetch_weights(team, 0);
  if (fits_cache && threadIdx.x < ROW_TILES && first_row + threadIdx.x * TILE_ROWS < matrix.rows) {
    prefetch(matrix.tile(first_row / TILE_ROWS + threadIdx.x), matrix.steps * BITS * TEAM * 4);
  }
  if (finish.bias && threadIdx.x == 0) prefetch_word(&finish.bias(0, first_row));
  Format::prepare();
  await_previous_kernel();
  fetch_inputs(team);

  float sums[ROW_TILES] = {};
  for (int step = team; step < matrix.steps; step += teams) {
    sync_team();
    UNROLL for (int q = 0; q < QUARTERS; ++q) {
      staged[team][q * QUARTER_STRIDE + lane] = next_inputs[q];
    }
    sync_team();
    UNROLL for (int run = 0; run < RUNS_A_STEP; ++run) {
      const Fetched weights = next;
      if (run + 1 < RUNS_A_STEP) {
        fetch_weights(step, run + 1);
      } else if (step + teams < matrix.steps) {
        fetch_weights(step + teams, 0);
        fetch_inputs(step + teams);
      }
      accumulate(weights, run, &staged[team][quarter * QUARTER_STRIDE], sums);
    }
  }

  UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
    sums[tile] += exchange_xor(sums[tile], 1);
    sums[tile] += exchange_xor(sums[tile], 2);
    if (quarter == 0) team_sums[team][tile * TILE_ROWS + lane / QUARTERS] = sums[tile];
  }
  __syncthreads();
  if (threadIdx.x >= BLOCK_ROWS || first_row + threadIdx.x >= matrix.rows) return;
  float sum = 0.0f;
  for (int t = 0; t < teams; ++t) sum += team_sums[t][threadIdx.x];
  finish(token, first_row + threadIdx.x, sum);
}
