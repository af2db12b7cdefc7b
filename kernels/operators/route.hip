// Each expert's share of a token, one block a token. Of equal scores, the first wins.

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

// Counts the values that come before this one.
DEVICE int rank_of(const float* values, int count, int own) {
  int rank = 0;
  for (int other = 0; other < count; ++other) {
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

KERNEL(THREADS, 1)
route(View x, View router, View correction, Routing routing, View out, int experts, int width) {
  // Experts are chosen by `merits`, and weighted by `scores`.
  __shared__ float merits[MOST_EXPERTS], scores[MOST_EXPERTS], group_merits[MOST_EXPERTS / 2];
  begin_kernel();
  float peak = NO_SCORE;
  for (int first = 0; first < experts; first += THREADS / WARP) {
    const int expert = first + threadIdx.x / WARP;
    float logit = 0.0f;
    for (int column = threadIdx.x % WARP; column < width; column += WARP) {
      logit = fmaf(x(blockIdx.x, column), router(smaller(expert, experts - 1), column), logit);
    }
    logit = reduce_lanes<WARP>(logit, Sum());
    peak = fmaxf(peak, logit);
    if (expert < experts && threadIdx.x % WARP == 0) merits[expert] = logit;
  }
  peak = reduce_block<THREADS>(peak, Largest());

  float mass = 0.0f;
  for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
    const float logit = merits[expert];
    mass += scores[expert] = routing.sigmoid ? 1.0f / (1.0f + expf(-logit)) : expf(logit - peak);
    if (routing.sigmoid) merits[expert] = scores[expert];
    if (correction) merits[expert] += *correction.address(0, expert);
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
    if (rank_of(merits, experts, expert) >= routing.chosen) scores[expert] = 0.0f;
    chosen_mass += scores[expert];
  }
  chosen_mass = reduce_block<THREADS>(chosen_mass, Sum()) + 1e-20f;
  const float divisor = routing.normalised ? chosen_mass : routing.sigmoid ? 1.0f : mass;
  for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
    out(blockIdx.x, expert) = scores[expert] / divisor * routing.factor;
  }
}
