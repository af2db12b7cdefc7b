// One type for each way of storing scales, the twins of dtypesweep/formats/scalings.py and
// block_scalings.py. `affine` gives the scale and offset of one group of a row.

struct Affine {
  float scale, offset;

  DEVICE float operator()(float level) const {
    if (Format::OFFSET) return level * scale + offset;
    return Format::SCALED ? level * scale : level;
  }

  // Sums of levels can be scaled afterwards. They are counted from the level nearest to a weight
  // of zero, lest they cancel; what remains of the offset then multiplies the sum of the inputs.
  DEVICE float zero() const {
    if (!Format::OFFSET) return 0.0f;
    const float largest = (1 << (BITS <= NARROW_BITS ? BITS : 0)) - 1;
    return fminf(fmaxf(rintf(-offset * fast_reciprocal(scale)), 0.0f), largest);
  }

  DEVICE float remainder() const { return fmaf(zero(), scale, offset); }

  DEVICE float scaled_sum(float level_sum, float input_sum) const {
    return Format::OFFSET ? fmaf(remainder(), input_sum, level_sum * scale) : level_sum * scale;
  }

  DEVICE float add_scaled(float total, float level_sum, float input_sum) const {
    total = fmaf(level_sum, scale, total);
    return Format::OFFSET ? fmaf(remainder(), input_sum, total) : total;
  }
};

template <typename Word>
struct RowScales {
  const Word* words;
  const float* offsets;
  float tensor_scale;

  // The rows of a tile take turns.
  DEVICE Word operator[](u32 index) const { return words[index * TILE_ROWS]; }
};

template <typename Element>
struct ByRange {
  typedef typename Element::Scale Word;
  static constexpr bool STORES_OFFSETS = Element::OFFSET;

  static DEVICE Affine affine(RowScales<Word> row, u32 group) {
    if (!Element::SCALED) return {1.0f, 0.0f};
    return {Element::factor(row[group]), STORES_OFFSETS ? row.offsets[group * TILE_ROWS] : 0.0f};
  }
};

template <typename WordType>
struct InWords {
  typedef WordType Word;
  static constexpr bool STORES_OFFSETS = false;
};

template <bool OFFSET>
struct HalfScale : InWords<u16> {
  static DEVICE Affine affine(RowScales<u16> row, u32 group) {
    if (!OFFSET) return {half_to_float(row[group]), 0.0f};
    return {half_to_float(row[2 * group]), half_to_float(row[2 * group + 1])};
  }
};

// A block is its float16 units, and then a bit stream with an entry for each of its GROUPS.
template <int GROUPS, int SCALE_BITS, int OFFSET_BITS>
struct TwoLevel : InWords<u16> {
  static constexpr int HALVES = OFFSET_BITS ? 2 : 1;
  static constexpr int ENTRY_BITS = SCALE_BITS + OFFSET_BITS;
  static constexpr int WORDS = HALVES + GROUPS * ENTRY_BITS / 16;

  static DEVICE Affine affine(RowScales<u16> row, u32 group) {
    const u32 block = group / GROUPS * WORDS, bit = group % GROUPS * ENTRY_BITS;
    u32 entry = row[block + HALVES + bit / 16];
    // An entry that ends in its first word reads that again, so that none reads past the block.
    if (16 % ENTRY_BITS) entry |= (u32)row[block + HALVES + (bit + ENTRY_BITS - 1) / 16] << 16;
    entry >>= bit % 16;
    const float unit = half_to_float(row[block]);
    if (!OFFSET_BITS)
      return {unit * ((int)(entry << (32 - SCALE_BITS)) >> (32 - SCALE_BITS)), 0.0f};
    const u32 offset = entry >> SCALE_BITS & ((1 << OFFSET_BITS) - 1);
    return {unit * (entry & ((1 << SCALE_BITS) - 1)), -(half_to_float(row[block + 1]) * offset)};
  }
};

struct Fp8Scale : InWords<u8> {
  static DEVICE Affine affine(RowScales<u8> row, u32 group) {
    const u32 code = row[group];
    return {Minifloat<4, 3, 7, NAN_AT_TOP>::level(&code, 0) * row.tensor_scale, 0.0f};
  }
};
