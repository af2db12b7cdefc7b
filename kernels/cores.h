// Matrix cores: sums[16 rows][TILE_TOKENS] += weights[16 rows][16] * inputs[16][TILE_TOKENS].
//
// The order of a dot product is free, so an instruction's 16 inputs are 4 from each quarter of a
// step, and a lane decodes straight from the slots that it loaded. Those 4 bfloat16 values are a
// piece. Each target says which pieces and which sums a lane holds, and how many registers
// it can spare for weights that are fetched ahead.

constexpr int CORE_ROWS = 16;

// The 8 values of one quarter that feed two instructions; `half` picks the piece.
typedef Words<4> Pieces;

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && BLOCK_TOKENS == 64
#include "cores_hopper.h"
#else
#if defined(__HIP__)
#include "cores_amd.h"
#else
#include "cores_nvidia.h"
#endif

// These cores take their inputs from registers, and finish before the next instruction needs them.
constexpr int BATCHES_IN_FLIGHT = 0;

struct Inputs {
  Pieces at[INPUT_PIECES];
};

DEVICE void store_inputs(Pieces* tile, int token, int quarter, Pieces pieces) {
  tile[input_slot(token, quarter)] = pieces;
}

DEVICE Inputs load_inputs(const Pieces* tile) {
  Inputs inputs;
  UNROLL for (int piece = 0; piece < INPUT_PIECES; ++piece) {
    inputs.at[piece] = tile[lane_input_slot(threadIdx.x % WAVE, piece)];
  }
  return inputs;
}

DEVICE void multiply(const Pieces* weights, const Inputs& inputs, int half, float* sums) {
  multiply(weights, inputs.at, half, sums);
}

DEVICE void publish_inputs() {}
DEVICE void begin_batch() {}
DEVICE void end_batch() {}
template <int PENDING>
DEVICE void await_batches() {}
DEVICE void settle(float&) {}
#endif
