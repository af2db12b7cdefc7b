// The twin of dtypesweep/formats/search.py, step for step, since each one's rounding shows in a
// digest. The host defines LOWEST_LEVEL and HIGHEST_LEVEL; ENDS and STARTS, the first guesses; and
// REFINEMENTS.

constexpr float LOWEST = LOWEST_LEVEL, HIGHEST = HIGHEST_LEVEL;

DEVICE Floats reciprocal(Floats scales) { return fabsf(scales) > 1e-30f ? 1 / scales : 0; }

// The codes whose levels are nearest, for each kind of element that is searched.
template <int WIDTH, u64 STEPS>
DEVICE Floats nearest_levels(Integer<WIDTH, STEPS>, Floats scaled) {
  return rintf(fminf(fmaxf(scaled, LOWEST), HIGHEST));
}

template <int WIDTH, u64 STEPS>
DEVICE Bits nearest(Integer<WIDTH, STEPS> element, Floats scaled) {
  return (Bits)converted<int>(nearest_levels(element, scaled)) & (u32)element.MASK;
}

template <int EXPONENT, int MANTISSA, int BIAS, Specials SPECIALS>
DEVICE Bits nearest(Minifloat<EXPONENT, MANTISSA, BIAS, SPECIALS> element, Floats scaled) {
  return from_lanes<Bits>([&](int lane) { return element.nearest(lanes(scaled)[lane]); });
}

// A binary search among the points halfway between levels, counted in halves from -128.
DEVICE Bits nearest(NonLinear4, Floats scaled) {
  float starts[16] = {};
  UNROLL for (int i = 1; i < 16; ++i) starts[i] = IQ4_LEVELS[i - 1] + IQ4_LEVELS[i] + 256;
  const Floats halves = (scaled + 128) * 2;
  Bits code = 0;
  UNROLL for (u32 step = 8; step; step /= 2) code =
      halves >= look_up(starts, code + step) ? code + step : code;
  return code;
}

template <typename Element>
DEVICE Floats nearest_levels(Element element, Floats scaled)
  requires(!requires { Element::MASK; })
{
  return Code{nearest(element, scaled)}.level();
}

struct Line {
  Floats scale, offset;
};

// Keeps, in each lane, the first of the lines that has the least error.
struct Best {
  Line line = {};
  Floats error = 0;
  bool is_empty = true;

  DEVICE void consider(Line candidate, Floats its_error) {
    const Ints better = is_empty ? -1 : its_error < error;
    line = {better ? candidate.scale : line.scale, better ? candidate.offset : line.offset};
    error = better ? its_error : error;
    is_empty = false;
  }
};

template <int WIDTH>
struct GroupSearch {
  const Floats* weights;
  float importance[WIDTH];
  Floats weighted[WIDTH];

  DEVICE void start(const Floats* group, const Fitting& fitting, i64 column) {
    weights = group;
    for (int i = 0; i < WIDTH; ++i)
      weighted[i] = weights[i] * (importance[i] = fitting.importance_of(column + i));
  }

  // Adds in halves.
  template <typename Term>
  static DEVICE Floats total(Term term) {
    Floats sums[WIDTH / 4];
    NO_UNROLL for (int i = 0; i < WIDTH / 4; ++i) {
      sums[i] = (term(i) + term(i + WIDTH / 2)) + (term(i + WIDTH / 4) + term(i + 3 * WIDTH / 4));
    }
    UNROLL for (int half = WIDTH / 8; half; half /= 2) {
      UNROLL for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
    }
    return sums[0];
  }

  DEVICE Floats shifted(int i, Line line) const {
    return Format::OFFSET ? weights[i] - line.offset : weights[i];
  }

  DEVICE void round(Line line, Floats* levels) const {
    const Floats inverse = reciprocal(line.scale);
    UNROLL_BY_4 for (int i = 0; i < WIDTH; ++i) levels[i] =
        nearest_levels(Format(), shifted(i, line) * inverse);
  }

  DEVICE void put_codes(Line line, TileWriter& out) const {
    const Floats inverse = reciprocal(line.scale);
    NO_UNROLL for (int i = 0; i < WIDTH; ++i)
        out.put_code({nearest(Format(), shifted(i, line) * inverse)});
  }

  DEVICE Floats error(Line line) const {
    Floats levels[WIDTH];
    round(line, levels);
    return total([&](int i) {
      const Floats gap = levels[i] * line.scale - shifted(i, line);
      return gap * importance[i] * gap;
    });
  }

  // The first weight of the largest magnitude, with its sign.
  DEVICE Floats extreme() const {
    Floats found = weights[0];
    for (int i = 1; i < WIDTH; ++i) found = fabsf(weights[i]) > fabsf(found) ? weights[i] : found;
    return found + 0.0f;
  }

  // Shows `best` the best scale for the levels that a guess leads to, and the error that it saves.
  __attribute__((noinline)) void regress_scale(Floats guess, Best& best) const {
    Floats levels[WIDTH];
    round({guess}, levels);
    const Floats product = total([&](int i) { return levels[i] * weighted[i]; });
    const Floats scale =
        product * reciprocal(total([&](int i) { return levels[i] * importance[i] * levels[i]; }));
    best.consider({scale}, -(scale * product));
  }

  DEVICE Line scale() const {
    static constexpr float ends[] = ENDS;
    const Floats furthest = extreme();
    Best best, refined;
    NO_UNROLL for (const float end : ends) regress_scale(furthest / end, best);
    regress_scale(best.line.scale, refined);
    return refined.line;
  }

  // Shows `best` the best line through the levels that a guess leads to.
  __attribute__((noinline)) void regress(Line guess, Floats mass, Floats mean, float most_offset,
                                         Best& best) const {
    Floats levels[WIDTH];
    round(guess, levels);
    const Floats level_sum = total([&](int i) { return levels[i] * importance[i]; });
    const Floats squares = total([&](int i) { return levels[i] * importance[i] * levels[i]; });
    const Floats product = total([&](int i) { return levels[i] * weighted[i]; });
    const Floats variance = squares - level_sum * level_sum / mass;
    // Levels that are all alike show no slope.
    Floats slope = variance > 1e-4f * squares ? (product - level_sum * mean) * reciprocal(variance)
                                              : guess.scale;
    Floats offset = mean - slope * level_sum / mass;
    slope = offset > most_offset ? product * reciprocal(squares) : slope;
    offset = offset > most_offset ? 0 : offset;
    best.consider({slope, offset}, total([&](int i) {
                    const Floats gap = levels[i] * slope + offset - weights[i];
                    return gap * importance[i] * gap;
                  }));
  }

  DEVICE Line scale_and_offset(float most_offset) const {
    const Floats mass = total([&](int i) { return Floats(importance[i]); });
    const Floats mean = total([&](int i) { return weighted[i]; }) / mass;
    const Range range = range_of(weights, WIDTH);
    const Floats low = fminf(range.low, most_offset), span = range.high - low;
    // The steps that the span is cut into, and how many of them lie below the lowest level.
    static constexpr float starts[][2] = STARTS;
    Best best;
    NO_UNROLL for (const auto& [steps, below] : starts) {
      const Floats scale = span / steps;
      regress({scale, low + scale * below}, mass, mean, most_offset, best);
    }
    for (int refinement = 0; refinement < REFINEMENTS; ++refinement) {
      best.is_empty = true;
      regress(best.line, mass, mean, most_offset, best);
    }
    return best.line;
  }
};
