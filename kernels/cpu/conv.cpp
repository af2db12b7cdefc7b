// The causal convolution, with SiLU. A task is `span` channels of one sequence, and the scratch
// holds their taps.

#include "cpu/kernel.h"
#include "common/activations.h"

constexpr int USUAL_TAPS = 4;

// In decoding, a whole transposition would take longer than the convolution.
DEVICE void read_usual_taps(const float* channels, Floats* taps) {
  const Floats a = load(channels), b = load(channels + LANES), c = load(channels + 2 * LANES),
               d = load(channels + 3 * LANES);
  taps[0] = even_lanes(even_lanes(a, b), even_lanes(c, d));
  taps[1] = even_lanes(odd_lanes(a, b), odd_lanes(c, d));
  taps[2] = odd_lanes(even_lanes(a, b), even_lanes(c, d));
  taps[3] = odd_lanes(odd_lanes(a, b), odd_lanes(c, d));
}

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
    for (i64 i = first; i < end; i += LANES) {
      Floats* own = weights + (i - first) / LANES * taps;
      if (taps == USUAL_TAPS && weight.stride == taps && i + LANES <= end) {
        read_usual_taps(&weight(i, 0), own);
      } else {
        read_columns(weight, i, end - i, taps, own);
      }
    }
    for (i64 time = 0; time < length; ++time) {
      for (i64 i = first; i < end; i += LANES) {
        Floats sum = bias ? load(&bias(0, i), end - i) : 0;
        for (i64 tap = 0; tap < taps; ++tap) {
          sum = fmaf(weights[(i - first) / LANES * taps + tap],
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
