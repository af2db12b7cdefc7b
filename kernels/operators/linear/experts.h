// With BY_EXPERT, one launch multiplies by all of a layer's experts. The output has a row for each
// pair of a token and an expert that it chose. Kernels for many tokens take the pairs as
// sort_pairs.hip leaves them: in blocks that each have one expert.

// One expert's matrix. It has no codes if it is stored another way, and so left to another launch.
struct Expert {
  u32* codes;
  void* scales;
  float *offsets, *bias;
  float tensor_scale;
};

constexpr int NO_EXPERT = -1;

struct Experts {
  const Expert* table;
  // A column with each pair's expert.
  View chosen;
  // For each block, its expert or NO_EXPERT, and its pairs. One past the last pair pads a block.
  int *block_experts, *sorted;
  // `input_pairs` consecutive pairs have the same row of inputs.
  int pairs, input_pairs;

  DEVICE int of_pair(int pair) const { return bits_of(chosen(pair, 0)); }

  // These three take a place among the sorted pairs, or without BY_EXPERT, a token.
  DEVICE int output_row(int place) const { return BY_EXPERT ? sorted[place] : place; }
  DEVICE int output_rows(int places) const { return BY_EXPERT ? pairs : places; }
  DEVICE int input_row(int place, int places) const {
    if (!BY_EXPERT) return smaller(place, places - 1);
    return smaller(sorted[place], pairs - 1) / input_pairs;
  }

  // Turns a kernel's operands into this expert's, and says whether there is anything to do.
  template <typename Matrix>
  DEVICE bool select(int index, Matrix& matrix, View& bias) const {
    if (index == NO_EXPERT) return false;
    const Expert expert = table[index];
    matrix.codes = expert.codes;
    matrix.scales = (decltype(matrix.scales))expert.scales;
    matrix.offsets = expert.offsets;
    matrix.tensor_scale = expert.tensor_scale;
    bias.data = expert.bias;
    return expert.codes != nullptr;
  }
};
