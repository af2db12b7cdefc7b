// The linear for many tokens, and the embedding. One program serves every dtype, whose `decode` it
// is given.

#include "cpu/kernel.h"
#include "cpu/tiles.h"

// A panel then takes 32 KB.
constexpr int DEPTH = 128;

// A task is a panel's rows, for `span` tokens. The scratch holds the panel, and the tokens' sums.
struct LinearByPanels {
  Decode* decode;
  Tiles matrix;
  View x;
  Epilogue epilogue;
  i64 tokens, span;

  DEVICE void run(i64 task, Floats* scratch) const {
    const i64 blocks = ceil_div(matrix.rows, PANEL_LANES),
              first_tile = task % blocks * PANEL_VECTORS;
    const i64 tiles = smaller<i64>(PANEL_VECTORS, ceil_div(matrix.rows, TILE_ROWS) - first_tile);
    const i64 first_token = task / blocks * span, count = smaller(span, tokens - first_token);
    const i64 panel_words = ceil_div(matrix.code_words * DEPTH, matrix.padded_columns());
    const i64 words_at_once = ceil_div(panel_words, ceil_div(count, HELD_ROWS));
    Floats *panel = scratch, *sums = scratch + DEPTH * PANEL_VECTORS;
    for (i64 column = 0; column < matrix.columns; column += DEPTH) {
      const i64 depth = smaller<i64>(DEPTH, matrix.columns - column);
      // Past the last tile it is decoded again, lest stale subnormals slow the products.
      for (i64 i = 0; i < PANEL_VECTORS; ++i) {
        decode(matrix, first_tile + smaller(i, tiles - 1), column, column + depth, panel + i);
      }
      // The next panel's codes arrive while this one is multiplied.
      const Bits* next = column + DEPTH < matrix.columns
                             ? matrix.tile(first_tile) + (column / DEPTH + 1) * panel_words
                             : matrix.tile(first_tile + PANEL_VECTORS);
      multiply({&x(first_token, column), count, x.stride, 1}, panel, depth, sums, column > 0, [&] {
        for (i64 word = 0; word < words_at_once; ++word, ++next) {
          UNROLL for (int i = 0; i < PANEL_VECTORS; ++i)
              __builtin_prefetch(next + i * matrix.code_words, 0, 2);
        }
      });
    }
    for (i64 token = 0; token < count; ++token) {
      for (i64 i = 0; i < tiles; ++i) {
        const i64 row = (first_tile + i) * TILE_ROWS;
        epilogue.finish(first_token + token, row, matrix.rows - row,
                        sums[token * PANEL_VECTORS + i]);
      }
    }
  }
};
KERNEL(linear_by_panels, LinearByPanels)

// A task is a token, and the scratch holds a panel.
struct Embed {
  Decode* decode;
  Tiles matrix;
  View ids, out;

  DEVICE void run(i64 token, Floats* panel) const {
    const i64 row = bits_of(ids(token, 0));
    for (i64 first = 0; first < matrix.columns; first += DEPTH) {
      const i64 end = smaller(first + DEPTH, matrix.columns);
      decode(matrix, row / TILE_ROWS, first, end, panel);
      for (i64 i = first; i < end; ++i)
        out(token, i) = lanes(panel[(i - first) * PANEL_VECTORS])[row % TILE_ROWS];
    }
  }
};
KERNEL(embed, Embed)
