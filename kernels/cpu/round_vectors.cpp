// As round_columns.cpp, for a codebook. A task is a vector of the matrix's rows, and the scratch
// holds their errors. The host defines FORMAT and CODEBOOK.

#include "cpu/kernel.h"
#include "common/batch.h"
#include "formats/elements.h"

typedef FORMAT Format;

#include "formats/encoders/rounding.h"
#include "formats/encoders/round_vector.h"

struct RoundVectors {
  Columns span;
  i64 count, rows, is_first_pass;

  DEVICE void run(i64 task, Floats* errors) const {
    const i64 member = task / ceil_div(rows, LANES), row = task % ceil_div(rows, LANES) * LANES;
    auto read = [&](Batch batch, i64 line) { return load(&batch[member](line, row), rows - row); };
    auto write = [&](Batch batch, i64 line, Floats values) {
      store(&batch[member](line, row), values, rows - row);
    };
    for (i64 i = 0; i < count; ++i) errors[i] = read(span.errors, i);

    const View coupling = span.coupling[member];
    for (i64 first = 0; first < count; first += VECTOR) {
      Floats weights[VECTOR], pulls[VECTOR], own[VECTOR];
      for (int j = 0; j < VECTOR; ++j) {
        weights[j] = read(span.weights, first + j), pulls[j] = read(span.pulls, first + j);
        own[j] = errors[first + j], errors[first + j] = 0;
      }
      for (i64 i = 0; i < count; ++i) {
        UNROLL for (int j = 0; j < VECTOR; ++j) {
          pulls[j] = fmaf(errors[i], coupling(i, first + j), pulls[j]);
        }
      }
      const Floats scale = read(span.scales, bits_of(span.groups[member](first, 0)));
      Bits code = bits_of(read(span.codes, first / VECTOR));
      const View corner = {coupling.address(first, first), coupling.stride};
      round_vector(corner, is_first_pass, scale, weights, pulls, own, code);
      write(span.codes, first / VECTOR, float_of(code));
      for (int j = 0; j < VECTOR; ++j) {
        write(span.errors, first + j, errors[first + j] = own[j]);
        write(span.pulls, first + j, 0);
      }
    }
  }
};
KERNEL(round_vectors, RoundVectors)
