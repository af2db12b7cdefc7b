// What differs between vendors, outside the matrix cores. No system header is included, since a
// run-time compiler may have none. The host defines WAVE, the threads that run in lockstep.
//
// Programs are compiled with contraction off: a fused multiply-add happens only where fmaf() is
// written, so that the encoders round exactly as the host's do.

#define DEVICE __device__ __forceinline__
#define ON_CPU 0

#include "common/basics.h"

template <int COUNT>
struct alignas(4 * COUNT) Words {
  u32 at[COUNT];
};

enum LoadOrder { ANY_TIME, BEFORE_NEXT_WAIT };

DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }
DEVICE double double_of(u64 bits) { return __longlong_as_double(bits); }
DEVICE float look_up(const float* table, u32 index) { return table[index & 15]; }
DEVICE u32 gather(const u32* table, u32 index) { return table[index]; }

// A cast, which code that is shared with the CPU's vectors cannot write as one.
template <typename To, typename From>
DEVICE To converted(From value) {
  return (To)value;
}

#include "vendors/VENDOR/primitives.h"

// Grids have one dimension, because the other two stop at 65,535.
DEVICE i64 global_thread() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

// For kernels with nothing to do before their inputs are ready.
DEVICE void begin_kernel() {
  admit_next_kernel();
  await_previous_kernel();
}

// Which of `end` things to fetch ahead: past the last, either that again or one that the caller
// then skips.
DEVICE int index_to_fetch(int index, int end) {
  return SKIPS_LOADS ? index : smaller(index, end - 1);
}
