// Sorts pairs of a token and an expert into blocks that each have one expert, in a single block of
// threads. Their order within an expert varies from run to run, and changes no result.

#define BY_EXPERT 1

#include "common/portable.h"
#include "operators/linear/experts.h"

constexpr int THREADS = 1024;
constexpr int MOST_EXPERTS = THREADS;

KERNEL(THREADS, 1) sort_pairs(Experts experts, int count, int blocks, int block_pairs) {
  __shared__ int blocks_of[MOST_EXPERTS], next_place[MOST_EXPERTS];
  const int own = threadIdx.x;
  next_place[own] = 0;
  begin_kernel();
  for (int block = own; block < blocks; block += THREADS) experts.block_experts[block] = NO_EXPERT;
  __syncthreads();
  UNROLL_BY_4 for (int pair = own; pair < experts.pairs; pair += THREADS) {
    atomicAdd(&next_place[experts.of_pair(pair)], 1);
  }
  __syncthreads();
  const int own_pairs = next_place[own];
  blocks_of[own] = ceil_div(own_pairs, block_pairs);
  __syncthreads();

  if (own < count) {
    int first = 0;
    for (int earlier = 0; earlier < own; ++earlier) first += blocks_of[earlier];
    const int end = first + blocks_of[own];
    next_place[own] = first * block_pairs;
    for (int block = first; block < end; ++block) experts.block_experts[block] = own;
    for (int place = first * block_pairs + own_pairs; place < end * block_pairs; ++place) {
      experts.sorted[place] = experts.pairs;
    }
  }
  __syncthreads();
  UNROLL_BY_4 for (int pair = own; pair < experts.pairs; pair += THREADS) {
    experts.sorted[atomicAdd(&next_place[experts.of_pair(pair)], 1)] = pair;
  }
}
