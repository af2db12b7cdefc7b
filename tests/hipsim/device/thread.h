// What a kernel built for the host shares with the scheduler.
#pragma once

#include <stdint.h>

typedef enum {
  WAIT_NONE,
  WAIT_EXITED,
  WAIT_BLOCK_BARRIER,
  // The rest are operations of one wave.
  WAIT_WAVE_BARRIER,
  WAIT_PERMUTE,
  WAIT_MFMA,
  WAIT_MFMA_WITH_MODIFIERS,
  WAIT_WMMA_GFX11,
  WAIT_WMMA_GFX12,
} Wait;

typedef struct {
  void *stack_pointer, *frame_pointer, *resume_at;
} Context;

typedef struct {
  Context context;
  uint32_t id[3];
  uint32_t lane;
  Wait wait;
  // See retarget/convergence.py. loop_end is the outermost loop end passed since the last meeting.
  uint32_t position, loop_end;
  uint32_t source_lane, value;
  // This lane's fragments of a matrix instruction. D replaces C.
  uint16_t a[16], b[16];
  int holds_float16;
  float c[8];
} Thread;

// The start of the implicit kernel arguments of code object versions 5 and 6.
typedef struct {
  uint32_t block_count[3];
  uint16_t block_size[3];
  uint16_t remainder[3];
  uint8_t reserved[16];
  uint64_t global_offset[3];
  uint16_t grid_dimensions;
  uint8_t unused[190];
} ImplicitArguments;

typedef struct {
  Thread* thread;
  uint32_t block_id[3];
  uint32_t wave_size;
  ImplicitArguments implicit;
} Running;

#pragma GCC visibility push(default)
extern Running hipsim_running;
// Suspends the running thread until the scheduler has carried out what it waits for.
void hipsim_wait(Wait wait);
#pragma GCC visibility pop
