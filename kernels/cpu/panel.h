// The inner loop of a matrix product. A panel is `depth` rows of PANEL_VECTORS vectors, and is
// small enough to stay in the first cache while many rows of floats are multiplied by it.

constexpr int PANEL_VECTORS = 4, PANEL_LANES = PANEL_VECTORS * LANES;
// The sums of this many rows by this many vectors take three quarters of the registers.
constexpr int HELD_ROWS = VECTOR_REGISTERS > 4 ? 6 : 2;
constexpr int HELD_VECTORS = VECTOR_REGISTERS == 32 ? 4 : 1;

// Element k of row r is at `data + r * row_stride + k * step`.
struct Rows {
  const float* data;
  i64 count, row_stride, step;
};

template <int ROWS>
DEVICE void multiply_held(Rows x, const Floats* panel, i64 depth, Floats* out, bool adds) {
  Floats sums[ROWS][HELD_VECTORS] = {};
  const float* rows[ROWS];
  UNROLL for (int r = 0; r < ROWS; ++r) rows[r] =
      x.data + smaller<i64>(r, x.count - 1) * x.row_stride;
  for (i64 start = 0; start < depth; start += LANES) {
    // The next rows are far away, where the machine would not think to look.
    UNROLL for (int r = 0; r < ROWS; ++r)
        __builtin_prefetch(rows[r] + ROWS * x.row_stride + start * x.step);
    _Pragma("unroll 2") for (i64 k = start; k < smaller(start + LANES, depth); ++k) {
      UNROLL for (int r = 0; r < ROWS; ++r) {
        UNROLL for (int v = 0; v < HELD_VECTORS; ++v) {
          sums[r][v] = fmaf(panel[k * PANEL_VECTORS + v], rows[r][k * x.step], sums[r][v]);
        }
      }
    }
  }
  UNROLL for (int r = 0; r < ROWS; ++r) {
    if (r >= x.count) break;
    UNROLL for (int v = 0; v < HELD_VECTORS; ++v) {
      Floats& total = out[r * PANEL_VECTORS + v];
      total = adds ? total + sums[r][v] : sums[r][v];
    }
  }
}

// Sets `out`, of PANEL_VECTORS vectors for each row of x, to x times the panel; or adds that to it.
// `between` is called after every few rows.
template <typename Between>
DEVICE void multiply(Rows x, const Floats* panel, i64 depth, Floats* out, bool adds,
                     Between between) {
  for (; x.count > 0;
       x.count -= HELD_ROWS, x.data += HELD_ROWS * x.row_stride, out += HELD_ROWS * PANEL_VECTORS) {
    NO_UNROLL for (int v = 0; v < PANEL_VECTORS; v += HELD_VECTORS) {
      if (x.count > 4 || HELD_ROWS == 2) {
        multiply_held<HELD_ROWS>(x, panel + v, depth, out + v, adds);
      } else {
        multiply_held<4>(x, panel + v, depth, out + v, adds);
      }
    }
    between();
  }
}
