// What prepare_chunks.hip leaves for scan_chunks. Tokens and states past the last are zeros.

// A product of 16 rows by SIDE x SIDE is one slice, so a chunk's states go SIDE at a time too.
constexpr int SIDE = 4 * SLICE;
constexpr int CHUNK = SIDE;
constexpr int STATE_PARTS = (STATE + SIDE - 1) / SIDE;
constexpr int SIDE_TILES = SIDE / TILE_TOKENS;

struct SplitSquare {
  FragmentPair at[INPUT_TERMS][SIDE_TILES][TILE_SLOTS];
};

struct alignas(16) Eight {
  float at[SLICE];
};

// B and C of one group over one chunk, as the inputs of matrix cores.
struct Chunk {
  // C is summed over states and has a column for each token. B is the other way round.
  SplitSquare c[STATE_PARTS], b[STATE_PARTS];
  // C of one token · B of another, as [token of C][quarter of the tokens of B].
  Eight overlaps[CHUNK][4];
};

// The steps of one head over one chunk. d(s, t) is the decay from token s to token t.
struct Steps {
  // Δ(s), and d(s, end) Δ(s).
  Eight size[4], size_at_end[4];
  // log2 d(start, t) in two parts, since the differences of single floats would cancel.
  Eight exponent[4], exponent_rest[4];
};

DEVICE float& at_time(Eight* quarters, int time) { return quarters[time / SLICE].at[time % SLICE]; }
