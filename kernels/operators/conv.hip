// Causal depthwise convolution of WIDTH taps, then SiLU. A thread takes SPAN tokens of a channel.
// The state is the WIDTH - 1 inputs before a sequence. Only the thread of a sequence's first span
// reads it, so that thread can also replace it.

#include "common/portable.h"
#include "common/activations.h"

constexpr int THREADS = 128;
constexpr int PAST = WIDTH - 1;
static_assert(SPAN >= PAST, "later spans must not reach into the state");

KERNEL(THREADS, 1)
conv(View x, View weight, View bias, View state, View out, int sequences, int length,
     int channels) {
  admit_next_kernel();
  const int spans = ceil_div(length, SPAN);
  const int channel = global_thread() % channels;
  const int first = global_thread() / channels % spans * SPAN;
  const i64 sequence = global_thread() / channels / spans;
  float window[PAST + SPAN], taps[WIDTH], last[WIDTH];
  UNROLL for (int tap = 0; tap < WIDTH; ++tap) taps[tap] = weight(channel, tap);
  const float start = bias ? bias(0, channel) : 0.0f;
  if (first == 0 && sequence < sequences) {
    UNROLL for (int i = 0; i < PAST; ++i) prefetch_word(&state(sequence * PAST + i, channel));
  }
  await_previous_kernel();
  if (sequence >= sequences) return;

  auto input = [=](int time) {
    const float* past = state.address(sequence * PAST + PAST + time, channel);
    const float* present = x.address(sequence * length + time, channel);
    return time < length ? *(time < 0 ? past : present) : 0.0f;
  };
  UNROLL for (int i = 0; i < PAST + SPAN; ++i) window[i] = input(first - PAST + i);
  if (first == 0) {
    UNROLL for (int i = 0; i < PAST; ++i) last[i] = input(length - PAST + i);
    UNROLL for (int i = 0; i < PAST; ++i) state(sequence * PAST + i, channel) = last[i];
  }
  UNROLL for (int i = 0; i < SPAN; ++i) {
    float sum = start;
    UNROLL for (int tap = 0; tap < WIDTH; ++tap) sum = fmaf(taps[tap], window[i + tap], sum);
    if (first + i < length) out(sequence * length + first + i, channel) = silu(sum);
  }
}
