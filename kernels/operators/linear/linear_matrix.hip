// Linear on matrix cores. A wave takes ROW_TILES x 16 rows and the block's BLOCK_TOKENS tokens.
// Weights go from memory to registers and are decoded there; inputs stream through shared memory.
// A K-tile's sums leave the cores for float32 adders, since the cores truncate as they accumulate.

#include "common/portable.h"
#include "common/terms.h"
#include "formats/packed.h"
#include "operators/linear/epilogue.h"
#include "operators/linear/experts.h"
#include "operators/linear/split_k.h"
#include "operators/linear/split_layout.h"
#include "operators/linear/weight_terms.h"

constexpr int THREADS = 256;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "operators/linear/stream_in_bulk.h"
#else
#include "operators/linear/stream_by_threads.h"
#endif

constexpr int BLOCK_ROWS = THREADS / WAVE * WAVE_ROWS;
constexpr int TOKEN_TILES = BLOCK_TOKENS / TILE_TOKENS;
constexpr int SLICES_PER_RUN = RUN / SLICE;
constexpr bool FETCH_AHEAD = ROW_TILES * WEIGHT_FRAGMENTS * RUN_WORDS <= SPARE_REGISTERS;

struct WaveSums {
  float at[ROW_TILES][TOKEN_TILES][TILE_SUMS];

  DEVICE void settle_all() {
    UNROLL for (int i = 0; i < ROW_TILES * TOKEN_TILES * TILE_SUMS; ++i) {
      settle(at[i / TILE_SUMS / TOKEN_TILES][i / TILE_SUMS % TOKEN_TILES][i % TILE_SUMS]);
    }
  }
};

// Products of two small terms are below float32's precision, and are left out.
DEVICE void multiply_slice(Terms weights, const FragmentPair* slice, bool from_zero,
                           WaveSums& sums) {
  UNROLL for (int i = 0; i < sizeof weights / 4; ++i) settle(((u32*)&weights)[i]);
  begin_batch();
  UNROLL for (int term = INPUT_TERMS - 1; term >= 0; --term) {
    UNROLL for (int t = 0; t < TOKEN_TILES; ++t) {
      const Inputs inputs = load_inputs(slice, term * TERM_SLOTS + t * TILE_SLOTS);
      UNROLL for (int w = 0; w < WEIGHT_TERMS && w + term < INPUT_TERMS; ++w) {
        UNROLL for (int i = 0; i < 2 * ROW_TILES; ++i) {
          const int tile = i % ROW_TILES, half = i / ROW_TILES;
          const bool first_product = term == INPUT_TERMS - 1 && w == 0 && half == 0;
          multiply(weights.at[tile][w], inputs, half, sums.at[tile][t], from_zero && first_product);
        }
      }
      if (TOKEN_TILES > 1) stop_hoisting();
    }
  }
  end_batch();
  await_batches<BATCHES_IN_FLIGHT>();
}

#if SUMMED_SEGMENTS
// Starts a K-tile's sums: each segment's remainder times the sum of its inputs, both in two terms.
DEVICE void multiply_remainders(const WaveWeights& weights, const TokenFactors& tokens,
                                WaveSums& sums) {
  FragmentPair remainders[ROW_TILES][WEIGHT_FRAGMENTS];
  UNROLL for (int i = 0; i < ROW_TILES * WEIGHT_FRAGMENTS; ++i) {
    const int tile = i / WEIGHT_FRAGMENTS, fragment = i % WEIGHT_FRAGMENTS;
    const ScaledRun& row = weights.at[tile][fragment];
    UNROLL for (int segment = 0; segment < SUMMED_SEGMENTS; ++segment) {
      float first = row.affines[segment].remainder() * row.per_unit * SUM_DIVISOR, second = first;
      UNROLL for (int word = 2 * segment; word < 2 * segment + 2; ++word) {
        settle(remainders[tile][fragment].at[word] = take_term(first, second));
      }
    }
  }
  begin_batch();
  UNROLL for (int t = 0; t < TOKEN_TILES; ++t) {
    const Inputs inputs = load_inputs(tokens.segment_sums, t * TILE_SLOTS);
    UNROLL for (int i = 0; i < SUMMED_SEGMENTS * ROW_TILES; ++i) {
      multiply(remainders[i % ROW_TILES], inputs, i / ROW_TILES, sums.at[i % ROW_TILES][t],
               i < ROW_TILES);
    }
  }
  end_batch();
}
#endif

DEVICE void add_k_tile(const WaveSums& partial, const WaveWeights& weights,
                       const TokenFactors& tokens, float sign, WaveSums& sums) {
  UNROLL for (int t = 0; t < TOKEN_TILES; ++t) {
    UNROLL for (int i = 0; i < TILE_SUMS; ++i) {
      const int token = t * TILE_TOKENS + sum_token(threadIdx.x % WAVE, i);
      UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
        float &sum = sums.at[tile][t][i], part = partial.at[tile][t][i];
        part = weights.scaled_sum(tile, i, 0, part, tokens.input_sum[token]);
        sum = fmaf(part, HALF_TERMS ? tokens.down[token] : sign, sum);
      }
    }
  }
}

KERNEL(THREADS, RESIDENT_BLOCKS)
linear_matrix(Packed matrix, const SplitKTile* inputs, Epilogue finish, Experts experts, int tokens,
              int k_tiles_per_split) {
  const BlockWork work = work_of_block(matrix, tokens, k_tiles_per_split, BLOCK_TOKENS, BLOCK_ROWS);
  const int lane = threadIdx.x % WAVE, first_row = work.first_row + threadIdx.x / WAVE * WAVE_ROWS;
  const int k_tiles = work.end_k_tile - work.first_k_tile;
  inputs += (i64)(work.first_token / BLOCK_TOKENS) * matrix.k_tiles + work.first_k_tile;

  admit_next_kernel();
  if (BY_EXPERT) {
    await_previous_kernel();
    const int expert = experts.block_experts[work.first_token / BLOCK_TOKENS];
    if (!experts.select(expert, matrix, finish.bias)) return;
  }
  const WaveRows rows(matrix, first_row);
  Fetched next;
  WaveWeights weights;
  if (FETCH_AHEAD) rows.fetch(work.first_k_tile * RUNS_PER_K_TILE, next);
  InputStream stream(inputs, k_tiles);
  Format::prepare();
  await_previous_kernel();
  stream.start();

  WaveSums sums = {};
  for (int step = 0; step < k_tiles; ++step) {
    const int k_tile = work.first_k_tile + step;
    WaveSums partial = {};
    partial.settle_all();
    UNROLL for (int slice = 0; slice < SLICES_PER_K_TILE; ++slice) {
      if (slice % SLICES_PER_RUN == 0) {
        const int index = k_tile * RUNS_PER_K_TILE + slice / SLICES_PER_RUN;
        if (!FETCH_AHEAD) rows.fetch(index, next);
        weights.take(next);
        if (FETCH_AHEAD)
          rows.fetch(smaller(index + 1, work.end_k_tile * RUNS_PER_K_TILE - 1), next);
      }
      const Terms terms = weights.slice(slice % SLICES_PER_RUN * SLICE);
      // With offsets, registers are so tight that this hint makes the compiler spill.
      const bool from_zero = slice == 0 && !(Format::OFFSET && WEIGHT_FORM == LEVELS);
      const FragmentPair* input_terms = stream.open_slice(step, slice);
#if SUMMED_SEGMENTS
      if (slice == 0) multiply_remainders(weights, stream.factors(step), partial);
#endif
      multiply_slice(terms, input_terms, from_zero && !SUMMED_SEGMENTS, partial);
      stream.close_slice(slice);
    }
    await_batches<0>();
    partial.settle_all();
    add_k_tile(partial, weights, stream.factors(step), sign_of_k_tile(k_tile), sums);
    stream.close_k_tile(step);
  }

  UNROLL for (int t = 0; t < TOKEN_TILES; ++t) {
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      auto place_of = [&](int i) -> Place {
        return {experts.output_row(work.first_token + t * TILE_TOKENS + sum_token(lane, i)),
                first_row + tile * MATRIX_CORE_ROWS + sum_row(lane, i)};
      };
      const Place last = {experts.output_rows(tokens) - 1, matrix.rows - 1};
      finish.below(work.token_shift)(sums.at[tile][t], place_of, last);
    }
  }
}
