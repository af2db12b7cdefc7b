// Intrinsics that involve one lane only. AMD's maths library is built from these.
#pragma once

#include <float.h>
#include <math.h>
#include <stdint.h>

// The hardware's float32 approximations take and give no subnormals.
static float flushed(float x) { return fabsf(x) < FLT_MIN ? copysignf(0, x) : x; }

float amdgcn_exp2_f32(float x) { return flushed(exp2f(x)); }
float amdgcn_log_f32(float x) { return log2f(flushed(x)); }
float amdgcn_rcp_f32(float x) { return flushed(1 / flushed(x)); }
float amdgcn_rsq_f32(float x) { return (float)(1 / sqrt(flushed(x))); }
float amdgcn_sqrt_f32(float x) { return sqrtf(flushed(x)); }
double amdgcn_rcp_f64(double x) { return 1 / x; }
double amdgcn_rsq_f64(double x) { return 1 / sqrt(x); }

double amdgcn_frexp_mant_f64(double x) {
  int exponent;
  return frexp(x, &exponent);
}

int amdgcn_frexp_exp_i32_f64(double x) {
  int exponent = 0;
  if (isfinite(x)) frexp(x, &exponent);
  return exponent;
}

float amdgcn_frexp_mant_f32(float x) { return (float)amdgcn_frexp_mant_f64(x); }
int amdgcn_frexp_exp_i32_f32(float x) { return amdgcn_frexp_exp_i32_f64(x); }

float amdgcn_fmed3_f32(float a, float b, float c) {
  if (isnan(a) || isnan(b) || isnan(c)) return fminf(fminf(a, b), c);
  return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

// Selectors 0 to 7 take a byte, 8 to 11 spread the sign of an odd byte, 12 is 0, and the rest 255.
static uint32_t selected_byte(uint64_t bytes, uint32_t selector) {
  if (selector < 8) return bytes >> 8 * selector & 0xff;
  if (selector < 12) return bytes >> (16 * (selector - 8) + 15) & 1 ? 0xff : 0;
  return selector == 12 ? 0 : 0xff;
}

uint32_t amdgcn_perm(uint32_t high, uint32_t low, uint32_t selectors) {
  uint64_t bytes = (uint64_t)high << 32 | low;
  uint32_t result = 0;
#pragma unroll
  for (int shift = 0; shift < 32; shift += 8) {
    result |= selected_byte(bytes, selectors >> shift & 0xff) << shift;
  }
  return result;
}

static uint64_t word_of_two_over_pi(unsigned index) {
  static const uint64_t kFraction[] = {
      0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561,
      0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484,
      0xe99c7026b45f7e41, 0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f,
      0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d, 0x7527bac7ebe5f17b,
      0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab};
  return index < sizeof kFraction / sizeof *kFraction ? kFraction[index] : 0;
}

// A 53-bit segment of 2/pi, for reducing a large argument of sin or cos. Bits that would only add
// whole turns are skipped, and the result for a huge argument is scaled up to stay normal.
double amdgcn_trig_preop_f64(double x, uint32_t segment) {
  union {
    double value;
    uint64_t bits;
  } argument = {x};
  int exponent = argument.bits >> 52 & 0x7ff;
  int skipped = 53 * (segment & 31) + (exponent > 1077 ? exponent - 1077 : 0);
  unsigned __int128 window = word_of_two_over_pi(skipped / 64);
  window = window << 64 | word_of_two_over_pi(skipped / 64 + 1);
  uint64_t bits = window << skipped % 64 >> (128 - 53);
  return ldexp((double)bits, -53 - skipped + (exponent >= 1968 ? 128 : 0));
}
