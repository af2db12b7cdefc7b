// Master weights to a packed matrix, for dtypes that are scaled in blocks. The host defines BLOCK,
// and what encoders/spans.h asks for. As in encode.hip, the digest is included.

#include "formats/digest.hip"
#include "common/one_lane.h"
#include "formats/encoders/rounding.h"

constexpr int SPAN = QUARTER, TEAM = BLOCK > SPAN ? BLOCK / SPAN : 1;
DEVICE int team_rank() { return threadIdx.x % TEAM; }
DEVICE void sync_team() { __syncthreads(); }

// Takes a span's codes and scales in the order of the columns.
struct Writer {
  RowCursor codes;
  u32 next_word;
  Scaling::Word* scales;
  bool is_padding;
  u32 pending = 0, filled = 0;

  DEVICE void put_code(const Code& code) {
    pending |= code.words[0] << filled;
    if ((filled += BITS) < 32) return;
    codes.word(next_word++) = is_padding ? 0 : pending;
    filled -= 32;
    pending = code.words[0] >> (BITS - filled);
  }

  DEVICE void put_scale(Scaling::Word word) {
    *scales = is_padding ? 0 : word;
    scales += TILE_ROWS;
  }
};

#include "formats/encoders/spans.h"

// One thread a span of a padded row. The weights saturate at `limit`.
KERNEL(THREADS, 1)
encode_blocks(Packed matrix, View master, float limit, int searches, Importance importance) {
  __shared__ Findings findings[TEAM > 1 ? THREADS / TEAM : 1];
  Format::prepare();
  begin_kernel();
  const int teams = matrix.k_tiles * QUARTERS / TEAM;
  // A team past the end repeats the last one's work, since every thread must reach the barriers.
  const i64 team = smaller(global_thread() / TEAM, (i64)matrix.tiles() * TILE_ROWS * teams - 1);
  const int row = team / teams, index = team % teams * TEAM + team_rank(), first = index * SPAN;

  float weights[SPAN];
  UNROLL for (int i = 0; i < SPAN; ++i) {
    const float weight =
        master(smaller(row, matrix.rows - 1), smaller(first + i, matrix.columns - 1));
    weights[i] = first + i < matrix.columns ? clipped(weight, -limit, limit) : 0.0f;
  }
  const u64 first_scale = matrix.scale_index(row, team % teams * (matrix.scale_words / teams));
  Writer out = {matrix.cursor(row, index % QUARTERS), (u32)index / QUARTERS * RUN_WORDS,
                matrix.scales + first_scale, row >= matrix.rows || first >= matrix.columns};
  Findings& of_team = findings[TEAM > 1 ? threadIdx.x / TEAM : 0];
  encode_span(Scaling(), {weights, first, importance, searches != 0, matrix.tensor_scale, of_team},
              out);
}
