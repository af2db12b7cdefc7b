// A block's share of a product. When rows and tokens alone cannot fill the chip, the steps are
// split too: part p then writes its sums at token `p * tokens`, and sum_parts adds them up.

struct Share {
  int first_token, first_row, first_step, end_step;
  i64 token_shift;
};

DEVICE Share share_of_block(const Packed& matrix, int tokens, int part_steps, int block_tokens,
                            int block_rows) {
  const int token_blocks = ceil_div(tokens, block_tokens);
  const int row_blocks = ceil_div(matrix.rows, block_rows);
  const int block = blockIdx.x, part = block / token_blocks / row_blocks;
  return {block % token_blocks * block_tokens, block / token_blocks % row_blocks * block_rows,
          part * part_steps, smaller((part + 1) * part_steps, matrix.steps), (i64)part * tokens};
}
