// What split_inputs leaves for linear_matrix: one of these for each K-tile of each block of tokens.

constexpr int SLICES_PER_K_TILE = 4;
constexpr int TERM_SLOTS = BLOCK_TOKENS * 4;
constexpr int SLICE_SLOTS = INPUT_TERMS * TERM_SLOTS;

struct TokenFactors {
  // InputScale's, and the sum of the scaled inputs, which an offset multiplies.
  float down[BLOCK_TOKENS], input_sum[BLOCK_TOKENS];
};

struct SplitKTile {
  FragmentPair slices[SLICES_PER_K_TILE][SLICE_SLOTS];  // [term][tile of tokens][slot] in each
  TokenFactors factors;
};
