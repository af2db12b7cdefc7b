// A packed matrix in the host's memory. dtypesweep/backends/cpu/tiles.py is the twin.
//
// Each row is a bit stream of codes, padded to a multiple of 32 of them. The 16 rows of a tile take
// turns a word at a time, as do their scales and offsets, so that a vector holds one column:
//
//     [tile][word][row of the tile]

#include "cpu/panel.h"

constexpr int TILE_ROWS = LANES, PADDED_TO = 32;

struct Tiles {
  Bits* codes;
  void* scales;
  float* offsets;
  // `group` is the inputs that share a scale, and the words are those of a padded row.
  i64 rows, columns, group, code_words, scale_words;
  double tensor_scale;

  DEVICE Bits* tile(i64 index) const { return codes + index * code_words; }
  DEVICE i64 first_scale(i64 tile) const { return tile * scale_words * TILE_ROWS; }
  DEVICE i64 padded_columns() const { return ceil_div(columns, PADDED_TO) * PADDED_TO; }
};

// Writes the weights of a tile's columns from `first`, a multiple of 32, to at least `end`. Each is
// PANEL_VECTORS vectors after the one before, as in a panel.
typedef void Decode(const Tiles& matrix, i64 tile, i64 first, i64 end, Floats* weights);

// What follows a linear's sums.
struct Epilogue {
  View out, bias, residual;
  i64 relu;

  DEVICE void finish(i64 token, i64 row, i64 rows_left, Floats sums) const {
    if (bias) sums += load(&bias(0, row), rows_left);
    if (relu) sums = fmaxf(Floats(0), sums);
    if (residual) sums += load(&residual(token, row), rows_left);
    store(&out(token, row), sums, rows_left);
  }
};
