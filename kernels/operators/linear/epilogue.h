// What every linear kernel does with a finished sum: out = relu(sum + bias) + residual.

struct Epilogue {
  View out, bias, residual;
  int relu;

  DEVICE void operator()(i64 token, int row, float sum) const {
    if (bias) sum += bias(0, row);
    if (relu && sum < 0.0f) sum = 0.0f;
    if (residual) sum += residual(token, row);
    out(token, row) = sum;
  }

  // The same for several rows of one token. A row past the last reads the last one's operands and
  // stores nothing, so that the loads go together, with no branch or store between them.
  template <int COUNT>
  DEVICE void operator()(i64 token, const int (&rows)[COUNT], int last_row, float* sums) const {
    auto add = [&](View operand, i64 line) {
      UNROLL for (int i = 0; i < COUNT; ++i) sums[i] += operand(line, smaller(rows[i], last_row));
    };
    if (bias) add(bias, 0);
    UNROLL for (int i = 0; i < COUNT; ++i) sums[i] = relu && sums[i] < 0.0f ? 0.0f : sums[i];
    if (residual) add(residual, token);
    UNROLL for (int i = 0; i < COUNT; ++i) {
      if (rows[i] <= last_row) out(token, rows[i]) = sums[i];
    }
  }
};
