// Linear for a few tokens, bound by reading the weights. A block takes one token and ROW_TILES
// tiles. Its warps take the K-tiles in turn, a thread to a slot, and fetch ahead.

#include "common/portable.h"
#include "common/activations.h"
#include "formats/packed.h"
#include "operators/linear/epilogue.h"
#include "operators/linear/experts.h"
#include "operators/linear/row_finish.h"

constexpr int BLOCK_ROWS = ROW_TILES * TILE_ROWS;
// Keeps the four quarters in different banks.
constexpr int QUARTER_STRIDE = QUARTER + 4;
// Scaling a sum is cheaper than scaling each weight, but a wide level times an input can overflow.
constexpr bool SCALE_SUMS = Format::SCALED && BITS <= NARROW_BITS;

// AMD's compiler keeps the loads ahead only if there is one group of them in the loop.
constexpr int RUNS_AHEAD = SKIPS_LOADS ? 1 : RUNS_PER_K_TILE;

struct alignas(16) Four {
  float at[4];
};

// Scales are decoded when they are used, so that nothing waits for their loads.
struct Fetched {
  Run runs[ROW_TILES][RUNS_AHEAD];
  Scaling::Stored scales[ROW_TILES][SEGMENTS];
};

DEVICE void accumulate(const Fetched& weights, int run, const float* inputs, float* sums) {
  constexpr int SPAN = RUN < SEGMENT ? RUN : SEGMENT;
  UNROLL for (int first = 0; first < RUN; first += SPAN) {
    const int segment = (run * RUN + first) / SEGMENT;
    Affine affines[ROW_TILES];
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      affines[tile] = Scaling::decode(weights.scales[tile][segment]);
    }
    float partial[ROW_TILES] = {}, input_sum = 0.0f;
    UNROLL for (int i = first; i < first + SPAN; i += 4) {
      if (i % 8 == 0) stop_hoisting();
      const Four four = *(const Four*)(inputs + run * RUN + i);
      UNROLL for (int j = 0; j < 4; ++j) {
        input_sum += four.at[j];
        UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
          const Run& codes = weights.runs[tile][run % RUNS_AHEAD];
          const Affine affine = affines[tile];
          const float weight =
              SCALE_SUMS ? codes.centred(i + j, affine.zero()) : affine(codes.level(i + j));
          partial[tile] = fmaf(weight, four.at[j], partial[tile]);
        }
      }
    }
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      sums[tile] = SCALE_SUMS ? affines[tile].add_scaled(sums[tile], partial[tile], input_sum)
                              : sums[tile] + partial[tile];
    }
  }
}

KERNEL(MOST_WARPS* WARP, 1)
linear_vector(Packed matrix, View x, Epilogue epilogue, ConvOperands conv, Experts experts,
              int tokens, int fits_cache) {
  alignas(16) __shared__ float staged[MOST_WARPS][QUARTERS * QUARTER_STRIDE];
  __shared__ float warp_sums[MOST_WARPS][BLOCK_ROWS];
  __shared__ RowOperands row_operands[BLOCK_ROWS];
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, quarter = lane % QUARTERS;
  const int warps = blockDim.x / WARP;
  const int token = blockIdx.x % tokens, first_row = blockIdx.x / tokens * BLOCK_ROWS;

  admit_next_kernel();
  if (BY_EXPERT) {
    await_previous_kernel();
    if (!experts.select(experts.of_pair(token), matrix, epilogue.bias)) return;
  }
  RowCursor rows[ROW_TILES];
  UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
    rows[tile] = matrix.cursor(first_row + tile * TILE_ROWS + lane / QUARTERS, quarter);
  }
  Fetched next;
  auto fetch_weights = [&](int k_tile, int run) {
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      UNROLL for (int i = 0; i < RUNS_AHEAD; ++i) {
        next.runs[tile][i] = rows[tile].run(k_tile * RUNS_PER_K_TILE + run + i);
      }
      UNROLL for (int s = 0; s < SEGMENTS && run == 0; ++s) {
        const int column = k_tile * K_TILE + quarter * QUARTER + s * SEGMENT;
        next.scales[tile][s] = rows[tile].stored_scales(column);
      }
    }
  };
  float next_inputs[QUARTERS];
  const float* inputs = opaque(x.address(BY_EXPERT ? token / experts.input_pairs : token, lane));
  auto fetch_inputs = [&](u32 k_tile) {
    const float* start = inputs + k_tile * K_TILE;
    const int left = matrix.columns - k_tile * K_TILE - lane;
    UNROLL for (int q = 0; q < QUARTERS; ++q) {
      const int offset = index_to_fetch(q * QUARTER, left);
      next_inputs[q] = !SKIPS_LOADS || offset < left ? start[offset] : 0.0f;
    }
  };

  if (warp < matrix.k_tiles) fetch_weights(warp, 0);
  if (fits_cache && threadIdx.x < ROW_TILES && first_row + threadIdx.x * TILE_ROWS < matrix.rows) {
    prefetch(matrix.tile(first_row / TILE_ROWS + threadIdx.x), matrix.k_tiles * BITS * WARP * 4);
  }
  const RowFinish finish = {epilogue, conv, token, first_row + (int)threadIdx.x};
  const bool has_row = threadIdx.x < BLOCK_ROWS && finish.row < matrix.rows;
  if (has_row) finish.prefetch_operands();
  Format::prepare();
  await_previous_kernel();
  fetch_inputs(warp);
  if (CONV_TAPS && has_row) row_operands[threadIdx.x] = finish.load_operands();

  float sums[ROW_TILES] = {};
  for (int k_tile = warp; k_tile < matrix.k_tiles; k_tile += warps) {
    sync_warp();
    UNROLL for (int q = 0; q < QUARTERS; ++q) {
      const bool was_edge = !SKIPS_LOADS && k_tile * K_TILE + q * QUARTER + lane >= matrix.columns;
      staged[warp][q * QUARTER_STRIDE + lane] = was_edge ? 0.0f : next_inputs[q];
    }
    sync_warp();
    const int following = index_to_fetch(k_tile + warps, matrix.k_tiles);
    UNROLL for (int run = 0; run < RUNS_PER_K_TILE; run += RUNS_AHEAD) {
      const Fetched weights = next;
      if (run + RUNS_AHEAD < RUNS_PER_K_TILE) {
        fetch_weights(k_tile, run + RUNS_AHEAD);
      } else if (!SKIPS_LOADS || following < matrix.k_tiles) {
        fetch_weights(following, 0);
        fetch_inputs(following);
      }
      fix_order();
      UNROLL for (int i = run; i < run + RUNS_AHEAD; ++i) {
        accumulate(weights, i, &staged[warp][quarter * QUARTER_STRIDE], sums);
      }
      fix_order();
    }
  }

  UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
    sums[tile] += exchange_xor(sums[tile], 1);
    sums[tile] += exchange_xor(sums[tile], 2);
    if (quarter == 0) warp_sums[warp][tile * TILE_ROWS + lane / QUARTERS] = sums[tile];
  }
  __syncthreads();
  if (!has_row) return;
  float sum = 0.0f;
  for (int t = 0; t < warps; ++t) sum += warp_sums[t][threadIdx.x];
  finish.store(sum, CONV_TAPS ? row_operands[threadIdx.x] : finish.load_operands());
}
