// Rotary embedding, one thread an element. In each head, element i < rotated / 2 turns with
// element i + pairing / 2, by position * base^(-2i / pairing). The others are copied. A sequence
// has `length` tokens, and its first position is `start` plus what `past` holds. The last four
// arguments are those of RopeScaling, in dtypesweep/spec/rope.py.

#include "common/portable.h"

constexpr int THREADS = 256;
constexpr double TWO_PI = 6.283185307179586;

KERNEL(THREADS, 1)
rotary(View x, View out, int tokens, int columns, int head_width, int rotated, int pairing,
       int start, float base, View past, int length, float factor, float context, float slow_turns,
       float fast_turns) {
  begin_kernel();
  const i64 token = global_thread() / columns;
  const int column = global_thread() % columns;
  if (token >= tokens) return;
  const int in_head = column % head_width, distance = pairing / 2, pair = in_head % distance;
  float value = x(token, column);
  if (in_head < pairing && pair < rotated / 2) {
    // In float32 the angle of a late position would be off by whole degrees.
    const double position = start + token % length + (past ? (i64)*past.address(0, 0) : 0);
    const double frequency = pow((double)base, -2.0 * pair / pairing);
    const double turns = context * frequency / TWO_PI;
    const double unscaled = fmin(fmax((turns - slow_turns) / (fast_turns - slow_turns), 0.0), 1.0);
    const double angle = position * frequency * (unscaled + (1.0 - unscaled) / factor);
    const float partner =
        in_head < distance ? -x(token, column + distance) : x(token, column - distance);
    value = value * cos(angle) + partner * sin(angle);
  }
  out(token, column) = value;
}
