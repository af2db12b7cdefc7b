// Rounding to an element's nearest level, under any scale. The host defines LOWEST_LEVEL and
// HIGHEST_LEVEL.

constexpr float LOWEST = LOWEST_LEVEL, HIGHEST = HIGHEST_LEVEL;

DEVICE Floats nearest_integers(Floats scaled) {
  return rintf(fminf(fmaxf(scaled, LOWEST), HIGHEST));
}

// These give the codes.
template <int WIDTH, u64 STEPS>
DEVICE Bits nearest(Integer<WIDTH, STEPS>, Floats scaled) {
  return (Bits)converted<int>(nearest_integers(scaled)) & (u32)Integer<WIDTH, STEPS>::MASK;
}

template <int EXPONENT, int MANTISSA, int BIAS, Specials SPECIALS>
DEVICE Bits nearest(Minifloat<EXPONENT, MANTISSA, BIAS, SPECIALS> element, Floats scaled) {
  return from_lanes<Bits>([&](int lane) { return element.nearest(lanes(scaled)[lane]); });
}

DEVICE Bits nearest(Binary, Floats scaled) { return scaled < 0 ? Bits(1) : Bits(0); }

DEVICE Bits nearest(NormalFloat4, Floats scaled) {
  return from_lanes<Bits>([&](int lane) { return NormalFloat4::code(lanes(scaled)[lane], -1, 1); });
}

// The points halfway between levels are counted in halves from -128.
DEVICE Bits nearest(NonLinear4, Floats scaled) {
  float starts[16] = {};
  UNROLL for (int i = 1; i < 16; ++i) starts[i] = IQ4_LEVELS[i - 1] + IQ4_LEVELS[i] + 256;
  const Floats halves = (scaled + 128) * 2;
  Bits code = 0;
#if ON_CPU
  UNROLL for (u32 step = 8; step; step /= 2) {
    code = halves >= look_up(starts, code + step) ? code + step : code;
  }
#else
  // A thread cannot index its registers, as a binary search would.
  UNROLL for (int i = 1; i < 16; ++i) code += halves >= starts[i];
#endif
  return code;
}

DEVICE Floats nearest_levels(Floats scaled) {
  if (Format::IS_INTEGER) return nearest_integers(scaled);
  return Code{{nearest(Format(), scaled)}}.level();
}

// A group's scale and offset.
struct Line {
  Floats scale, offset;

  DEVICE Floats shifted(Floats weights) const {
    return Format::OFFSET ? weights - offset : weights;
  }
  DEVICE Bits code(Floats weights) const {
    return nearest(Format(), shifted(weights) * reciprocal(scale));
  }
  DEVICE Floats value(Bits code) const {
    const Floats scaled = Code{{code}}.level() * scale;
    return Format::OFFSET ? scaled + offset : scaled;
  }
};
