// An element's own rule for rounding, on every lane. Format must be declared first.

struct Range {
  Floats low, high;
};

// Only an element of over 32 bits has a second word.
struct Code {
  Bits words[2];

  DEVICE Floats level() const { return Format::level(words, 0); }
};

DEVICE Floats clipped(Floats values, float low, float high) {
  return smaller(Floats(high), larger(Floats(low), values));
}

DEVICE Floats reciprocal(Floats scales) { return fabsf(scales) > 1e-30f ? 1 / scales : 0; }

DEVICE Range widened(Range range, Floats value) {
  return {smaller(range.low, value), larger(range.high, value)};
}

template <int COUNT>
DEVICE Range range_of(const Floats* values) {
  Range range = {values[0], values[0]};
  UNROLL_ON_GPU for (int i = 1; i < COUNT; ++i) range = widened(range, values[i]);
  return range;
}

template <typename Values>
DEVICE Range range_of(Values values, i64 count) {
  Range range = {values[0], values[0]};
  for (i64 i = 1; i < count; ++i) range = widened(range, values[i]);
  return range;
}

template <typename Element = Format>
DEVICE Code code_of(Floats values, const Range& range) {
  Code code;
  each_lane([&](int lane) {
    const u64 whole =
        Element::code(lanes(values)[lane], lanes(range.low)[lane], lanes(range.high)[lane]);
    lanes(code.words[0])[lane] = whole;
    lanes(code.words[1])[lane] = whole >> 32;
  });
  return code;
}

DEVICE auto stored_scale(const Range& range) {
  return from_lanes<Vector<Format::Scale>>(
      [&](int lane) { return Format::scale(lanes(range.low)[lane], lanes(range.high)[lane]); });
}

DEVICE Floats scale_of(const Range& range) {
  if (!Format::SCALED) return 1;
  const auto stored = stored_scale(range);
  if constexpr (sizeof(Format::Scale) == 4) return converted<float>(stored);
  return from_lanes([&](int lane) { return Format::factor(lanes(stored)[lane]); });
}

DEVICE Floats offset_of(const Range& range) {
  return from_lanes(
      [&](int lane) { return Format::offset(lanes(range.low)[lane], lanes(range.high)[lane]); });
}

DEVICE Floats value_of(Floats levels, Floats scale, Floats offset) {
  return Format::OFFSET ? levels * scale + offset : levels * scale;
}

// What each column's errors weigh in a search, padded with zeros; or nothing, for all alike.
struct Importance {
  const float* of_column;

  DEVICE float operator[](i64 column) const { return of_column ? of_column[column] : 1; }
};
