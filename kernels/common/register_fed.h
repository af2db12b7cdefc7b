// The part of a vendor's matrix_cores.h that is common to cores fed from registers. Those finish
// each instruction before the next needs it, so they have no batches.

constexpr int BATCHES_IN_FLIGHT = 0;

struct Inputs {
  FragmentPair at[INPUT_FRAGMENTS];
};

DEVICE Inputs load_inputs(const FragmentPair* slots, int first = 0) {
  Inputs inputs;
  UNROLL for (int fragment = 0; fragment < INPUT_FRAGMENTS; ++fragment) {
    inputs.at[fragment] = slots[first + lane_input_slot(threadIdx.x % WAVE, fragment)];
  }
  return inputs;
}

// For inputs that were never stored: those of `input_token`, in the quarters of the lane's weights.
DEVICE Inputs arrange_inputs(const FragmentPair* by_fragment) {
  Inputs inputs;
  UNROLL for (int i = 0; i < 4 * INPUT_FRAGMENTS; ++i) {
    const int word = input_word(i / 4, i % 4);
    inputs.at[word / 4].at[word % 4] = by_fragment[i / 4].at[i % 4];
  }
  return inputs;
}

DEVICE void multiply(const FragmentPair* weights, const Inputs& inputs, int half, float* sums,
                     bool /* sums_are_zeros */ = false) {
  multiply(weights, inputs.at, half, sums);
}

DEVICE void begin_batch() {}
DEVICE void end_batch() {}
template <int PENDING>
DEVICE void await_batches() {}
template <typename T>
DEVICE void settle(T&) {}
