// The twins of the scalings in dtypesweep/formats/block_scalings.py. The host defines what search.h
// needs, and NEIGHBOURS, the stored scales to try, as steps from the nearest.

#include "cpu/encoders/search.h"

constexpr float LARGEST_HALF = 65504;
constexpr int NEIGHBOUR_STEPS[] = NEIGHBOURS;

DEVICE Bits half_words(Floats values) {
  values = clipped(values, -LARGEST_HALF, LARGEST_HALF);
  return from_lanes<Bits>([&](int lane) { return float_to_half(lanes(values)[lane]); });
}

// ggml rounds with the scale in float32, and only then stores it in float16.
template <int WIDTH>
DEVICE Line put_codes_as_ggml(const GroupSearch<WIDTH>& group, TileWriter& out) {
  const Range range = range_of(group.weights, WIDTH);
  Line line = {(range.high - range.low) / HIGHEST, range.low};
  if (!Format::OFFSET)
    line.scale = BITS == 8 ? fabsf(group.extreme()) / HIGHEST : group.extreme() / LOWEST;
  const Floats inverse = reciprocal(line.scale);
  NO_UNROLL for (int i = 0; i < WIDTH; ++i) {
    const Floats scaled = group.shifted(i, line) * inverse;
    const Floats levels = BITS == 8 ? truncf(scaled + copysignf(Floats(0.49999997f), scaled))
                                    : truncf(scaled + (0.5f - LOWEST)) + LOWEST;
    out.put_code({nearest(Format(), levels)});
  }
  return line;
}

template <bool OFFSET>
DEVICE void encode_tile(HalfScale<OFFSET>, const Tiles& matrix, Floats* weights,
                        const Fitting& fitting, TileWriter& out) {
  GroupSearch<32> group;
  for (i64 first = 0; first < matrix.columns; first += 32) {
    group.start(weights + first, fitting, first);
    Line line;
    if (fitting.searches || __is_same(Format, NonLinear4)) {
      line = OFFSET ? group.scale_and_offset(INFINITE) : group.scale();
      group.put_codes(
          {half_to_float(half_words(line.scale)), half_to_float(half_words(line.offset))}, out);
    } else {
      line = put_codes_as_ggml(group, out);
    }
    out.put_scale(converted<u16>(half_words(line.scale)));
    if (OFFSET) out.put_scale(converted<u16>(half_words(line.offset)));
  }
}

// A block's float16 unit, of which its groups' values are counts from LOW to HIGH.
template <int LOW, int HIGH>
struct Unit {
  Bits word;
  Floats size;

  template <int GROUPS>
  DEVICE Unit(const Floats (&values)[GROUPS]) {
    Floats extreme = values[0];
    for (int i = 1; i < GROUPS; ++i) {
      extreme =
          (LOW ? fabsf(values[i]) > fabsf(extreme) : values[i] > extreme) ? values[i] : extreme;
    }
    const Floats wanted = extreme / (float)(LOW ? LOW : HIGH);
    word = half_words(wanted);
    // A unit that was rounded down, as a subnormal can be by much, could not reach the extreme.
    word = fabsf(half_to_float(word)) < fminf(fabsf(wanted), LARGEST_HALF) ? word + 1 : word;
    size = half_to_float(word);
  }

  DEVICE Floats count(Floats value, int step) const {
    return clipped(rintf(value * reciprocal(size)) + (float)step, LOW, HIGH);
  }
};

template <int GROUPS, int SCALE_BITS, int OFFSET_BITS>
DEVICE void encode_tile(TwoLevel<GROUPS, SCALE_BITS, OFFSET_BITS>, const Tiles& matrix,
                        Floats* weights, const Fitting& fitting, TileWriter& out) {
  constexpr int BLOCK = 256, WIDTH = BLOCK / GROUPS, COUNTS = 1 << SCALE_BITS;
  constexpr int LEAST_COUNT = OFFSET_BITS ? 0 : -COUNTS / 2;
  GroupSearch<WIDTH> groups[GROUPS];
  for (i64 first = 0; first < matrix.columns; first += BLOCK) {
    Floats scales[GROUPS], depths[GROUPS];
    NO_UNROLL for (int g = 0; g < GROUPS; ++g) {
      groups[g].start(weights + first + g * WIDTH, fitting, first + g * WIDTH);
      const Line line = OFFSET_BITS ? groups[g].scale_and_offset(0) : groups[g].scale();
      scales[g] = line.scale, depths[g] = -line.offset;
    }
    const Unit<LEAST_COUNT, LEAST_COUNT + COUNTS - 1> scale_unit(scales);
    const Unit<0, (1 << OFFSET_BITS) - 1> depth_unit(depths);
    out.put_scale(converted<u16>(scale_unit.word));
    if (OFFSET_BITS) out.put_scale(converted<u16>(depth_unit.word));

    auto line_of = [&](Line counts) {
      return Line{scale_unit.size * counts.scale, -depth_unit.size * counts.offset};
    };
    Bits pending = 0;
    int filled = 0;
    NO_UNROLL for (int g = 0; g < GROUPS; ++g) {
      Best counts;
      NO_UNROLL for (const int scale_step : NEIGHBOUR_STEPS) {
        NO_UNROLL for (const int depth_step : NEIGHBOUR_STEPS) {
          const Line tried = {scale_unit.count(scales[g], scale_step),
                              OFFSET_BITS ? depth_unit.count(depths[g], depth_step) : 0};
          counts.consider(tried, groups[g].error(line_of(tried)));
          if (!OFFSET_BITS) break;
        }
      }
      groups[g].put_codes(line_of(counts.line), out);
      const Ints entry = (converted<int>(counts.line.scale) & (COUNTS - 1)) |
                         converted<int>(counts.line.offset) << SCALE_BITS;
      pending |= (Bits)entry << filled;
      if ((filled += SCALE_BITS + OFFSET_BITS) < 16) continue;
      out.put_scale(converted<u16>(pending));
      pending >>= 16, filled -= 16;
    }
  }
}

template <typename Element = Format>
DEVICE void encode_tile(Fp8Scale, const Tiles& matrix, Floats* weights, const Fitting& fitting,
                        TileWriter& out) {
  typedef Minifloat<4, 3, 7, NAN_AT_TOP> Scale;
  constexpr int WIDTH = 16;
  const Floats tensor_scale = (float)matrix.tensor_scale;
  for (i64 first = 0; first < matrix.columns; first += WIDTH) {
    const Range range = range_of(weights + first, WIDTH);
    const Floats top = fmaxf(fabsf(range.low), fabsf(range.high));
    Bits word = nearest(Scale(), ratio(top / HIGHEST, tensor_scale));
    if (fitting.searches) {
      // The search's squares would overflow, were the weights not brought near to 1.
      Floats near_one[WIDTH];
      for (int i = 0; i < WIDTH; ++i) near_one[i] = ratio(weights[first + i], tensor_scale);
      GroupSearch<WIDTH> group;
      group.start(near_one, fitting, first);
      Best words;
      NO_UNROLL for (const int step : NEIGHBOUR_STEPS) {
        const Floats tried = clipped(converted<float>(word) + (float)step, 0, Scale::LARGEST_CODE);
        const Bits code = converted<u32>(tried);
        words.consider({tried}, group.error({Scale::level(&code, 0)}));
      }
      word = converted<u32>(words.line.scale);
    }
    out.put_scale(converted<u8>(word));
    const Floats scale = Scale::level(&word, 0) * tensor_scale;
    for (int i = 0; i < WIDTH; ++i)
      out.put_code({nearest(Element(), ratio(weights[first + i], scale))});
  }
}
