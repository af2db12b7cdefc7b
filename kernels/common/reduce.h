// Reductions over some lanes, or a block. Every thread gets the result, combined in a fixed order.

struct Sum {
  template <typename T>
  DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Largest {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

struct Smallest {
  DEVICE int operator()(int a, int b) const { return smaller(a, b); }
};

// Over each COUNT consecutive threads of a wave.
template <int COUNT, typename T, typename Combine>
DEVICE T reduce_lanes(T value, Combine combine) {
  UNROLL for (int lanes = COUNT / 2; lanes > 0; lanes /= 2) {
    value = combine(value, exchange_xor(value, lanes));
  }
  return value;
}

template <int THREADS, typename T, typename Combine>
DEVICE T reduce_block(T value, Combine combine) {
  __shared__ T of_wave[THREADS / WAVE];
  value = reduce_lanes<WAVE>(value, combine);
  if (threadIdx.x % WAVE == 0) of_wave[threadIdx.x / WAVE] = value;
  __syncthreads();
  value = of_wave[0];
  UNROLL for (int wave = 1; wave < THREADS / WAVE; ++wave) value = combine(value, of_wave[wave]);
  __syncthreads();
  return value;
}

// Of numbers that are not negative, and so are ordered as their bits are.
DEVICE float largest_in_wave(float size) {
#if __CUDA_ARCH__ >= 800
  return float_of(__reduce_max_sync(0xffffffff, bits_of(size)));
#else
  return reduce_lanes<WAVE>(size, Largest());
#endif
}
