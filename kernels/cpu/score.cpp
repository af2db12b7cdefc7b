// Reduces a row of logits to its metrics, which is a task. Sums are float64, because a KL of 1e-9
// is a difference of terms near 10. The fields are those of dtypesweep/backends/operators.py.

#include "cpu/kernel.h"
#include "common/hash.h"

constexpr int PROBES = 4;

struct Score {
  double sum, squares, error_squares, master_squares, nll, kl, agrees, probes[PROBES];
};

// For x of at most 0.
DEVICE Doubles exp(Doubles x) {
  x = fmaxf(Doubles(-1023), x * (1 / LN_2));
  // The sum's lowest bits are the nearest whole number, with the exponent's bias.
  constexpr double SHIFT = 0x1.8p52 + 1023;
  const Doubles shifted = x + SHIFT;
  return exp_series<12, double>(x - (shifted - SHIFT), LN_2) *
         double_of((Vector<u64>)shifted << 52);
}

// For x of at least 1. The log of what is left of it is 2 atanh(s), with s under 1/3.
DEVICE double log(double x) {
  const int exponent = (__double_as_longlong(x) >> 52) - 1023;
  const double left = x / (1ull << (exponent & 63)), s = (left - 1) / (left + 1);
  double series = 0;
  for (int odd = 35; odd > 0; odd -= 2) series = series * s * s + 2.0 / odd;
  return exponent * LN_2 + s * series;
}

struct Peak {
  float value;
  int index;
};

DEVICE Peak first_peak(const float* row, int columns) {
  Floats peaks = row[0];
  Ints places = 0;
  for (int i = 0; i < columns; i += LANES) {
    const Floats values = load(row + i, columns - i);
    const Ints higher = (values > peaks) & (LANE < columns - i);
    peaks = higher ? values : peaks, places = higher ? LANE + i : places;
  }
  const float peak = largest_of(peaks);
  return {peak, reduce_lanes(peaks == peak ? places : columns,
                             [](auto a, auto b) { return fminf(a, b); })};
}

struct Scoring {
  View logits, masters, targets;
  i64 columns;
  Score* scores;

  DEVICE void run(i64 token, Floats*) const {
    const float *row = &logits(token, 0), *master = &masters(token, 0);
    const Peak peak = first_peak(row, columns), master_peak = first_peak(master, columns);
    Doubles sum = 0, squares = 0, error_squares = 0, master_squares = 0, probes[PROBES] = {};
    Doubles mass = 0, master_mass = 0, weighted_gap = 0;
    for (i64 i = 0; i < columns; i += LANES) {
      const Doubles y = converted<double>(load(row + i, columns - i));
      const Doubles m = converted<double>(load(master + i, columns - i));
      sum += y;
      squares = fmaf(y, y, squares);
      error_squares = fmaf(y - m, y - m, error_squares);
      master_squares = fmaf(m, m, master_squares);
      const Vector<i64> places = converted<i64>(LANE) + i;
      const Vector<u64> signs = hash_word(0, places);
      UNROLL for (int p = 0; p < PROBES; ++p) probes[p] += (signs & 1 << p) != 0 ? -y : y;
      const Doubles weight = places < columns ? exp(m - master_peak.value) : 0;
      mass += places < columns ? exp(y - peak.value) : 0;
      master_mass += weight;
      weighted_gap = fmaf(weight, m - y, weighted_gap);
    }
    Score& score = scores[token] = {sum_of(sum), sum_of(squares), sum_of(error_squares),
                                    sum_of(master_squares)};
    UNROLL for (int p = 0; p < PROBES; ++p) score.probes[p] = sum_of(probes[p]);
    const double log_mass = log(sum_of(mass)) + peak.value;
    const double master_log_mass = log(sum_of(master_mass)) + master_peak.value;
    score.nll = log_mass - row[bits_of(targets(token, 0))];
    score.kl = sum_of(weighted_gap) / sum_of(master_mass) + (log_mass - master_log_mass);
    score.agrees = peak.index == master_peak.index;
  }
};
KERNEL(score, Scoring)
