// Reduces a row of logits to its metrics, one block a row. Sums are float64, because a KL of 1e-9
// is a difference of terms near 10. The fields are those of dtypesweep/backends/operators.py.

#include "common/portable.h"
#include "common/reduce.h"
#include "common/hash.h"

constexpr int THREADS = 128;
constexpr int PROBES = 4;

struct Score {
  double sum, squares, error_squares, master_squares, nll, kl, agrees, probes[PROBES];
};

DEVICE double total(double value) { return reduce_block<THREADS>(value, Sum()); }

struct Peak {
  float value;
  int index;
};

DEVICE Peak first_peak(const float* row, int columns) {
  Peak own = {row[0], 0};
  for (int i = threadIdx.x; i < columns; i += THREADS) {
    if (row[i] > own.value) own = {row[i], i};
  }
  const float value = reduce_block<THREADS>(own.value, Largest());
  return {value, reduce_block<THREADS>(own.value == value ? own.index : columns, Smallest())};
}

KERNEL(THREADS, 1) score(View logits, View masters, View targets, int columns, Score* scores) {
  begin_kernel();
  const float *row = &logits(blockIdx.x, 0), *master = &masters(blockIdx.x, 0);
  const Peak peak = first_peak(row, columns), master_peak = first_peak(master, columns);

  Score s = {};
  double mass = 0, master_mass = 0, weighted_gap = 0;
  for (int i = threadIdx.x; i < columns; i += THREADS) {
    const double y = row[i], m = master[i];
    s.sum += y;
    s.squares += y * y;
    s.error_squares += (y - m) * (y - m);
    s.master_squares += m * m;
    const u64 signs = hash_word(0, i);
    UNROLL for (int p = 0; p < PROBES; ++p) s.probes[p] += signs >> p & 1 ? -y : y;
    const double weight = exp(m - master_peak.value);
    mass += exp(y - peak.value);
    master_mass += weight;
    weighted_gap += weight * (m - y);
  }

  s.sum = total(s.sum);
  s.squares = total(s.squares);
  s.error_squares = total(s.error_squares);
  s.master_squares = total(s.master_squares);
  UNROLL for (int p = 0; p < PROBES; ++p) s.probes[p] = total(s.probes[p]);
  mass = total(mass);
  master_mass = total(master_mass);
  weighted_gap = total(weighted_gap);
  if (threadIdx.x != 0) return;
  const double log_mass = log(mass) + peak.value;
  s.nll = log_mass - row[bits_of(targets(blockIdx.x, 0))];
  s.kl = weighted_gap / master_mass + (log_mass - (log(master_mass) + master_peak.value));
  s.agrees = peak.index == master_peak.index;
  scores[blockIdx.x] = s;
}
