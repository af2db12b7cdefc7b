// A wave's ROW_TILES x 16 rows of weights, from memory to the operands of matrix cores.
//
// With SCALE_SUMS the cores multiply bare levels, which one term holds exactly, and their sums are
// scaled afterwards. Otherwise whole weights are split into WEIGHT_TERMS terms.

constexpr int WAVE_ROWS = ROW_TILES * MATRIX_CORE_ROWS;

struct Fetched {
  Run runs[ROW_TILES][WEIGHT_FRAGMENTS];
  Affine of_weights[ROW_TILES][WEIGHT_FRAGMENTS][SEGMENTS];
  Affine of_sums[ROW_TILES][TILE_SUMS][SEGMENTS];

  DEVICE Affine of_sum(int tile, int i, int segment) const {
    if (SUMS_FOLLOW_WEIGHTS) return of_weights[tile][sum_row(0, i) / TILE_ROWS][segment];
    return of_sums[tile][i][segment];
  }
};

struct WaveRows {
  RowCursor of_weights[ROW_TILES][WEIGHT_FRAGMENTS], of_sums[ROW_TILES][TILE_SUMS];

  DEVICE WaveRows(const Packed& matrix, int first_row) {
    const int lane = threadIdx.x % WAVE;
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      const int top = first_row + tile * MATRIX_CORE_ROWS;
      UNROLL for (int i = 0; i < WEIGHT_FRAGMENTS; ++i) {
        of_weights[tile][i] = matrix.cursor(top + weight_row(lane, i), weight_quarter(lane, i));
      }
      UNROLL for (int i = 0; i < TILE_SUMS; ++i) {
        of_sums[tile][i] = matrix.cursor(top + sum_row(lane, i), 0);
      }
    }
  }

  DEVICE void fetch(u32 index, Fetched& into, LoadOrder order = BEFORE_NEXT_WAIT) const {
    const u32 lane = threadIdx.x % WAVE;
    auto fetch_scales = [&](const RowCursor& row, u32 quarter, Affine* affines) {
      const u32 column = first_column(index, GROUP % K_TILE ? quarter : 0);
      UNROLL for (int s = 0; s * SEGMENT < RUN; ++s) affines[s] = row.affine(column + s * SEGMENT);
    };
    UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
      UNROLL for (int i = 0; i < WEIGHT_FRAGMENTS; ++i) {
        into.runs[tile][i] = of_weights[tile][i].run(index, order);
        fetch_scales(of_weights[tile][i], weight_quarter(lane, i), into.of_weights[tile][i]);
      }
      // Only linear_single has sums whose quarters differ in scale. It gives each two columns.
      UNROLL for (int i = 0; i < TILE_SUMS && SCALE_SUMS && !SUMS_FOLLOW_WEIGHTS; ++i) {
        fetch_scales(of_sums[tile][i], sum_token(lane, i) / 2 % QUARTERS, into.of_sums[tile][i]);
      }
    }
  }
};

struct Terms {
  FragmentPair at[ROW_TILES][WEIGHT_TERMS][WEIGHT_FRAGMENTS];
};

DEVICE Terms decode_slice(const Fetched& weights, int first) {
  Terms terms;
  UNROLL for (int tile = 0; tile < ROW_TILES; ++tile) {
    UNROLL for (int fragment = 0; fragment < WEIGHT_FRAGMENTS; ++fragment) {
      const Run& run = weights.runs[tile][fragment];
      const Affine affine = weights.of_weights[tile][fragment][first / SEGMENT];
      if constexpr (HALF_TERMS) {
        UNROLL for (int i = 0; i < SLICE / 2; ++i) {
          terms.at[tile][0][fragment].at[i] = run.centred_pair(first + i, affine.zero());
        }
      } else {
        float values[SLICE];
        UNROLL for (int i = 0; i < SLICE; ++i) {
          values[i] =
              SCALE_SUMS ? run.centred(first + i, affine.zero()) : affine(run.level(first + i));
        }
        UNROLL for (int term = 0; term < WEIGHT_TERMS; ++term) {
          terms.at[tile][term][fragment] = take_term(values);
        }
      }
    }
  }
  return terms;
}
