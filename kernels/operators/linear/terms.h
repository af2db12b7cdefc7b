// Float32 accuracy from bfloat16 products: three bfloat16 terms hold a float32 exactly.
//
// One instruction does sums[16 rows][TILE_TOKENS] += weights[16 rows][16] *
// inputs[16][TILE_TOKENS]. The order of a dot product is free, so its 16 inputs are 4 from each
// quarter of a K-tile, and a lane decodes straight from the slots that it loaded. Those 4 bfloat16
// values are a fragment. The vendor's header says which fragments and which sums a lane holds, and
// how many registers it can spare for weights that are fetched ahead.
//
// Inputs are split beforehand, into the order in which linear_matrix reads shared memory:
// [block of tokens][slice][term][tile of tokens][slot]. A slice is 8 inputs of each quarter.

constexpr int MATRIX_CORE_ROWS = 16;

// The 8 values of one quarter that feed two instructions; `half` picks the fragment.
typedef Words<4> FragmentPair;

#include "vendors/VENDOR/matrix_cores.h"

constexpr int INPUT_TERMS = 3;
constexpr int SLICE = 8;
constexpr int SLICES_PER_K_TILE = 4;
constexpr int TILE_SLOTS = TILE_TOKENS * 4;
constexpr int TERM_SLOTS = BLOCK_TOKENS * 4;
constexpr int SLICE_SLOTS = INPUT_TERMS * TERM_SLOTS;

// Cuts the leading 8 significant bits off each of 8 values, and leaves the rest in their place.
DEVICE FragmentPair take_term(float* values) {
  FragmentPair term;
  UNROLL for (int i = 0; i < SLICE; i += 2) {
    term.at[i / 2] = upper_halves(bits_of(values[i]), bits_of(values[i + 1]));
  }
  UNROLL for (int i = 0; i < SLICE; ++i) values[i] -= float_of(bits_of(values[i]) & 0xffff0000);
  return term;
}

// RDNA 4's cores round towards minus infinity, and such errors would add up along a row. So the
// inputs of every other K-tile are negated, and its sums negated back, which makes the errors
// cancel.
DEVICE float sign_of_k_tile(int k_tile) { return k_tile % 2 ? -1.0f : 1.0f; }
