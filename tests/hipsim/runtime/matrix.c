// The 16 x 16 x 16 instructions on 16-bit floats, D = A B + C, computed once for a whole wave.
// docs/simulator.md has the layouts and their sources. In all three, lane % 16 is the row of A that
// a lane holds, and its column of B, C and D; lane / 16, its group, says which part of them.
#include <math.h>
#include <string.h>

#include "calls.h"
#include "wave.h"

enum { SIDE = 16 };

typedef struct {
  // Element e of a lane's A or B has k = group * inputs + e.
  int input_groups, inputs;
  // Element e of its C or D is in row group * group_stride + e * element_stride.
  int output_groups, group_stride, element_stride;
} Layout;

static const Layout kMfma = {4, 4, .output_groups = 4, .group_stride = 4, .element_stride = 1};
static const Layout kGfx11 = {1, 16, .output_groups = 2, .group_stride = 1, .element_stride = 2};
static const Layout kGfx12 = {2, 8, .output_groups = 2, .group_stride = 8, .element_stride = 1};

static float widen_float16(uint16_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent == 31 ? (fraction ? NAN : INFINITY)
               : exponent     ? (1024 + fraction) * 0x1p-25f * (1 << exponent)
                              : fraction * 0x1p-24f;
  return bits >> 15 ? -size : size;
}

static float widen_bfloat16(uint16_t bfloat) {
  uint32_t bits = (uint32_t)bfloat << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline float* accumulator(Thread* lanes, Layout layout, int row, int column) {
  int group = row / layout.group_stride % layout.output_groups;
  int element = (row - group * layout.group_stride) / layout.element_stride;
  return &lanes[group * SIDE + column].c[element];
}

// A model of RDNA 4: an instruction's sum is rounded once, towards minus infinity.
static float dot_rounded_down(const float* row, float b[SIDE][SIDE], int column, double sum) {
  for (int k = 0; k < SIDE; k++) sum += (double)row[k] * b[k][column];
  float nearest = (float)sum;
  return nearest > sum ? nextafterf(nearest, -INFINITY) : nearest;
}

// Inlined for each layout, which makes every index a constant expression.
static inline __attribute__((always_inline)) void compute(Thread* lanes, Layout layout) {
  float a[SIDE][SIDE], b[SIDE][SIDE];
  float (*widen)(uint16_t) = lanes->holds_float16 ? widen_float16 : widen_bfloat16;
  for (int lane = 0; lane < layout.input_groups * SIDE; lane++) {
    for (int element = 0; element < layout.inputs; element++) {
      int k = lane / SIDE * layout.inputs + element;
      a[lane % SIDE][k] = widen(lanes[lane].a[element]);
      b[k][lane % SIDE] = widen(lanes[lane].b[element]);
    }
  }
  for (int row = 0; row < SIDE; row++) {
    float sums[SIDE];
    for (int j = 0; j < SIDE; j++) sums[j] = *accumulator(lanes, layout, row, j);
    if (matrix_cores_round_down) {
      for (int j = 0; j < SIDE; j++) sums[j] = dot_rounded_down(a[row], b, j, sums[j]);
    } else {
      for (int k = 0; k < SIDE; k++) {
        for (int j = 0; j < SIDE; j++) sums[j] = fmaf(a[row][k], b[k][j], sums[j]);
      }
    }
    for (int j = 0; j < SIDE; j++) *accumulator(lanes, layout, row, j) = sums[j];
  }
}

static bool halves_agree(const Thread* lanes) {
  for (const Thread* low = lanes; low < lanes + SIDE; low++) {
    const Thread* high = low + SIDE;
    if (memcmp(low->a, high->a, sizeof low->a) || memcmp(low->b, high->b, sizeof low->b))
      return false;
  }
  return true;
}

const char* multiply_accumulate(Thread* lanes, Wait instruction) {
  switch (instruction) {
    case WAIT_MFMA:
      compute(lanes, kMfma);
      return NULL;
    case WAIT_WMMA_GFX11:
      if (!halves_agree(lanes)) return "WMMA needs the same A and B in lanes 0-15 and lanes 16-31";
      compute(lanes, kGfx11);
      return NULL;
    case WAIT_WMMA_GFX12:
      compute(lanes, kGfx12);
      return NULL;
    default:
      return "the simulator lacks MFMA's cbsz, abid and blgp modifiers";
  }
}
