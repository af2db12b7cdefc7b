// Linear on matrix cores. A wave takes ROW_TILES x 16 rows and the block's BLOCK_TOKENS tokens.
// Weights go from memory to registers and are decoded there; inputs stream through shared memory.
//
// With SCALE_SUMS the cores multiply bare levels, which bfloat16 holds exactly, and a K-tile's sums
// are scaled afterwards. Otherwise whole weights are split into WEIGHT_TERMS terms. Either way a
// K-tile's sums leave the cores for float32 adders, since the cores truncate as they accumulate.

#include "common/portable.h"
#include "formats/packed.h"
#include "operators/linear/terms.h"
#include "operators/linear/epilogue.h"
#include "operators/linear/split_k.h"

constexpr int THREADS = 256;
constexpr int WAVE_ROWS = ROW_TILES * MATRIX_CORE_ROWS;
constexpr int BLOCK_ROWS = THREADS / WAVE * WAVE_ROWS;
constexpr int TOKEN_TILES = BLOCK_TOKENS / TILE_TOKENS;
// Stages are being filled, being read, or still read by a batch in flight.
constexpr int STAGES_AHEAD = COPY_GROUPS_AHEAD + BATCHES_IN_FLIGHT;
constexpr int STAGES = STAGES_AHEAD + 1 + BATCHES_IN_FLIGHT;
constexpr int STAGE_SLICES = 64 / BLOCK_TOKENS;
constexpr int STAGE_SLOTS = STAGE_SLICES * SLICE_SLOTS;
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

struct Fetched {
  Run runs[ROW_TILES][WEIGHT_FRAGMENTS];
  Affine affines[ROW_TILES][WEIGHT_FRAGMENTS][SEGMENTS];
};

struct Terms {
  FragmentPair at[ROW_TILES][WEIGHT_TERMS][WEIGHT_FRAGMENTS];
};

DEVICE void fetch_weights(const Packed& matrix, int first_row, int index, Fetched& into) {
  const int lane = threadIdx.x % WAVE;
  UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
    UNROLL for (int fragment = 0; fragment < WEIGHT_FRAGMENTS; ++fragment) {
      const int quarter = weight_quarter(lane, fragment);
      const RowCursor row =
          matrix.cursor(first_row + tile * MATRIX_CORE_ROWS + weight_row(lane, fragment), quarter);
      into.runs[tile][fragment] = row.run(index);
      UNROLL for (int s = 0; s * SEGMENT < RUN; ++s) {
        into.affines[tile][fragment][s] = row.affine(first_column(index, quarter) + s * SEGMENT);
      }
    }
  }
}

DEVICE Terms decode_slice(const Fetched& weights, int first) {
  Terms terms;
  UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
    UNROLL for (int fragment = 0; fragment < WEIGHT_FRAGMENTS; ++fragment) {
      const Affine affine = weights.affines[tile][fragment][first / SEGMENT];
      float values[SLICE];
      UNROLL for (int i = 0; i < SLICE; ++i) {
        const Run& run = weights.runs[tile][fragment];
        values[i] =
            SCALE_SUMS ? run.centred(first + i, affine.zero()) : affine(run.level(first + i));
      }
      UNROLL for (int term = 0; term < WEIGHT_TERMS; ++term) {
        terms.at[tile][term][fragment] = take_term(values);
      }
    }
  }
  return terms;
}

// Products of two small terms are below float32's precision, and are left out.
DEVICE void multiply_slice(const Terms& weights, const FragmentPair* slice, WaveSums& sums) {
  begin_batch();
  UNROLL for (int term = INPUT_TERMS - 1; term >= 0; --term) {
    UNROLL for (int t = 0; t < TOKEN_TILES; ++t) {
      const Inputs inputs = load_inputs(slice + term * TERM_SLOTS + t * TILE_SLOTS);
      UNROLL for (int w = 0; w < WEIGHT_TERMS && w + term < INPUT_TERMS; ++w) {
        UNROLL for (int i = 0; i < 2 * ROW_TILES; ++i) {
          multiply(weights.at[i % ROW_TILES][w], inputs, i / ROW_TILES, sums.at[i % ROW_TILES][t]);
        }
      }
      if (TOKEN_TILES > 1) stop_hoisting();
    }
  }
  end_batch();
  await_batches<BATCHES_IN_FLIGHT>();
}

// Lanes hold many sums of one row or token, and the compiler merges the repeated loads.
struct KTileScales {
  Affine of_row[ROW_TILES][TILE_SUMS];
  float input_sums[TOKEN_TILES][TILE_SUMS];
};

DEVICE KTileScales fetch_scales(const Packed& matrix, int first_row, int k_tile,
                                const float* input_sums) {
  const int lane = threadIdx.x % WAVE;
  KTileScales scales;
  UNROLL for (int i = 0; i < TILE_SUMS; ++i) {
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      const RowCursor row =
          matrix.cursor(first_row + tile * MATRIX_CORE_ROWS + sum_row(lane, i), 0);
      scales.of_row[tile][i] = row.affine(k_tile * K_TILE);
    }
    UNROLL for (int t = 0; t < TOKEN_TILES; ++t) {
      scales.input_sums[t][i] = input_sums[t * TILE_TOKENS + sum_token(lane, i)];
    }
  }
  return scales;
}

DEVICE void add_k_tile(const KTileScales& scales, const WaveSums& partial, float sign,
                       WaveSums& sums) {
  UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
    UNROLL for (int i = 0; i < TILE_SUMS; ++i) {
      const Affine affine = scales.of_row[tile][i];
      const float scale = sign * affine.scale, remainder = sign * affine.remainder();
      UNROLL for (int t = 0; t < TOKEN_TILES; ++t) {
        float& sum = sums.at[tile][t][i];
        const float part = partial.at[tile][t][i];
        sum = fmaf(part, SCALE_SUMS ? scale : sign, sum);
        if (SCALE_SUMS && Format::OFFSET) sum = fmaf(remainder, scales.input_sums[t][i], sum);
      }
    }
  }
}

KERNEL(THREADS, RESIDENT_BLOCKS)
linear_matrix(Packed matrix, const FragmentPair* inputs, const float* k_tile_sums, Epilogue finish,
              int tokens, int k_tiles_per_split) {
  __shared__ FragmentPair stages[STAGES][STAGE_SLOTS];
  const BlockWork work = work_of_block(matrix, tokens, k_tiles_per_split, BLOCK_TOKENS, BLOCK_ROWS);
  const int lane = threadIdx.x % WAVE, first_row = work.first_row + threadIdx.x / WAVE * WAVE_ROWS;
  const i64 token_k_tiles = (i64)(work.first_token / BLOCK_TOKENS) * matrix.k_tiles;
  inputs += (token_k_tiles + work.first_k_tile) * SLICES_PER_K_TILE * SLICE_SLOTS;
  const int stage_count = (work.end_k_tile - work.first_k_tile) * SLICES_PER_K_TILE / STAGE_SLICES;
  Copy copies[STAGE_SLOTS / THREADS];
  auto begin_stage = [&](int wanted) {
    const int stage = index_to_fetch(wanted, stage_count);
    if (stage_count > stage) {
      UNROLL for (int i = 0; i < STAGE_SLOTS; i += THREADS) {
        copies[i / THREADS].begin(&stages[stage % STAGES][i + threadIdx.x],
                                  inputs + (i64)stage * STAGE_SLOTS + i + threadIdx.x);
      }
    }
    end_copy_group();
  };
  auto land_stage = [&](int stage) {
    UNROLL for (int i = 0; i < STAGE_SLOTS; i += THREADS) {
      copies[i / THREADS].land(&stages[stage % STAGES][i + threadIdx.x]);
    }
  };

  admit_next_kernel();
  Fetched next, weights;
  if (FETCH_AHEAD) fetch_weights(matrix, first_row, work.first_k_tile * RUNS_PER_K_TILE, next);
  Format::prepare();
  await_previous_kernel();
  int stage = 0;
  UNROLL for (int ahead = 0; ahead < STAGES_AHEAD; ++ahead) begin_stage(ahead);
  land_stage(0);

  WaveSums sums = {};
  for (int k_tile = work.first_k_tile; k_tile < work.end_k_tile; ++k_tile) {
    WaveSums partial = {};
    partial.settle_all();
    UNROLL for (int slice = 0; slice < SLICES_PER_K_TILE; ++slice) {
      if (slice % SLICES_PER_RUN == 0) {
        const int index = k_tile * RUNS_PER_K_TILE + slice / SLICES_PER_RUN;
        if (!FETCH_AHEAD) fetch_weights(matrix, first_row, index, next);
        weights = next;
        const int end = work.end_k_tile * RUNS_PER_K_TILE, ahead = index_to_fetch(index + 1, end);
        if (FETCH_AHEAD && ahead < end) fetch_weights(matrix, first_row, ahead, next);
      }
      const Terms terms = decode_slice(weights, slice % SLICES_PER_RUN * SLICE);
      if (slice % STAGE_SLICES == 0) {
        await_copy_groups<STAGES_AHEAD - 1>();
        publish_inputs();
        __syncthreads();
        begin_stage(stage + STAGES_AHEAD);
      }
      multiply_slice(terms, &stages[stage % STAGES][slice % STAGE_SLICES * SLICE_SLOTS], partial);
      if ((slice + 1) % STAGE_SLICES == 0) land_stage(++stage);
    }
    const KTileScales scales = fetch_scales(matrix, first_row, k_tile,
                                            k_tile_sums + (token_k_tiles + k_tile) * BLOCK_TOKENS);
    await_batches<0>();
    partial.settle_all();
    add_k_tile(scales, partial, sign_of_k_tile(k_tile), sums);
  }

  UNROLL for (int t = 0; t < TOKEN_TILES; ++t) {
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      UNROLL for (int i = 0; i < TILE_SUMS; ++i) {
        const int token = work.first_token + t * TILE_TOKENS + sum_token(lane, i);
        const int row = first_row + tile * MATRIX_CORE_ROWS + sum_row(lane, i);
        if (token >= tokens || row >= matrix.rows) continue;
        finish(token + work.token_shift, row, sums.at[tile][t][i]);
      }
    }
  }
}
