// A block's share of a product. When rows and tokens alone cannot fill the chip, the K-tiles are
// shared out too (split-K): split s writes its sums at token `s * tokens`, and sum_parts adds them
// up.

struct BlockWork {
  int first_token, first_row, first_k_tile, end_k_tile;
  i64 token_shift;
};

DEVICE BlockWork work_of_block(const Packed& matrix, int tokens, int k_tiles_per_split,
                               int block_tokens, int block_rows) {
  const int token_blocks = ceil_div(tokens, block_tokens);
  const int row_blocks = ceil_div(matrix.rows, block_rows);
  const int block = blockIdx.x, split = block / token_blocks / row_blocks;
  return {block % token_blocks * block_tokens, block / token_blocks % row_blocks * block_rows,
          split * k_tiles_per_split, smaller((split + 1) * k_tiles_per_split, matrix.k_tiles),
          (i64)split * tokens};
}
