// The encoders of dtypes that are scaled in blocks. The host defines NEIGHBOURS, the stored scales
// to try, as steps from the nearest.
//
// `encode_span` takes SPAN weights of a row. TEAM threads, of which each has a span, share a block.
// The program declares both first, with Writer, team_rank and sync_team.

constexpr float LARGEST_HALF = 65504;
__device__ const int NEIGHBOUR_STEPS[] = NEIGHBOURS;

// What the threads of a team tell each other about the groups of their block.
struct Findings {
  Floats scales[16], depths[16];
  Bits entries[16];
};

struct Span {
  const Floats* weights;
  i64 first_column;
  Importance importance;
  bool searches;
  float tensor_scale;
  Findings& findings;
};

DEVICE Bits half_words(Floats values) {
  values = clipped(values, -LARGEST_HALF, LARGEST_HALF);
  return from_lanes<Bits>([&](int lane) { return float_to_half(lanes(values)[lane]); });
}

// Writes entries of up to 16 bits as a bit stream.
DEVICE void put_entries(const Bits* entries, int count, int bits, Writer& out) {
  Bits pending = 0;
  for (int i = 0, filled = 0; i < count; ++i) {
    pending |= entries[i] << filled;
    if ((filled += bits) < 16) continue;
    out.put_scale(converted<u16>(pending));
    pending >>= 16, filled -= 16;
  }
}

#ifdef CODEBOOK
#include "formats/encoders/codebook.h"
#else
#include "formats/encoders/blocks.h"
#endif
