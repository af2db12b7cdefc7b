// out += leftᵀ · right, a sum over tokens. A block takes SIDE x SIDE outputs, and a thread 4 x 4.

#include "common/portable.h"

constexpr int THREADS = 256;
constexpr int SIDE = 64;
constexpr int THREADS_PER_SIDE = SIDE / 4;
constexpr int STAGED_TOKENS = 16;

struct alignas(16) Stage {
  float at[STAGED_TOKENS][SIDE];

  DEVICE void fill(View x, int first_token, int tokens, int first_column, int columns) {
    UNROLL for (int item = 0; item < STAGED_TOKENS * SIDE; item += THREADS) {
      const int token = (item + threadIdx.x) / SIDE, column = threadIdx.x % SIDE;
      const bool inside = first_token + token < tokens && first_column + column < columns;
      at[token][column] = inside ? *x.address(first_token + token, first_column + column) : 0.0f;
    }
  }
};

KERNEL(THREADS, 2) gram(View left, View right, View out, int tokens, int rows, int columns) {
  __shared__ Stage lefts, rights;
  begin_kernel();
  const int first_row = blockIdx.x / ceil_div(columns, SIDE) * SIDE;
  const int first_column = blockIdx.x % ceil_div(columns, SIDE) * SIDE;
  const int row = threadIdx.x / THREADS_PER_SIDE * 4, column = threadIdx.x % THREADS_PER_SIDE * 4;

  float sums[4][4] = {};
  for (int first = 0; first < tokens; first += STAGED_TOKENS) {
    lefts.fill(left, first, tokens, first_row, rows);
    rights.fill(right, first, tokens, first_column, columns);
    __syncthreads();
    UNROLL for (int token = 0; token < STAGED_TOKENS; ++token) {
      const Words<4> a = *(const Words<4>*)&lefts.at[token][row];
      const Words<4> b = *(const Words<4>*)&rights.at[token][column];
      UNROLL for (int i = 0; i < 16; ++i) {
        sums[i / 4][i % 4] = fmaf(float_of(a.at[i / 4]), float_of(b.at[i % 4]), sums[i / 4][i % 4]);
      }
    }
    __syncthreads();
  }

  UNROLL for (int i = 0; i < 16; ++i) {
    const int r = first_row + row + i / 4, c = first_column + column + i % 4;
    if (r < rows && c < columns) out(r, c) += sums[i / 4][i % 4];
  }
}
