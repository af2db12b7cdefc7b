// Master weights that a device makes for itself, bit for bit as the host would. Seeded ones are
// those of dtypesweep/spec/seeded.py, from Philox4x64-10 (Salmon et al., "Parallel random numbers:
// as easy as 1, 2, 3").

#include "common/portable.h"
#include "common/reduce.h"

constexpr int THREADS = 256;

struct Key {
  u64 low, high;
};

struct Counter {
  u64 words[4];
};

DEVICE u64 high_product(u64 a, u64 b) {
  const u64 middle = (a >> 32) * (u32)b + ((u64)(u32)a * (u32)b >> 32);
  return (a >> 32) * (b >> 32) + (middle >> 32) + (((u32)a * (b >> 32) + (u32)middle) >> 32);
}

DEVICE Counter philox(Key key, u64 count) {
  constexpr u64 FIRST = 0xD2E7470EE14C6C93ull, SECOND = 0xCA5A826395121157ull;
  Counter c = {{count}};
  UNROLL for (int round = 0; round < 10; ++round) {
    c = {{high_product(SECOND, c.words[2]) ^ c.words[1] ^ key.low, SECOND * c.words[2],
          high_product(FIRST, c.words[0]) ^ c.words[3] ^ key.high, FIRST * c.words[0]}};
    key = {key.low + 0x9E3779B97F4A7C15ull, key.high + 0xBB67AE8584CAA73Bull};
  }
  return c;
}

// Writes a contiguous matrix. Each block leaves a row of extremes: minus its least, and its
// largest.
struct Output {
  float* data;
  float depth = -3e38f, height = -3e38f;

  DEVICE void put(i64 place, float value) {
    data[place] = value;
    depth = fmaxf(depth, -value), height = fmaxf(height, value);
  }

  DEVICE void finish(View extremes) {
    depth = reduce_block<THREADS>(depth, Largest());
    height = reduce_block<THREADS>(height, Largest());
    if (threadIdx.x == 0) extremes(blockIdx.x, 0) = depth, extremes(blockIdx.x, 1) = height;
  }
};

KERNEL(THREADS, 1)
draw_weights(Key key, int is_normal, float factor, View out, int rows, int columns, View extremes) {
  begin_kernel();
  const i64 count = (i64)rows * columns, per_counter = is_normal ? 4 : 8;
  Output output = {out.data};
  auto put = [&](i64 place, int integer) {
    if (place < count) output.put(place, (float)integer * factor);
  };
  for (i64 i = global_thread(); i * per_counter < count; i += (i64)gridDim.x * THREADS) {
    // NumPy steps its counter before it uses it.
    const Counter drawn = philox(key, i + 1);
    UNROLL for (int k = 0; k < 4; ++k) {
      const int low = drawn.words[k], high = drawn.words[k] >> 32;
      if (is_normal) {
        put(4 * i + k, (short)low + (low >> 16) + (short)high + (high >> 16) + 2);
      } else {
        put(8 * i + 2 * k, low), put(8 * i + 2 * k + 1, high);
      }
    }
  }
  output.finish(extremes);
}

// The twin of `Derivation` in dtypesweep/spec/master.py. Any of its four vectors may be absent.
KERNEL(THREADS, 1)
derive_weights(View base, View row_places, View column_places, View row_factors,
               View column_factors, View out, int rows, int columns, View extremes) {
  begin_kernel();
  Output output = {out.data};
  for (i64 i = global_thread(); i < (i64)rows * columns; i += (i64)gridDim.x * THREADS) {
    const u32 row = i / columns, column = i % columns;
    float value = base(row_places ? bits_of(*row_places.address(0, row)) : row,
                       column_places ? bits_of(*column_places.address(0, column)) : column);
    if (row_factors) value *= *row_factors.address(0, row);
    if (column_factors) value *= *column_factors.address(0, column);
    output.put(i, value);
  }
  output.finish(extremes);
}
