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

  // The level less `zero`, at no cost beyond the level's own.
  DEVICE float centred(int index, float zero) const {
    if constexpr (Format::OFFSET && BITS <= NARROW_BITS) {
      return small_integer<BITS>(words, index * BITS, 0, zero);
    }
    return level(index);
  }
};

struct Affine {
  float scale, offset;

  DEVICE float operator()(float level) const {
    if (Format::OFFSET) return level * scale + offset;
    return Format::SCALED ? level * scale : level;
  }

  // Sums of levels can be scaled afterwards. They are counted from the level nearest to a weight
  // of zero, lest they cancel; what remains of the offset then multiplies the sum of the inputs.
  DEVICE float zero() const {
    if (!Format::OFFSET) return 0.0f;
    const float largest = (1 << (BITS <= NARROW_BITS ? BITS : 0)) - 1;
    return fminf(fmaxf(rintf(-offset * fast_reciprocal(scale)), 0.0f), largest);
  }

  DEVICE float remainder() const { return fmaf(zero(), scale, offset); }

  DEVICE float add_scaled(float total, float level_sum, float input_sum) const {
    total = fmaf(level_sum, scale, total);
    return Format::OFFSET ? fmaf(remainder(), input_sum, total) : total;
  }
};

DEVICE u32 group_of(u32 column) { return GROUP ? column / (GROUP ? GROUP : 1u) : 0; }

// One slot along a row. Offsets within a row fit in 32 bits, which keeps addressing cheap.
struct Cursor {
  u32* slot;
  const Format::Scale* scales;
  const float* offsets;

  // `word` and `index` count the slot's words and runs along the whole row.
  DEVICE u32& word(u32 word) const {
    return slot[word / LOAD_WORDS * TEAM * LOAD_WORDS + word % LOAD_WORDS];
  }

  DEVICE Run run(u32 index) const {
    const u32* start = slot + index * (RUN_WORDS * TEAM);
    Run run;
    UNROLL for (int first = 0; first < RUN_WORDS; first += LOAD_WORDS) {
      const Words<LOAD_WORDS> loaded = load_once((const Words<LOAD_WORDS>*)(start + first * TEAM));
      UNROLL for (int i = 0; i < LOAD_WORDS; ++i) run.words[first + i] = loaded.at[i];
    }
    return run;
  }

  DEVICE Affine affine(u32 column) const {
    if (!Format::SCALED) return {1.0f, 0.0f};
    const u32 index = group_of(column) * TILE_ROWS;
    return {Format::factor(scales[index]), Format::OFFSET ? offsets[index] : 0.0f};
  }
};

struct Packed {
  u32* codes;
  Format::Scale* scales;  // [tile][group][row of the tile], as the offsets are
  float* offsets;
  int rows, columns, steps, groups;

  DEVICE int tiles() const { return ceil_div(rows, TILE_ROWS); }
  DEVICE u32* tile(u32 index) const { return codes + (u64)index * (u32)(steps * BITS * TEAM); }

  DEVICE u64 scale_index(u32 row, u32 group) const {
    return (u64)(row / TILE_ROWS) * (u32)(groups * TILE_ROWS) + group * TILE_ROWS + row % TILE_ROWS;
  }

  // Rows past the last tile are read from that tile, and their results dropped.
  DEVICE Cursor cursor(u32 row, u32 quarter) const {
    row = smaller<u32>(row, (tiles() - 1) * TILE_ROWS + row % TILE_ROWS);
    const u64 first = scale_index(row, 0);
    u32* slot = tile(row / TILE_ROWS) + (row % TILE_ROWS * QUARTERS + quarter) * LOAD_WORDS;
    return {opaque(slot), opaque(scales + first), opaque(offsets + first)};
  }
};

DEVICE u32 first_column(u32 run_index, u32 quarter) {
  return run_index / RUNS_A_STEP * STEP + quarter * QUARTER + run_index % RUNS_A_STEP * RUN;
}
