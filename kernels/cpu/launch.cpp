// Runs a list of kernels in order. Any number of threads may call this at once, and at any time:
// each takes what tasks are left, so that none waits for a thread that has not started.

#include "cpu/kernel.h"

// A wait longer than this means that another thread has lost its core.
constexpr int MOST_SPINS = 1 << 13;

struct Launch {
  void (*kernel)(const void* operands, i64 first, i64 end, Floats* scratch);
  const void* operands;
  // A thread takes at least `least_tasks` at once, to make the taking cheap.
  i64 tasks, least_tasks;
};

// Each count has a cache line to itself.
struct Progress {
  i64 taken, after_taken[7], done, after_done[7];
};

DEVICE void pause() {
#if __has_builtin(__builtin_ia32_pause)
  __builtin_ia32_pause();
#endif
}

// Gives the launch at which it grew tired of waiting, or `count` once all are done.
EXPORTED i64 work(const Launch* launches, Progress* progress, i64 index, i64 count, i64 threads,
                  Floats* scratch) {
  for (; index < count; ++index) {
    const Launch launch = launches[index];
    Progress& state = progress[index];
    i64 first = __atomic_load_n(&state.taken, __ATOMIC_RELAXED), finished = 0;
    while (first < launch.tasks) {
      // Shares shrink, so that the threads end together.
      const i64 left = launch.tasks - first, share = left / (2 * threads);
      const i64 end =
          first + smaller(share > launch.least_tasks ? share : launch.least_tasks, left);
      if (__atomic_compare_exchange_n(&state.taken, &first, end, true, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED)) {
        launch.kernel(launch.operands, first, end, scratch);
        finished += end - first;
        first = end;
      }
    }
    if (finished) __atomic_fetch_add(&state.done, finished, __ATOMIC_RELEASE);
    for (int spins = 0; __atomic_load_n(&state.done, __ATOMIC_ACQUIRE) < launch.tasks; ++spins) {
      if (spins == MOST_SPINS) return index;
      pause();
    }
  }
  return count;
}
