// Master weights to a packed matrix, bit for bit as dtypesweep/formats does it. A task is a tile,
// with a row in each lane, and the scratch holds its weights. The host defines what format.h needs;
// ENCODER, the scaling's file in encoders/; and what that asks for.

#include "cpu/kernel.h"
#include "cpu/tiles.h"
#include "formats/format.h"
#include "cpu/rounding.h"

// Takes a tile's codes and scales in the order of the columns.
struct TileWriter {
  Bits* codes;
  Scaling::Word* scales;
  Floats* offsets;
  Bits pending = 0;
  int filled = 0;

  DEVICE void put_code(const Code& code) {
    if (BITS >= 32) {
      // A complex number ends in zeros.
      UNROLL for (int i = 0; i < BITS / 32; ++i)* codes++ = i < 2 ? code.words[i % 2] : 0;
      return;
    }
    pending |= code.words[0] << filled;
    if ((filled += BITS) < 32) return;
    *codes++ = pending;
    filled -= 32;
    pending = code.words[0] >> (BITS - filled);
  }

  template <typename Words>
  DEVICE void put_scale(Words words) {
    __builtin_memcpy(scales, &words, sizeof words);
    scales += TILE_ROWS;
  }

  DEVICE void put_offset(Floats offset) { *offsets++ = offset; }
};

struct Fitting {
  // The weights saturate at `limit`. The range of the whole matrix may be the only one there is.
  double limit, low, high;
  i64 one_scale, searches;
  // What each column's errors weigh in a search, padded with zeros; or nothing.
  const float* importance;

  DEVICE float importance_of(i64 column) const { return importance ? importance[column] : 1; }
};

#include ENCODER

struct Encode {
  Tiles matrix;
  // Its first row is that of the first task.
  View master;
  i64 first_tile;
  Fitting fitting;

  DEVICE void run(i64 task, Floats* weights) const {
    const i64 tile = first_tile + task, first = matrix.first_scale(tile);
    read_columns(master, task * TILE_ROWS, matrix.rows - tile * TILE_ROWS, matrix.columns, weights);
    for (i64 i = 0; i < matrix.padded_columns(); ++i) {
      weights[i] = i < matrix.columns ? clipped(weights[i], -fitting.limit, fitting.limit) : 0;
    }
    TileWriter out = {matrix.tile(tile), (Scaling::Word*)matrix.scales + first,
                      (Floats*)(matrix.offsets + first)};
    encode_tile(Scaling(), matrix, weights, fitting, out);
    while (out.codes < matrix.tile(tile + 1)) out.put_code({});
  }
};
KERNEL(encode, Encode)
