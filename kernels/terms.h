// Float32 accuracy from bfloat16 products: three bfloat16 terms hold a float32 exactly.
//
// Inputs are split beforehand, into the order in which linear_matrix reads shared memory:
// [block of tokens][slice][term][tile of tokens][slot]. A slice is 8 inputs of each quarter.

#include "cores.h"

constexpr int INPUT_TERMS = 3;
constexpr int SLICE = 8;
constexpr int SLICES_A_STEP = 4;
constexpr int TILE_SLOTS = TILE_TOKENS * 4;
constexpr int TERM_SLOTS = BLOCK_TOKENS * 4;
constexpr int SLICE_SLOTS = INPUT_TERMS * TERM_SLOTS;

// Cuts the leading 8 significant bits off each of 8 values, and leaves the rest in their place.
DEVICE Pieces take_term(float* values) {
  Pieces term;
  UNROLL for (int i = 0; i < SLICE; i += 2) {
    term.at[i / 2] = upper_halves(bits_of(values[i]), bits_of(values[i + 1]));
  }
  UNROLL for (int i = 0; i < SLICE; ++i) values[i] -= float_of(bits_of(values[i]) & 0xffff0000);
  return term;
}

// RDNA 4's cores round towards minus infinity, and such errors would add up along a row. So the
// inputs of every other step are negated, and its sums negated back, which makes the errors cancel.
DEVICE float sign_of_step(int step) { return step % 2 ? -1.0f : 1.0f; }
