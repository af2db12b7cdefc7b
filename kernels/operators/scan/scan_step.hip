// The scan of one token of each sequence, bound by reading and writing the state.

#include "common/portable.h"
#include "common/activations.h"
#include "common/reduce.h"
#include "operators/scan/operands.h"
#include "operators/scan/channel_step.h"

constexpr int THREADS = 256;

KERNEL(THREADS, 1) scan_step(Operands operands, int sequences) {
  admit_next_kernel();
  const u32 channels = operands.groups * operands.group_channels;
  const u32 wanted = global_thread() / LANES, row = smaller(wanted, sequences * channels - 1);
  ChannelStep step(operands, row / channels, row % channels, wanted == row);
  await_previous_kernel();
  step.read_activations();
  step.finish(step.raw_delta());
}
