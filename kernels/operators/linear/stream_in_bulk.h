// The InputStream of stream_by_threads.h, by Hopper's copy engine. A stage is a whole K-tile, and
// waves never meet, so that some can scale their sums while others keep the cores busy.

#include "vendors/cuda/bulk_copy.h"

constexpr int STAGES_AHEAD = 3;
// One more is left for waves that lag.
constexpr int STAGES = STAGES_AHEAD + 1;

class InputStream {
 public:
  DEVICE InputStream(const SplitKTile* source, int k_tiles) : source(source), k_tiles(k_tiles) {
    if (threadIdx.x < STAGES) {
      stage(threadIdx.x).filled.expect_arrivals(1);
      stage(threadIdx.x).emptied.expect_arrivals(THREADS);
    }
    __syncthreads();
  }

  DEVICE void start() { UNROLL for (int ahead = 0; ahead < STAGES_AHEAD; ++ahead) fill(ahead); }

  DEVICE const FragmentPair* open_slice(u32 k_tile, int slice) {
    if (slice == 0) stage(k_tile).filled.await_round(k_tile / STAGES);
    return stage(k_tile).inputs.slices[slice];
  }

  DEVICE void close_slice(int) {}
  DEVICE const TokenFactors& factors(u32 k_tile) const { return stage(k_tile).inputs.factors; }

  DEVICE void close_k_tile(u32 k_tile) {
    stage(k_tile).emptied.arrive();
    fill(k_tile + STAGES_AHEAD);
  }

 private:
  struct alignas(128) Stage {
    SplitKTile inputs;
    Barrier filled, emptied;
  };

  const SplitKTile* source;
  u32 k_tiles;

  static DEVICE Stage& stage(u32 k_tile) {
    __shared__ Stage stages[STAGES];
    return stages[k_tile % STAGES];
  }

  DEVICE void fill(u32 k_tile) {
    if (threadIdx.x != 0 || k_tile >= k_tiles) return;
    Stage& into = stage(k_tile);
    if (k_tile >= STAGES) into.emptied.await_round(k_tile / STAGES - 1);
    copy_in_bulk(into.inputs, source[k_tile], into.filled);
  }
};
