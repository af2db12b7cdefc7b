// Vectors of 16 lanes. The compiler makes each from as many of the machine's registers as it takes,
// so that layouts and the order of sums are the same on every machine.

#include "cpu/scalars.h"

constexpr int LANES = 16;

template <typename T>
using Vector = T __attribute__((ext_vector_type(LANES)));
typedef Vector<float> Floats;
typedef Vector<double> Doubles;
typedef Vector<int> Ints;
typedef Vector<u32> Bits;

// How many such vectors the machine's registers hold.
#if defined(__AVX512F__)
constexpr int VECTOR_REGISTERS = 32;
#elif defined(__AVX__) || !defined(__x86_64__)
constexpr int VECTOR_REGISTERS = 8;
#else
constexpr int VECTOR_REGISTERS = 4;
#endif

#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool LOOKS_UP_QUICKLY = true;
#else
constexpr bool LOOKS_UP_QUICKLY = false;
#endif

constexpr Ints LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
constexpr float INFINITE = __builtin_inff();
// For code that is shared with GPUs, and would be slow to compile if it were unrolled as theirs is.
#define UNROLL_ON_GPU NO_UNROLL
#define UNROLL_PARTLY_ON_CPU UNROLL_BY_4
#define CALLED_ON_CPU __attribute__((noinline))

// Converts each lane to the type To, or a scalar.
template <typename To, typename From>
DEVICE auto converted(From values) {
  if constexpr (__is_scalar(From)) {
    return (To)values;
  } else {
    return __builtin_convertvector(values, Vector<To>);
  }
}

DEVICE Bits bits_of(Floats values) { return (Bits)values; }
DEVICE Floats float_of(Bits bits) { return (Floats)bits; }
DEVICE Doubles double_of(Vector<u64> bits) { return (Doubles)bits; }

template <typename T = float>
DEVICE Vector<T> load(const T* source) {
  Vector<T> values;
  __builtin_memcpy(&values, source, sizeof values);
  return values;
}

// These two touch only the first `count` lanes, which may be more than there are.
DEVICE Floats load(const float* source, i64 count) {
  if (count >= LANES) return load(source);
  return __builtin_masked_load(converted<bool>(LANE < (int)count), source, Floats(0));
}

DEVICE void store(float* target, Floats values, i64 count = LANES) {
  if (count >= LANES) {
    __builtin_memcpy(target, &values, sizeof values);
  } else {
    __builtin_masked_store(converted<bool>(LANE < (int)count), values, target);
  }
}

// Runs scalar code, such as a GPU's decoders, on every lane. The loop becomes vector instructions.
template <typename Work>
DEVICE void each_lane(Work work) {
#pragma clang loop vectorize(assume_safety) vectorize_width(LANES) interleave_count(1) \
    unroll(disable)
  for (int lane = 0; lane < LANES; ++lane) [[clang::always_inline]]
    work(lane);
}

// A vector's lanes as an array, which is the only way that such a loop may index them.
template <typename T>
DEVICE T* lanes(const Vector<T>& vector) {
  return (T*)&vector;
}

template <typename Values = Floats, typename Work>
DEVICE Values from_lanes(Work work) {
  Values result;
  each_lane([&](int lane) { [[clang::always_inline]] lanes(result)[lane] = work(lane); });
  return result;
}

// Gives table[index % 16] in each lane.
DEVICE Floats look_up(const float* table, Bits index) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Left to itself, the compiler would do this a lane at a time.
  const Floats entries = load(table);
  auto half = [&](auto places) {
    return (places & 8) != 0 ? __builtin_shufflevector(entries.hi, places)
                             : __builtin_shufflevector(entries.lo, places);
  };
  Floats found;
  found.lo = half(index.lo), found.hi = half(index.hi);
  return found;
#elif defined(__aarch64__)
  // Its instruction looks up bytes, in four registers.
  constexpr int SIXTEEN_BYTES = 32;
  typedef signed char Bytes __attribute__((vector_size(16)));
  struct Registers {
    Bytes at[4];
  };
  const Registers entries = __builtin_bit_cast(Registers, load(table));
  Registers found = __builtin_bit_cast(Registers, (index & 15) * 0x04040404 + 0x03020100);
  UNROLL for (Bytes& part : found.at) {
    part = __builtin_neon_vqtbl4q_v(entries.at[0], entries.at[1], entries.at[2], entries.at[3],
                                    part, SIXTEEN_BYTES);
  }
  return __builtin_bit_cast(Floats, found);
#else
  return __builtin_shufflevector(load(table), index);
#endif
}

DEVICE Bits gather(const u32* table, Bits index) {
  return __builtin_masked_gather(converted<bool>(LANE >= 0), index, (u32*)table);
}

DEVICE Floats half_to_float(Bits bits) {
#if CONVERTS_HALVES
  return converted<float>((Vector<_Float16>)converted<u16>(bits));
#else
  return from_lanes([&](int lane) { return half_to_float((u16)lanes(bits)[lane]); });
#endif
}

template <typename Values, typename Combine>
DEVICE auto reduce_lanes(Values values, Combine combine) {
  const auto eight = combine(values.lo, values.hi);
  const auto four = combine(eight.lo, eight.hi);
  const auto two = combine(four.lo, four.hi);
  return combine(two.lo, two.hi);
}

template <typename Values>
DEVICE auto sum_of(Values values) {
  return reduce_lanes(values, [](auto a, auto b) { return a + b; });
}

DEVICE float largest_of(Floats values) {
  return reduce_lanes(values, [](auto a, auto b) { return fmaxf(a, b); });
}

DEVICE Floats even_lanes(Floats a, Floats b) {
  return __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
}

DEVICE Floats odd_lanes(Floats a, Floats b) {
  return __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
}

// Copies a square of 16 by 16, with rows and columns exchanged. Only `rows` by `columns` of the
// source are read, and `columns` by `written` of the target are written; rows beyond are zeros.
static void transpose(View source, i64 rows, i64 columns, View target, i64 written) {
  Floats square[LANES], next[LANES];
  UNROLL for (int i = 0; i < LANES; ++i) square[i] = i < rows ? load(&source(i, 0), columns) : 0;
  UNROLL for (int round = 1; round < LANES; round *= 2) {
    UNROLL for (int i = 0; i < LANES / 2; ++i) {
      next[i] = even_lanes(square[2 * i], square[2 * i + 1]);
      next[i + LANES / 2] = odd_lanes(square[2 * i], square[2 * i + 1]);
    }
    UNROLL for (int i = 0; i < LANES; ++i) square[i] = next[i];
  }
  UNROLL for (int i = 0; i < LANES; ++i) {
    if (i < columns) store(&target(i, 0), square[i], written);
  }
}

// Gives a vector for each column of up to 16 rows, with zeros for the rows that there are not.
DEVICE void read_columns(View source, i64 first_row, i64 rows, i64 columns, Floats* vectors) {
  for (i64 i = 0; i < columns; i += LANES) {
    const View square = {source.address(first_row, i), source.stride};
    transpose(square, rows, columns - i, {(float*)(vectors + i), LANES}, LANES);
  }
}

DEVICE void write_columns(const Floats* vectors, i64 columns, View target, i64 first_row,
                          i64 rows) {
  for (i64 i = 0; i < columns; i += LANES) {
    const View square = {target.address(first_row, i), target.stride};
    transpose({(float*)(vectors + i), LANES}, columns - i, rows, square, columns - i);
  }
}

// Taylor's series of the exponential of `rate` * x, to the power DEGREE.
template <int DEGREE, typename Real, typename Values>
DEVICE Values exp_series(Values x, double rate) {
  double terms[DEGREE + 1] = {1};
  UNROLL for (int i = 1; i <= DEGREE; ++i) terms[i] = terms[i - 1] * rate / i;
  Values sum = (Real)terms[DEGREE];
  UNROLL for (int i = DEGREE - 1; i >= 0; --i) sum = fmaf(sum, x, (Real)terms[i]);
  return sum;
}

constexpr double LN_2 = 0.6931471805599453;

// Good to two units in the last place. What would be subnormal is mostly zero.
DEVICE Floats fast_exp2(Floats x) {
  x = fminf(Floats(128), fmaxf(Floats(-127), x));
  // The sum's lowest bits are the nearest whole number, with the exponent's bias.
  constexpr float SHIFT = 0x1.8p23f + 127;
  const Floats shifted = x + SHIFT;
  return exp_series<6, float>(x - (shifted - SHIFT), LN_2) * (Floats)((Bits)shifted << 23);
}
