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
};
