// The scan of a single token for one channel. LANES neighbouring threads take its states in turn,
// so that every byte that moves is used.

class ChannelStep {
 public:
  // Reads no activation. A thread whose channel does not exist is given the last, and stores
  // nothing.
  DEVICE ChannelStep(const Operands& operands, u32 sequence, u32 channel, bool exists)
      : operands(operands), sequence(sequence), channel(channel), exists(exists) {
    const int channels = operands.groups * operands.group_channels;
    state = operands.state.address((i64)sequence * channels + channel, 0);
    first_state = channel / operands.group_channels * STATE;
    head = channel / operands.head_channels;
    bias = operands.delta_bias ? operands.delta_bias(0, head) : 0.0f;
    skip = operands.skip ? operands.skip(0, head) : 0.0f;
    UNROLL for (int s = 0; s < SLOTS; ++s) {
      rates[s] = -LOG2_E * expf(operands.a_log(head, SHARED_DECAY ? 0 : state_of(s)));
    }
    // A thread for each 32-byte sector.
    for (int n = lane() * 8; n < STATE; n += LANES * 8) prefetch_word(state + n);
  }

  DEVICE float& raw_delta() const { return operands.delta(sequence, head); }

  DEVICE void read_activations() {
    u = operands.u(sequence, channel);
    gate = (operands.gate ? operands.gate : operands.u)(sequence, channel);
    UNROLL for (int s = 0; s < SLOTS; ++s) {
      h[s] = state[state_of(s)];
      b[s] = operands.b(sequence, first_state + state_of(s));
      c[s] = operands.c(sequence, first_state + state_of(s));
    }
  }

  DEVICE void finish(float raw_delta) {
    const float delta = operands.step_size(raw_delta + bias);
    float y = 0.0f;
    UNROLL for (int s = 0; s < SLOTS; ++s) {
      h[s] = fmaf(fast_exp2(delta * rates[s]), h[s], delta * u * b[s]);
      if (is_own(s)) y = fmaf(h[s], c[s], y);
    }
    y = reduce_lanes<LANES>(y, Sum());
    UNROLL for (int s = 0; s < SLOTS; ++s) {
      if (exists && is_own(s)) state[state_of(s)] = h[s];
    }
    if (exists && lane() == 0) operands.out(sequence, channel) = operands.output(y, skip, u, gate);
  }

 private:
  static constexpr int SLOTS = (STATE + LANES - 1) / LANES;
  const Operands& operands;
  u32 sequence, channel, head, first_state;
  bool exists;
  float* state;
  float bias, skip, u, gate, rates[SLOTS], h[SLOTS], b[SLOTS], c[SLOTS];

  static DEVICE int lane() { return threadIdx.x % LANES; }
  static DEVICE bool is_own(int slot) { return slot * LANES + lane() < STATE; }
  static DEVICE int state_of(int slot) { return is_own(slot) ? slot * LANES + lane() : STATE - 1; }
};
