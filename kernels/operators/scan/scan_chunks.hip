// Mamba-2's scan as matrix products over chunks of tokens (arXiv 2405.21060), with both operands in
// terms. With d(s, t) the decay from token s to token t, a chunk gives
//
//     y(t) = d(start, t) C(t) · h  +  sum over s <= t of d(s, t) Δ(s) (C(t) · B(s)) u(s)
//     h    = d(start, end) h       +  sum over s of d(s, end) Δ(s) u(s) B(s)
//
// A block takes 16 channels of one head, from its first chunk to its last, and a wave holds SIDE
// of their states in its sums.

#include "common/portable.h"
#include "common/activations.h"
#include "common/reduce.h"
#include "common/terms.h"
#include "operators/scan/chunks.h"
#include "operators/scan/operands.h"
#include "operators/scan/products.h"

constexpr int CHANNELS = MATRIX_CORE_ROWS;
constexpr int THREADS = STATE_PARTS * WAVE;
// A thread finishes a few consecutive tokens of one channel.
constexpr int LANES = THREADS / CHANNELS;
constexpr int OWN_TOKENS = (CHUNK + LANES - 1) / LANES;
// It also splits a quarter of the inputs of one channel, for one of the two ways.
constexpr int QUARTERS_TO_SPLIT = WAYS * CHANNELS * 4;
constexpr int OWN_QUARTERS = (QUARTERS_TO_SPLIT + THREADS - 1) / THREADS;
constexpr int DECAY_FLOATS = sizeof(Decays) / sizeof(float);
constexpr int OWN_DECAYS = (DECAY_FLOATS + THREADS - 1) / THREADS;
// The waves share out the tiles of tokens, for what a chunk's tokens give to each other.
constexpr int OWN_TILES = (SIDE_TILES + STATE_PARTS - 1) / STATE_PARTS;

// How much each token of the chunk gives to each of one tile of tokens.
class Mixing {
 public:
  DEVICE void fetch(const Chunk& from, int tile) {
    time = tile % SIDE_TILES * TILE_TOKENS + input_token(threadIdx.x % WAVE);
    source = from.overlaps[time];
    UNROLL for (int i = 0; i < INPUT_FRAGMENTS && FETCH_AHEAD; ++i) loaded[i] = source[quarter(i)];
  }

  DEVICE void split(Decays& decays) {
    UNROLL for (int fragment = 0; fragment < INPUT_FRAGMENTS; ++fragment) {
      stop_hoisting();
      const int own = quarter(fragment);
      Eight values = FETCH_AHEAD ? loaded[fragment] : source[own];
      UNROLL for (int i = 0; i < SLICE; ++i) {
        const float rest = at_time(decays.exponent_rest, time) - decays.exponent_rest[own].at[i];
        const float exponent = at_time(decays.exponent, time) - decays.exponent[own].at[i] + rest;
        // A later token's overlap is zero, and its exponent must not make that a NaN.
        values.at[i] *= fast_exp2(fminf(exponent, 0.0f));
      }
      UNROLL for (int term = 0; term < INPUT_TERMS; ++term) {
        terms[term][fragment] = take_term(values.at);
      }
    }
  }

  DEVICE Inputs operator()(int term, int) const { return arrange_inputs(terms[term]); }

 private:
  int time;
  const Eight* source;
  Eight loaded[INPUT_FRAGMENTS];
  FragmentPair terms[INPUT_TERMS][INPUT_FRAGMENTS];

  static DEVICE int quarter(int fragment) { return weight_quarter(threadIdx.x % WAVE, fragment); }
};

KERNEL(THREADS, THREADS > 128 ? 1 : 3)
scan_chunks(Operands operands, const Chunk* chunks, const Steps* all_steps) {
  __shared__ SharedRows inputs[WAYS];
  __shared__ Outputs from_states[STATE_PARTS], from_chunk;
  __shared__ Decays decays;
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
  const int first_time = threadIdx.x / CHANNELS * OWN_TOKENS, quarter = threadIdx.x % 4;
  auto own_time = [&](int i) { return CHUNK % LANES ? (first_time + i) % CHUNK : first_time + i; };
  auto to_split = [](int i) { return (i * THREADS + threadIdx.x) % QUARTERS_TO_SPLIT / 4; };
  Eight next_u[OWN_QUARTERS], next_factors[OWN_QUARTERS];
  float next_decays[OWN_DECAYS];
  auto fetch = [&](int first) {
    const Steps& steps = all_steps[(i64)smaller(first / CHUNK, chunk_count - 1) * heads];
    UNROLL for (int i = 0; i < OWN_QUARTERS; ++i) {
      const int own = first_channel + smaller<int>(to_split(i) % CHANNELS, channel_count - 1);
      const Series own_u(operands.u, first_row, own);
      UNROLL for (int j = 0; j < SLICE; ++j) {
        next_u[i].at[j] = own_u[smaller(first + quarter * SLICE + j, operands.length - 1)];
      }
      next_factors[i] = steps.factors[to_split(i) / CHANNELS][quarter];
    }
    UNROLL for (int i = 0; i < OWN_DECAYS; ++i) {
      next_decays[i] = ((const float*)&steps.decays)[(i * THREADS + threadIdx.x) % DECAY_FLOATS];
    }
  };
  auto stage = [&] {
    UNROLL for (int i = 0; i < OWN_QUARTERS; ++i) {
      if (QUARTERS_TO_SPLIT % THREADS && i * THREADS + threadIdx.x >= QUARTERS_TO_SPLIT) break;
      UNROLL for (int j = 0; j < SLICE; ++j) next_u[i].at[j] *= next_factors[i].at[j];
      inputs[to_split(i) / CHANNELS].split(to_split(i) % CHANNELS, next_u[i]);
    }
    UNROLL for (int i = 0; i < OWN_DECAYS; ++i) {
      const int index = i * THREADS + threadIdx.x;
      if (index < DECAY_FLOATS) ((float*)&decays)[index] = next_decays[i];
    }
  };
  fetch(0);

  Square b, c;
  Mixing mixing[OWN_TILES];
  c.fetch(chunks->c[wave]);
  b.fetch(chunks->b[wave]);
  UNROLL for (int i = 0; i < OWN_TILES; ++i) mixing[i].fetch(*chunks, i * STATE_PARTS + wave);

  // Zeros stay where there is no channel or no state.
  float h[SIDE_TILES][TILE_SUMS] = {};
  auto move_state = [&](bool to_registers) {
    const i64 first_state_row = sequence * heads * operands.head_channels + first_channel;
    for_each_sum<SIDE_TILES>([&](int tile, int i, int row, int n) {
      if (row >= channel_count || wave * SIDE + n >= STATE) return;
      float* stored = operands.state.address(first_state_row + row, wave * SIDE + n);
      if (to_registers) h[tile][i] = *stored;
      if (!to_registers) *stored = h[tile][i];
    });
  };
  move_state(true);

  // Each operand of the next chunk is fetched as soon as this chunk's has been used.
  for (int first = 0; first < operands.length; first += CHUNK) {
    const Chunk& following = chunks[smaller(first / CHUNK + 1, chunk_count - 1)];
    stage();
    fetch(first + CHUNK);
    float own_u[OWN_TOKENS], own_gate[OWN_TOKENS];
    UNROLL for (int i = 0; i < OWN_TOKENS; ++i) {
      const int time = smaller(first + first_time + i, operands.length - 1);
      own_u[i] = u[time];
      own_gate[i] = gate[time];
    }
    const Product<SIDE_TILES> carried(split_sums(h), c);
    c.fetch(following.c[wave]);
    __syncthreads();

    from_states[wave].store(carried);
    UNROLL for (int i = 0; i < OWN_TILES; ++i) {
      const int tile = i * STATE_PARTS + wave;
      if (SIDE_TILES % STATE_PARTS && tile >= SIDE_TILES) break;
      mixing[i].split(decays);
      mixing[i].fetch(following, tile);
      from_chunk.store(Product<1>(inputs[TO_OUTPUTS].load(), mixing[i]), tile * TILE_TOKENS);
    }
    const Product<SIDE_TILES> added(inputs[TO_STATE].load(), b);
    b.fetch(following.b[wave]);
    const float decay = fast_exp2(at_time(decays.exponent, CHUNK - 1));
    for_each_sum<SIDE_TILES>([&](int tile, int i, int, int) {
      h[tile][i] = fmaf(decay, h[tile][i], added.at[tile][i]);
    });
    float state_factors[OWN_TOKENS], chunk_factors[OWN_TOKENS];
    UNROLL for (int i = 0; i < OWN_TOKENS; ++i) {
      state_factors[i] = ((const float*)decays.state_factor)[own_time(i)];
      chunk_factors[i] = ((const float*)decays.overlap_down)[own_time(i)];
    }
    __syncthreads();

    float ys[OWN_TOKENS];
    UNROLL for (int i = 0; i < OWN_TOKENS; ++i) {
      const int time = own_time(i);
      float y = from_states[0].at[column][time];
      UNROLL for (int part = 1; part < STATE_PARTS; ++part) y += from_states[part].at[column][time];
      y = fmaf(state_factors[i], y, chunk_factors[i] * from_chunk.at[column][time]);
      ys[i] = fmaf(skip, own_u[i], y);
    }
    if (operands.gate) {
      UNROLL for (int i = 0; i < OWN_TOKENS; ++i) ys[i] *= silu(own_gate[i]);
    }
    UNROLL for (int i = 0; i < OWN_TOKENS; ++i) {
      const int time = first_time + i;
      const bool inside = (CHUNK % LANES == 0 || time < CHUNK) && first + time < operands.length;
      if (inside && column < channel_count) out[first + time] = ys[i];
    }
  }
  move_state(false);
}
