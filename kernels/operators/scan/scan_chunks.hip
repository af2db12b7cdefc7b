// Mamba-2's scan as matrix products over chunks of tokens (arXiv 2405.21060), with both operands in
// three bfloat16 terms. With d(s, t) the decay from token s to token t, a chunk gives
//
//     y(t) = d(start, t) C(t) · h  +  sum over s <= t of d(s, t) Δ(s) (C(t) · B(s)) u(s)
//     h    = d(start, end) h       +  sum over s of d(s, end) Δ(s) u(s) B(s)
//
// A block takes 16 channels of one head, from its first chunk to its last, and a wave holds SIDE
// of their states in its sums.

#define HALF_TERMS 0

#include "common/portable.h"
#include "common/activations.h"
#include "common/terms.h"
#include "operators/scan/chunks.h"
#include "operators/scan/operands.h"
#include "operators/scan/products.h"

constexpr int CHANNELS = MATRIX_CORE_ROWS;
constexpr int THREADS = STATE_PARTS * WAVE;
// A thread stages and finishes its own channel at every LANES-th token.
constexpr int LANES = THREADS / CHANNELS;
constexpr int OWN_TOKENS = (CHUNK + LANES - 1) / LANES;
constexpr int STEP_FLOATS = sizeof(Steps) / sizeof(float);
constexpr int OWN_STEPS = (STEP_FLOATS + THREADS - 1) / THREADS;

// How much each token of the chunk gives to each of one tile of tokens.
DEVICE Split mixing(const Chunk& chunk, Steps& steps, int tile) {
  const int lane = threadIdx.x % WAVE, time = tile * TILE_TOKENS + input_token(lane);
  return Split(INPUT_FRAGMENTS, [&](int fragment) {
    const int quarter = weight_quarter(lane, fragment);
    Eight values = chunk.overlaps[time][quarter];
    UNROLL for (int i = 0; i < SLICE; ++i) {
      const int source = quarter * SLICE + i;
      const float rest = at_time(steps.exponent_rest, time) - steps.exponent_rest[quarter].at[i];
      const float decay =
          fast_exp2(at_time(steps.exponent, time) - steps.exponent[quarter].at[i] + rest);
      const float share = values.at[i] * decay * steps.size[quarter].at[i];
      values.at[i] = source <= time ? share : 0.0f;
    }
    return values;
  });
}

struct Fetched {
  float u[OWN_TOKENS], gate[OWN_TOKENS], steps[OWN_STEPS];
};

KERNEL(THREADS, THREADS > 128 ? 1 : 3)
scan_chunks(Operands operands, const Chunk* chunks, const Steps* all_steps) {
  __shared__ Rows inputs, states[STATE_PARTS], from_states[STATE_PARTS], from_chunk;
  __shared__ Steps steps;
  admit_next_kernel();
  const int wave = threadIdx.x / WAVE, column = threadIdx.x % CHANNELS;
  const int head_blocks = ceil_div(operands.head_channels, CHANNELS);
  const int group_heads = operands.group_channels / operands.head_channels;
  const int heads = operands.groups * group_heads, head = blockIdx.x / head_blocks % heads;
  const i64 sequence = blockIdx.x / head_blocks / heads, first_row = sequence * operands.length;
  const int first_in_head = blockIdx.x % head_blocks * CHANNELS;
  const int channel_count = smaller(CHANNELS, operands.head_channels - first_in_head);
  const int first_channel = head * operands.head_channels + first_in_head;
  const int channel = first_channel + smaller(column, channel_count - 1);
  const float skip = operands.skip ? operands.skip(0, head) : 0.0f;
  const int chunk_count = ceil_div(operands.length, CHUNK);
  chunks += (sequence * operands.groups + head / group_heads) * chunk_count;
  all_steps += sequence * chunk_count * heads + head;
  await_previous_kernel();

  const Series u(operands.u, first_row, channel);
  const Series gate(operands.gate ? operands.gate : operands.u, first_row, channel);
  const Series out(operands.out, first_row, channel);
  auto own_time = [](int i) { return i * LANES + (int)threadIdx.x / CHANNELS; };
  Fetched next;
  auto fetch = [&](int first) {
    UNROLL for (int i = 0; i < OWN_TOKENS; ++i) {
      const int time = smaller(first + own_time(i), operands.length - 1);
      next.u[i] = u[time];
      next.gate[i] = gate[time];
    }
    const Steps* source = all_steps + (i64)smaller(first / CHUNK, chunk_count - 1) * heads;
    UNROLL for (int i = 0; i < OWN_STEPS; ++i) {
      next.steps[i] = ((const float*)source)[(i * THREADS + threadIdx.x) % STEP_FLOATS];
    }
  };
  fetch(0);

  auto move_state = [&](bool to_shared) {
    const i64 first_state_row = sequence * heads * operands.head_channels + first_channel;
    NO_UNROLL for (int n = threadIdx.x; n < STATE; n += THREADS) {
      UNROLL_BY_4 for (int row = 0; row < channel_count; ++row) {
        float& shared = states[n / SIDE].at[row][n % SIDE];
        float& global = operands.state(first_state_row + row, n);
        (to_shared ? shared : global) = to_shared ? global : shared;
      }
    }
  };
  float h[SIDE_TILES][TILE_SUMS] = {};
  auto publish_states = [&] {
    for_each_sum<SIDE_TILES>(
        [&](int tile, int i, int row, int n) { states[wave].at[row][n] = h[tile][i]; });
  };
  // Zeros stay where there is no channel or no state.
  publish_states();
  __syncthreads();
  move_state(true);
  __syncthreads();
  for_each_sum<SIDE_TILES>(
      [&](int tile, int i, int row, int n) { h[tile][i] = states[wave].at[row][n]; });

  for (int first = 0; first < operands.length; first += CHUNK) {
    const Chunk& chunk = chunks[first / CHUNK];
    const Square c(chunk.c[wave]);
    const Fetched now = next;
    fetch(first + CHUNK);
    UNROLL for (int i = 0; i < OWN_TOKENS; ++i) {
      if (CHUNK % LANES == 0 || own_time(i) < CHUNK) inputs.at[column][own_time(i)] = now.u[i];
    }
    UNROLL for (int i = 0; i < OWN_STEPS; ++i) {
      const int index = i * THREADS + threadIdx.x;
      if (index < STEP_FLOATS) ((float*)&steps)[index] = now.steps[i];
    }
    __syncthreads();

    Product<SIDE_TILES>(split_rows(states[wave]), c).store(from_states[wave]);
    const Square b(chunk.b[wave]);
    UNROLL for (int first_tile = 0; first_tile < SIDE_TILES; first_tile += STATE_PARTS) {
      const int tile = first_tile + wave;
      if (SIDE_TILES % STATE_PARTS && tile >= SIDE_TILES) break;
      Product<1>(split_rows(inputs), mixing(chunk, steps, tile))
          .store(from_chunk, tile * TILE_TOKENS);
    }
    const Product<SIDE_TILES> added(split_rows(inputs, steps.size_at_end), b);
    const float decay = fast_exp2(at_time(steps.exponent, CHUNK - 1));
    for_each_sum<SIDE_TILES>([&](int tile, int i, int, int) {
      h[tile][i] = fmaf(decay, h[tile][i], added.at[tile][i]);
    });
    float decays[OWN_TOKENS];
    UNROLL for (int i = 0; i < OWN_TOKENS; ++i) {
      decays[i] = fast_exp2(at_time(steps.exponent, own_time(i) % CHUNK));
    }
    __syncthreads();

    publish_states();
    UNROLL for (int i = 0; i < OWN_TOKENS; ++i) {
      const int time = own_time(i);
      if (CHUNK % LANES && time >= CHUNK) continue;
      float y = 0.0f;
      UNROLL for (int part = 0; part < STATE_PARTS; ++part) y += from_states[part].at[column][time];
      y = operands.output(fmaf(decays[i], y, from_chunk.at[column][time]), skip, now.u[i],
                          now.gate[i]);
      if (column < channel_count && first + time < operands.length) out[first + time] = y;
    }
  }

  __syncthreads();
  move_state(false);
}
