// Brings a block's inputs through shared memory. Every thread copies a part of each stage, and the
// block meets once a stage. K-tiles count from the block's first.

constexpr int STAGES = COPY_GROUPS_AHEAD + 1;
constexpr int STAGE_SLICES = 64 / BLOCK_TOKENS;
constexpr int STAGE_SLOTS = STAGE_SLICES * SLICE_SLOTS;
constexpr int STAGES_PER_K_TILE = SLICES_PER_K_TILE / STAGE_SLICES;

class InputStream {
 public:
  DEVICE InputStream(const SplitKTile* source, int k_tiles)
      : source(source), stage_count(k_tiles * STAGES_PER_K_TILE) {}

  DEVICE void start() {
    UNROLL for (int ahead = 0; ahead < COPY_GROUPS_AHEAD; ++ahead) begin_stage(ahead);
    land_stage(0);
  }

  DEVICE const FragmentPair* open_slice(int, int slice) {
    if (slice % STAGE_SLICES == 0) {
      await_copy_groups<COPY_GROUPS_AHEAD - 1>();
      __syncthreads();
      begin_stage(stage + COPY_GROUPS_AHEAD);
    }
    return slots(stage) + slice % STAGE_SLICES * SLICE_SLOTS;
  }

  DEVICE void close_slice(int slice) {
    if ((slice + 1) % STAGE_SLICES == 0) land_stage(++stage);
  }

  DEVICE const TokenFactors& factors(int k_tile) const { return source[k_tile].factors; }
  DEVICE void close_k_tile(int) {}

 private:
  const SplitKTile* source;
  int stage_count, stage = 0;
  Copy copies[STAGE_SLOTS / THREADS];

  static DEVICE FragmentPair* slots(int stage) {
    __shared__ FragmentPair stages[STAGES][STAGE_SLOTS];
    return stages[stage % STAGES];
  }

  DEVICE void begin_stage(int wanted) {
    const u32 index = index_to_fetch(wanted, stage_count);
    if ((int)index < stage_count) {
      const FragmentPair* first =
          source[index / STAGES_PER_K_TILE].slices[index % STAGES_PER_K_TILE * STAGE_SLICES];
      UNROLL for (int i = 0; i < STAGE_SLOTS; i += THREADS) {
        copies[i / THREADS].begin(slots(index) + i + threadIdx.x, first + i + threadIdx.x);
      }
    }
    end_copy_group();
  }

  DEVICE void land_stage(int index) {
    UNROLL for (int i = 0; i < STAGE_SLOTS; i += THREADS) {
      copies[i / THREADS].land(slots(index) + i + threadIdx.x);
    }
  }
};
