// One type for each way of storing scales, the twins of dtypesweep/formats/scalings.py and
// block_scalings.py. `fetch` loads what is stored for one group of a row, and `decode` makes its
// scale and offset from that. They are apart so that a kernel can work while the loads arrive.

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

  struct Stored {
    Word scale;
    float offset;
  };

  static DEVICE Stored fetch(RowScales<Word> row, u32 group) {
    if (!Element::SCALED) return {};
    return {row[group], STORES_OFFSETS ? row.offsets[group * TILE_ROWS] : 0.0f};
  }

  static DEVICE Affine decode(Stored stored) {
    return {Element::SCALED ? Element::factor(stored.scale) : 1.0f, stored.offset};
  }
};

template <typename WordType>
struct InWords {
  typedef WordType Word;
  static constexpr bool STORES_OFFSETS = false;
};

template <bool OFFSET>
struct HalfScale : InWords<u16> {
  struct Stored {
    u32 scale, offset;
  };

  static DEVICE Stored fetch(RowScales<u16> row, u32 group) {
    if (!OFFSET) return {row[group]};
    return {row[2 * group], row[2 * group + 1]};
  }

  static DEVICE Affine decode(Stored stored) {
    return {half_to_float(stored.scale), OFFSET ? half_to_float(stored.offset) : 0.0f};
  }
};

// A block is its float16 units, and then a bit stream with an entry for each of its GROUPS.
template <int GROUPS, int SCALE_BITS, int OFFSET_BITS>
struct TwoLevel : InWords<u16> {
  static constexpr int HALVES = OFFSET_BITS ? 2 : 1;
  static constexpr int ENTRY_BITS = SCALE_BITS + OFFSET_BITS;
  static constexpr int WORDS = HALVES + GROUPS * ENTRY_BITS / 16;

  // The entry starts at bit `shift` of its first word.
  struct Stored {
    u32 first_word, last_word, shift, unit, offset_unit;
  };

  static DEVICE Stored fetch(RowScales<u16> row, u32 group) {
    const u32 block = group / GROUPS * WORDS, bit = group % GROUPS * ENTRY_BITS;
    Stored stored = {row[block + HALVES + bit / 16]};
    // An entry that ends in its first word reads that again, so that none reads past the block.
    if (16 % ENTRY_BITS) stored.last_word = row[block + HALVES + (bit + ENTRY_BITS - 1) / 16];
    stored.shift = bit % 16;
    stored.unit = row[block];
    if (OFFSET_BITS) stored.offset_unit = row[block + 1];
    return stored;
  }

  static DEVICE Affine decode(Stored stored) {
    const u32 entry = (stored.first_word | stored.last_word << 16) >> stored.shift;
    const float unit = half_to_float(stored.unit);
    if (!OFFSET_BITS)
      return {unit * ((int)(entry << (32 - SCALE_BITS)) >> (32 - SCALE_BITS)), 0.0f};
    const u32 offset = entry >> SCALE_BITS & ((1 << OFFSET_BITS) - 1);
    const float scale = unit * (entry & ((1 << SCALE_BITS) - 1));
    return {scale, -(half_to_float(stored.offset_unit) * offset)};
  }
};

struct Fp8Scale : InWords<u8> {
  struct Stored {
    u32 code;
    float tensor_scale;
  };

  static DEVICE Stored fetch(RowScales<u8> row, u32 group) {
    return {row[group], row.tensor_scale};
  }

  static DEVICE Affine decode(Stored stored) {
    return {Minifloat<4, 3, 7, NAN_AT_TOP>::level(&stored.code, 0) * stored.tensor_scale, 0.0f};
  }
};
