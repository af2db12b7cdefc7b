// Prepares the inputs of linear_matrix. 16 threads take one K-tile of one token. Tokens are padded
// to whole blocks, with zeros.

#include "common/portable.h"
#include "common/reduce.h"
#include "common/terms.h"
#include "operators/linear/split_layout.h"

constexpr int THREADS = 256;
constexpr int THREADS_PER_K_TILE = 16;

KERNEL(THREADS, 1) split_inputs(View x, int tokens, int columns, int k_tiles, SplitKTile* out) {
  begin_kernel();
  const int position = threadIdx.x % THREADS_PER_K_TILE;
  const int token_in_block = global_thread() / THREADS_PER_K_TILE % BLOCK_TOKENS;
  const int block_k_tile = global_thread() / THREADS_PER_K_TILE / BLOCK_TOKENS;
  const int token = block_k_tile / k_tiles * BLOCK_TOKENS + token_in_block;
  const int first = (block_k_tile % k_tiles * THREADS_PER_K_TILE + position) * SLICE;

  float values[SLICE], largest = 0.0f, sum = 0.0f;
  UNROLL for (int i = 0; i < SLICE; ++i) {
    values[i] = token < tokens && first + i < columns ? x(token, first + i) : 0.0f;
    largest = fmaxf(largest, fabsf(values[i]));
  }
  const InputScale scale(block_k_tile % k_tiles,
                         reduce_lanes<THREADS_PER_K_TILE>(largest, Largest()));
  UNROLL for (int i = 0; i < SLICE; ++i) sum += values[i] *= scale.up;
  sum = reduce_lanes<THREADS_PER_K_TILE>(sum, Sum());

  SplitKTile& k_tile = out[block_k_tile];
  if (position == 0) {
    k_tile.factors.down[token_in_block] = scale.down;
    k_tile.factors.input_sum[token_in_block] = sum;
  }
  FragmentPair* tile =
      k_tile.slices[position % SLICES_PER_K_TILE] + token_in_block / TILE_TOKENS * TILE_SLOTS;
  UNROLL for (int term = 0; term < INPUT_TERMS; ++term) {
    store_inputs(tile + term * TERM_SLOTS, token_in_block % TILE_TOKENS,
                 position / SLICES_PER_K_TILE, take_term(values));
  }
}
