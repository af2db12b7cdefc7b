// Master weights to a packed matrix, and the hash of what is then stored.

#include "common/portable.h"
#include "formats/packed.h"
#include "common/hash.h"

constexpr int THREADS = 256;

struct Range {
  float low, high;
};

// One thread a group of a padded row. `whole` is the range of the matrix, once saturated.
KERNEL(THREADS, 1)
fit_groups(Packed matrix, View master, Range whole, int one_scale, Range* ranges) {
  begin_kernel();
  const int group = global_thread() % matrix.groups;
  const i64 row = global_thread() / matrix.groups;
  if (row >= matrix.tiles() * TILE_ROWS) return;
  const int first = group * GROUP;
  const int end = GROUP ? smaller(first + GROUP, matrix.columns) : matrix.columns;
  Range range = whole;
  if (row >= matrix.rows || first >= end) {
    range = {0.0f, 0.0f};
  } else if (!one_scale) {
    float low = master(row, first), high = low;
    for (int column = first; column < end; ++column) {
      low = fminf(low, master(row, column));
      high = fmaxf(high, master(row, column));
    }
    // Adding zero turns -0 into +0, as on the host.
    range = {clip(low, whole.low, whole.high) + 0.0f, clip(high, whole.low, whole.high) + 0.0f};
  }
  const i64 index = matrix.scale_index(row, group);
  ranges[index] = range;
  matrix.scales[index] = Format::scale(range.low, range.high);
  if (Format::OFFSET) matrix.offsets[index] = range.low;
}

DEVICE void put_code(Run& run, int bit, u64 code) {
  run.words[bit / 32] |= (u32)code << bit % 32;
  if (bit % 32 + BITS > 32) run.words[bit / 32 + 1] |= code >> (32 - bit % 32);
}

// One thread a run.
KERNEL(THREADS, 1) encode(Packed matrix, View master, Range whole, const Range* ranges) {
  begin_kernel();
  const int runs = matrix.k_tiles * RUNS_PER_K_TILE;
  const int index = global_thread() / WARP % runs;
  const i64 tile = global_thread() / WARP / runs;
  if (tile >= matrix.tiles()) return;
  const int row = tile * TILE_ROWS + threadIdx.x % WARP / QUARTERS;
  const int quarter = threadIdx.x % QUARTERS;

  Run run = {};
  UNROLL for (int i = 0; i < RUN; ++i) {
    const int column = first_column(index, quarter) + i;
    if (row >= matrix.rows || column >= matrix.columns) continue;
    const Range range = Format::SCALED ? ranges[matrix.scale_index(row, group_of(column))] : whole;
    const float weight = clip(master(row, column), whole.low, whole.high);
    put_code(run, i * BITS, Format::code(weight, range.low, range.high));
  }
  UNROLL for (int i = 0; i < RUN_WORDS; ++i) {
    matrix.cursor(row, quarter).word(index * RUN_WORDS + i) = run.words[i];
  }
}

// 64 bits of the unpadded stream, gathered in pieces that end with a word or a row.
DEVICE u64 stream_word(const Packed& matrix, i64 index) {
  const i64 row_bits = (i64)matrix.columns * BITS;
  int row = index * 64 / row_bits;
  u32 bit = index * 64 - row * row_bits;
  u64 gathered = 0;
  for (int filled = 0; filled < 64 && row < matrix.rows;) {
    const u32 quarter = bit / (QUARTER * BITS);
    const int word = quarter / QUARTERS * BITS + bit / 32 % BITS;
    const int count = smaller<i64>(smaller<int>(32 - bit % 32, 64 - filled), row_bits - bit);
    const u64 piece = matrix.cursor(row, quarter % QUARTERS).word(word) >> bit % 32;
    gathered |= (piece & ((1ull << count) - 1)) << filled;
    filled += count;
    bit += count;
    if (bit == row_bits) bit = 0, ++row;
  }
  return gathered;
}

DEVICE u32 bits_of(u8 scale) { return scale; }

// Each block leaves three sums, of codes, scales and offsets, for the host to add up.
KERNEL(THREADS, 1) digest(Packed matrix, int scale_rows, int scale_columns, u64* block_sums) {
  __shared__ u64 sums[3][THREADS];
  begin_kernel();
  const i64 threads = (i64)gridDim.x * THREADS;
  const i64 words = ceil_div((i64)matrix.rows * matrix.columns * BITS, 64);
  u64 codes = 0, scales = 0, offsets = 0;
  for (i64 i = global_thread(); i < words; i += threads) {
    codes += hash_word(stream_word(matrix, i), i);
  }
  for (i64 i = global_thread(); i < (i64)scale_rows * scale_columns; i += threads) {
    const i64 index = matrix.scale_index(i / scale_columns, i % scale_columns);
    scales += hash_word(bits_of(matrix.scales[index]), i);
    if (Format::OFFSET) offsets += hash_word(bits_of(matrix.offsets[index]), i);
  }
  sums[0][threadIdx.x] = codes;
  sums[1][threadIdx.x] = scales;
  sums[2][threadIdx.x] = offsets;
  __syncthreads();
  if (threadIdx.x >= 3) return;
  u64 sum = 0;
  for (int i = 0; i < THREADS; ++i) sum += sums[threadIdx.x][i];
  block_sums[blockIdx.x * 3 + threadIdx.x] = sum;
}
