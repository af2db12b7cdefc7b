// What the shared headers need of a CPU. There is no C library, so that nothing is linked.
//
// Programs are compiled with contraction off: a multiply and an add are fused only where fmaf() is
// written, so that the encoders round exactly as NumPy's do.

#define DEVICE inline __attribute__((always_inline))
#define __device__
#define ON_CPU 1
#define CONVERTS_QUICKLY 0

#include "common/basics.h"

constexpr bool OVERLAPS_NARROW_LOADS = true;

DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u64 __double_as_longlong(double value) { return __builtin_bit_cast(u64, value); }

template <typename Word>
DEVICE Word mask_then_xor(Word word, u32 mask, u32 flip) {
  return (word & mask) ^ flip;
}

// Real is a float, a double, or a vector of either. Other operands are converted to it.
#define FOR_ANY_REAL       \
  template <typename Real> \
  DEVICE Real

FOR_ANY_REAL fabsf(Real x) { return __builtin_elementwise_abs(x); }
FOR_ANY_REAL floorf(Real x) { return __builtin_elementwise_floor(x); }
FOR_ANY_REAL rintf(Real x) { return __builtin_elementwise_rint(x); }
FOR_ANY_REAL truncf(Real x) { return __builtin_elementwise_trunc(x); }
FOR_ANY_REAL copysignf(Real size, Real sign) { return __builtin_elementwise_copysign(size, sign); }
FOR_ANY_REAL fast_reciprocal(Real x) { return 1.0f / x; }
DEVICE double trunc(double x) { return truncf(x); }
DEVICE double copysign(double size, double sign) { return copysignf(size, sign); }

// Of equal operands, or where one is NaN, these give the second.
FOR_ANY_REAL fmaxf(Real a, decltype(a) b) { return a > b ? a : b; }
FOR_ANY_REAL fminf(Real a, decltype(a) b) { return a < b ? a : b; }

// It is fused if the machine can.
FOR_ANY_REAL fmaf(Real a, decltype(a) b, decltype(a) c) {
#pragma clang fp contract(on)
  return a * b + c;
}

#if defined(__F16C__) || defined(__aarch64__)
#define CONVERTS_HALVES 1
DEVICE float half_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE u16 float_to_half(float x) { return __builtin_bit_cast(u16, (_Float16)x); }
#else
DEVICE float half_to_float(u16 bits) {
  const u32 size = bits & 0x7fff, exponent_shift = size < 0x7c00 ? 127 - 15 : 255 - 31;
  const float value =
      size < 0x400 ? size * 0x1p-24f : float_of((size << 13) + (exponent_shift << 23));
  return float_of(bits_of(value) | (u32)(bits >> 15) << 31);
}

DEVICE u16 float_to_half(float x) {
  const u32 size = bits_of(fabsf(x)), sign = bits_of(x) >> 31 << 15;
  if (x != x) return sign | 0x7e00;
  if (fabsf(x) < 0x1p-14f) return sign | (int)rintf(fabsf(x) * 0x1p24f);
  return sign |
         smaller<u32>(((size + 0xfff + (size >> 13 & 1)) >> 13) - ((127 - 15) << 10), 0x7c00);
}
#endif

// The decoders name these for matrix cores, and the CPU never calls them.
u32 pick_bytes(u32, u32, int, int, int, int);
u32 pack_halves(float, float);
u32 subtract_halves(u32, u32);
u32 multiply_halves(u32, u32);
