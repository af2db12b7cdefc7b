// Matrix cores: sums[16 rows][TILE_TOKENS] += weights[16 rows][16] * inputs[16][TILE_TOKENS].
//
// The order of a dot product is free, so an instruction's 16 inputs are 4 from each quarter of a
// step, and a lane decodes straight from the slots that it loaded. Those 4 bfloat16 values are a
// piece. Each target says which pieces and which sums a lane holds.

constexpr int CORE_ROWS = 16;

// The 8 values of one quarter that feed two instructions; `half` picks the piece.
typedef Words<4> Pieces;

#if defined(__HIP__)
#include "cores_amd.h"
#else
#include "cores_nvidia.h"
#endif
