// The search for a codebook's nearest entries, the twin of `nearest_codes` in codebooks.py.

constexpr int VECTOR = 8, ENTRIES = 1 << Format::INDEX_BITS, ENTRY_WIDTH = Format::ENTRY_WIDTH;

struct alignas(16) Entries {
  float sizes[ENTRIES][ENTRY_WIDTH], half_squares[ENTRIES];
};

__device__ constexpr Entries unpacked_entries() {
  Entries entries = {};
  for (int i = 0; i < ENTRIES * ENTRY_WIDTH; ++i) {
    const float size = CODEBOOK_WORDS[i / 4] >> i % 4 * 8 & 255;
    entries.sizes[i / ENTRY_WIDTH][i % ENTRY_WIDTH] = size;
    entries.half_squares[i / ENTRY_WIDTH] += size * size / 2;
  }
  return entries;
}

__device__ constexpr Entries TABLE = unpacked_entries();

// `pulls` are sizes times what an error costs in each place. With IS_EVEN, every cost is 1.
template <bool IS_EVEN>
DEVICE Bits nearest_entry(const Floats* pulls, const float* costs) {
  Floats best = -INFINITE, found = 0;
  UNROLL_BY_4 for (int entry = 0; entry < ENTRIES; ++entry) {
    const float* sizes = TABLE.sizes[entry];
    float penalty = IS_EVEN ? TABLE.half_squares[entry] : 0;
    UNROLL for (int i = 0; i < ENTRY_WIDTH && !IS_EVEN; ++i) {
      penalty = fmaf(costs[i] / 2, sizes[i] * sizes[i], penalty);
    }
    Floats score = -penalty;
    UNROLL for (int i = 0; i < ENTRY_WIDTH; ++i) score = fmaf(pulls[i], sizes[i], score);
    found = score > best ? Floats(entry) : found;
    best = larger(score, best);
  }
  return (Bits)converted<int>(found);
}

// `signed_values` give only the signs.
template <bool IS_EVEN>
CALLED_ON_CPU Bits nearest_code(const Floats* sizes, const Floats* signed_values,
                                const float* costs) {
  Floats pulls[VECTOR], least = INFINITE;
  Bits signs = 0, is_odd = 0, cheapest = 0;
  UNROLL for (int i = 0; i < VECTOR; ++i) {
    const Bits is_negative = signed_values[i] < 0 ? Bits(1) : Bits(0);
    signs |= is_negative << i, is_odd ^= is_negative;
    pulls[i] = IS_EVEN ? sizes[i] : sizes[i] * costs[i];
    cheapest = pulls[i] < least ? Bits(1 << i) : cheapest;
    least = smaller(pulls[i], least);
  }
  if (Format::SIGN_BITS < VECTOR) {
    const Bits flipped = cheapest * is_odd;
    signs = (signs ^ flipped) & 127;
    UNROLL for (int i = 0; i < VECTOR; ++i) pulls[i] = flipped == 1 << i ? -pulls[i] : pulls[i];
  }
  Bits code = signs << Format::FIRST_SIGN;
  UNROLL for (int first = 0; first < VECTOR; first += ENTRY_WIDTH) {
    code |= nearest_entry<IS_EVEN>(pulls + first, costs + first)
            << first / ENTRY_WIDTH * Format::INDEX_BITS;
  }
  return code;
}
