// Prepares the inputs of linear_matrix. 16 threads take one step of one token, and also leave its
// sum, which an offset multiplies. Tokens are padded to whole blocks, with zeros.

// clang-format off
#include "portable.h"
#include "terms.h"
// clang-format on

constexpr int THREADS = 256;
constexpr int THREADS_A_STEP = 16;

KERNEL(THREADS, 1)
split_inputs(View x, int tokens, int columns, int steps, Pieces* terms, float* step_sums) {
  begin_kernel();
  const int position = threadIdx.x % THREADS_A_STEP;
  const int token_in_block = global_thread() / THREADS_A_STEP % BLOCK_TOKENS;
  const int block_step = global_thread() / THREADS_A_STEP / BLOCK_TOKENS;
  const int token = block_step / steps * BLOCK_TOKENS + token_in_block;
  const int first = (block_step % steps * THREADS_A_STEP + position) * SLICE;
  const float sign = sign_of_step(block_step % steps);

  float values[SLICE], sum = 0.0f;
  UNROLL for (int i = 0; i < SLICE; ++i) {
    values[i] = token < tokens && first + i < columns ? sign * x(token, first + i) : 0.0f;
    sum += values[i];
  }
  UNROLL for (int lanes = 1; lanes < THREADS_A_STEP; lanes *= 2) sum += exchange_xor(sum, lanes);
  if (position == 0) step_sums[(i64)block_step * BLOCK_TOKENS + token_in_block] = sum;

  const i64 slice = (i64)block_step * SLICES_A_STEP + position % SLICES_A_STEP;
  Pieces* tile = terms + slice * SLICE_SLOTS + token_in_block / TILE_TOKENS * TILE_SLOTS;
  UNROLL for (int term = 0; term < INPUT_TERMS; ++term) {
    store_inputs(tile + term * TERM_SLOTS, token_in_block % TILE_TOKENS, position / SLICES_A_STEP,
                 take_term(values));
  }
}
