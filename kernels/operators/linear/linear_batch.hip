// Linear for a batch of tokens on any target, 16 at a time. A thread decodes one slot of each of
// ROW_TILES tiles in registers, and multiplies every weight by all 16 tokens, whose K-tile is in
// shared memory. The next run and the next K-tile are being fetched meanwhile.

#include "common/portable.h"
#include "formats/packed.h"
#include "operators/linear/epilogue.h"
#include "operators/linear/experts.h"
#include "operators/linear/split_k.h"

// A thread stages one column.
constexpr int THREADS = K_TILE;
constexpr int BLOCK_TOKENS = 16;
constexpr int WARP_ROWS = ROW_TILES * TILE_ROWS, BLOCK_ROWS = THREADS / WARP * WARP_ROWS;

// The padding keeps neighbouring columns, and the four quarters, in different banks.
struct StagedQuarter {
  Words<4> columns[QUARTER][BLOCK_TOKENS / 4 + 1], padding;
};

struct Fetched {
  Run runs[ROW_TILES];
  Scaling::Stored scales[ROW_TILES][RUN_SEGMENTS];
};

// Where 8 codes fill whole words, one stretch of code serves every 8 of a run, whose words move
// down in turn. Unrolled, the loop would be too long for the instruction cache.
constexpr int STRETCH = BITS % 4 == 0 ? 8 : RUN, STRETCH_WORDS = STRETCH * BITS / 32;

DEVICE void accumulate(Fetched fetched, const StagedQuarter& staged, int first_column,
                       float (&sums)[ROW_TILES][BLOCK_TOKENS]) {
  Affine affines[ROW_TILES][RUN_SEGMENTS];
  UNROLL for (int i = 0; i < ROW_TILES * RUN_SEGMENTS; ++i) {
    const int tile = i / RUN_SEGMENTS, segment = i % RUN_SEGMENTS;
    affines[tile][segment] = Scaling::decode(fetched.scales[tile][segment]);
  }
  NO_UNROLL for (int start = 0; start < RUN; start += STRETCH) {
    UNROLL for (int i = 0; i < STRETCH; ++i) {
      if (i % 4 == 0) stop_hoisting();
      float weights[ROW_TILES];
      UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
        const Affine early = affines[tile][0], late = affines[tile][RUN_SEGMENTS - 1];
        const bool is_late = start + i / 8 * 8 >= SEGMENT;
        const Affine affine = {is_late ? late.scale : early.scale,
                               is_late ? late.offset : early.offset};
        weights[tile] = affine(fetched.runs[tile].level(i));
      }
      UNROLL for (int first = 0; first < BLOCK_TOKENS; first += 4) {
        const Words<4> four = staged.columns[first_column + start + i][first / 4];
        UNROLL for (int j = 0; j < 4 * ROW_TILES; ++j) {
          float& sum = sums[j / 4][first + j % 4];
          sum = fmaf(weights[j / 4], float_of(four.at[j % 4]), sum);
        }
      }
    }
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      u32* words = fetched.runs[tile].words;
      UNROLL for (int i = STRETCH_WORDS; i < RUN_WORDS; ++i) words[i - STRETCH_WORDS] = words[i];
    }
  }
}

// Adds the sums of two lanes that are `lanes` apart, leaving each with one half of them.
template <int COUNT>
DEVICE void add_halves(const float* sums, int lanes, float (&half)[COUNT]) {
  const bool is_upper = threadIdx.x & lanes;
  UNROLL for (int i = 0; i < COUNT; ++i) {
    const float lower = sums[i], upper = sums[COUNT + i];
    half[i] = (is_upper ? upper : lower) + exchange_xor(is_upper ? lower : upper, lanes);
  }
}

KERNEL(THREADS, 2)
linear_batch(Packed matrix, View x, Epilogue finish, Experts experts, int tokens,
             int k_tiles_per_split) {
  __shared__ StagedQuarter staged[QUARTERS];
  __shared__ i64 token_starts[BLOCK_TOKENS];
  const BlockWork work = work_of_block(matrix, tokens, k_tiles_per_split, BLOCK_TOKENS, BLOCK_ROWS);
  // Neighbouring lanes take the same quarter, which halves the cost of reading its inputs.
  const int quarter = threadIdx.x % WARP / TILE_ROWS;
  const int row = work.first_row + threadIdx.x / WARP * WARP_ROWS + threadIdx.x % TILE_ROWS;
  Format::prepare();
  begin_kernel();
  if (BY_EXPERT) {
    const int expert = experts.block_experts[work.first_token / BLOCK_TOKENS];
    if (!experts.select(expert, matrix, finish.bias)) return;
  }
  if (threadIdx.x < BLOCK_TOKENS) {
    token_starts[threadIdx.x] =
        experts.input_row(work.first_token + threadIdx.x, tokens) * x.stride;
  }

  RowCursor rows[ROW_TILES];
  UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
    rows[tile] = matrix.cursor(row + tile * TILE_ROWS, quarter);
  }
  Fetched next;
  auto fetch_weights = [&](u32 index) {
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      next.runs[tile] = rows[tile].run(index, BEFORE_NEXT_WAIT);
      UNROLL for (int s = 0; s < RUN_SEGMENTS; ++s) {
        next.scales[tile][s] = rows[tile].stored_scales(first_column(index, quarter) + s * SEGMENT);
      }
    }
  };
  // A column outside is read from the edge, so that no branch parts the loads.
  Words<4> next_inputs[BLOCK_TOKENS / 4];
  auto fetch_inputs = [&](int k_tile) {
    const float* column = x.data + smaller<int>(k_tile * K_TILE + threadIdx.x, matrix.columns - 1);
    UNROLL for (int t = 0; t < BLOCK_TOKENS; ++t) {
      next_inputs[t / 4].at[t % 4] = bits_of(column[token_starts[t]]);
    }
  };
  fetch_weights(work.first_k_tile * RUNS_PER_K_TILE);
  __syncthreads();
  fetch_inputs(work.first_k_tile);

  float sums[ROW_TILES][BLOCK_TOKENS] = {};
  NO_UNROLL for (int k_tile = work.first_k_tile; k_tile < work.end_k_tile; ++k_tile) {
    const bool is_padding = k_tile * K_TILE + threadIdx.x >= matrix.columns;
    Words<4>* column = staged[threadIdx.x / QUARTER].columns[threadIdx.x % QUARTER];
    UNROLL for (int t = 0; t < BLOCK_TOKENS; ++t) {
      column[t / 4].at[t % 4] = is_padding ? 0 : next_inputs[t / 4].at[t % 4];
    }
    fetch_inputs(k_tile + 1);
    NO_UNROLL for (int run = 0; run < RUNS_PER_K_TILE; ++run) {
      const Fetched fetched = next;
      fetch_weights(
          smaller(k_tile * RUNS_PER_K_TILE + run + 1, work.end_k_tile * RUNS_PER_K_TILE - 1));
      // The barrier also keeps NVIDIA's compiler from putting off the loads.
      if (run == 0) __syncthreads();
      fix_order();
      accumulate(fetched, staged[quarter], run * RUN, sums);
      fix_order();
    }
    __syncthreads();
  }

  UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
    float half[BLOCK_TOKENS / 2], own[BLOCK_TOKENS / QUARTERS];
    add_halves(sums[tile], 2 * TILE_ROWS, half);
    add_halves(half, TILE_ROWS, own);
    auto place_of = [&](int i) -> Place {
      const int place = work.first_token + quarter * (BLOCK_TOKENS / QUARTERS) + i;
      return {experts.output_row(place), row + tile * TILE_ROWS};
    };
    const Place last = {experts.output_rows(tokens) - 1, matrix.rows - 1};
    finish.below(work.token_shift)(own, place_of, last);
  }
}
