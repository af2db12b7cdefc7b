// A block's share of a product. When rows and tokens alone cannot fill the chip, the K-tiles are
// shared out too (split-K): split s writes its sums at token `s * tokens`, and sum_parts adds them
// up.

struct BlockWork {
  int first_token, first_row, first_k_tile, end_k_tile;
  i64 token_shift;
};

// Blocks go through all the rows for one band of tokens before the next, so that its inputs stay in
// the cache. A band is this many blocks of tokens, and the last may be fewer.
constexpr u32 BAND = 16;

DEVICE BlockWork work_of_block(const Packed& matrix, int tokens, int k_tiles_per_split,
                               int block_tokens, int block_rows) {
  const u32 token_blocks = ceil_div(tokens, block_tokens);
  const u32 row_blocks = ceil_div(matrix.rows, block_rows);
  const int split = blockIdx.x / (token_blocks * row_blocks);
  const u32 block = blockIdx.x % (token_blocks * row_blocks);
  const u32 band_start = block / (BAND * row_blocks) * BAND, in_band = block % (BAND * row_blocks);
  const u32 band_width = smaller(BAND, token_blocks - band_start);
  const int token_block = band_start + in_band % band_width, row_block = in_band / band_width;
  return {token_block * block_tokens, row_block * block_rows, split * k_tiles_per_split,
          smaller((split + 1) * k_tiles_per_split, matrix.k_tiles), (i64)split * tokens};
}
