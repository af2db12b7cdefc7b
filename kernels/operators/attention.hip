// Causal attention over a cache, in three launches: append_to_cache, attention, finish_attention.
//
// A query is one token of one head, and the heads that share a KV head go together. A block takes
// QUERIES of them through the keys, KEYS at a time, with a running softmax (as in FlashAttention),
// so that no matrix of scores is stored. A thread has ROWS queries, 4 keys and every SIDE-th
// channel. With few queries, `splits` blocks take turns at the keys, and finish_attention merges
// their parts.

#include "common/portable.h"
#include "common/activations.h"
#include "common/reduce.h"

constexpr int THREADS = 256;
constexpr int SIDE = 16;
constexpr int QUERIES = SIDE * ROWS;
constexpr int KEYS = SIDE * 4;
constexpr int COLUMNS = (HEAD_WIDTH + SIDE - 1) / SIDE;
// Rows of shared memory are this much longer, to spread a column over the banks.
constexpr int PADDING = 4;
// The peak of no scores. It is finite, so that differences from it are never NaN.
constexpr float NO_SCORE = -3e38f;

struct Operands {
  // A row of `parts` is a split's weighted sums for one query, then its peak and its mass.
  View q, k, v, keys, values, past, out, parts;
  int sequences, length, window, kv_heads, group, splits;
  float scale;

  DEVICE int cached() const { return smaller((int)past(0, 0), window - length); }
  DEVICE i64 all_queries() const { return (i64)sequences * length * kv_heads * group; }
  DEVICE float weight(float score, float peak) const {
    return fast_exp2((score - peak) * (scale * LOG2_E));
  }
};

KERNEL(THREADS, 1) append_to_cache(Operands operands) {
  begin_kernel();
  const int columns = operands.kv_heads * HEAD_WIDTH, column = global_thread() % columns;
  const i64 row = global_thread() / columns, sequence = row / operands.length;
  if (sequence >= operands.sequences) return;
  const i64 place = sequence * operands.window + operands.cached() + row % operands.length;
  operands.keys(place, column) = operands.k(row, column);
  operands.values(place, column) = operands.v(row, column);
}

KERNEL(THREADS, HEAD_WIDTH > 128 ? 1 : 2) attention(Operands operands) {
  __shared__ Words<4> staged_keys[SIDE][(KEYS + PADDING) / 4];
  __shared__ Words<ROWS> staged_queries[SIDE][(QUERIES + PADDING) / ROWS];
  __shared__ Words<ROWS> weights[KEYS][(QUERIES + PADDING) / ROWS];
  __shared__ float staged_values[SIDE][COLUMNS * SIDE];
  begin_kernel();
  const int across = threadIdx.x % SIDE, down = threadIdx.x / SIDE, group = operands.group;
  const int queries = operands.length * group, tiles = ceil_div(queries, QUERIES);
  const int split = blockIdx.x % operands.splits;
  // The last queries have the most keys, so they start first.
  const int first_query = (tiles - 1 - blockIdx.x / operands.splits % tiles) * QUERIES;
  const int kv_head = blockIdx.x / operands.splits / tiles % operands.kv_heads;
  const i64 sequence = blockIdx.x / operands.splits / tiles / operands.kv_heads;
  const int cached = operands.cached();
  const int keys = cached + (smaller(first_query + QUERIES, queries) - 1) / group + 1;
  const View own_keys = {operands.keys.address(sequence * operands.window, kv_head * HEAD_WIDTH),
                         operands.keys.stride};
  const View own_values = {
      operands.values.address(sequence * operands.window, kv_head * HEAD_WIDTH),
      operands.values.stride};

  // Queries and keys past the end repeat the last, and their results are dropped.
  const float* query_sources[ROWS];
  int last_key[ROWS];
  float peak[ROWS], mass[ROWS] = {}, sums[ROWS][COLUMNS] = {};
  UNROLL for (int i = 0; i < ROWS; ++i) {
    const int query = smaller(first_query + down * ROWS + i, queries - 1);
    query_sources[i] = operands.q.address(sequence * operands.length + query / group,
                                          (kv_head * group + query % group) * HEAD_WIDTH);
    last_key[i] = cached + query / group;
    peak[i] = NO_SCORE;
  }

  for (int first_key = split * KEYS; first_key < keys; first_key += operands.splits * KEYS) {
    float scores[ROWS][4] = {};
    NO_UNROLL for (int first = 0; first < HEAD_WIDTH; first += SIDE) {
      const bool inside = first + across < HEAD_WIDTH;
      const int channel = smaller(first + across, HEAD_WIDTH - 1);
      Words<ROWS> query;
      Words<4> key;
      UNROLL for (int i = 0; i < ROWS; ++i) query.at[i] =
          bits_of(query_sources[i][channel]) * inside;
      UNROLL for (int j = 0; j < 4; ++j) {
        key.at[j] =
            bits_of(own_keys(smaller(first_key + down * 4 + j, keys - 1), channel)) * inside;
      }
      staged_queries[across][down] = query;
      staged_keys[across][down] = key;
      __syncthreads();
      UNROLL for (int step = 0; step < SIDE; ++step) {
        query = staged_queries[step][down];
        key = staged_keys[step][across];
        UNROLL for (int n = 0; n < ROWS * 4; ++n) {
          float& score = scores[n / 4][n % 4];
          score = fmaf(float_of(query.at[n / 4]), float_of(key.at[n % 4]), score);
        }
      }
      __syncthreads();
    }

    UNROLL for (int i = 0; i < ROWS; ++i) {
      const int seen = last_key[i] + 1 - (first_key + across * 4);
      float new_peak = peak[i];
      UNROLL for (int j = 0; j < 4; ++j) new_peak =
          j < seen ? fmaxf(new_peak, scores[i][j]) : new_peak;
      new_peak = reduce_lanes<SIDE>(new_peak, Largest());
      const float fade = operands.weight(peak[i], new_peak);
      peak[i] = new_peak;
      mass[i] *= fade;
      UNROLL for (int c = 0; c < COLUMNS; ++c) sums[i][c] *= fade;
      UNROLL for (int j = 0; j < 4; ++j) {
        const float weight = j < seen ? operands.weight(scores[i][j], new_peak) : 0.0f;
        mass[i] += weight;
        weights[across * 4 + j][down].at[i] = bits_of(weight);
      }
    }

    NO_UNROLL for (int first = 0; first < KEYS && first_key + first < keys; first += SIDE) {
      const int key = smaller(first_key + first + down, keys - 1);
      UNROLL for (int c = 0; c < COLUMNS; ++c) {
        const int channel = c * SIDE + across;
        staged_values[down][channel] = own_values(key, smaller(channel, HEAD_WIDTH - 1));
      }
      __syncthreads();
      UNROLL for (int step = 0; step < SIDE; ++step) {
        const Words<ROWS> weight = weights[first + step][down];
        UNROLL for (int c = 0; c < COLUMNS; ++c) {
          const float value = staged_values[step][c * SIDE + across];
          UNROLL for (int i = 0; i < ROWS; ++i) sums[i][c] =
              fmaf(float_of(weight.at[i]), value, sums[i][c]);
        }
        if (step % 4 == 3) stop_hoisting();
      }
      __syncthreads();
    }
  }

  UNROLL for (int i = 0; i < ROWS; ++i) {
    const float whole_mass = reduce_lanes<SIDE>(mass[i], Sum());
    const int query = first_query + down * ROWS + i;
    if (query >= queries) continue;
    const i64 row = sequence * operands.length + query / group;
    const int head = kv_head * group + query % group;
    const bool is_part = operands.splits > 1;
    const i64 part = split * operands.all_queries() + row * operands.kv_heads * group + head;
    float* result =
        is_part ? operands.parts.address(part, 0) : operands.out.address(row, head * HEAD_WIDTH);
    UNROLL for (int c = 0; c < COLUMNS; ++c) {
      const int channel = c * SIDE + across;
      if (channel < HEAD_WIDTH) result[channel] = is_part ? sums[i][c] : sums[i][c] / whole_mass;
    }
    if (is_part && across < 2) result[HEAD_WIDTH + across] = across ? whole_mass : peak[i];
  }
}

// One thread an output. The first also counts the new tokens as cached.
KERNEL(THREADS, 1) finish_attention(Operands operands) {
  begin_kernel();
  if (global_thread() == 0) operands.past(0, 0) = operands.cached() + operands.length;
  const i64 query = global_thread() / HEAD_WIDTH, queries = operands.all_queries();
  const int channel = global_thread() % HEAD_WIDTH, heads = operands.kv_heads * operands.group;
  if (operands.splits == 1 || query >= queries) return;
  float peak = NO_SCORE, mass = 0.0f, sum = 0.0f;
  for (int split = 0; split < operands.splits; ++split) {
    peak = fmaxf(peak, operands.parts(split * queries + query, HEAD_WIDTH));
  }
  for (int split = 0; split < operands.splits; ++split) {
    const float* part = operands.parts.address(split * queries + query, 0);
    const float weight = operands.weight(part[HEAD_WIDTH], peak);
    mass = fmaf(weight, part[HEAD_WIDTH + 1], mass);
    sum = fmaf(weight, part[channel], sum);
  }
  operands.out(query / heads, query % heads * HEAD_WIDTH + channel) = sum / mass;
}
