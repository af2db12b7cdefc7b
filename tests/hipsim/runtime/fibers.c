#include "fibers.h"

#include <sys/mman.h>

#include "devices.h"
#include "report.h"

enum { GUARD_BYTES = 64 << 10, STACK_BYTES = 256 << 10, CACHE_LINE = 64 };

static uint8_t* map_stack(void) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
  uint8_t* guard = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_NONE, flags, -1, 0);
  if (guard == MAP_FAILED || mprotect(guard + GUARD_BYTES, STACK_BYTES, PROT_READ | PROT_WRITE)) {
    die("cannot map a thread's stack: %m");
  }
  return guard + GUARD_BYTES + STACK_BYTES;
}

void* initial_stack_pointer(unsigned index) {
  static uint8_t* tops[MAX_BLOCK_THREADS];
  if (!tops[index]) tops[index] = map_stack();
  // Staggered, or the stacks of a wave would all compete for the same sets of the cache. A function
  // expects to find a return address already pushed.
  return tops[index] - index % 64 * 5 * CACHE_LINE - sizeof(void*);
}
