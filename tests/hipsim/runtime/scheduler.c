// The schedule is the least forgiving one that is legal. A wave runs all the way to the next block
// barrier before another starts, and a lane all the way to the next cross-lane operation, so a
// missing barrier reads stale or poisoned data. Odd blocks run their threads in reverse, which
// shows the races that the other order hides.
#include "scheduler.h"

#include <string.h>

#include "devices.h"
#include "fibers.h"
#include "memory.h"
#include "report.h"
#include "wave.h"

Running hipsim_running;

static const Grid* grid;
static Thread threads[MAX_BLOCK_THREADS];
static void* stack_pointers[MAX_BLOCK_THREADS];
static uint32_t thread_count;
static Context scheduler_context;

// The lanes that have yet to run before the scheduler gets control again.
static Thread* queue[MAX_WAVE_SIZE + 1];
static Thread** next_in_queue;

static inline __attribute__((always_inline)) void suspend(Wait wait) {
  Thread *self = hipsim_running.thread, *next = *next_in_queue++;
  self->wait = wait;
  if (next) hipsim_running.thread = next;
  switch_context(&self->context, next ? &next->context : &scheduler_context);
}

void hipsim_wait(Wait wait) { suspend(wait); }

static void thread_main(void) {
  grid->kernel->entry(grid->arguments);
  suspend(WAIT_EXITED);
}

static void run_lanes(Thread* lanes, LaneMask mask, bool reversed) {
  Thread** end = queue;
  while (mask) {
    int lane = reversed ? 63 - __builtin_clzll(mask) : __builtin_ctzll(mask);
    mask ^= 1ull << lane;
    *end++ = &lanes[lane];
  }
  *end = NULL;
  next_in_queue = queue + 1;
  hipsim_running.thread = queue[0];
  switch_context(&scheduler_context, &queue[0]->context);
}

static int fail_in_block(const char* reason) {
  const uint32_t* block = hipsim_running.block_id;
  return complain(hipErrorLaunchFailure, "kernel %s, block (%u, %u, %u): %s", grid->kernel->name,
                  block[0], block[1], block[2], reason);
}

// Returns when every lane has exited or is at a block barrier.
static int run_wave(Thread* lanes, uint32_t count, bool reversed) {
  for (LaneMask active = first_lanes(count); active;) {
    run_lanes(lanes, active, reversed);
    active = next_lanes_to_release(lanes, count);
    const char* problem = active ? perform_wave_operation(lanes, active) : NULL;
    if (problem) return fail_in_block(problem);
  }
  return hipSuccess;
}

static int run_to_barrier(bool reversed) {
  uint32_t size = hipsim_running.wave_size, waves = (thread_count + size - 1) / size;
  for (uint32_t i = 0; i < waves; i++) {
    uint32_t first = (reversed ? waves - 1 - i : i) * size, left = thread_count - first;
    RETURN_IF_ERROR(run_wave(threads + first, left < size ? left : size, reversed));
  }
  return hipSuccess;
}

static int check_all_met(void) {
  for (Thread* thread = threads; thread < threads + thread_count; thread++) {
    if (thread->wait != threads->wait) {
      return fail_in_block("divergent barrier: some threads exited while others wait at it");
    }
    if (thread->wait == WAIT_BLOCK_BARRIER && thread->position != threads->position) {
      return fail_in_block("divergent barrier: threads wait at different barriers");
    }
    thread->loop_end = 0;
  }
  return hipSuccess;
}

static int run_block(bool reversed) {
  for (const SharedArray* array = grid->kernel->shared_arrays; array->spans; array++) {
    memset(array->start, POISON, array->spans + 2 * SHARED_SPAN - array->start);
  }
  for (uint32_t i = 0; i < thread_count; i++) {
    threads[i].context = (Context){stack_pointers[i], NULL, thread_main};
  }
  do {
    RETURN_IF_ERROR(run_to_barrier(reversed));
    RETURN_IF_ERROR(check_all_met());
  } while (threads->wait != WAIT_EXITED);
  return hipSuccess;
}

static void unflatten(uint64_t index, Dim3 size, uint32_t id[3]) {
  id[0] = index % size.x;
  id[1] = index / size.x % size.y;
  id[2] = index / size.x / size.y;
}

static void prepare_threads(Dim3 blocks, Dim3 size) {
  hipsim_running.wave_size = grid->kernel->wave_size;
  hipsim_running.implicit = (ImplicitArguments){.block_count = {blocks.x, blocks.y, blocks.z},
                                                .block_size = {size.x, size.y, size.z},
                                                .grid_dimensions = 3};
  thread_count = size.x * size.y * size.z;
  for (uint32_t i = 0; i < thread_count; i++) {
    unflatten(i, size, threads[i].id);
    threads[i].lane = i % hipsim_running.wave_size;
    threads[i].loop_end = 0;
    stack_pointers[i] = initial_stack_pointer(i);
  }
}

int run_grid(const Grid* launched) {
  grid = launched;
  prepare_threads(grid->blocks, grid->threads);
  uint64_t block_count = (uint64_t)grid->blocks.x * grid->blocks.y * grid->blocks.z;
  for (uint64_t block = 0; block < block_count; block++) {
    unflatten(block, grid->blocks, hipsim_running.block_id);
    RETURN_IF_ERROR(run_block(block % 2));
  }
  return hipSuccess;
}
