// Float32 accuracy from 16-bit products. Three bfloat16 terms hold a float32 exactly. With
// HALF_TERMS, two float16 terms hold it to 23 bits, once it is scaled into their range.
//
// One instruction does sums[16 rows][TILE_TOKENS] += weights[16 rows][16] *
// inputs[16][TILE_TOKENS]. The order of a dot product is free, so its 16 inputs are 4 from each
// quarter of a K-tile, and a lane decodes straight from the slots that it loaded. Those 4 values
// are a fragment. The vendor's header says which fragments and which sums a lane holds, and how
// many registers it can spare for weights that are fetched ahead.

constexpr int MATRIX_CORE_ROWS = 16;
// A slice is 8 values of each quarter, which feed two instructions.
constexpr int SLICE = 8;

// One quarter's part of a slice. Word i holds values i and i + 4, and the argument `half`
// picks the first or the second fragment.
typedef Words<4> FragmentPair;

#include "vendors/VENDOR/matrix_cores.h"

#ifdef COARSE
// Only the leading terms are multiplied, which hold 11 bits.
constexpr int INPUT_TERMS = 1;
#else
constexpr int INPUT_TERMS = HALF_TERMS ? 2 : 3;
#endif
// The FragmentPairs of one term of a slice, for a tile of tokens.
constexpr int TILE_SLOTS = TILE_TOKENS * 4;
// A lane's sums in a tile lie in the quarters of its columns that have its fragments' numbers.
constexpr int QUARTER_COLUMNS = TILE_TOKENS / 4;

// Takes the leading bits off two values, and leaves the rest in their place.
DEVICE u32 take_term(float& first, float& second) {
  const u32 term = HALF_TERMS ? pack_halves(first, second)
                              : pick_bytes(bits_of(first), bits_of(second), 2, 3, 6, 7);
  first -= HALF_TERMS ? half_to_float(term) : float_of(bits_of(first) & 0xffff0000);
  second -= HALF_TERMS ? half_to_float(term >> 16) : float_of(bits_of(second) & 0xffff0000);
  return term;
}

DEVICE FragmentPair take_term(float* values) {
  FragmentPair term;
  UNROLL for (int i = 0; i < SLICE / 2; ++i) term.at[i] = take_term(values[i], values[i + 4]);
  return term;
}

// RDNA 4's cores round towards minus infinity, and such errors would add up along a row. So the
// inputs of every other K-tile are negated, and its sums negated back, which makes the errors
// cancel.
DEVICE float sign_of_k_tile(int k_tile) { return k_tile % 2 ? -1.0f : 1.0f; }

// Values are multiplied by `up` before they are split, and their sums by `down`. For float16, this
// brings the largest value to between 2^14 and 2^15, and none is then off by over 2^-39 of it
// beyond its own rounding.
struct TermScale {
  float up, down;

  DEVICE TermScale(float largest, float sign = 1.0f) : up(sign), down(sign) {
    if (!HALF_TERMS) return;
    const u32 least = 15 << 23, field = bits_of(largest) & 0x7f800000;
    const u32 down_bits = (field > least ? field : least) - (14 << 23);
    up *= float_of((254u << 23) - down_bits);
    down *= float_of(down_bits);
  }
};
