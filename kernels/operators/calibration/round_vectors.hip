// As round_columns.hip, for a codebook. The host defines FORMAT and CODEBOOK.

#include "common/portable.h"
#include "common/batch.h"
#include "common/one_lane.h"
#include "formats/elements.h"

typedef FORMAT Format;

#include "formats/encoders/rounding.h"
#include "formats/encoders/round_vector.h"

KERNEL(SPAN, 1) round_vectors(Columns span, int count, int rows, int is_first_pass) {
  __shared__ float errors[SPAN][SPAN];
  begin_kernel();
  const int own = threadIdx.x, member = blockIdx.x / ceil_div(rows, SPAN);
  const int row = blockIdx.x % ceil_div(rows, SPAN) * SPAN + own;
  if (row >= rows) return;
  const View coupling = span.coupling[member];
  for (int i = 0; i < count; ++i) errors[i][own] = span.errors[member](i, row);

  for (int first = 0; first < count; first += VECTOR) {
    float weights[VECTOR], pulls[VECTOR], own_errors[VECTOR];
    UNROLL for (int j = 0; j < VECTOR; ++j) {
      weights[j] = span.weights[member](first + j, row);
      pulls[j] = span.pulls[member](first + j, row);
      own_errors[j] = errors[first + j][own], errors[first + j][own] = 0;
    }
    for (int i = 0; i < count; ++i) {
      UNROLL for (int j = 0; j < VECTOR; ++j) {
        pulls[j] = fmaf(errors[i][own], coupling(i, first + j), pulls[j]);
      }
    }
    const float scale = span.scales[member](bits_of(span.groups[member](first, 0)), row);
    u32 code = bits_of(span.codes[member](first / VECTOR, row));
    const View corner = {coupling.address(first, first), coupling.stride};
    round_vector(corner, is_first_pass, scale, weights, pulls, own_errors, code);
    span.codes[member](first / VECTOR, row) = float_of(code);
    UNROLL for (int j = 0; j < VECTOR; ++j) {
      span.errors[member](first + j, row) = errors[first + j][own] = own_errors[j];
      span.pulls[member](first + j, row) = 0.0f;
    }
  }
}
