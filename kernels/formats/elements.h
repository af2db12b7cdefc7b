// One type for each kind of element, the twin of dtypesweep/formats/elements.py.
//
//   level(words, bit)        decodes the code that starts at `bit`; in unrolled loops `bit` is a
//                            constant, and all that remains is two or three instructions. A Word
//                            is a u32, or on the CPU a vector of them.
//   level_pair(words, bit, zero)  with DECODES_PAIRS: that level and the fourth after it, less
//                            `zero`, as two float16 and in about as many instructions
//   scale(low, high)         the stored scale of a group with that range
//   offset(low, high)        with OFFSET: its stored offset
//   code(weight, low, high)  encodes, bit for bit as the host does
//   neighbours(scaled)       the levels on either side, for an element of up to 16 bits
//
// No vendor's fp8 instruction is used: the same byte means different values on different chips.

constexpr int NARROW_BITS = 16;

template <bool FIRST, typename A, typename B>
struct Choose {
  typedef A Type;
};
template <typename A, typename B>
struct Choose<false, A, B> {
  typedef B Type;
};

template <typename T>
DEVICE T ratio(T value, T divisor) {
  return divisor == 0 ? T(0) : value / divisor;
}

template <typename T>
DEVICE T clip(T value, T low, T high) {
  return value < low ? low : value > high ? high : value;
}

DEVICE float round_away(float x) { return truncf(x + copysignf(0.49999997f, x)); }
DEVICE double round_away(double x) { return trunc(x + copysign(0.49999999999999994, x)); }
DEVICE float top_of(float low, float high) { return fmaxf(fabsf(low), fabsf(high)); }
DEVICE float power_of_two(int exponent) { return float_of((127 + exponent) << 23); }

template <typename Word>
DEVICE auto two_words(const Word* words, int bit) {
  return converted<u64>(words[bit / 32]) | converted<u64>(words[bit / 32 + 1]) << 32;
}

// 32 bits that cross from one word into the next. Written with 64 bits, AMD's compiler would make
// it an unaligned load, and so keep the words in memory.
template <typename Word>
DEVICE Word straddling(const Word* words, int bit) {
  return words[bit / 32] >> bit % 32 | words[bit / 32 + 1] << (32 - bit % 32);
}

// The code moved to the top of a word, with leftovers below it.
template <int BITS, typename Word>
DEVICE Word at_top(const Word* words, int bit) {
  const int end = bit % 32 + BITS;
  return end <= 32 ? words[bit / 32] << (32 - end) : straddling(words, bit + BITS - 32);
}

// The WIDTH bits that start at `bit`, with leftovers above them.
template <int WIDTH, typename Word>
DEVICE Word at_bottom(const Word* words, int bit) {
  return bit % 32 + WIDTH > 32 ? straddling(words, bit) : words[bit / 32] >> bit % 32;
}

// Two such windows, one in each half of a word. Whole bytes need no shift.
template <int WIDTH>
DEVICE u32 side_by_side(const u32* words, int low, int high) {
  if (low % 8 || high % 8 || (WIDTH > 8 && (low % 32 == 24 || high % 32 == 24))) {
    return pick_bytes(at_bottom<WIDTH>(words, low), at_bottom<WIDTH>(words, high), 0, 1, 4, 5);
  }
  const int first = low % 32 / 8, second = 4 + high % 32 / 8;
  return pick_bytes(words[low / 32], words[high / 32], first, first + 1, second, (second + 1) % 8);
}

// `(code ^ flip) - zero` as a float, with no conversion instruction: the code stays where it lies
// in a window of a few codes, under an exponent that makes its lowest bit worth 1.
template <int BITS, typename Word, typename Real>
DEVICE auto small_integer(const Word* words, int bit, u32 flip, Real zero) {
  constexpr int WINDOW = BITS * (BITS <= 5 ? 4 : BITS <= 8 ? 2 : 1);
  const int position = bit % WINDOW, start = bit - position;
  const Word window = at_bottom<WINDOW>(words, start);
  const u32 origin = (127 + 23 - position) << 23, mask = ((1u << BITS) - 1) << position;
  const auto shifted = float_of(mask_then_xor(window, mask, origin | flip << position));
  return shifted - (float_of(origin) + zero);
}

// The same in float16, for two codes at once.
template <int BITS>
DEVICE u32 small_integer_pair(const u32* words, int bit, u32 flip, float zero) {
  constexpr int WINDOW = BITS * (BITS <= 2 ? 4 : BITS <= 5 ? 2 : 1);
  const int position = bit % WINDOW, start = bit - position;
  const u32 windows = side_by_side<WINDOW>(words, start, start + 4 * BITS);
  const u32 origin = (15 + 10 - position) << 10, mask = ((1u << BITS) - 1) << position;
  const u32 shifted = mask_then_xor(windows, mask * 0x10001, (origin | flip << position) * 0x10001);
  const float centre = (1024 >> position) + zero;
  return subtract_halves(shifted, pack_halves(centre, centre));
}

struct Neighbours {
  float below, above;
};

DEVICE Neighbours among_floats(float value, int mantissa, int lowest_exponent) {
  const float binade = fmaxf(float_of(bits_of(value) & 0x7f800000), power_of_two(lowest_exponent));
  const float step = binade * power_of_two(-mantissa), below = floorf(value / step) * step;
  return {below, below + step};
}

template <int WIDTH>
struct Element {
  typedef float Scale;
  static constexpr int BITS = WIDTH, TAIL_BITS = 0;
  static constexpr bool SCALED = true;
  static constexpr bool OFFSET = false;
  static constexpr bool DECODES_PAIRS = false;
  static constexpr bool IS_INTEGER = false;

  // Every thread of a block calls this before any decodes.
  static DEVICE void prepare() {}
  static DEVICE Scale scale(float low, float high) { return top_of(low, high); }
  static DEVICE float offset(float low, float) { return low; }
  static DEVICE float factor(u32 stored) { return float_of(stored); }
  // No level is larger.
  static DEVICE float largest() { return 1.0f; }
};

template <int WIDTH>
struct Plain : Element<WIDTH> {
  static constexpr bool SCALED = false;
};

// A complex weight is its real part and then zeros.
template <int WIDTH>
struct Single : Plain<WIDTH> {
  template <typename Word>
  static DEVICE auto level(const Word* words, int bit) {
    return float_of(words[bit / 32]);
  }
  static DEVICE u64 code(float weight, float, float) { return bits_of(weight); }
};
typedef Single<32> Float32;
typedef Single<64> Complex64;

template <int WIDTH>
struct Double : Plain<WIDTH> {
  template <typename Word>
  static DEVICE auto level(const Word* words, int bit) {
    return converted<float>(double_of(two_words(words, bit)));
  }
  static DEVICE u64 code(float weight, float, float) { return __double_as_longlong(weight); }
};
typedef Double<64> Float64;
typedef Double<128> Complex128;

struct Float16 : Plain<16> {
  static constexpr float LARGEST = 65504.0f;
  static constexpr bool DECODES_PAIRS = true;

  static DEVICE u32 level_pair(const u32* words, int bit, float) {
    return side_by_side<16>(words, bit, bit + 64);
  }
  template <typename Word>
  static DEVICE auto level(const Word* words, int bit) {
    return half_to_float(words[bit / 32] >> bit % 32);
  }
  static DEVICE u64 code(float weight, float, float) { return float_to_half(weight); }
  static DEVICE Neighbours neighbours(float value) { return among_floats(value, 10, -14); }
};

struct Bfloat16 : Plain<16> {
  static constexpr float LARGEST = 0x1.fep127f;

  template <typename Word>
  static DEVICE auto level(const Word* words, int bit) {
    return float_of(bit % 32 ? words[bit / 32] & 0xffff0000 : words[bit / 32] << 16);
  }
  static DEVICE u64 code(float weight, float, float) {
    const u32 bits = bits_of(weight);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  static DEVICE Neighbours neighbours(float value) { return among_floats(value, 7, -126); }
};

enum Specials { FINITE, IEEE, NAN_AT_TOP, NAN_FOR_NEGATIVE_ZERO };

template <int EXPONENT, int MANTISSA, int BIAS, Specials SPECIALS>
struct Minifloat : Element<1 + EXPONENT + MANTISSA> {
  static constexpr int BITS = 1 + EXPONENT + MANTISSA;
  static constexpr int DROPPED = 23 - MANTISSA;
  static constexpr u32 MAGNITUDE = (1u << (BITS - 1)) - 1;
  static constexpr u32 LARGEST_CODE = MAGNITUDE - (SPECIALS == IEEE         ? 1 << MANTISSA
                                                   : SPECIALS == NAN_AT_TOP ? 1
                                                                            : 0);
  static constexpr int LARGEST_EXPONENT = (LARGEST_CODE >> MANTISSA) - BIAS;
  static constexpr bool DECODES_PAIRS = SPECIALS == FINITE && EXPONENT < 5 && BIAS >= 0;
  static_assert(SPECIALS != IEEE || (EXPONENT == 5 && BIAS == 15), "read as float16");
  static_assert(SPECIALS != NAN_AT_TOP || (BITS == 8 && BIAS == 7), "read as e4m3");

  static DEVICE float largest() {
    return float_of((LARGEST_CODE << DROPPED) + ((127 - BIAS) << 23));
  }

  // A CPU takes a hundred cycles over a subnormal. Read as a normal number, a subnormal code is too
  // large by half of what it lacks of the least normal one.
  template <typename Word>
  static DEVICE auto without_subnormals(Word fields) {
    const auto normal = float_of((fields & 0x7fffffff) + ((127 - BIAS) << 23));
    return copysignf(fminf(normal, fmaf(normal, 2.0f, -power_of_two(1 - BIAS))), float_of(fields));
  }

  // The fields go to float32's lowest exponents, where subnormals line up, and are scaled back.
  template <typename Word>
  static DEVICE auto level(const Word* words, int bit) {
#if CONVERTS_QUICKLY
    if (SPECIALS == NAN_AT_TOP)
      return (float)e4m3_pair(words[bit / 32] << (8 - bit % 16))[bit / 16 % 2];
#endif
    const Word top = at_top<BITS>(words, bit);
    if (SPECIALS == IEEE) return half_to_float(top >> 16 & 0xffff << (16 - BITS));
    const Word fields =
        converted<u32>(converted<int>(top) >> (8 - EXPONENT)) & (0x80000000 | MAGNITUDE << DROPPED);
    const auto value =
        ON_CPU ? without_subnormals(fields) : float_of(fields) * power_of_two(127 - BIAS);
    if (SPECIALS == NAN_FOR_NEGATIVE_ZERO)
      return fields == 0x80000000 ? float_of(0x7fc00000) : value;
    if (SPECIALS != NAN_AT_TOP) return value;
    // Only the top code overflows here, and infinity times zero is NaN. A comparison is slower.
    return fmaf(value * (3.4e38f / largest()), 0.0f, value);
  }

  // The same steps in float16.
  static DEVICE u32 level_pair(const u32* words, int bit, float) {
    constexpr int WINDOW = BITS == 4 ? 16 : BITS;
    const int position = bit % WINDOW, start = bit - position;
    const u32 top = side_by_side<WINDOW>(words, start, start + 4 * BITS) << (16 - BITS - position);
    const u32 size = top >> (5 - EXPONENT) & (MAGNITUDE << (10 - MANTISSA)) * 0x10001;
    return multiply_halves(size | (top & 0x80008000), ((30 - BIAS) << 10) * 0x10001);
  }

  static DEVICE float scale(float low, float high) { return top_of(low, high) / largest(); }

  static DEVICE u64 code(float weight, float low, float high) {
    return nearest(ratio(weight, scale(low, high)));
  }

  static DEVICE Neighbours neighbours(float scaled) {
    return among_floats(scaled, MANTISSA, 1 - BIAS);
  }

  static DEVICE u32 nearest(float value) {
    const float size = fminf(fabsf(value), largest());
    const u32 bits = bits_of(size);
    const u32 normal = (bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
    const u32 magnitude = size < power_of_two(1 - BIAS)
                              ? (u32)rintf(size * power_of_two(BIAS - 1 + MANTISSA))
                              : normal - ((127 - BIAS) << MANTISSA);
    if (SPECIALS == NAN_FOR_NEGATIVE_ZERO && magnitude == 0) return 0;
    return magnitude | bits_of(value) >> 31 << (BITS - 1);
  }
};

template <typename Float>
struct Microscaled : Float {
  typedef u8 Scale;

  static DEVICE Scale scale(float low, float high) {
    const int exponent = (int)(bits_of(top_of(low, high)) >> 23) - Float::LARGEST_EXPONENT;
    return exponent > 0 ? exponent : 0;
  }
  // Byte 0 is 2^-127, a subnormal.
  static DEVICE float factor(u32 stored) { return float_of(stored ? stored << 23 : 1 << 22); }
  static DEVICE u64 code(float weight, float low, float high) {
    return Float::nearest(weight / factor(scale(low, high)));
  }
};

__device__ const float NF4_LEVELS[16] = {-1.0f,
                                         -0.6961928009986877f,
                                         -0.5250730514526367f,
                                         -0.39491748809814453f,
                                         -0.28444138169288635f,
                                         -0.18477343022823334f,
                                         -0.09105003625154495f,
                                         0.0f,
                                         0.07958029955625534f,
                                         0.16093020141124725f,
                                         0.24611230194568634f,
                                         0.33791524171829224f,
                                         0.44070982933044434f,
                                         0.5626170039176941f,
                                         0.7229568362236023f,
                                         1.0f};

// Four bits that pick one of Table's 16 levels, which a GPU copies to shared memory.
template <typename Table>
struct LookedUp : Element<4> {
#if ON_CPU
  static DEVICE const float* table() { return Table::levels(); }
#else
  static constexpr bool DECODES_PAIRS = true;

  static DEVICE float* table() {
    __shared__ float levels[16];
    return levels;
  }
  // Each level as the sum of a word's two float16 values, the larger in the low half.
  static DEVICE u32* split_table() {
    __shared__ u32 levels[16];
    return levels;
  }
  static DEVICE void prepare() {
    if (threadIdx.x < 16) {
      const float level = table()[threadIdx.x] = Table::levels()[threadIdx.x];
      const u16 leading = float_to_half(level);
      split_table()[threadIdx.x] = leading | float_to_half(level - half_to_float(leading)) << 16;
    }
    __syncthreads();
  }
  // One shift and one mask make the byte offsets of four codes.
  static DEVICE u32 split_level(const u32* words, int bit) {
    const u32 offsets = (bit % 8 ? words[bit / 32] >> 2 : words[bit / 32] << 2) & 0x3c3c3c3c;
    return *(const u32*)((const u8*)split_table() + pick_bytes(offsets, 0, bit % 32 / 8, 4, 4, 4));
  }
  static DEVICE u32 level_pair(const u32* words, int bit, float) {
    return pick_bytes(split_level(words, bit), split_level(words, bit + 16), 0, 1, 4, 5);
  }
#endif
  template <typename Word>
  static DEVICE auto level(const Word* words, int bit) {
    return look_up(table(), words[bit / 32] >> bit % 32);
  }
  static DEVICE Neighbours neighbours(float scaled) {
    int below = 0;
    UNROLL for (int code = 1; code < 15; ++code) below += scaled > table()[code];
    return {table()[below], table()[below + 1]};
  }
};

__device__ const float IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};

// It has no `code`, since every scaling that it is used with searches.
struct NonLinear4 : LookedUp<NonLinear4> {
  static DEVICE const float* levels() { return IQ4_LEVELS; }
  static DEVICE float largest() { return 127.0f; }
};

struct NormalFloat4 : LookedUp<NormalFloat4> {
  static DEVICE const float* levels() { return NF4_LEVELS; }
  static DEVICE u64 code(float weight, float low, float high) {
    const float top = top_of(low, high);
    if (top == 0) return 0;
    const double twice = 2.0 * (weight / top);
    int code = 0;
    UNROLL for (int i = 0; i < 15; ++i) code += twice > (double)NF4_LEVELS[i] + NF4_LEVELS[i + 1];
    return code;
  }
};

// Integers from 0 or -STEPS to STEPS, counted in float32 where it can and else in float64.
template <int WIDTH, u64 STEPS>
struct Integer : Element<WIDTH> {
  typedef typename Choose<WIDTH <= NARROW_BITS, float, double>::Type Real;
  static constexpr bool DECODES_PAIRS = WIDTH <= 8, IS_INTEGER = true;
  static constexpr u64 MASK = ~0ull >> (64 - WIDTH);
  // STEPS cut to float64's 53 bits, since rounding it up would wrap.
  static constexpr Real LARGEST = WIDTH <= 32 ? STEPS : STEPS - (STEPS >> 53);

  static DEVICE float largest() { return STEPS + 1.0f; }
  static DEVICE Neighbours neighbours(float scaled) { return {floorf(scaled), floorf(scaled) + 1}; }
};

template <int WIDTH>
struct Signed : Integer<WIDTH, (1ull << (WIDTH - 1)) - 1> {
  static constexpr u64 STEPS = (1ull << (WIDTH - 1)) - 1;
  typedef Integer<WIDTH, STEPS> Base;
  typedef typename Base::Real Real;

  template <typename Word>
  static DEVICE auto level(const Word* words, int bit) {
    if constexpr (WIDTH <= NARROW_BITS) {
      if (CONVERTS_QUICKLY)
        return converted<float>(converted<int>(at_top<WIDTH>(words, bit)) >> (32 - WIDTH));
      return small_integer<WIDTH>(words, bit, STEPS + 1, STEPS + 1.0f);
    }
    if (WIDTH == 32) return converted<float>(converted<int>(words[bit / 32]));
    return converted<float>(converted<i64>(two_words(words, bit)));
  }
  static DEVICE u32 level_pair(const u32* words, int bit, float) {
    return small_integer_pair<WIDTH>(words, bit, STEPS + 1, STEPS + 1);
  }
  static DEVICE float scale(float low, float high) { return (Real)top_of(low, high) / (Real)STEPS; }
  static DEVICE u64 code(float weight, float low, float high) {
    const Real scaled = ratio<Real>(weight, scale(low, high));
    return (i64)round_away(clip<Real>(scaled, -Base::LARGEST, Base::LARGEST)) & Base::MASK;
  }
};

template <int WIDTH>
struct Unsigned : Integer<WIDTH, (~0ull >> (64 - WIDTH))> {
  static constexpr u64 STEPS = ~0ull >> (64 - WIDTH);
  static constexpr bool OFFSET = true;
  typedef Integer<WIDTH, STEPS> Base;
  typedef typename Base::Real Real;

  template <typename Word>
  static DEVICE auto level(const Word* words, int bit) {
    if constexpr (WIDTH <= NARROW_BITS) return small_integer<WIDTH>(words, bit, 0, 0.0f);
    return WIDTH == 32 ? converted<float>(words[bit / 32])
                       : converted<float>(two_words(words, bit));
  }
  static DEVICE u32 level_pair(const u32* words, int bit, float zero) {
    return small_integer_pair<WIDTH>(words, bit, 0, zero);
  }
  static DEVICE float scale(float low, float high) { return ((Real)high - low) / (Real)STEPS; }
  static DEVICE u64 code(float weight, float low, float high) {
    const Real scaled = ratio<Real>((Real)weight - low, (Real)high - low) * (Real)STEPS;
    return (u64)round_away(clip<Real>(scaled, 0, Base::LARGEST));
  }
};

// The twins of dtypesweep/formats/served.py. Short is Float16 or Bfloat16.
template <typename Short>
DEVICE float short_scale(float scale) {
  const u32 code = Short::code(fminf(scale, Short::LARGEST), 0.0f, 0.0f);
  return Short::level(&code, 0);
}

template <int WIDTH, typename Short>
struct ServedSigned : Signed<WIDTH> {
  static constexpr float HIGHEST = Signed<WIDTH>::STEPS;

  static DEVICE float scale(float low, float high) {
    return short_scale<Short>(top_of(low, high) / (HIGHEST + 0.5f));
  }
  static DEVICE u64 code(float weight, float low, float high) {
    const float level = rintf(clip(ratio(weight, scale(low, high)), -HIGHEST - 1, HIGHEST));
    return (int)level & Signed<WIDTH>::MASK;
  }
};

template <int WIDTH, typename Short>
struct ServedUnsigned : Unsigned<WIDTH> {
  static constexpr float HIGHEST = Unsigned<WIDTH>::STEPS;

  static DEVICE float scale(float low, float high) {
    // Adding zero turns -0 into +0.
    return short_scale<Short>(Unsigned<WIDTH>::scale(fminf(low, 0.0f), fmaxf(high, 0.0f)) + 0.0f);
  }
  static DEVICE float zero_point(float low, float high) {
    return rintf(clip(ratio(-low, scale(low, high)), 0.0f, HIGHEST));
  }
  static DEVICE float offset(float low, float high) {
    return 0.0f - zero_point(low, high) * scale(low, high);
  }
  static DEVICE u64 code(float weight, float low, float high) {
    return (int)clip(rintf(ratio(weight, scale(low, high))) + zero_point(low, high), 0.0f, HIGHEST);
  }
};

struct Ternary : Signed<2> {
  static DEVICE u64 code(float weight, float low, float high) {
    const float scaled = ratio(weight, top_of(low, high));
    return scaled > 0.5f ? 1 : scaled < -0.5f ? 3 : 0;
  }
};

struct Binary : Element<1> {
  static constexpr bool DECODES_PAIRS = true;

  static DEVICE u32 level_pair(const u32* words, int bit, float) {
    const int position = bit % 4, start = bit - position;
    const u32 signs = side_by_side<4>(words, start, start + 4) << (15 - position);
    return mask_then_xor(signs, 0x80008000, 0x3c003c00);
  }
  template <typename Word>
  static DEVICE auto level(const Word* words, int bit) {
    return float_of(mask_then_xor(at_top<1>(words, bit), 0x80000000, bits_of(1.0f)));
  }
  static DEVICE u64 code(float weight, float, float) { return weight < 0; }
  static DEVICE Neighbours neighbours(float) { return {-1.0f, 1.0f}; }
};

#ifdef CODEBOOK
#include "formats/codebook.h"
#endif
