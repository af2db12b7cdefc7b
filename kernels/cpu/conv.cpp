// The causal convolution, with SiLU. A task is `span` channels of one sequence, and the scratch
// holds their taps.

#include "cpu/kernel.h"
#include "common/activations.h"

struct Conv {
  View x, weight, bias, state, out;
  i64 length, channels, taps, span;

  DEVICE void run(i64 task, Floats* weights) const {
    const i64 spans = ceil_div(channels, span), sequence = task / spans;
    const i64 first = task % spans * span, end = smaller(first + span, channels), kept = taps - 1;
    // The inputs are the state's, and then the sequence's.
    auto inputs = [&](i64 time) {
      return time < kept ? &state(sequence * kept + time, 0)
                         : &x(sequence * length + time - kept, 0);
    };
    for (i64 channel = first; channel < end; ++channel) {
      for (i64 tap = 0; tap < taps; ++tap) {
        ((float*)weights)[tap * span + channel - first] = weight(channel, tap);
      }
    }
    for (i64 time = 0; time < length; ++time) {
      for (i64 i = first; i < end; i += LANES) {
        Floats sum = bias ? load(&bias(0, i), end - i) : 0;
        for (i64 tap = 0; tap < taps; ++tap) {
          sum = fmaf(load((float*)weights + tap * span + i - first, end - i),
                     load(inputs(time + tap) + i, end - i), sum);
        }
        store(&out(sequence * length + time, i), silu(sum), end - i);
      }
    }
    for (i64 time = 0; time < kept; ++time) {
      for (i64 i = first; i < end; i += LANES)
        store(inputs(time) + i, load(inputs(length + time) + i, end - i), end - i);
    }
  }
};
KERNEL(conv, Conv)
