// Prepares the inputs of linear_matrix. 16 threads take one K-tile of one token. Tokens are padded
// to whole blocks, with copies of the last.

#include "common/portable.h"
#include "common/reduce.h"
#include "common/terms.h"
#include "operators/linear/experts.h"
#include "operators/linear/split_layout.h"

constexpr int THREADS = 256;
constexpr int THREADS_PER_K_TILE = 16;

DEVICE u32 in_two_terms(float sum) {
  sum /= SUM_DIVISOR;
  return pack_halves(sum, sum - half_to_float(float_to_half(sum)));
}

KERNEL(THREADS, 1)
split_inputs(View x, Experts experts, int tokens, int columns, int k_tiles, SplitKTile* out) {
  begin_kernel();
  const int position = threadIdx.x % THREADS_PER_K_TILE;
  const int token_in_block = global_thread() / THREADS_PER_K_TILE % BLOCK_TOKENS;
  const int block_k_tile = global_thread() / THREADS_PER_K_TILE / BLOCK_TOKENS;
  const int block = block_k_tile / k_tiles;
  if (BY_EXPERT && experts.block_experts[block] == NO_EXPERT) return;
  const int token = experts.input_row(block * BLOCK_TOKENS + token_in_block, tokens);
  const int first = (block_k_tile % k_tiles * THREADS_PER_K_TILE + position) * SLICE;

  float values[SLICE], largest = 0.0f, sum = 0.0f;
  UNROLL for (int i = 0; i < SLICE; ++i) {
    values[i] = first + i < columns ? *x.address(token, first + i) : 0.0f;
    largest = fmaxf(largest, fabsf(values[i]));
  }
  const TermScale scale(reduce_lanes<THREADS_PER_K_TILE>(largest, Largest()),
                        sign_of_k_tile(block_k_tile % k_tiles));
  UNROLL for (int i = 0; i < SLICE; ++i) sum += values[i] *= scale.up;

  SplitKTile& k_tile = out[block_k_tile];
  const int tile_start = token_in_block / TILE_TOKENS * TILE_SLOTS;
  const int token_in_tile = token_in_block % TILE_TOKENS, quarter = position / SLICES_PER_K_TILE;
#if SUMMED_SEGMENTS
  const float own = reduce_lanes<SLICES_PER_K_TILE / SUMMED_SEGMENTS>(sum, Sum());
  const u32 early = in_two_terms(own), late = exchange_xor(early, 2);
  if (position % SLICES_PER_K_TILE == 0) {
    store_inputs(k_tile.factors.segment_sums + tile_start, token_in_tile, quarter,
                 {early, early, late, late});
  }
#endif
  sum = reduce_lanes<THREADS_PER_K_TILE>(sum, Sum());
  if (position == 0) {
    k_tile.factors.down[token_in_block] = scale.down;
    k_tile.factors.input_sum[token_in_block] = sum;
  }
  FragmentPair* tile = k_tile.slices[position % SLICES_PER_K_TILE] + tile_start;
  UNROLL for (int term = 0; term < INPUT_TERMS; ++term) {
    store_inputs(tile + term * TERM_SLOTS, token_in_tile, quarter, take_term(values));
  }
}
