// What split_inputs leaves for linear_matrix: one of these for each K-tile of each block of tokens.

constexpr int SLICES_PER_K_TILE = 4;
constexpr int TERM_SLOTS = BLOCK_TOKENS * 4;
constexpr int SLICE_SLOTS = INPUT_TERMS * TERM_SLOTS;
// The sum of a quarter is divided by this, to stay within float16's range.
constexpr float SUM_DIVISOR = 32.0f;

struct TokenFactors {
#if SUMMED_SEGMENTS
  // A fragment holds the sum of one segment of a quarter, as both its terms in both its words.
  FragmentPair segment_sums[TERM_SLOTS];
#endif
  // TermScale's, and the sum of the scaled inputs, which an offset multiplies.
  float down[BLOCK_TOKENS], input_sum[BLOCK_TOKENS];
};

struct SplitKTile {
  FragmentPair slices[SLICES_PER_K_TILE][SLICE_SLOTS];  // [term][tile of tokens][slot] in each
  TokenFactors factors;
};
