// One type for each way of storing scales, the twins of dtypesweep/formats/scalings.py and
// block_scalings.py. `fetch` loads what is stored for one group of a row, and `decode` makes its
// scale and offset from that. They are apart so that a kernel can work while the loads arrive.
//
// With HAS_UNIT, every scale of a row's K-tile is `unit` times a number that float16 holds exactly.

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

// A word as it was loaded: perhaps with the words of neighbouring rows around it.
template <typename Word>
struct Loaded {
  u32 bits, shift;

  DEVICE u32 value() const {
    if (sizeof(Word) == 4 || OVERLAPS_NARROW_LOADS) return bits;
    return (Word)(bits >> shift);
  }
};

template <typename Word>
struct RowScales {
  const Word* words;
  const float* offsets;
  float tensor_scale;

  // The rows of a tile take turns.
  DEVICE Loaded<Word> operator[](u32 index) const {
    if constexpr (sizeof(Word) == 4) {
      return {bits_of(words[index * TILE_ROWS])};
    } else if constexpr (OVERLAPS_NARROW_LOADS) {
      return {words[index * TILE_ROWS]};
    } else {
      const u32 bytes_before = (u64)words % 4;
      const u32* aligned = (const u32*)((const u8*)words - bytes_before);
      return {aligned[index * (TILE_ROWS * sizeof(Word) / 4)], bytes_before * 8};
    }
  }
};

template <typename Element>
struct ByRange {
  typedef typename Element::Scale Word;
  static constexpr bool STORES_OFFSETS = Element::OFFSET, HAS_UNIT = false;

  struct Stored {
    Loaded<Word> scale;
    float offset;
  };

  static DEVICE Stored fetch(RowScales<Word> row, u32 group) {
    if (!Element::SCALED) return {};
    return {row[group], STORES_OFFSETS ? row.offsets[group * TILE_ROWS] : 0.0f};
  }

  static DEVICE Affine decode(Stored stored) {
    return {Element::SCALED ? Element::factor(stored.scale.value()) : 1.0f, stored.offset};
  }
};

template <typename WordType, bool UNIT>
struct InWords {
  typedef WordType Word;
  static constexpr bool STORES_OFFSETS = false, HAS_UNIT = UNIT;
};

template <bool OFFSET>
struct HalfScale : InWords<u16, false> {
  struct Stored {
    Loaded<u16> scale, offset;
  };

  static DEVICE Stored fetch(RowScales<u16> row, u32 group) {
    if (!OFFSET) return {row[group]};
    return {row[2 * group], row[2 * group + 1]};
  }

  static DEVICE Affine decode(Stored stored) {
    const float offset = OFFSET ? half_to_float(stored.offset.value()) : 0.0f;
    return {half_to_float(stored.scale.value()), offset};
  }
};

// A block is its float16 units, and then a bit stream with an entry for each of its GROUPS.
template <int GROUPS, int SCALE_BITS, int OFFSET_BITS>
struct TwoLevel : InWords<u16, true> {
  static constexpr int HALVES = OFFSET_BITS ? 2 : 1;
  static constexpr int ENTRY_BITS = SCALE_BITS + OFFSET_BITS;
  static constexpr int WORDS = HALVES + GROUPS * ENTRY_BITS / 16;

  // The entry starts at bit `shift` of its first word.
  struct Stored {
    Loaded<u16> first_word, last_word, unit, offset_unit;
    u32 shift;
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
    const u32 entry = (stored.first_word.value() | stored.last_word.value() << 16) >> stored.shift;
    const float unit = half_to_float(stored.unit.value());
    if (!OFFSET_BITS)
      return {unit * ((int)(entry << (32 - SCALE_BITS)) >> (32 - SCALE_BITS)), 0.0f};
    const u32 offset = entry >> SCALE_BITS & ((1 << OFFSET_BITS) - 1);
    const float scale = unit * (entry & ((1 << SCALE_BITS) - 1));
    return {scale, -(half_to_float(stored.offset_unit.value()) * offset)};
  }

  // The stored unit, times a power of two where it is zero or an offset would be over 2^11 of it.
  static DEVICE float unit(Stored stored) {
    const float own = half_to_float(stored.unit.value());
    float size = fmaxf(fabsf(own), 0x1p-24f);
    if (!OFFSET_BITS) return size;
    size = fmaxf(size, fabsf(half_to_float(stored.offset_unit.value())) / 16);
    return float_of((bits_of(size) & 0x7f800000) | (bits_of(own) & 0x007fffff));
  }
};

struct Fp8Scale : InWords<u8, true> {
  struct Stored {
    Loaded<u8> code;
    float tensor_scale;
  };

  static DEVICE Stored fetch(RowScales<u8> row, u32 group) {
    return {row[group], row.tensor_scale};
  }

  static DEVICE Affine decode(Stored stored) {
    const u32 code = stored.code.value();
    return {Minifloat<4, 3, 7, NAN_AT_TOP>::level(&code, 0) * stored.tensor_scale, 0.0f};
  }

  static DEVICE float unit(Stored stored) { return fmaxf(fabsf(stored.tensor_scale), 0x1p-126f); }
};

// A block is its float16 unit, and then a bit stream with the tails of its eight records.
template <typename Book, int PER_STEP>
struct Records : InWords<u16, false> {
  static constexpr int TAIL_BITS = Book::TAIL_BITS, WORDS = 1 + TAIL_BITS / 2;

  struct Stored {
    Loaded<u16> unit;
  };

  static DEVICE Stored fetch(RowScales<u16> row, u32 block) { return {row[block * WORDS]}; }

  static DEVICE Affine decode(Stored stored) {
    return {half_to_float(stored.unit.value()) / PER_STEP, 0.0f};
  }

  // `word` gives one of the row's words. The tail has leftovers above it.
  template <typename Load>
  static DEVICE auto tail(u32 record, Load word) {
    const u32 first = record / 8 * WORDS + 1, bit = record % 8 * TAIL_BITS;
    auto words = word(first + bit / 16);
    if (16 % TAIL_BITS) words |= word(first + (bit + TAIL_BITS - 1) / 16) << 16;
    return words >> bit % 16;
  }
};
