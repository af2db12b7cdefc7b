// Linear for one token on matrix cores, which spare each weight its own multiply-add. A block takes
// one token, and splits all of it into shared memory. A wave then takes 16 rows and a share of the
// K-tiles, with DEPTH of them being fetched at any time.
//
// The columns meant for tokens hold one quarter each instead, and zeros for the other quarters:
// the two terms of quarter q start the q-th quarter of the columns. So every quarter gets its own
// sums, in the lane that has its scale.

#define BY_EXPERT 0
#define HALF_TERMS 1
#define WEIGHT_FORM LEVELS
constexpr int ROW_TILES = 1, WEIGHT_TERMS = 1;

#include "common/portable.h"
#include "common/activations.h"
#include "common/reduce.h"
#include "common/terms.h"
#include "formats/packed.h"
#include "operators/linear/epilogue.h"
#include "operators/linear/experts.h"
#include "operators/linear/row_finish.h"
#include "operators/linear/weight_terms.h"

// Scales of several words leave registers for fewer K-tiles.
constexpr bool BULKY_SCALES = Scaling::HAS_UNIT || (Format::OFFSET && !Scaling::STORES_OFFSETS);
constexpr int DEPTH = SPARE_REGISTERS < 32 ? 1 : BULKY_SCALES ? 2 : 3;
constexpr int MOST_TILES = 8;
constexpr int COLUMNS = QUARTERS * INPUT_TERMS;
constexpr int QUARTER_SLICES = QUARTER / SLICE;
// Of one K-tile, a lane splits the two inputs of this many words.
constexpr int LANE_WORDS = K_TILE / 2 / WAVE;
// A wave loads the inputs of this many K-tiles before it splits any.
constexpr int BATCH = 2;

struct StagedKTile {
  // The column after the last is zeros.
  FragmentPair terms[QUARTER_SLICES][COLUMNS + 1];
  // TermScale's.
  float down;
  // An offset multiplies the sum of a segment's inputs. Each of its two columns takes half.
  float half_sums[QUARTERS * SEGMENTS];
};

struct LaneInputs {
  float values[LANE_WORDS][2];

  DEVICE void fetch(const float* row, u32 columns, u32 k_tile) {
    const u32 word = threadIdx.x % WAVE, first = k_tile * K_TILE + word / 4 * SLICE + word % 4;
    UNROLL for (int i = 0; i < 2 * LANE_WORDS; ++i) {
      const u32 offset = i / 2 * WAVE * 2 + i % 2 * 4;
      values[i / 2][i % 2] = first + offset < columns ? (row + first)[offset] : 0.0f;
    }
  }

  DEVICE void split(u32 k_tile, StagedKTile& staged) const {
    const u32 lane = threadIdx.x % WAVE;
    float largest = 0.0f;
    UNROLL for (int i = 0; i < 2 * LANE_WORDS; ++i) {
      largest = fmaxf(largest, fabsf(values[i / 2][i % 2]));
    }
    const TermScale scale(largest_in_wave(largest), sign_of_k_tile(k_tile));
    UNROLL for (int i = 0; i < LANE_WORDS; ++i) {
      const u32 word = i * WAVE + lane, slice = word / 4;
      float first = values[i][0] * scale.up, second = values[i][1] * scale.up;
      if (Format::OFFSET) {
        const float sum = reduce_lanes<SEGMENT / 2>(first + second, Sum());
        if (word % (SEGMENT / 2) == 0) staged.half_sums[word / (SEGMENT / 2)] = sum / 2;
      }
      UNROLL for (int term = 0; term < INPUT_TERMS; ++term) {
        const u32 column = slice / QUARTER_SLICES * INPUT_TERMS + term;
        staged.terms[slice % QUARTER_SLICES][column].at[word % 4] = take_term(first, second);
      }
    }
    if (lane < QUARTER_SLICES) staged.terms[lane][COLUMNS] = {};
    if (lane == 0) staged.down = scale.down;
  }
};

DEVICE Inputs inputs_of_slice(const StagedKTile& staged, int slice) {
  const int lane = threadIdx.x % WAVE, column = input_token(lane);
  FragmentPair fragments[INPUT_FRAGMENTS];
  UNROLL for (int i = 0; i < INPUT_FRAGMENTS; ++i) {
    const int quarter = column / QUARTER_COLUMNS, term = column % QUARTER_COLUMNS;
    const bool has_term = quarter == weight_quarter(lane, i) && term < INPUT_TERMS;
    fragments[i] = staged.terms[slice][has_term ? quarter * INPUT_TERMS + term : COLUMNS];
  }
  return arrange_inputs(fragments);
}

// A K-tile on its way from memory. On NVIDIA, scales of two levels measured quicker decoded at
// once, as they then take half the registers.
struct Ahead {
  static constexpr bool DECODED = Scaling::HAS_UNIT && OVERLAPS_NARROW_LOADS;
  Fetched fetched;
  WaveWeights decoded;

  DEVICE void fetch(const WaveRows& rows, u32 k_tile, LoadOrder order) {
    rows.fetch(k_tile, fetched, order);
    if (DECODED) decoded.take(fetched);
  }

  DEVICE const WaveWeights& weights() {
    if (!DECODED) decoded.take(fetched);
    return decoded;
  }
};

DEVICE void add_k_tile(const WaveWeights& weights, const StagedKTile& staged, float* sums) {
  UNROLL for (int segment = 0; segment < SEGMENTS; ++segment) {
    float partial[TILE_SUMS] = {};
    UNROLL for (int first = segment * SEGMENT; first < (segment + 1) * SEGMENT; first += SLICE) {
      const Terms terms = weights.slice(first);
      const Inputs inputs = inputs_of_slice(staged, first / SLICE);
      UNROLL for (int half = 0; half < 2; ++half) {
        multiply(terms.at[0][0], inputs, half, partial);
      }
    }
    UNROLL for (int i = 0; i < TILE_SUMS; ++i) {
      if (sum_token(0, i) % QUARTER_COLUMNS >= INPUT_TERMS) continue;
      const int quarter = weight_quarter(threadIdx.x % WAVE, sum_fragment(i));
      const float input_sum = staged.half_sums[quarter * SEGMENTS + segment];
      const float part = weights.scaled_sum(0, i, segment, partial[i], input_sum);
      sums[i] = fmaf(part, staged.down, sums[i]);
    }
  }
}

// `splits` waves share each 16 of the block's rows.
KERNEL(MOST_WAVES* WAVE, 1)
linear_single(Packed matrix, View x, Epilogue epilogue, ConvOperands conv, Experts, int tokens,
              int splits) {
  __shared__ StagedKTile staged[MOST_K_TILES];
  __shared__ float wave_sums[MOST_WAVES][WAVE_ROWS];
  __shared__ RowOperands row_operands[MOST_TILES * WAVE_ROWS];
  const u32 wave = threadIdx.x / WAVE, waves = blockDim.x / WAVE, split = wave % splits;
  const u32 block_rows = waves / splits * WAVE_ROWS;
  const u32 token = blockIdx.x % tokens, first_row = blockIdx.x / tokens * block_rows;
  const u32 first = split * matrix.k_tiles / splits, end = (split + 1) * matrix.k_tiles / splits;
  const float* inputs = opaque(x.address(token, 0));

  admit_next_kernel();
  const WaveRows rows(matrix, first_row + wave / splits * WAVE_ROWS);
  Ahead ahead[DEPTH];
  UNROLL for (int i = 0; i < DEPTH; ++i) ahead[i].fetch(rows, smaller(first + i, end - 1),
                                                        BEFORE_NEXT_WAIT);
  const u32 row = threadIdx.x;
  const RowFinish finish = {epilogue, conv, (int)token, (int)(first_row + row)};
  const bool has_row = row < block_rows && finish.row < matrix.rows;
  if (has_row) finish.prefetch_operands();
  await_previous_kernel();

  LaneInputs batch[BATCH];
  auto fetch_inputs = [&](u32 k_tile) {
    UNROLL for (int i = 0; i < BATCH; ++i) {
      batch[i].fetch(inputs, matrix.columns, k_tile + i * waves);
    }
  };
  fetch_inputs(wave);
  if (has_row) row_operands[row] = finish.load_operands();
  NO_UNROLL for (u32 k_tile = wave;;) {
    UNROLL for (int i = 0; i < BATCH; ++i, k_tile += waves) {
      if (k_tile < matrix.k_tiles) batch[i].split(k_tile, staged[k_tile]);
    }
    if (k_tile >= matrix.k_tiles) break;
    fetch_inputs(k_tile);
  }
  __syncthreads();

  float sums[TILE_SUMS] = {};
  NO_UNROLL for (u32 k_tile = first; k_tile < end; k_tile += DEPTH) {
    UNROLL for (int i = 0; i < DEPTH; ++i) {
      if (k_tile + i >= end) break;
      add_k_tile(ahead[i].weights(), staged[k_tile + i], sums);
      if (k_tile + i + DEPTH < end) ahead[i].fetch(rows, k_tile + i + DEPTH, ANY_TIME);
    }
  }
  store_row_totals(sums, wave_sums[wave]);
  __syncthreads();

  if (!has_row) return;
  float sum = 0.0f;
  const u32 first_wave = row / WAVE_ROWS * splits;
  UNROLL_BY_4 for (u32 i = 0; i < splits; ++i) sum += wave_sums[first_wave + i][row % WAVE_ROWS];
  finish.store(sum, row_operands[row]);
}
