// A wave's ROW_TILES x 16 rows of weights, from memory to WEIGHT_TERMS operands of matrix cores.
// WEIGHT_FORM says what the terms add up to.

enum WeightForm {
  // The weights themselves.
  WEIGHTS,
  // Bare levels. A row's K-tile has one scale, which is applied to its sums.
  LEVELS,
  // The weights over a unit, which is applied to the sums of the row's K-tile.
  FRACTIONS,
  // The same, for scales of so few bits that levels can be multiplied by them in float16. What
  // remains of the offsets is left for a product of its own, with the sums of the inputs.
  MULTIPLES,
};

constexpr int WAVE_ROWS = ROW_TILES * MATRIX_CORE_ROWS;

struct Fetched {
  Run runs[ROW_TILES][WEIGHT_FRAGMENTS];
  Scaling::Stored scales[ROW_TILES][WEIGHT_FRAGMENTS][RUN_SEGMENTS];
};

struct WaveRows {
  RowCursor rows[ROW_TILES][WEIGHT_FRAGMENTS];

  DEVICE WaveRows(const Packed& matrix, int first_row) {
    const int lane = threadIdx.x % WAVE;
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      const int top = first_row + tile * MATRIX_CORE_ROWS;
      UNROLL for (int i = 0; i < WEIGHT_FRAGMENTS; ++i) {
        rows[tile][i] = matrix.cursor(top + weight_row(lane, i), weight_quarter(lane, i));
      }
    }
  }

  DEVICE void fetch(u32 index, Fetched& into, LoadOrder order = BEFORE_NEXT_WAIT) const {
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      UNROLL for (int i = 0; i < WEIGHT_FRAGMENTS; ++i) {
        into.runs[tile][i] = rows[tile][i].run(index, order);
        const u32 quarter = GROUP % K_TILE ? weight_quarter(threadIdx.x % WAVE, i) : 0;
        UNROLL for (int s = 0; s < RUN_SEGMENTS; ++s) {
          into.scales[tile][i][s] =
              rows[tile][i].stored_scales(first_column(index, quarter) + s * SEGMENT);
        }
      }
    }
  }
};

// One fragment's weights, with their scales decoded.
struct ScaledRun {
  Run run;
  Affine affines[RUN_SEGMENTS];
  float unit, per_unit;

  DEVICE float largest_weight() const {
    float largest = 0.0f;
    UNROLL for (int s = 0; s < RUN_SEGMENTS; ++s) {
      const float offset = Format::OFFSET ? fabsf(affines[s].offset) : 0.0f;
      largest = fmaxf(largest, fmaf(fabsf(affines[s].scale), Format::largest(), offset));
    }
    return largest;
  }

  // The terms of a word of a FragmentPair: the values at `index` and `index + 4`.
  template <typename Element = Format>
  DEVICE void decode_pair(int index, u32* terms) const {
    const Affine affine = affines[index / SEGMENT];
    const float zero = affine.zero(), multiplier = affine.scale * per_unit;
    if constexpr (WEIGHT_FORM == MULTIPLES) {
      const u32 levels = run.centred_pair(index, zero);
      const u32 multipliers = pack_halves(multiplier, multiplier);
      terms[0] = multiply_halves(levels, multipliers);
      if constexpr (WEIGHT_TERMS > 1) terms[1] = rest_of_product(levels, multipliers, terms[0]);
    } else if constexpr (HALF_TERMS && WEIGHT_TERMS == 1) {
      terms[0] = run.centred_pair(index, zero);
    } else if constexpr (HALF_TERMS && WEIGHT_FORM == LEVELS) {
      const u32 first = Element::split_level(run.words, index * BITS);
      const u32 second = Element::split_level(run.words, (index + 4) * BITS);
      terms[0] = pick_bytes(first, second, 0, 1, 4, 5);
      terms[1] = pick_bytes(first, second, 2, 3, 6, 7);
    } else {
      auto value = [&](int at) {
        if (WEIGHT_FORM == WEIGHTS) return affine(run.level(at));
        const float level = run.centred(at, zero);
        if (WEIGHT_FORM == LEVELS) return level;
        return Affine{multiplier, affine.remainder() * per_unit}(level);
      };
      float first = value(index), second = value(index + 4);
      UNROLL for (int term = 0; term < WEIGHT_TERMS; ++term) terms[term] = take_term(first, second);
    }
  }
};

struct Terms {
  FragmentPair at[ROW_TILES][WEIGHT_TERMS][WEIGHT_FRAGMENTS];
};

struct WaveWeights {
  ScaledRun at[ROW_TILES][WEIGHT_FRAGMENTS];

  template <typename Scales = Scaling>
  DEVICE void take(const Fetched& fetched) {
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      float largest[WEIGHT_FRAGMENTS];
      UNROLL for (int i = 0; i < WEIGHT_FRAGMENTS; ++i) {
        ScaledRun& own = at[tile][i];
        own.run = fetched.runs[tile][i];
        UNROLL for (int s = 0; s < RUN_SEGMENTS; ++s) {
          own.affines[s] = Scales::decode(fetched.scales[tile][i][s]);
        }
        own.unit = own.per_unit = 1.0f;
        if constexpr (Scales::HAS_UNIT) {
          own.unit = Scales::unit(fetched.scales[tile][i][0]);
          own.per_unit = fast_reciprocal(own.unit);
        }
        largest[i] = own.largest_weight();
      }
      if (Scales::HAS_UNIT || WEIGHT_FORM == WEIGHTS || WEIGHT_FORM == LEVELS) continue;
      share_largest_in_row(largest);
      UNROLL for (int i = 0; i < WEIGHT_FRAGMENTS; ++i) {
        const TermScale scale(largest[i]);
        at[tile][i].unit = scale.down;
        at[tile][i].per_unit = scale.up;
      }
    }
  }

  DEVICE Terms slice(int first) const {
    Terms terms;
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      UNROLL for (int fragment = 0; fragment < WEIGHT_FRAGMENTS; ++fragment) {
        UNROLL for (int i = 0; i < SLICE / 2; ++i) {
          u32 pair[WEIGHT_TERMS];
          at[tile][fragment].decode_pair(first + i, pair);
          UNROLL for (int term = 0; term < WEIGHT_TERMS; ++term) {
            terms.at[tile][term][fragment].at[i] = pair[term];
          }
        }
      }
    }
    return terms;
  }

  // Takes the sum of products with this row's terms to the sum of products with its weights.
  DEVICE float scaled_sum(int tile, int i, int segment, float sum, float input_sum) const {
    const ScaledRun& row = at[tile][sum_fragment(i)];
    if (WEIGHT_FORM == LEVELS) return row.affines[segment].scaled_sum(sum, input_sum);
    return WEIGHT_FORM == WEIGHTS ? sum : sum * row.unit;
  }
};
