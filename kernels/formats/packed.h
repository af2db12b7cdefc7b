// A packed matrix in device memory. The host defines what format.h needs, and GROUP, the inputs
// that share a scale (0 for a whole row). dtypesweep/backends/gpu/layout.py is the twin.
//
// The matrix is cut into tiles of 8 rows, and along its inputs into K-tiles of 128. Padding holds
// code 0. One K-tile of one tile is 32 slots of 32 codes, a slot for each thread of a warp:
//
//             |<------------------ one K-tile ------------------>|
//             | quarter 0  | quarter 1  | quarter 2  | quarter 3 |
//     row 0   |   slot 0   |   slot 1   |   slot 2   |   slot 3  |   next K-tile ...
//     row 1   |   slot 4   |   slot 5   |   slot 6   |   slot 7  |
//      ...
//     row 7   |   slot 28  |   slot 29  |   slot 30  |   slot 31 |
//
// A slot's codes are a bit stream of BITS words. In memory the slots take turns, LOAD_WORDS words
// each, so that a warp's loads are consecutive:
//
//     [tile][K-tile][BITS / LOAD_WORDS][slot][LOAD_WORDS]
//
// A warp is 32 consecutive threads on every vendor, so half of a wave that is 64 wide.

constexpr int TILE_ROWS = 8;

#include "formats/format.h"

constexpr int WARP = 32;
constexpr int QUARTERS = 4;
constexpr int QUARTER = 32;
constexpr int K_TILE = QUARTERS * QUARTER;
constexpr int LOAD_WORDS = BITS % 4 == 0 ? 4 : BITS % 2 == 0 ? 2 : 1;

constexpr int RUNS_PER_K_TILE = QUARTER / RUN;

// A quarter lies within one group, unless groups end at odd multiples of 16.
constexpr int SEGMENT = GROUP % QUARTER == 0 ? QUARTER : 16;
constexpr int SEGMENTS = QUARTER / SEGMENT;
constexpr int RUN_SEGMENTS = (RUN + SEGMENT - 1) / SEGMENT;

typedef RunOf<u32> Run;

DEVICE u32 group_of(u32 column) { return GROUP ? column / (GROUP ? GROUP : 1u) : 0; }

// One slot along a row. Offsets within a row fit in 32 bits, which keeps addressing cheap.
struct RowCursor {
  u32* slot;
  RowScales<Scaling::Word> scales;
  u32 quarter;

  // `word` and `index` count the slot's words and runs along the whole row.
  DEVICE u32& word(u32 word) const {
    return slot[word / LOAD_WORDS * WARP * LOAD_WORDS + word % LOAD_WORDS];
  }

  template <typename Scales = Scaling>
  DEVICE Run run(u32 index, LoadOrder order = ANY_TIME) const {
    const u32* start = slot + index * (RUN_WORDS * WARP);
    Run run;
    UNROLL for (int first = 0; first < RUN_WORDS; first += LOAD_WORDS) {
      const Words<LOAD_WORDS> loaded =
          load_once((const Words<LOAD_WORDS>*)(start + first * WARP), order);
      UNROLL for (int i = 0; i < LOAD_WORDS; ++i) run.words[first + i] = loaded.at[i];
    }
    if constexpr (Format::TAIL_BITS > 0) {
      run.words[RUN_WORDS] =
          Scales::tail(index * QUARTERS + quarter, [&](u32 i) { return scales[i].value(); });
    }
    return run;
  }

  DEVICE Scaling::Stored stored_scales(u32 column) const {
    return Scaling::fetch(scales, group_of(column));
  }

  DEVICE Affine affine(u32 column) const { return Scaling::decode(stored_scales(column)); }
};

struct Packed {
  u32* codes;
  Scaling::Word* scales;  // [tile][word][row of the tile], as the offsets are
  float* offsets;
  int rows, columns, k_tiles, scale_words;
  float tensor_scale;

  DEVICE int tiles() const { return ceil_div(rows, TILE_ROWS); }
  DEVICE u32* tile(u32 index) const { return codes + (u64)index * (u32)(k_tiles * BITS * WARP); }

  DEVICE u64 scale_index(u32 row, u32 word) const {
    return (u64)(row / TILE_ROWS) * (u32)(scale_words * TILE_ROWS) + word * TILE_ROWS +
           row % TILE_ROWS;
  }

  // Rows past the last tile are read from that tile, and their results dropped.
  DEVICE RowCursor cursor(u32 row, u32 quarter) const {
    row = smaller<u32>(row, (tiles() - 1) * TILE_ROWS + row % TILE_ROWS);
    const u64 first = scale_index(row, 0);
    u32* slot = tile(row / TILE_ROWS) + (row % TILE_ROWS * QUARTERS + quarter) * LOAD_WORDS;
    return {opaque(slot), {opaque(scales + first), opaque(offsets + first), tensor_scale}, quarter};
  }
};

DEVICE u32 first_column(u32 run_index, u32 quarter) {
  return run_index / RUNS_PER_K_TILE * K_TILE + quarter * QUARTER +
         run_index % RUNS_PER_K_TILE * RUN;
}
