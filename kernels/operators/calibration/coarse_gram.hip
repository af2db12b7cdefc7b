// out += leftᵀ · right on matrix cores, with both rounded to bfloat16 first. `round_operand` lays
// them out as the lanes want them, so that the product needs neither shared memory nor barriers.

#define HALF_TERMS 0

#include "common/portable.h"
#include "common/terms.h"
#include "formats/elements.h"

constexpr int THREADS = WAVES * WAVE, ROUNDING_THREADS = 256, SLICE_TOKENS = 4 * SLICE;
// A block takes SIDE x SIDE outputs, and its waves stand in two columns.
constexpr int SIDE = 128, WAVE_COLUMNS = SIDE / 2, WAVE_ROWS = SIDE * 2 / WAVES;
constexpr int DOWN = WAVE_ROWS / MATRIX_CORE_ROWS, ACROSS = WAVE_COLUMNS / TILE_TOKENS;

// A slice of SIDE columns. Those of a block's columns follow one another.
struct Panel {
  FragmentPair at[SIDE][4];
};

// One thread a FragmentPair. What lies outside is zeros.
KERNEL(ROUNDING_THREADS, 1) round_operand(View x, int tokens, int columns, Panel* panels) {
  begin_kernel();
  const int slices = ceil_div(tokens, SLICE_TOKENS);
  const int own = threadIdx.x / 4 + blockIdx.x % 2 * (ROUNDING_THREADS / 4),
            quarter = threadIdx.x % 4;
  const int panel = blockIdx.x / 2, column = panel / slices * SIDE + own;
  u32 codes[SLICE];
  UNROLL for (int i = 0; i < SLICE; ++i) {
    const int token = panel % slices * SLICE_TOKENS + quarter * SLICE + i;
    const float value = x(smaller(token, tokens - 1), smaller(column, columns - 1));
    // Rounding could carry a NaN's bits round to zero.
    const u32 code = value == value ? Bfloat16::code(value, 0, 0) : 0x7fc0;
    codes[i] = token < tokens && column < columns ? code : 0;
  }
  FragmentPair pair;
  UNROLL for (int i = 0; i < SLICE / 2; ++i) pair.at[i] = codes[i] | codes[i + 4] << 16;
  panels[panel].at[own][quarter] = pair;
}

// Where left is right, `out` is symmetric, and a block below the diagonal serves its mirror image.
KERNEL(THREADS, 1)
coarse_gram(const Panel* left, const Panel* right, View out, int tokens, int rows, int columns) {
  begin_kernel();
  const int block_row = blockIdx.x / ceil_div(columns, SIDE);
  const int block_column = blockIdx.x % ceil_div(columns, SIDE);
  const bool is_mirrored = left == right && block_row != block_column;
  if (is_mirrored && block_column > block_row) return;
  const int slices = ceil_div(tokens, SLICE_TOKENS), lane = threadIdx.x % WAVE;
  const int first_row = threadIdx.x / WAVE / 2 * WAVE_ROWS;
  const int first_column = threadIdx.x / WAVE % 2 * WAVE_COLUMNS;
  left += (i64)block_row * slices, right += (i64)block_column * slices;

  // Each operand of the next slice is fetched as soon as this slice's has been taken.
  struct {
    FragmentPair at[DOWN][WEIGHT_FRAGMENTS];
  } next_left;
  FragmentPair next_right[ACROSS][INPUT_FRAGMENTS];
  auto fetch_left = [&](int slice) {
    UNROLL for (int i = 0; i < DOWN * WEIGHT_FRAGMENTS; ++i) {
      const int tile = i / WEIGHT_FRAGMENTS, fragment = i % WEIGHT_FRAGMENTS;
      const int row = first_row + tile * MATRIX_CORE_ROWS + weight_row(lane, fragment);
      next_left.at[tile][fragment] = left[slice].at[row][weight_quarter(lane, fragment)];
    }
  };
  auto fetch_right = [&](int slice, int tile) {
    const int column = first_column + tile * TILE_TOKENS + input_token(lane);
    UNROLL for (int i = 0; i < INPUT_FRAGMENTS; ++i) {
      next_right[tile][i] = right[slice].at[column][weight_quarter(lane, i)];
    }
  };
  fetch_left(0);
  UNROLL for (int tile = 0; tile < ACROSS; ++tile) fetch_right(0, tile);

  float sums[DOWN][ACROSS][TILE_SUMS] = {};
  NO_UNROLL for (int slice = 0; slice < slices; ++slice) {
    const int following = smaller(slice + 1, slices - 1);
    const auto weights = next_left;
    fetch_left(following);
    UNROLL for (int tile = 0; tile < ACROSS; ++tile) {
      const Inputs inputs = arrange_inputs(next_right[tile]);
      UNROLL for (int i = 0; i < 2 * DOWN; ++i) {
        multiply(weights.at[i % DOWN], inputs, i / DOWN, sums[i % DOWN][tile]);
      }
      fetch_right(following, tile);
    }
  }

  const int row = block_row * SIDE + first_row + sum_row(lane, 0);
  const int column = block_column * SIDE + first_column + sum_token(lane, 0);
  float *own = out.address(row, column), *mirrored = out.address(column, row);
  const int stride = out.stride;
  auto each_sum = [&](auto use) {
    UNROLL for (int k = 0; k < DOWN * ACROSS * TILE_SUMS; ++k) {
      const int down = k / TILE_SUMS / ACROSS, tile = k / TILE_SUMS % ACROSS, i = k % TILE_SUMS;
      const int r = down * MATRIX_CORE_ROWS + sum_row(0, i),
                c = tile * TILE_TOKENS + sum_token(0, i);
      if (r < rows - row && c < columns - column) use(sums[down][tile][i], r, c);
    }
  };
  // Loads go first, since the compiler must suppose that each store could change the next one.
  each_sum([&](float& sum, int r, int c) { sum += (own + r * stride)[c]; });
  each_sum([&](float sum, int r, int c) { (own + r * stride)[c] = sum; });
  if (is_mirrored) each_sum([&](float sum, int r, int c) { (mirrored + c * stride)[r] = sum; });
}
