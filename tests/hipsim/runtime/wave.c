#include "wave.h"

#define FOR_EACH_LANE(lane, mask) \
  for (LaneMask rest_ = mask, lane; rest_ && (lane = __builtin_ctzll(rest_), 1); rest_ &= rest_ - 1)

// A lane that has gone round a loop counts as still being at its end, until the others catch up.
static LaneMask earliest_lanes(const Thread* lanes, uint32_t count) {
  uint32_t earliest = UINT32_MAX;
  LaneMask mask = 0;
  for (uint32_t lane = 0; lane < count; lane++) {
    if (lanes[lane].wait < WAIT_WAVE_BARRIER) continue;
    uint32_t position = lanes[lane].loop_end ? lanes[lane].loop_end : lanes[lane].position;
    if (position < earliest) {
      earliest = position;
      mask = 0;
    }
    if (position == earliest) mask |= 1ull << lane;
  }
  return mask;
}

LaneMask next_lanes_to_release(Thread* lanes, uint32_t count) {
  for (;;) {
    LaneMask mask = earliest_lanes(lanes, count);
    if (!mask || !lanes[__builtin_ctzll(mask)].loop_end) return mask;
    FOR_EACH_LANE(lane, mask) lanes[lane].loop_end = 0;
  }
}

// What an inactive lane gives is undefined in HIP, so it is poison here.
static void permute(Thread* lanes, LaneMask active) {
  uint32_t offered[MAX_WAVE_SIZE];
  FOR_EACH_LANE(lane, active) offered[lane] = lanes[lane].value;
  FOR_EACH_LANE(lane, active) {
    uint32_t source = lanes[lane].source_lane;
    lanes[lane].value = active >> source & 1 ? offered[source] : UINT32_MAX;
  }
}

const char* perform_wave_operation(Thread* lanes, LaneMask active) {
  Wait operation = lanes[__builtin_ctzll(active)].wait;
  if (operation == WAIT_PERMUTE) permute(lanes, active);
  if (operation == WAIT_PERMUTE || operation == WAIT_WAVE_BARRIER) return NULL;
  if (active != first_lanes(hipsim_running.wave_size)) {
    return "a matrix instruction needs every lane of the wave";
  }
  return multiply_accumulate(lanes, operation);
}
