// A packed matrix in device memory. The host defines FORMAT, a type of formats.h, and GROUP, the
// inputs that share a scale (0 for a whole row). dtypesweep/backends/gpu/layout.py is the twin.
//
// A tile is 8 rows, and a step is 128 inputs, in 4 quarters. One step of one tile is 32 slots,
// `row * 4 + quarter`, of 32 codes each. The slots' words are interleaved, so that a team of 32
// threads, one to a slot, reads consecutive memory. Padding holds code 0.

#include "formats.h"

typedef FORMAT Format;

constexpr int TEAM = 32;
constexpr int TILE_ROWS = 8;
constexpr int QUARTERS = 4;
constexpr int QUARTER = 32;
constexpr int STEP = QUARTERS * QUARTER;
constexpr int BITS = Format::BITS;
constexpr int LOAD_WORDS = BITS % 4 == 0 ? 4 : BITS % 2 == 0 ? 2 : 1;

// A run is the codes that a thread holds in registers at once.
constexpr int RUN = BITS <= 8 ? QUARTER : 8;
constexpr int RUNS_A_STEP = QUARTER / RUN;
constexpr int RUN_WORDS = RUN * BITS / 32;

// A quarter lies within one group, unless groups end at odd multiples of 16.
constexpr int SEGMENT = GROUP % QUARTER == 0 ? QUARTER : 16;
constexpr int SEGMENTS = QUARTER / SEGMENT;

struct Run {
  u32 words[RUN_WORDS];

  DEVICE float level(int index) const { return Format::level(words, index * BITS); }
};

struct Affine {
  float scale, offset;

  DEVICE float operator()(float level) const {
    if (Format::OFFSET) return level * scale + offset;
    return Format::SCALED ? level * scale : level;
  }

  // One rounding fewer than the host makes, and one instruction.
  DEVICE float fused(float level) const {
    return Format::OFFSET ? fmaf(level, scale, offset) : (*this)(level);
  }
};

struct Packed {
  u32* codes;
  Format::Scale* scales;  // [tile][group][row of the tile], as the offsets are
  float* offsets;
  int rows, columns, steps, groups;

  // Rows past the end are read as the last, and their results dropped.
  DEVICE int inside(int row) const { return smaller(row, rows - 1); }

  DEVICE u32* tile(int index) const { return codes + (i64)index * steps * BITS * TEAM; }

  DEVICE u32* slot(int row, int quarter) const {
    return tile(row / TILE_ROWS) + (row % TILE_ROWS * QUARTERS + quarter) * LOAD_WORDS;
  }

  DEVICE i64 scale_index(int row, int group) const {
    return ((i64)(row / TILE_ROWS) * groups + group) * TILE_ROWS + row % TILE_ROWS;
  }

  static DEVICE int group_of(u32 column) { return GROUP ? column / (GROUP ? GROUP : 1u) : 0; }

  DEVICE Affine affine(int row, int column) const {
    if (!Format::SCALED) return {1.0f, 0.0f};
    const i64 index = scale_index(row, group_of(column));
    return {Format::factor(scales[index]), Format::OFFSET ? offsets[index] : 0.0f};
  }
};

// Where a slot's word lies, counting its words along the whole row.
DEVICE i64 word_offset(int word) {
  return (i64)(word / LOAD_WORDS) * TEAM * LOAD_WORDS + word % LOAD_WORDS;
}

// `index` counts a slot's runs along the whole row.
DEVICE Run load_run(const u32* slot, int index) {
  const u32* start = slot + (i64)index * RUN_WORDS * TEAM;
  Run run;
  UNROLL for (int first = 0; first < RUN_WORDS; first += LOAD_WORDS) {
    const Words<LOAD_WORDS> loaded = load_once((const Words<LOAD_WORDS>*)(start + first * TEAM));
    UNROLL for (int i = 0; i < LOAD_WORDS; ++i) run.words[first + i] = loaded.at[i];
  }
  return run;
}

DEVICE int first_column(int run_index, int quarter) {
  return run_index / RUNS_A_STEP * STEP + quarter * QUARTER + run_index % RUNS_A_STEP * RUN;
}
