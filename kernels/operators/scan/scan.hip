// The selective scan a token at a time, with softplus, the skip term and the gate fused in.
//
// A block takes CHANNELS channels of one group of one sequence, from its first token to its last.
// LANES threads share a channel's STATE values, in registers. Tokens go SPAN at a time: the block
// stages them in shared memory, runs the recurrence, and adds up the lanes' outputs, while the next
// span's loads are in flight. With SHARED_DECAY a channel's states decay alike, as in Mamba-2.

#include "common/portable.h"
#include "common/activations.h"
#include "operators/scan/operands.h"

constexpr int THREADS = CHANNELS * LANES;
constexpr int LANE_STATES = (STATE + LANES - 1) / LANES;
constexpr int PADDED_STATE = LANE_STATES * LANES;
// Two sums of a token's output let CDNA do that multiply-add for two states at once too.
constexpr int SUMS = LANE_STATES >= 8 ? 2 : 1;
// A thread stages and finishes its own channel at every LANES-th token.
constexpr int OWN_TOKENS = (SPAN + LANES - 1) / LANES;
constexpr int OWN_B_AND_C = (SPAN * PADDED_STATE + THREADS - 1) / THREADS;

// What one token gives one channel: its step size Δ, or with SHARED_DECAY exp(Δ A); and Δ u.
struct alignas(8) Discretised {
  float delta_or_decay, delta_u;
};

struct BAndC {
  float b, c;
};

struct alignas(LANE_STATES % 2 ? 8 : 16) LaneBAndC {
  // Apart, since CDNA multiplies two neighbouring registers at once.
  float b[LANE_STATES], c[LANE_STATES];
};

struct Fetched {
  float u[OWN_TOKENS], delta[OWN_TOKENS], gate[OWN_TOKENS];
  BAndC b_and_c[OWN_B_AND_C];
};

KERNEL(THREADS, THREADS > 128 ? 1 : 3) scan(Operands operands) {
  __shared__ Discretised discretised[SPAN][CHANNELS];
  __shared__ LaneBAndC b_and_c[SPAN][LANES];
  __shared__ float outputs[SPAN][THREADS];
  admit_next_kernel();
  const int column = threadIdx.x % CHANNELS, lane = threadIdx.x / CHANNELS;
  const int group_blocks = ceil_div(operands.group_channels, CHANNELS);
  const int group = blockIdx.x / group_blocks % operands.groups;
  const i64 sequence = blockIdx.x / group_blocks / operands.groups,
            first_row = sequence * operands.length;
  const int in_group = blockIdx.x % group_blocks * CHANNELS + column;
  const bool owns_channel = in_group < operands.group_channels;
  const int channel =
      group * operands.group_channels + smaller(in_group, operands.group_channels - 1);
  const int head = channel / operands.head_channels;
  float* state = operands.state.address(
      sequence * operands.groups * operands.group_channels + channel, lane * LANE_STATES);
  const float bias = operands.delta_bias ? operands.delta_bias(0, head) : 0.0f;
  const float skip = operands.skip ? operands.skip(0, head) : 0.0f;
  float rates[LANE_STATES];
  if (lane * LANE_STATES < STATE) prefetch_word(state);
  UNROLL for (int s = 0; s < LANE_STATES; ++s) {
    const int n = SHARED_DECAY ? 0 : smaller(lane * LANE_STATES + s, STATE - 1);
    rates[s] = -LOG2_E * expf(operands.a_log(head, n));
  }
  await_previous_kernel();

  // When the states divide the threads, a thread stages the same state at every token.
  constexpr bool SAME_STATE = THREADS % PADDED_STATE == 0;
  const int own_state = SAME_STATE ? threadIdx.x % PADDED_STATE : 0;
  const Series u(operands.u, first_row, channel), raw_delta(operands.delta, first_row, head);
  const Series gate(operands.gate ? operands.gate : operands.u, first_row, channel),
      out(operands.out, first_row, channel);
  const Series b(operands.b, first_row, group * STATE + own_state);
  const Series c(operands.c, first_row, group * STATE + own_state);
  Fetched next;
  auto fetch = [&](int first) {
    UNROLL for (int i = 0; i < OWN_TOKENS; ++i) {
      const int time = smaller(first + i * LANES + lane, operands.length - 1);
      next.u[i] = u[time];
      next.delta[i] = raw_delta[time];
      next.gate[i] = gate[time];
    }
    UNROLL for (int i = 0; i < OWN_B_AND_C; ++i) {
      const u32 item = i * THREADS + threadIdx.x, n = item % PADDED_STATE;
      const int time = smaller<int>(first + item / PADDED_STATE, operands.length - 1);
      next.b_and_c[i].b = n < STATE ? b.address(time)[SAME_STATE ? 0 : n] : 0.0f;
      next.b_and_c[i].c = n < STATE ? c.address(time)[SAME_STATE ? 0 : n] : 0.0f;
    }
  };
  fetch(0);

  float h[LANE_STATES];
  UNROLL for (int s = 0; s < LANE_STATES; ++s) {
    h[s] = lane * LANE_STATES + s < STATE ? state[s] : 0.0f;
  }

  for (int first = 0; first < operands.length; first += SPAN) {
    const Fetched now = next;
    if (index_to_fetch(first + SPAN, operands.length) < operands.length) fetch(first + SPAN);
    fix_order();
    UNROLL for (int i = 0; i < OWN_TOKENS; ++i) {
      const int time = i * LANES + lane;
      float delta = operands.step_size(now.delta[i] + bias);
      // Past the end, a step of zero leaves the state as it is.
      if (first + time >= operands.length) delta = 0.0f;
      const float delta_or_decay = SHARED_DECAY ? fast_exp2(delta * rates[0]) : delta;
      if (SPAN % LANES == 0 || time < SPAN)
        discretised[time][column] = {delta_or_decay, delta * now.u[i]};
    }
    UNROLL for (int i = 0; i < OWN_B_AND_C; ++i) {
      const u32 item = i * THREADS + threadIdx.x;
      const bool inside = (i + 1) * THREADS <= SPAN * PADDED_STATE || item < SPAN * PADDED_STATE;
      if (!inside) continue;
      LaneBAndC& staged = ((LaneBAndC*)b_and_c)[item / LANE_STATES];
      staged.b[item % LANE_STATES] = now.b_and_c[i].b;
      staged.c[item % LANE_STATES] = now.b_and_c[i].c;
    }
    __syncthreads();

    // Stores wait until the end, because the compiler will not move a load past one.
    float ys[SPAN];
    UNROLL for (int time = 0; time < SPAN; ++time) {
      const Discretised token = discretised[time][column];
      const LaneBAndC lane_bc = b_and_c[time][lane];
      float sums[SUMS] = {};
      UNROLL for (int s = 0; s < LANE_STATES; ++s) {
        const float decay =
            SHARED_DECAY ? token.delta_or_decay : fast_exp2(token.delta_or_decay * rates[s]);
        h[s] = fmaf(decay, h[s], token.delta_u * lane_bc.b[s]);
        sums[s % SUMS] = fmaf(h[s], lane_bc.c[s], sums[s % SUMS]);
      }
      ys[time] = SUMS > 1 ? sums[0] + sums[SUMS - 1] : sums[0];
      if (LANE_STATES > 8 && time % 2) fix_order();
    }
    UNROLL for (int time = 0; time < SPAN; ++time) outputs[time][threadIdx.x] = ys[time];
    __syncthreads();

    UNROLL for (int i = 0; i < OWN_TOKENS; ++i) {
      const int time = i * LANES + lane;
      if (SPAN % LANES && time >= SPAN) continue;
      float y = 0.0f;
      UNROLL for (int l = 0; l < LANES; ++l) y += outputs[time][l * CHANNELS + column];
      y = operands.output(y, skip, now.u[i], now.gate[i]);
      if (owns_channel && first + time < operands.length) out[first + time] = y;
    }
    fix_order();
  }

  UNROLL for (int s = 0; s < LANE_STATES; ++s) {
    if (owns_channel && lane * LANE_STATES + s < STATE) state[s] = h[s];
  }
}
