// The Epilogue of the kernels that take one token a block, where a thread finishes one row. Their
// time is mostly latency, so operands can be loaded early. With CONV_TAPS, the convolution that
// follows in a Mamba block is done here too.

constexpr int PAST = CONV_TAPS ? CONV_TAPS - 1 : 1;

// Rows from `first` on are the channels of operators/conv.hip.
struct ConvOperands {
  View weight, bias, state, out;
  int first, channels;
};

// What a thread has loaded early. It waits in shared memory, since registers are scarce.
struct alignas(16) RowOperands {
  float bias, residual, from_past, last_tap;
};

struct RowFinish {
  const Epilogue& finish;
  const ConvOperands& conv;
  int token, row;

  DEVICE void prefetch_operands() const {
    if (finish.bias) prefetch_word(&finish.bias(0, row));
    if (!convolves()) return;
    prefetch_word(&conv.weight(channel(), 0));
    if (conv.bias) prefetch_word(&conv.bias(0, channel()));
    UNROLL for (int i = 0; i < PAST; ++i) prefetch_word(&past(i));
  }

  // Also moves the convolution's state on, all but its last place.
  DEVICE RowOperands load_operands() const {
    RowOperands loaded = {};
    if (finish.bias) loaded.bias = finish.bias(0, row);
    if (finish.residual) loaded.residual = finish.residual(token, row);
    if (!convolves()) return loaded;
    float taps[PAST + 1], window[PAST], sum = conv.bias ? conv.bias(0, channel()) : 0.0f;
    UNROLL for (int i = 0; i <= PAST; ++i) taps[i] = conv.weight(channel(), i);
    UNROLL for (int i = 0; i < PAST; ++i) window[i] = past(i);
    UNROLL for (int i = 0; i < PAST; ++i) sum = fmaf(taps[i], window[i], sum);
    UNROLL for (int i = 1; i < PAST; ++i) past(i - 1) = window[i];
    return {loaded.bias, loaded.residual, sum, taps[PAST]};
  }

  DEVICE void store(float sum, RowOperands loaded) const {
    sum = finish.rectified(sum + loaded.bias) + loaded.residual;
    finish.out(token, row) = sum;
    if (!convolves()) return;
    past(PAST - 1) = sum;
    conv.out(token, channel()) = silu(fmaf(loaded.last_tap, sum, loaded.from_past));
  }

  DEVICE u32 channel() const { return row - conv.first; }
  DEVICE bool convolves() const { return CONV_TAPS && channel() < conv.channels; }
  DEVICE float& past(int i) const { return conv.state(token * PAST + i, channel()); }
};
