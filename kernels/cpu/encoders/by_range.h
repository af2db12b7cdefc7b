// The twin of ByRange in dtypesweep/formats/scalings.py, and of fit.py. The host defines STRETCHES
// and REFINEMENTS.

// Adds term(i) in NumPy's order, on which the last bit of a scale can depend.
template <typename Term>
static Doubles pairwise_sum(i64 first, i64 count, const Term& term) {
  if (count > 128) {
    const i64 half = count / 16 * 8;
    return pairwise_sum(first, half, term) + pairwise_sum(first + half, count - half, term);
  }
  Doubles sums[8] = {};
  const i64 whole = count / 8 * 8;
  NO_UNROLL for (i64 i = 0; i < whole; ++i) sums[i % 8] += term(first + i);
  Doubles sum =
      ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
  NO_UNROLL for (i64 i = whole; i < count; ++i) sum += term(first + i);
  return sum;
}

// Keeps the range with the least squared error of those that it is shown.
struct RangeSearch {
  const Fitting& fitting;
  const Floats* weights;
  // `values` has room for the group as it is rounded.
  Floats* values;
  i64 first, count;
  Range best;
  Doubles least;

  // Gives the error, and leaves the rounded weights in `values`.
  __attribute__((noinline)) Doubles round_trip(Range range) const {
    const Floats scale = scale_of(range);
    for (i64 i = 0; i < count; ++i)
      values[i] = value_of(code_of(weights[i], range).level(), scale, range);
    // Near a tie the order of this sum decides. It is that of NumPy's einsum on x86-64: even and
    // odd terms apart, and each whole eight of them from its end.
    auto term = [&](i64 i) {
      const Doubles gap = converted<double>(values[i]) - converted<double>(weights[i]);
      return gap * (double)fitting.importance_of(first + i) * gap;
    };
    Doubles even = 0, odd = 0;
    NO_UNROLL for (i64 pair = 0; pair < count; pair += 2) {
      const i64 i = pair < count / 8 * 8 ? pair ^ 6 : pair;
      even += term(i);
      if (i + 1 < count) odd += term(i + 1);
    }
    return even + odd;
  }

  DEVICE Doubles centre(const Floats* of) const {
    if (!Format::OFFSET) return 0;
    return pairwise_sum(0, count, [&](i64 i) { return converted<double>(of[i]); }) / (double)count;
  }

  // Tries a range that is stretched about `from`, and moved to `to`.
  DEVICE void consider(Range range, Doubles from, Doubles stretch, Doubles to) {
    auto moved = [&](Floats end) {
      const Doubles exact = (converted<double>(end) - from) * stretch + to;
      return converted<float>(fminf(Doubles(0x1p126), fmaxf(Doubles(-0x1p126), exact)));
    };
    range = {moved(range.low), moved(range.high)};
    const Doubles error = round_trip(range);
    const Ints better = converted<int>(error < least);
    best = {better ? range.low : best.low, better ? range.high : best.high};
    least = fminf(error, least);
  }

  DEVICE Range search(Range extremes) {
    best = extremes, least = round_trip(extremes);
    const Doubles middle = centre(weights);
    static constexpr double stretches[] = STRETCHES;
    NO_UNROLL for (const double stretch : stretches) consider(extremes, middle, stretch, middle);
    NO_UNROLL for (int refinement = 0; refinement < REFINEMENTS; ++refinement) {
      round_trip(best);
      const Doubles value_centre = centre(values);
      auto centred = [&](i64 i) { return converted<double>(values[i]) - value_centre; };
      const Doubles energy = pairwise_sum(0, count, [&](i64 i) { return centred(i) * centred(i); });
      const Doubles product =
          pairwise_sum(0, count, [&](i64 i) { return centred(i) * converted<double>(weights[i]); });
      const Doubles slope = product / (energy == 0 ? 1 : energy);
      consider(best, value_centre, slope > 0 ? slope : 1, middle);
    }
    return best;
  }
};

DEVICE void encode_tile(Scaling, const Tiles& matrix, Floats* weights, const Fitting& fitting,
                        TileWriter& out) {
  for (i64 first = 0; first < matrix.columns; first += matrix.group) {
    const i64 count = smaller(matrix.group, matrix.columns - first);
    Range range = {(float)fitting.low, (float)fitting.high};
    if (!fitting.one_scale) {
      range = range_of(weights + first, count);
      // Adding zero turns -0 into +0.
      range = {range.low + 0.0f, range.high + 0.0f};
      if (BITS <= NARROW_BITS && fitting.searches) {
        range =
            RangeSearch{fitting, weights + first, weights + matrix.padded_columns(), first, count}
                .search(range);
      }
    }
    if (Format::SCALED) out.put_scale(stored_scale(range));
    if (Format::OFFSET) out.put_offset(range.low);
    for (i64 i = first; i < first + count; ++i) out.put_code(code_of(weights[i], range));
  }
}
