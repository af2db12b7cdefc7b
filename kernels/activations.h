// Both exponentiate only negative numbers, so neither overflows.

DEVICE float softplus(float x) { return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x))); }

DEVICE float silu(float x) {
  const float small = expf(-fabsf(x));
  return x * (x < 0.0f ? small : 1.0f) * fast_reciprocal(1.0f + small);
}
