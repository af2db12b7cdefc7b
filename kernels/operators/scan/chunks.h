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
  // C of one token · B of another, as [half of a quarter][column of C][quarter of B's tokens].
  Words<4> overlaps[2][CHUNK][4];
  // TermScale's for each token's B, C and overlaps.
  float b_down[CHUNK], c_down[CHUNK], overlap_down[CHUNK];
};

// What multiplies a token's input: Δ(s) on its way to later outputs of the chunk, and
// d(s, end) Δ(s) × b_down on its way to the state.
enum Way { TO_OUTPUTS, TO_STATE, WAYS };

// The steps of one head over one chunk. d(s, t) is the decay from token s to token t.
struct Steps {
  Eight factors[WAYS][4];
  // log2 d(start, t) in two parts, since the differences of single floats would cancel.
  Eight exponent[4], exponent_rest[4];
  // d(start, t) × c_down, and a copy of overlap_down.
  Eight state_factor[4], overlap_down[4];
};

// A lane's sums in one row are a few columns from each tile. C's columns are tokens in an order
// that makes those a whole quarter. C's terms follow B's columns in the same way, so that states
// stay in their lanes as they go from the sums of one product to the weights of the next.
DEVICE int column_of_place(u32 quarter, u32 i) {
  return i / QUARTER_COLUMNS * TILE_TOKENS + quarter * QUARTER_COLUMNS + i % QUARTER_COLUMNS;
}

DEVICE int place_of_column(u32 column) {
  const u32 quarter = column % TILE_TOKENS / QUARTER_COLUMNS;
  return quarter * SLICE + column / TILE_TOKENS * QUARTER_COLUMNS + column % QUARTER_COLUMNS;
}

DEVICE float& at_time(Eight* quarters, int time) { return quarters[time / SLICE].at[time % SLICE]; }
