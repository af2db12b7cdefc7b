// The twin of Codebook in dtypesweep/formats/codebooks.py. The host defines CODEBOOK, the sizes of
// its entries, four to a word. A run is one record, and the word after its codes is its tail.

__device__ constexpr u32 CODEBOOK_WORDS[] = CODEBOOK;

template <int INDEX_BITS_, int ENTRY_WIDTH_, int SIGN_BITS_, int GROUP_WIDTH_>
struct Codebook : Element<(8 / ENTRY_WIDTH_ * INDEX_BITS_ + SIGN_BITS_ + 1) / 8> {
  static constexpr int INDEX_BITS = INDEX_BITS_, ENTRY_WIDTH = ENTRY_WIDTH_;
  static constexpr int SIGN_BITS = SIGN_BITS_, GROUP_WIDTH = GROUP_WIDTH_;
  static constexpr int FIRST_SIGN = 8 / ENTRY_WIDTH * INDEX_BITS;
  static constexpr int CODE_BITS = FIRST_SIGN + SIGN_BITS;
  static constexpr int TAIL_BITS = (4 * CODE_BITS + 32 / GROUP_WIDTH * 4) % 32;

  static DEVICE float largest() { return 2048.0f; }

  // The signed size at one of a code's eight places. The code may have leftovers above it.
  template <typename Word>
  static DEVICE auto size(Word code, int place) {
    const Word index = code >> place / ENTRY_WIDTH * INDEX_BITS & ((1 << INDEX_BITS) - 1);
    const Word four = gather(CODEBOOK_WORDS, index * (ENTRY_WIDTH / 4) + place % ENTRY_WIDTH / 4);
    Word signs = code >> FIRST_SIGN;
    if (place == SIGN_BITS) {
      signs &= 127;
      UNROLL for (int shift = 1; shift < 8; shift *= 2) signs ^= signs << shift;
    }
    const auto value = converted<float>(converted<int>(four >> place % 4 * 8 & 255));
    return float_of(bits_of(value) | (signs << (31 - place) & 0x80000000));
  }

  template <typename Word>
  static DEVICE auto level(const Word* words, int bit) {
    const int place = bit / Codebook::BITS;
    const Word count = at_bottom<4>(words, 4 * CODE_BITS + place / GROUP_WIDTH * 4) & 15;
    const auto multiplier = converted<float>(converted<int>(2 * count + 1));
    return size(at_bottom<CODE_BITS>(words, place / 8 * CODE_BITS), place % 8) * multiplier;
  }
};
