// Decodes the rows that token ids name, one thread a run.

#include "common/portable.h"
#include "formats/packed.h"

constexpr int THREADS = 128;

KERNEL(THREADS, 1) embed(Packed matrix, View ids, View out, int tokens) {
  Format::prepare();
  begin_kernel();
  const int runs = matrix.k_tiles * RUNS_PER_K_TILE;
  const int quarter = threadIdx.x % QUARTERS;
  const int index = global_thread() / QUARTERS % runs;
  const i64 token = global_thread() / QUARTERS / runs;
  if (token >= tokens) return;
  const RowCursor row = matrix.cursor(bits_of(ids(token, 0)), quarter);
  const int first = first_column(index, quarter);
  const Run run = row.run(index);
  UNROLL for (int i = 0; i < RUN; ++i) {
    const float value = row.affine(first + i / SEGMENT * SEGMENT)(run.level(i));
    if (first + i < matrix.columns) out(token, first + i) = value;
  }
}
