// Master weights to a packed matrix, bit for bit as dtypesweep/formats does it. A task is a tile,
// with a row in each lane, and the scratch holds its weights. The host defines what format.h needs;
// BLOCK, unless the scaling is ByRange; and what its file in formats/encoders asks for.

#include "cpu/kernel.h"
#include "cpu/tiles.h"
#include "formats/format.h"
#include "formats/encoders/rounding.h"

// Takes a tile's codes and scales in the order of the columns.
struct Writer {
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
  Importance importance;
};

#ifdef BLOCK
constexpr int SPAN = BLOCK > PADDED_TO ? BLOCK : PADDED_TO, TEAM = 1;
DEVICE int team_rank() { return 0; }
DEVICE void sync_team() {}

#include "formats/encoders/spans.h"

DEVICE void encode_tile(const Tiles& matrix, Floats* weights, const Fitting& fitting, Writer& out) {
  Findings findings;
  for (i64 first = 0; first < matrix.columns; first += SPAN) {
    const Span span = {weights + first,
                       first,
                       fitting.importance,
                       (bool)fitting.searches,
                       (float)matrix.tensor_scale,
                       findings};
    encode_span(Scaling(), span, out);
  }
}
#else
#include "formats/encoders/by_range.h"

DEVICE void encode_tile(const Tiles& matrix, Floats* weights, const Fitting& fitting, Writer& out) {
  for (int first = 0; first < matrix.columns; first += matrix.group) {
    const int count = smaller(matrix.group, matrix.columns - first);
    Range range = {(float)fitting.low, (float)fitting.high};
    if (!fitting.one_scale) {
      range = range_of(weights + first, count);
      // Adding zero turns -0 into +0.
      range = {range.low + 0.0f, range.high + 0.0f};
      if (BITS <= NARROW_BITS && fitting.searches) {
        Floats* values = weights + matrix.padded_columns();
        range =
            RangeSearch<Floats*>{fitting.importance, weights + first, values, first, count}.search(
                range);
      }
    }
    if (Format::SCALED) out.put_scale(stored_scale(range));
    if (Format::OFFSET) out.put_offset(offset_of(range));
    for (int i = first; i < first + count; ++i) out.put_code(code_of(weights[i], range));
  }
}
#endif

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
    Writer out = {matrix.tile(tile), (Scaling::Word*)matrix.scales + first,
                  (Floats*)(matrix.offsets + first)};
    encode_tile(matrix, weights, fitting, out);
    while (out.codes < matrix.tile(tile + 1)) out.put_code({});
  }
};
KERNEL(encode, Encode)
