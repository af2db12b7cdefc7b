// The router's logits, and from them the experts of each token and their shares of it.

#include "common/portable.h"
#include "common/reduce.h"

constexpr int THREADS = 256;
constexpr int WARP = 32;
constexpr int MOST_EXPERTS = 1024;
constexpr float NO_SCORE = -3e38f;

struct Routing {
  int sigmoid, normalised, chosen, groups, kept_groups;
  float factor;
};

// A block takes SIDE tokens and SIDE experts, and its threads share the columns.
template <int SIDE>
DEVICE void multiply_tile(View x, View router, View logits, int tokens, int experts, int width) {
  __shared__ float of_warp[THREADS / WARP][SIDE * SIDE];
  const int first_token = blockIdx.x / ceil_div(experts, SIDE) * SIDE;
  const int first_expert = blockIdx.x % ceil_div(experts, SIDE) * SIDE;
  admit_next_kernel();
  if (SIDE == 1 && threadIdx.x * WARP < width) {
    prefetch_word(router.address(first_expert, threadIdx.x * WARP));
  }
  await_previous_kernel();
  float sums[SIDE * SIDE] = {};
  _Pragma("unroll 2") for (int column = threadIdx.x; column < width; column += THREADS) {
    float inputs[SIDE], weights[SIDE];
    UNROLL for (int i = 0; i < SIDE; ++i) {
      inputs[i] = x(smaller(first_token + i, tokens - 1), column);
      weights[i] = router(smaller(first_expert + i, experts - 1), column);
    }
    UNROLL for (int i = 0; i < SIDE * SIDE; ++i) {
      sums[i] = fmaf(inputs[i / SIDE], weights[i % SIDE], sums[i]);
    }
  }
  UNROLL for (int i = 0; i < SIDE * SIDE; ++i) {
    const float sum = reduce_lanes<WARP>(sums[i], Sum());
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP][i] = sum;
  }
  __syncthreads();
  const int token = first_token + threadIdx.x / SIDE, expert = first_expert + threadIdx.x % SIDE;
  if (threadIdx.x >= SIDE * SIDE || token >= tokens || expert >= experts) return;
  float logit = 0.0f;
  UNROLL for (int warp = 0; warp < THREADS / WARP; ++warp) logit += of_warp[warp][threadIdx.x];
  logits(token, expert) = logit;
}

// Both add up in the same order, so that a token's logits don't depend on the tokens beside it.
KERNEL(THREADS, 1)
router_logit(View x, View router, View logits, int tokens, int experts, int width) {
  multiply_tile<1>(x, router, logits, tokens, experts, width);
}

KERNEL(THREADS, 1)
router_tile(View x, View router, View logits, int tokens, int experts, int width) {
  multiply_tile<8>(x, router, logits, tokens, experts, width);
}

// Counts the values that come before this one. Of equal values, the first wins.
DEVICE int rank_of(const float* values, int count, int own) {
  int rank = 0;
  UNROLL_BY_4 for (int other = 0; other < count; ++other) {
    rank += values[other] > values[own] || (values[other] == values[own] && other < own);
  }
  return rank;
}

DEVICE float best_two(const float* values, int count) {
  float first = NO_SCORE, second = NO_SCORE;
  for (int i = 0; i < count; ++i) {
    second = fmaxf(second, fminf(first, values[i]));
    first = fmaxf(first, values[i]);
  }
  return first + second;
}

// A block takes one token, and replaces its logits in `out` with the shares.
KERNEL(THREADS, 1) route(View correction, Routing routing, View out, View chosen, int experts) {
  // Experts are chosen by `merits`, and weighted by `scores`.
  __shared__ float merits[MOST_EXPERTS], scores[MOST_EXPERTS], group_merits[MOST_EXPERTS / 2];
  begin_kernel();
  float peak = NO_SCORE;
  for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
    peak = fmaxf(peak, merits[expert] = out(blockIdx.x, expert));
  }
  peak = reduce_block<THREADS>(peak, Largest());

  float mass = 0.0f;
  for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
    float merit = merits[expert];
    mass += scores[expert] = routing.sigmoid ? 1.0f / (1.0f + expf(-merit)) : expf(merit - peak);
    if (routing.sigmoid) merit = scores[expert];
    if (correction) merit += *correction.address(0, expert);
    // A NaN has no rank, and would leave a place in `chosen` unwritten. Its share stays NaN.
    merits[expert] = merit == merit ? merit : -NO_SCORE;
  }
  mass = reduce_block<THREADS>(mass, Sum());

  if (routing.kept_groups < routing.groups) {
    const int size = experts / routing.groups;
    for (int group = threadIdx.x; group < routing.groups; group += THREADS) {
      group_merits[group] = best_two(merits + group * size, size);
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
      if (rank_of(group_merits, routing.groups, expert / size) >= routing.kept_groups)
        merits[expert] = NO_SCORE;
    }
    __syncthreads();
  }

  float chosen_mass = 0.0f;
  for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
    const int rank = rank_of(merits, experts, expert);
    if (rank >= routing.chosen) {
      scores[expert] = 0.0f;
    } else {
      chosen((i64)blockIdx.x * routing.chosen + rank, 0) = float_of(expert);
    }
    chosen_mass += scores[expert];
  }
  chosen_mass = reduce_block<THREADS>(chosen_mass, Sum()) + 1e-20f;
  const float divisor = routing.normalised ? chosen_mass : routing.sigmoid ? 1.0f : mass;
  for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
    out(blockIdx.x, expert) = scores[expert] / divisor * routing.factor;
  }
}
