// What differs between vendors, outside the matrix cores. No system header is included, since a
// run-time compiler may have none. The host defines WAVE, the threads that run in lockstep.
//
// Programs are compiled with contraction off: a fused multiply-add happens only where fmaf() is
// written, so that the encoders round exactly as the host's do.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_BY_4 _Pragma("unroll 4")
#define NO_UNROLL _Pragma("unroll 1")

template <int COUNT>
struct alignas(4 * COUNT) Words {
  u32 at[COUNT];
};

enum LoadOrder { ANY_TIME, BEFORE_NEXT_WAIT };

DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }

#include "vendors/VENDOR/primitives.h"

// A float32 matrix whose rows lie `stride` elements apart. An absent operand has no data.
struct View {
  float* data;
  i64 stride;

  DEVICE float& operator()(i64 row, i64 column) const { return data[row * stride + column]; }
  // For a place that may lie outside: given a reference, the compiler may load from it early.
  DEVICE float* address(i64 row, i64 column) const { return data + (row * stride + column); }
  DEVICE explicit operator bool() const { return data != nullptr; }
};

// Grids have one dimension, because the other two stop at 65,535.
DEVICE i64 global_thread() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

// For kernels with nothing to do before their inputs are ready.
DEVICE void begin_kernel() {
  admit_next_kernel();
  await_previous_kernel();
}

template <typename T>
DEVICE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
DEVICE T ceil_div(T count, int step) {
  return (count + step - 1) / step;
}

// Which of `end` things to fetch ahead: past the last, either that again or one that the caller
// then skips.
DEVICE int index_to_fetch(int index, int end) {
  return SKIPS_LOADS ? index : smaller(index, end - 1);
}
