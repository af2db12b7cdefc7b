// The twin of Records in dtypesweep/formats/codebooks.py. The host defines GUESS_DIVISORS,
// LARGEST_GUESS, FINENESS and LARGEST_SIZE as they are there.

#include "formats/encoders/entries.h"

constexpr int GROUP_WIDTH = Format::GROUP_WIDTH, RECORD = 32, BLOCK_RECORDS = BLOCK / RECORD;

DEVICE Floats guessed_scale(const Floats* weights) {
  constexpr float DIVISORS[] = GUESS_DIVISORS;
  Floats total = 0, peak = 0;
  UNROLL_ON_GPU for (int i = 0; i < GROUP_WIDTH; ++i) {
    total += fabsf(weights[i]), peak = fmaxf(peak, fabsf(weights[i]));
  }
  return total / (GROUP_WIDTH * DIVISORS[0]) + peak / DIVISORS[1];
}

// Gives a group's count, and leaves its codes in `codes`.
DEVICE Bits fit_group(const Span& span, int first, Floats unit, Bits* codes) {
  const Floats* weights = span.weights + first;
  const Floats nearest = rintf((guessed_scale(weights) * reciprocal(unit) - 1) / 2);
  Floats least_error = 0, best_count = 0;
  NO_UNROLL for (const int step : NEIGHBOUR_STEPS) {
    const Floats count = clipped(nearest + (float)step, 0, 15), scale = unit * (2 * count + 1);
    const Floats inverse = reciprocal(scale);
    Floats error = 0;
    Bits tried[GROUP_WIDTH / VECTOR];
    UNROLL_ON_GPU for (int start = 0; start < GROUP_WIDTH; start += VECTOR) {
      Floats sizes[VECTOR];
      UNROLL for (int i = 0; i < VECTOR; ++i) {
        const Floats scaled = fminf(fabsf(weights[start + i]) * inverse, (float)LARGEST_SIZE);
        sizes[i] = rintf(scaled * FINENESS) / FINENESS;
      }
      const Bits code = tried[start / VECTOR] = nearest_code<true>(sizes, weights + start, nullptr);
      UNROLL for (int i = 0; i < VECTOR; ++i) {
        const Floats gap = Format::size(code, i) * scale - weights[start + i];
        error += gap * span.importance[span.first_column + first + start + i] * gap;
      }
    }
    const Ints is_better = step == 0 ? -1 : error < least_error;
    least_error = is_better ? error : least_error, best_count = is_better ? count : best_count;
    UNROLL for (int i = 0; i < GROUP_WIDTH / VECTOR; ++i) codes[i] =
        is_better ? tried[i] : codes[i];
  }
  return (Bits)converted<int>(best_count);
}

// Writes a record's whole words, and gives its tail.
DEVICE Bits put_record(const Span& span, int first, Floats unit, Writer& out) {
  Bits words[BITS + 2] = {};
  auto put = [&](int bit, Bits field) {
    words[bit / 32] |= field << bit % 32;
    if (bit % 32) words[bit / 32 + 1] |= field >> (32 - bit % 32);
  };
  UNROLL for (int group = 0; group < RECORD / GROUP_WIDTH; ++group) {
    constexpr int COUNT = GROUP_WIDTH / VECTOR;
    Bits codes[COUNT] = {};
    put(4 * Format::CODE_BITS + 4 * group,
        fit_group(span, first + group * GROUP_WIDTH, unit, codes));
    UNROLL for (int i = 0; i < COUNT; ++i) put((group * COUNT + i) * Format::CODE_BITS, codes[i]);
  }
  UNROLL for (int i = 0; i < RECORD; ++i) {
    out.put_code({{at_bottom<BITS>(words, i * BITS) & ((1 << BITS) - 1)}});
  }
  return words[BITS];
}

template <int PER_STEP>
DEVICE void encode_span(Records<Format, PER_STEP>, const Span& span, Writer& out) {
  constexpr int OWN_GROUPS = SPAN / GROUP_WIDTH, OWN_RECORDS = SPAN / RECORD;
  Findings& found = span.findings;
  UNROLL_ON_GPU for (int g = 0; g < OWN_GROUPS; ++g) {
    found.scales[team_rank() * OWN_GROUPS + g] = guessed_scale(span.weights + g * GROUP_WIDTH);
  }
  sync_team();
  const Floats largest = range_of(found.scales, BLOCK / GROUP_WIDTH).high;
  const Bits word = half_words(largest / ((float)LARGEST_GUESS / PER_STEP));
  UNROLL_ON_GPU for (int r = 0; r < OWN_RECORDS; ++r) {
    found.entries[team_rank() * OWN_RECORDS + r] =
        put_record(span, r * RECORD, half_to_float(word) / PER_STEP, out);
  }
  sync_team();
  if (team_rank()) return;
  out.put_scale(converted<u16>(word));
  put_entries(found.entries, BLOCK_RECORDS, Format::TAIL_BITS, out);
}
