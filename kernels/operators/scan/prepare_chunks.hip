// The part of scan_chunks that needs no state, and so is done for all chunks at once.

#define HALF_TERMS 0

#include "common/portable.h"
#include "common/activations.h"
#include "common/terms.h"
#include "operators/scan/chunks.h"
#include "operators/scan/operands.h"

constexpr int THREADS = 256;
constexpr int OWN = CHUNK * SIDE / THREADS;

// A block takes one chunk of one group.
KERNEL(THREADS, 1) split_chunks(Operands operands, Chunk* chunks) {
  __shared__ float b[CHUNK][SIDE + 1], c[CHUNK][SIDE + 1];
  begin_kernel();
  const int chunk_count = ceil_div(operands.length, CHUNK);
  const int first = blockIdx.x % chunk_count * CHUNK;
  const int group = blockIdx.x / chunk_count % operands.groups;
  const i64 first_row = (i64)(blockIdx.x / chunk_count / operands.groups) * operands.length + first;
  const int across = threadIdx.x % SIDE, down = threadIdx.x / SIDE * OWN;
  Chunk& chunk = chunks[blockIdx.x];

  float own_b[STATE_PARTS][OWN], own_c[STATE_PARTS][OWN];
  UNROLL for (int i = 0; i < STATE_PARTS * OWN; ++i) {
    const int time = down + i % OWN, n = i / OWN * SIDE + across;
    const bool inside = first + time < operands.length && n < STATE;
    own_b[i / OWN][i % OWN] = inside ? *operands.b.address(first_row + time, group * STATE + n) : 0;
    own_c[i / OWN][i % OWN] = inside ? *operands.c.address(first_row + time, group * STATE + n) : 0;
  }

  float overlaps[OWN] = {};
  UNROLL for (int part = 0; part < STATE_PARTS; ++part) {
    UNROLL for (int i = 0; i < OWN; ++i) {
      b[down + i][across] = own_b[part][i];
      c[down + i][across] = own_c[part][i];
    }
    __syncthreads();
    UNROLL for (int i = 0; i < OWN; ++i) {
      float sum = 0.0f;
      for (int n = 0; n < SIDE; ++n) sum = fmaf(c[down + i][n], b[across][n], sum);
      overlaps[i] += sum;
    }

    // Half of the threads take a quarter of a column of B, and half of C.
    const bool takes_b = threadIdx.x < THREADS / 2;
    const int column = threadIdx.x / 4 % SIDE, quarter = threadIdx.x % 4;
    float values[SLICE];
    UNROLL for (int i = 0; i < SLICE; ++i) {
      values[i] = takes_b ? b[quarter * SLICE + i][column] : c[column][quarter * SLICE + i];
    }
    SplitSquare& square = takes_b ? chunk.b[part] : chunk.c[part];
    UNROLL for (int term = 0; term < INPUT_TERMS; ++term) {
      store_inputs(square.at[term][column / TILE_TOKENS], column % TILE_TOKENS, quarter,
                   take_term(values));
    }
    __syncthreads();
  }
  UNROLL for (int i = 0; i < OWN; ++i) {
    chunk.overlaps[down + i][across / SLICE].at[across % SLICE] = overlaps[i];
  }
}

// A decay of 2 to this power is already zero, and an infinite exponent would cancel into NaN.
constexpr float LEAST_EXPONENT = -256.0f;

// A thread takes one token of one head. `count` is the chunks of every head of every sequence.
KERNEL(THREADS, 1) chunk_steps(Operands operands, Steps* all_steps, int count) {
  begin_kernel();
  const u32 heads = operands.groups * operands.group_channels / operands.head_channels;
  const u32 wanted = global_thread() / CHUNK, index = smaller<u32>(wanted, count - 1);
  const u32 chunk_count = ceil_div(operands.length, CHUNK), head = index % heads;
  const u32 time = threadIdx.x % CHUNK, token = index / heads % chunk_count * CHUNK + time;
  const i64 row = (i64)(index / heads / chunk_count) * operands.length + token;
  const float bias = operands.delta_bias ? operands.delta_bias(0, head) : 0.0f;
  // Past the end, a step of zero leaves the state as it is.
  const bool inside = token < operands.length;
  const float step = inside ? operands.step_size(*operands.delta.address(row, head) + bias) : 0.0f;
  const float own = step * (-LOG2_E * expf(operands.a_log(head, 0)));

  double total = own < LEAST_EXPONENT ? LEAST_EXPONENT : own, so_far = total;
  UNROLL for (int lanes = 1; lanes < CHUNK; lanes *= 2) {
    const double other = exchange_xor(total, lanes);
    total += other;
    if (time & lanes) so_far += other;
  }
  if (wanted != index) return;
  Steps& steps = all_steps[index];
  at_time(steps.size, time) = step;
  at_time(steps.size_at_end, time) = step * fast_exp2(total - so_far);
  at_time(steps.exponent, time) = so_far;
  at_time(steps.exponent_rest, time) = so_far - (float)so_far;
}
