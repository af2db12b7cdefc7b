// Prepares the inputs of linear_matrix. 16 threads take one K-tile of one token, and also leave its
// sum, which an offset multiplies. Tokens are padded to whole blocks, with zeros.

#include "common/portable.h"
#include "operators/linear/terms.h"

constexpr int THREADS = 256;
constexpr int THREADS_PER_K_TILE = 16;

KERNEL(THREADS, 1)
split_inputs(View x, int tokens, int columns, int k_tiles, FragmentPair* terms,
             float* k_tile_sums) {
  begin_kernel();
  const int position = threadIdx.x % THREADS_PER_K_TILE;
  const int token_in_block = global_thread() / THREADS_PER_K_TILE % BLOCK_TOKENS;
  const int block_k_tile = global_thread() / THREADS_PER_K_TILE / BLOCK_TOKENS;
  const int token = block_k_tile / k_tiles * BLOCK_TOKENS + token_in_block;
  const int first = (block_k_tile % k_tiles * THREADS_PER_K_TILE + position) * SLICE;
  const float sign = sign_of_k_tile(block_k_tile % k_tiles);

  float values[SLICE], sum = 0.0f;
  UNROLL for (int i = 0; i < SLICE; ++i) {
    values[i] = token < tokens && first + i < columns ? sign * x(token, first + i) : 0.0f;
    sum += values[i];
  }
  UNROLL for (int lanes = 1; lanes < THREADS_PER_K_TILE; lanes *= 2) sum +=
      exchange_xor(sum, lanes);
  if (position == 0) k_tile_sums[(i64)block_k_tile * BLOCK_TOKENS + token_in_block] = sum;

  const i64 slice = (i64)block_k_tile * SLICES_PER_K_TILE + position % SLICES_PER_K_TILE;
  FragmentPair* tile = terms + slice * SLICE_SLOTS + token_in_block / TILE_TOKENS * TILE_SLOTS;
  UNROLL for (int term = 0; term < INPUT_TERMS; ++term) {
    store_inputs(tile + term * TERM_SLOTS, token_in_block % TILE_TOKENS,
                 position / SLICES_PER_K_TILE, take_term(values));
  }
}
