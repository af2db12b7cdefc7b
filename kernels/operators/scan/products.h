// Products of 16 rows by SIDE x SIDE float32 values on matrix cores, both sides in terms.

// 16 channels by SIDE tokens or states. The padding keeps rows in different banks.
struct alignas(16) Rows {
  float at[MATRIX_CORE_ROWS][SIDE + 4];

  DEVICE Eight quarter(int row, int index) const { return *(const Eight*)&at[row][index * SLICE]; }
};

// The terms of what one lane holds of an operand. `values_of` gives the values of a fragment.
struct Split {
  FragmentPair at[INPUT_TERMS][WEIGHT_FRAGMENTS];

  // As one tile of columns.
  DEVICE Inputs operator()(int term, int) const { return arrange_inputs(at[term]); }

  template <typename ValuesOf>
  DEVICE Split(int fragments, ValuesOf values_of) {
    UNROLL for (int fragment = 0; fragment < fragments; ++fragment) {
      stop_hoisting();
      Eight values = values_of(fragment);
      UNROLL for (int term = 0; term < INPUT_TERMS; ++term) {
        at[term][fragment] = take_term(values.at);
      }
    }
  }
};

DEVICE Split split_rows(const Rows& rows, const Eight* column_factors = nullptr) {
  const int lane = threadIdx.x % WAVE;
  return Split(WEIGHT_FRAGMENTS, [&](int fragment) {
    const int quarter = weight_quarter(lane, fragment);
    Eight values = rows.quarter(weight_row(lane, fragment), quarter);
    if (column_factors) {
      const Eight factors = column_factors[quarter];
      UNROLL for (int i = 0; i < SLICE; ++i) values.at[i] *= factors.at[i];
    }
    return values;
  });
}

// The columns of a product. They are loaded as this is made, where there are registers for that,
// and else as they are used.
class Square {
 public:
  DEVICE Square(const SplitSquare& source) : source(source) {
    UNROLL for (int i = 0; i < INPUT_TERMS * SIDE_TILES && EARLY; ++i) {
      loaded[i / SIDE_TILES][i % SIDE_TILES] =
          load_inputs(source.at[i / SIDE_TILES][i % SIDE_TILES]);
    }
  }

  DEVICE Inputs operator()(int term, int tile) const {
    return EARLY ? loaded[term][tile] : load_inputs(source.at[term][tile]);
  }

 private:
  static constexpr bool EARLY = SPARE_REGISTERS >= 32;
  const SplitSquare& source;
  Inputs loaded[INPUT_TERMS][SIDE_TILES];
};

// Calls `use(tile, i, row, column)` for each of the lane's sums.
template <int TILES, typename Use>
DEVICE void for_each_sum(Use use) {
  const int lane = threadIdx.x % WAVE;
  UNROLL for (int tile = 0; tile < TILES; ++tile) {
    UNROLL for (int i = 0; i < TILE_SUMS; ++i) {
      use(tile, i, sum_row(lane, i), tile * TILE_TOKENS + sum_token(lane, i));
    }
  }
}

template <int TILES>
struct Product {
  float at[TILES][TILE_SUMS] = {};

  // Small terms go first, since the cores truncate as they accumulate.
  template <typename Columns>
  DEVICE Product(const Split& rows, const Columns& columns) {
    UNROLL for (int term = INPUT_TERMS - 1; term >= 0; --term) {
      stop_hoisting();
      Inputs inputs[TILES];
      UNROLL for (int tile = 0; tile < TILES; ++tile) inputs[tile] = columns(term, tile);
      UNROLL for (int row_term = INPUT_TERMS - 1 - term; row_term >= 0; --row_term) {
        UNROLL for (int i = 0; i < 2 * TILES; ++i) {
          multiply(rows.at[row_term], inputs[i % TILES], i / TILES, at[i % TILES]);
        }
      }
    }
  }

  DEVICE void store(Rows& out, int first_column = 0) const {
    for_each_sum<TILES>([&](int tile, int i, int row, int column) {
      out.at[row][first_column + column] = at[tile][i];
    });
  }
};
