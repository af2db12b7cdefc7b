// The part of a vendor's matrix_cores.h that is common to cores fed from registers. Those finish
// each instruction before the next needs it, so they have no batches.

constexpr int BATCHES_IN_FLIGHT = 0;

struct Inputs {
  FragmentPair at[INPUT_FRAGMENTS];
};

DEVICE Inputs load_inputs(const FragmentPair* tile) {
  Inputs inputs;
  UNROLL for (int fragment = 0; fragment < INPUT_FRAGMENTS; ++fragment) {
    inputs.at[fragment] = tile[lane_input_slot(threadIdx.x % WAVE, fragment)];
  }
  return inputs;
}

DEVICE void multiply(const FragmentPair* weights, const Inputs& inputs, int half, float* sums) {
  multiply(weights, inputs.at, half, sums);
}

DEVICE void publish_inputs() {}
DEVICE void begin_batch() {}
DEVICE void end_batch() {}
template <int PENDING>
DEVICE void await_batches() {}
DEVICE void settle(float&) {}
