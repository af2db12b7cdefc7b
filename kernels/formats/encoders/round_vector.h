// GPTQ's step for a codebook: eight columns at once. backends/calibration.py has the rule.

#include "formats/encoders/entries.h"

// `coupling` starts at the first of the eight, and `pulls` come from all other columns. `errors`
// and `code` are replaced.
DEVICE void round_vector(View coupling, bool is_first_pass, Floats scale, const Floats* weights,
                         const Floats* pulls, Floats* errors, Bits& code) {
  auto pull_on = [&](int j, const Floats* own) {
    Floats pull = pulls[j];
    UNROLL for (int i = 0; i < VECTOR; ++i) {
      pull = i == j ? pull : fmaf(own[i], coupling(i, j), pull);
    }
    return pull;
  };
  auto loss = [&](const Floats* own) {
    Floats total = 0;
    UNROLL for (int j = 0; j < VECTOR; ++j) {
      total += own[j] * (pull_on(j, own) + pulls[j] + own[j] * coupling(j, j));
    }
    return total;
  };
  Floats moved[VECTOR], targets[VECTOR], sizes[VECTOR];
  float costs[VECTOR];
  UNROLL for (int j = 0; j < VECTOR; ++j) moved[j] = errors[j];
  UNROLL for (int j = 0; j < VECTOR; ++j) {
    const float pivot = coupling(j, j);
    moved[j] = -pull_on(j, moved) / pivot;
    targets[j] = weights[j] - moved[j], sizes[j] = fabsf(targets[j] * reciprocal(scale));
    costs[j] = is_first_pass ? pivot * pivot : pivot;
  }
  const Bits found = nearest_code<false>(sizes, targets, costs);
  UNROLL for (int j = 0; j < VECTOR; ++j) moved[j] = weights[j] - Format::size(found, j) * scale;
  const Ints is_taken = is_first_pass ? -1 : loss(moved) < loss(errors);
  code = is_taken ? found : code;
  UNROLL for (int j = 0; j < VECTOR; ++j) errors[j] = is_taken ? moved[j] : errors[j];
}
