// Causal attention over a cache. `append` runs first, so that the others find the new tokens there.

#include "cpu/kernel.h"
#include "cpu/panel.h"
#include "common/activations.h"

constexpr int KEYS_AT_ONCE = 96;

struct Operands {
  View q, k, v, keys, values, past, out;
  // `group` is the query heads that share a KV head.
  i64 sequences, length, window, kv_heads, group, width;
  double scale;

  // Counts the keys that a new token sees.
  DEVICE i64 seen_by(i64 time) const { return (i64)past(0, 0) - length + time + 1; }

  // Scores are scaled only now, since the difference of two large ones is exact.
  DEVICE Floats weights(Floats scores, Floats peak) const {
    return fast_exp2((scores - peak) * (float)(scale * LOG2_E));
  }
};

// There is one task.
struct Append : Operands {
  DEVICE void run(i64, Floats*) const {
    const i64 before = smaller((i64)past(0, 0), window - length), columns = kv_heads * width;
    for (i64 token = 0; token < sequences * length; ++token) {
      const i64 place = token / length * window + before + token % length;
      for (i64 i = 0; i < columns; i += LANES) {
        store(&keys(place, i), load(&k(token, i), columns - i), columns - i);
        store(&values(place, i), load(&v(token, i), columns - i), columns - i);
      }
    }
    past(0, 0) = before + length;
  }
};
KERNEL(append, Append)

// A task is 64 queries of one KV head, each in a lane, with a running softmax. The scratch holds
// three panels: the queries, their outputs, and the scores of some keys.
struct AttendByPanels : Operands {
  DEVICE void run(i64 task, Floats* scratch) const {
    // The last queries see the most, and so go first.
    const i64 all_heads = sequences * kv_heads, sequence = task % all_heads / kv_heads,
              kv_head = task % kv_heads;
    const i64 first = (ceil_div(length * group, PANEL_LANES) - 1 - task / all_heads) * PANEL_LANES;
    const i64 count = smaller<i64>(PANEL_LANES, length * group - first);
    auto place = [&](View heads, i64 query) {
      return &heads(sequence * length + query / group, (kv_head * group + query % group) * width);
    };
    Floats *queries = scratch, *sums = queries + width * PANEL_VECTORS,
           *scores = sums + width * PANEL_VECTORS;
    Floats peaks[PANEL_VECTORS], masses[PANEL_VECTORS] = {};
    Ints seen[PANEL_VECTORS];
    for (i64 lane = 0; lane < PANEL_LANES; ++lane) {
      const i64 query = first + smaller(lane, count - 1);
      const float* source = place(q, query);
      for (i64 i = 0; i < width; ++i) ((float*)queries)[i * PANEL_LANES + lane] = source[i];
      ((int*)seen)[lane] = seen_by(query / group);
      ((float*)peaks)[lane] = -INFINITE;
    }

    const i64 end = seen_by((first + count - 1) / group);
    for (i64 key = 0; key < end; key += KEYS_AT_ONCE) {
      const i64 taken = smaller<i64>(KEYS_AT_ONCE, end - key), row = sequence * window + key;
      multiply({&keys(row, kv_head * width), taken, keys.stride, 1}, queries, width, scores, false,
               [] {});
      NO_UNROLL for (int v = 0; v < PANEL_VECTORS; ++v) {
        Floats peak = peaks[v], mass = 0;
        for (int i = 0; i < taken; ++i) {
          Floats& score = scores[i * PANEL_VECTORS + v];
          score = (int)key + i < seen[v] ? score : -INFINITE;
          peak = fmaxf(score, peak);
        }
        for (int i = 0; i < taken; ++i) {
          mass += scores[i * PANEL_VECTORS + v] = weights(scores[i * PANEL_VECTORS + v], peak);
        }
        const Floats kept = weights(peaks[v], peak);
        for (i64 i = 0; key && i < width; ++i) sums[i * PANEL_VECTORS + v] *= kept;
        masses[v] = fmaf(masses[v], kept, mass), peaks[v] = peak;
      }
      multiply({&values(row, kv_head * width), width, 1, values.stride}, scores, taken, sums,
               key > 0, [] {});
    }

    for (i64 i = 0; i < width * PANEL_VECTORS; ++i) sums[i] /= masses[i % PANEL_VECTORS];
    for (i64 lane = 0; lane < count; ++lane) {
      float* target = place(out, first + lane);
      for (i64 i = 0; i < width; ++i) target[i] = ((float*)sums)[i * PANEL_LANES + lane];
    }
  }
};
KERNEL(attend_by_panels, AttendByPanels)

// For too few queries to fill a panel. A task is one of them, and the scratch holds all its scores.
struct AttendByRows : Operands {
  static constexpr int HELD = VECTOR_REGISTERS / 2 > 4 ? 4 : VECTOR_REGISTERS / 2;

  DEVICE void run(i64 task, Floats* scores) const {
    const i64 token = task / (kv_heads * group), head = task % (kv_heads * group);
    const i64 seen = seen_by(token % length), vectors = ceil_div(seen, LANES);
    const float* query = &q(token, head * width);
    const View own_keys = {&keys(token / length * window, head / group * width), keys.stride};
    const View own_values = {&values(token / length * window, head / group * width), values.stride};

    Floats peaks = -INFINITE, masses = 0;
    for (i64 key = 0; key < seen; key += LANES) {
      Floats products[LANES] = {};
      for (i64 i = 0; i < width; i += LANES) {
        const Floats part = load(query + i, width - i);
        UNROLL for (int j = 0; j < LANES; ++j) {
          __builtin_prefetch(own_keys.address(key + LANES + j, i));
          products[j] =
              fmaf(part, load(&own_keys(smaller(key + j, seen - 1), i), width - i), products[j]);
        }
      }
      // Each round halves the lanes that a key's sum is spread over.
      UNROLL for (int half = LANES / 2; half; half /= 2) {
        UNROLL for (int j = 0; j < half; ++j) {
          products[j] = even_lanes(products[2 * j], products[2 * j + 1]) +
                        odd_lanes(products[2 * j], products[2 * j + 1]);
        }
      }
      scores[key / LANES] = LANE < (int)(seen - key) ? products[0] : -INFINITE;
      peaks = fmaxf(scores[key / LANES], peaks);
    }
    const float peak = largest_of(peaks);
    for (i64 i = 0; i < vectors; ++i) masses += scores[i] = weights(scores[i], peak);
    const float mass = sum_of(masses);

    for (i64 first = 0; first < width; first += HELD * LANES) {
      Floats sums[HELD] = {};
      for (i64 key = 0; key < seen; ++key) {
        UNROLL for (int j = 0; j < HELD; ++j) {
          const i64 i = first + j * LANES;
          __builtin_prefetch(own_values.address(key + LANES, i));
          sums[j] =
              fmaf(load(own_values.address(key, i), width - i), ((float*)scores)[key], sums[j]);
        }
      }
      UNROLL for (int j = 0; j < HELD; ++j) {
        const i64 i = first + j * LANES;
        store(out.address(token, head * width + i), sums[j] / mass, width - i);
      }
    }
  }
};
KERNEL(attend_by_rows, AttendByRows)
