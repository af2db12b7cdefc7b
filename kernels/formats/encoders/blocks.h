// The twins of the scalings in dtypesweep/formats/block_scalings.py. The host defines what search.h
// needs.

#include "formats/encoders/search.h"

// ggml rounds with the scale in float32, and only then stores it in float16.
template <int WIDTH>
DEVICE Line put_codes_as_ggml(const GroupSearch<WIDTH>& group, Writer& out) {
  const Range range = range_of<WIDTH>(group.weights);
  Line line = {(range.high - range.low) / HIGHEST, range.low};
  if (!Format::OFFSET)
    line.scale = BITS == 8 ? fabsf(group.extreme()) / HIGHEST : group.extreme() / LOWEST;
  const Floats inverse = reciprocal(line.scale);
  UNROLL_ON_GPU for (int i = 0; i < WIDTH; ++i) {
    const Floats scaled = line.shifted(group.weights[i]) * inverse;
    const Floats levels = BITS == 8 ? truncf(scaled + copysignf(Floats(0.49999997f), scaled))
                                    : truncf(scaled + (0.5f - LOWEST)) + LOWEST;
    out.put_code({{nearest(Format(), levels)}});
  }
  return line;
}

template <bool OFFSET>
DEVICE void encode_span(HalfScale<OFFSET>, const Span& span, Writer& out) {
  GroupSearch<32> group;
  group.start(span.weights, span.importance, span.first_column);
  Line line;
  // ggml has a rule of its own only for integers.
  if (span.searches || !Format::IS_INTEGER) {
    line = OFFSET ? group.scale_and_offset(INFINITE) : group.scale();
    group.put_codes({half_to_float(half_words(line.scale)), half_to_float(half_words(line.offset))},
                    out);
  } else {
    line = put_codes_as_ggml(group, out);
  }
  out.put_scale(converted<u16>(half_words(line.scale)));
  if (OFFSET) out.put_scale(converted<u16>(half_words(line.offset)));
}

// A block's float16 unit, of which its groups' values are counts from LOW to HIGH.
template <int LOW, int HIGH>
struct Unit {
  Bits word;
  Floats size;

  DEVICE Unit(const Floats* values, int groups) {
    Floats extreme = values[0];
    for (int i = 1; i < groups; ++i) {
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
DEVICE void encode_span(TwoLevel<GROUPS, SCALE_BITS, OFFSET_BITS>, const Span& span, Writer& out) {
  constexpr int OWN_GROUPS = GROUPS / TEAM, WIDTH = SPAN / OWN_GROUPS, COUNTS = 1 << SCALE_BITS;
  constexpr int LEAST_COUNT = OFFSET_BITS ? 0 : -COUNTS / 2;
  const int first = team_rank() * OWN_GROUPS;
  Findings& found = span.findings;
  GroupSearch<WIDTH> groups[OWN_GROUPS];
  UNROLL_ON_GPU for (int g = 0; g < OWN_GROUPS; ++g) {
    groups[g].start(span.weights + g * WIDTH, span.importance, span.first_column + g * WIDTH);
    const Line line = OFFSET_BITS ? groups[g].scale_and_offset(0) : groups[g].scale();
    found.scales[first + g] = line.scale, found.depths[first + g] = -line.offset;
  }
  sync_team();
  const Unit<LEAST_COUNT, LEAST_COUNT + COUNTS - 1> scale_unit(found.scales, GROUPS);
  const Unit<0, (1 << OFFSET_BITS) - 1> depth_unit(found.depths, GROUPS);
  auto line_of = [&](Line counts) {
    return Line{scale_unit.size * counts.scale, -depth_unit.size * counts.offset};
  };
  UNROLL_ON_GPU for (int g = 0; g < OWN_GROUPS; ++g) {
    Best counts;
    NO_UNROLL for (const int scale_step : NEIGHBOUR_STEPS) {
      NO_UNROLL for (const int depth_step : NEIGHBOUR_STEPS) {
        const Line tried = {
            scale_unit.count(found.scales[first + g], scale_step),
            OFFSET_BITS ? depth_unit.count(found.depths[first + g], depth_step) : 0};
        counts.consider(tried, groups[g].error(line_of(tried)));
        if (!OFFSET_BITS) break;
      }
    }
    groups[g].put_codes(line_of(counts.line), out);
    found.entries[first + g] = (Bits)((converted<int>(counts.line.scale) & (COUNTS - 1)) |
                                      converted<int>(counts.line.offset) << SCALE_BITS);
  }
  sync_team();
  if (team_rank()) return;
  out.put_scale(converted<u16>(scale_unit.word));
  if (OFFSET_BITS) out.put_scale(converted<u16>(depth_unit.word));
  put_entries(found.entries, GROUPS, SCALE_BITS + OFFSET_BITS, out);
}

template <typename Element = Format>
DEVICE void encode_span(Fp8Scale, const Span& span, Writer& out) {
  typedef Minifloat<4, 3, 7, NAN_AT_TOP> Scale;
  constexpr int WIDTH = 16;
  const Floats tensor_scale = span.tensor_scale;
  UNROLL_ON_GPU for (int first = 0; first < SPAN; first += WIDTH) {
    const Floats* weights = span.weights + first;
    const Range range = range_of<WIDTH>(weights);
    const Floats top = fmaxf(fabsf(range.low), fabsf(range.high));
    Bits word = nearest(Scale(), ratio(top / HIGHEST, tensor_scale));
    if (span.searches) {
      // The search's squares would overflow, were the weights not brought near to 1.
      Floats near_one[WIDTH];
      UNROLL_ON_GPU for (int i = 0; i < WIDTH; ++i) near_one[i] = ratio(weights[i], tensor_scale);
      GroupSearch<WIDTH> group;
      group.start(near_one, span.importance, span.first_column + first);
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
    UNROLL_ON_GPU for (int i = 0; i < WIDTH; ++i) {
      out.put_code({{nearest(Element(), ratio(weights[i], scale))}});
    }
  }
}
