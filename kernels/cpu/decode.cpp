// What reads one dtype's codes: the decoding of a tile, and the linear for a token or two. The host
// defines what format.h needs, and GROUP, the inputs that share a scale if the dtype fixes them.

#include "cpu/kernel.h"
#include "cpu/tiles.h"
#include "formats/format.h"

// The columns that surely share a scale.
constexpr int SEGMENT = RUN < 16 || GROUP > RUN ? RUN : GROUP ? GROUP : 16;
constexpr int PREFETCHED_VECTORS = 64;

typedef RunOf<Bits> Run;
typedef Minifloat<2, 1, 1, FINITE> Fp4;

// The level less `zero`. A 4-bit float is quicker to look up, where an instruction does that.
DEVICE Floats level_of(const Run& run, int index, Floats zero) {
  if constexpr (LOOKS_UP_QUICKLY && __is_base_of(Fp4, Format)) {
    float table[16];
    UNROLL for (u32 code = 0; code < 16; ++code) table[code] = Fp4::level(&code, 0);
    return look_up(table, run.words[index / 8] >> index % 8 * 4);
  }
  return run.centred(index, zero);
}

struct Scales {
  Floats scale, offset, zero, remainder;
};

DEVICE Scales scales_of(const Tiles& matrix, i64 tile, u32 column) {
  const u32 group = column / (GROUP ? GROUP : (u32)matrix.group);
  const i64 first = matrix.first_scale(tile);
  const auto* words = (const Scaling::Word*)matrix.scales + first;
  const float *offsets = matrix.offsets + first, tensor_scale = matrix.tensor_scale;
  Scales all;
  each_lane([&](int lane) {
    const Affine affine =
        Scaling::decode(Scaling::fetch({words + lane, offsets + lane, tensor_scale}, group));
    lanes(all.scale)[lane] = affine.scale;
    lanes(all.offset)[lane] = affine.offset;
    lanes(all.zero)[lane] = affine.zero();
    lanes(all.remainder)[lane] = affine.remainder();
  });
  return all;
}

DEVICE Floats weights_of(Floats levels, const Scales& scales) {
  if (Format::OFFSET) return levels * scales.scale + scales.offset;
  return Format::SCALED ? levels * scales.scale : levels;
}

template <typename Scales = Scaling>
DEVICE decltype(auto) run_at(const Tiles& matrix, i64 tile, u32 column) {
  const Bits* words = matrix.tile(tile) + column / RUN * RUN_WORDS;
  // The machine's own prefetching stops at the end of each page.
  UNROLL for (int i = 0; i < RUN_WORDS; ++i) __builtin_prefetch(words + PREFETCHED_VECTORS + i);
  if constexpr (Format::TAIL_BITS > 0) {
    const u16* scales = (const u16*)matrix.scales + matrix.first_scale(tile);
    Run run;
    UNROLL for (int i = 0; i < RUN_WORDS; ++i) run.words[i] = words[i];
    run.words[RUN_WORDS] =
        Scales::tail(column / RUN, [&](u32 i) { return converted<u32>(load(scales + i * LANES)); });
    return run;
  } else {
    return *(const Run*)words;
  }
}

EXPORTED void decode(const Tiles& shared, i64 tile, i64 first, i64 end,
                     Floats* __restrict weights) {
  const Tiles matrix = shared;
  for (i64 column = first; column < end; column += RUN, weights += RUN * PANEL_VECTORS) {
    const Run& run = run_at(matrix, tile, column);
    UNROLL for (int start = 0; start < RUN; start += SEGMENT) {
      const Scales scales = scales_of(matrix, tile, column + start);
      UNROLL for (int i = start; i < start + SEGMENT; ++i) {
        weights[i * PANEL_VECTORS] = weights_of(level_of(run, i, 0), scales);
      }
    }
  }
}

// Narrow levels are scaled after their sums. Wide ones could overflow, and wait for memory anyway.
constexpr bool SCALES_SUMS = BITS <= 8;
// Enough sums at once to hide a multiply-add's latency.
constexpr int CHAINS = VECTOR_REGISTERS > 8 ? 4 : 2;

struct LinearByRows {
  Tiles matrix;
  View x;
  Epilogue epilogue;
  i64 tokens;

  // `input_sums` has the sum of each segment's inputs.
  DEVICE Floats product(i64 tile, const float* inputs, const float* input_sums) const {
    Floats total = 0;
    for (i64 column = 0; column < matrix.columns; column += RUN) {
      const Run& run = run_at(matrix, tile, column);
      UNROLL for (int first = 0; first < RUN; first += SEGMENT) {
        const Scales scales = scales_of(matrix, tile, column + first);
        Floats sums[CHAINS] = {};
        UNROLL for (int i = first; i < first + SEGMENT; ++i) {
          const Floats factor =
              SCALES_SUMS ? level_of(run, i, scales.zero) : weights_of(run.level(i), scales);
          sums[i % CHAINS] = fmaf(factor, inputs[column + i], sums[i % CHAINS]);
        }
        Floats sum = sums[0] + sums[1];
        if constexpr (CHAINS == 4) sum += sums[2] + sums[3];
        if (SCALES_SUMS && Format::OFFSET) {
          total +=
              fmaf(scales.remainder, input_sums[(column + first) / SEGMENT], sum * scales.scale);
        } else {
          total = SCALES_SUMS ? fmaf(sum, scales.scale, total) : total + sum;
        }
      }
    }
    return total;
  }
};

// A task is a tile. The scratch holds each token's padded inputs, and then as much again.
EXPORTED void linear_by_rows(const LinearByRows* shared, i64 first, i64 end, Floats* scratch) {
  const LinearByRows linear = *shared;
  const i64 padded = linear.matrix.padded_columns(), tokens = linear.tokens;
  float *inputs = (float*)scratch, *sums = inputs + tokens * padded;
  for (i64 token = 0; token < tokens; ++token) {
    for (i64 i = 0; i < padded; i += LANES) {
      store(inputs + token * padded + i,
            load(linear.x.address(token, i), linear.matrix.columns - i));
    }
  }
  for (i64 i = 0; SCALES_SUMS && Format::OFFSET && i < tokens * padded; i += SEGMENT) {
    sums[i / SEGMENT] =
        sum_of(SEGMENT > LANES ? load(inputs + i) + load(inputs + i + LANES) : load(inputs + i));
  }
  for (i64 tile = first; tile < end; ++tile) {
    NO_UNROLL for (i64 token = 0; token < tokens; ++token) {
      const Floats total =
          linear.product(tile, inputs + token * padded, sums + token * padded / SEGMENT);
      linear.epilogue.finish(token, tile * TILE_ROWS, linear.matrix.rows - tile * TILE_ROWS, total);
    }
  }
}
